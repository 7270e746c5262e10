"""What the summary claims is true and telling, and its commands run."""

import itertools
import random
import shlex
import subprocess
from pathlib import Path

import pytest
import reference
from msgspec.structs import replace
from small_runs import command, stored, timed, trial

from gpumon.cli import gpumon as commands
from gpumon.findings.kinds import finding
from gpumon.findings.words.stalls import CandidateStall
from gpumon.protocol import events as p
from gpumon.protocol.endings import RunEnding
from gpumon.protocol.limits import Limits, Size
from gpumon.protocol.records import Job, Outcome, Remedy, Request, Ruling
from gpumon.runlog.packing import pack, unpack
from gpumon.runlog.source import Origin
from gpumon.sources.opening import open_source, open_sources
from gpumon.state.failures import FailureTallies
from gpumon.state.run import RunState
from gpumon.views import summary, winners, wording
from gpumon.views.failures import failed_sets

ORIGIN = Origin("id", "/runs/id", "name", is_listed=True)
SPACE = {"K": (32, 64, 128, 256), "warps": (2, 4, 8), "mode": ("a", "b", "c"), "stages": (2, 3)}
GRID = [dict(zip(SPACE, values, strict=True)) for values in itertools.product(*SPACE.values())]
LEAK = p.Found(5, "leak", "Workers", "It leaks.", remedy=Remedy(True, max_rss_bytes=3 << 29))
DATA = Path(__file__).parent.parent / "data"


def swept(fails, shapes=({"n": 1},), kernel="k", first=1):
    def outcome(config):
        error = f"OutOfResources: out of resource: shared memory, Required: {config['K']}, Ha"
        return Outcome("out_of_resources", error=error)

    return [
        trial(
            n, outcome(config) if fails(shape | config) else Outcome("ok", n), kernel, shape, config
        )
        for n, (shape, config) in enumerate(itertools.product(shapes, GRID), first)
    ]


def state_of(*events, request=reference.REQUEST):
    state = RunState(request)
    for event in events:
        state.apply(event)
    return state


def failures(state):
    return [each.text for each in failed_sets(state.trials)]


def said(state, origin=ORIGIN):
    return {each.question: each.statements for each in summary.sections(origin, state)}


@pytest.mark.parametrize(
    ("fails", "expected"),
    [
        (lambda c: c["K"] >= 128, "36 #, all with K ≥ 128 (every such trial)"),
        (lambda c: c["K"] <= 64 and c["mode"] == "b", "12 #, all with mode=b and K ≤ 64"),
        (lambda c: c["K"] in (32, 256), "36 #, all with K=32 or 256 (every such trial)"),
        (lambda c: c["K"] * c["warps"] >= 1024, "18 #, all with K ≥ 128 and warps ≥ 4"),
        (
            lambda c: c["K"] == 256 and c != {"n": 1} | GRID[-1],
            "17 #, all with K=256 (17 of the 18 such trials)",
        ),
        (
            lambda c: (c["K"], c["mode"], c["warps"]) == (64, "b", 4),
            "2 #, all with K=64 and warps=4 and mode=b",
        ),
        (lambda c: True, "72 #"),
        (lambda c: c == {"n": 1} | GRID[5], "1 #"),
        (lambda c: c in ({"n": 1} | GRID[0], {"n": 1} | GRID[10]), "2 #"),
    ],
)
def test_failures_are_told_by_what_they_share(fails, expected):
    assert failures(state_of(*swept(fails))) == [expected.replace("#", "out of shared memory")]


def test_chance_is_seldom_taken_for_a_cause_and_a_claim_is_never_false():
    claims = 0
    for seed in range(60):
        draw = random.Random(seed)
        trials = swept(lambda _: draw.random() < 0.06)  # noqa: B023
        failed = [each.candidate.config for each in trials if each.outcome.error]
        for condition in (
            c for each in failed_sets(state_of(*trials).trials) for c in each.conditions
        ):
            claims += 1
            text = condition.text.replace("=", " in ").replace("≥", ">=").replace("≤", "<=")
            name, sign, values = text.split(" ", 2)
            for config in failed:
                is_listed = str(config[name]) in values.split(" or ")
                assert is_listed if sign == "in" else eval(text, dict(config))
    assert claims <= 6


def test_one_config_that_fails_on_every_shape_is_no_evidence_on_its_values():
    shapes = [{"n": n} for n in range(6)]
    state = state_of(*swept(lambda c: GRID[5].items() <= c.items(), shapes))
    assert failures(state) == ["6 out of shared memory, all with one config"]


def test_each_kernel_has_its_own_claim_which_survives_sealing_shards_and_packing(tmp_path):
    first = swept(lambda c: c["K"] >= 128)
    second = swept(lambda c: c["mode"] == "c", kernel="other", first=100)
    expected = [
        "36 out of shared memory in k, all with K ≥ 128 (every such trial)",
        "24 out of shared memory in other, all with mode=c (every such trial)",
    ]
    sealed = open_source(str(stored(tmp_path / "whole", *first, *second, segment_bytes=6000).path))
    state = sealed.snapshot()
    assert state.trials.forgotten and failures(unpack(pack(state), RunState)) == expected
    halves = [stored(tmp_path / str(n), *first[n::2], *second[n::2]).path for n in range(2)]
    merged = open_sources([*map(str, halves)])
    state = merged.snapshot()
    assert failures(state) == expected
    for each in failed_sets(state.trials):
        number, example = each.example
        assert merged.trial(number).candidate.config == example.candidate.config


def test_nothing_is_claimed_of_failures_that_an_earlier_release_did_not_count():
    state = state_of(*swept(lambda c: c["K"] >= 64))
    state.trim(70, 70)
    state.trials.tallies = FailureTallies()
    assert failures(unpack(pack(state), RunState)) == [
        "At least 52 out of shared memory",
        "2 more out of resources",
    ]


def test_a_result_found_wrong_later_is_a_failure_and_leaves_the_median():
    trials = [timed(n, "k", time_ms) for n, time_ms in enumerate((0.1, 1, 2, 3, 4, 5), 1)]
    state = state_of(*trials, p.CrossChecked(9, "k", {}, [Ruling(1, error="It differs.")]))
    assert failures(state) == ["1 gave a wrong result"]
    grid = winners.report(ORIGIN, state)
    assert {c.header: c.text(grid.rows[0]) for c in grid.filled()}["vs median"] == "3.0×"


def test_a_long_shape_is_cut_but_never_to_another_s_nor_at_the_config_s_cost():
    strides = {f"stride_{n}": 4096 for n in range(30)}
    shapes = [{"M": 8, **strides, "causal": causal} for causal in (True, False)]
    state = state_of(*swept(lambda c: c["K"] == 256, shapes))
    grid = winners.report(ORIGIN, state)
    shown = [grid.columns[1].text(row) for row in grid.rows]
    assert [each.split()[-2] for each in shown] == ["causal=true", "causal=false"]
    assert max(map(len, shown)) < 76 and "median config" in grid.footnote
    assert "… K=256 warps=2 mode=a stages=2: " in said(state)["failures"][0].detail


def test_a_spec_with_no_triton_kernel_is_not_told_to_apply_its_winners():
    *events, _ = reference.events(5, 4, workers=1, gpus=1)
    ended = trial(99, Outcome("ok", 1), "k", {}, {"num_warps": 4}), p.StateChanged(9, "finished")
    state = state_of(*events, *ended)
    for identity, call in (({}, "config()"), ({"triton": "3.4"}, "apply()")):
        state.apply(replace(state.plan, identity=identity))
        assert call in said(state)["winners"][-1].text


def test_a_dead_job_is_not_taught_to_tune_and_a_sweep_in_vain_is_not_green():
    job = Request(None, "", "/", job=Job("job", "job"))
    died = p.StateChanged(1, "failed", ending=RunEnding("signal"))
    assert "winners" not in said(state_of(died, request=job))
    in_vain = state_of(*swept(lambda _: True), p.StateChanged(9, "finished"))
    assert said(in_vain)["ending"][0].tone == "bad"


def parsed(line, tmp_path):
    """The folder, a variable and the options that gpumon would get from a shell."""
    script = f'gpumon() {{ printf "%s\\0" "$PWD" "$BEAM" "$@"; }}; {line}'
    done = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    folder, beam, name, *words = done.stdout.split("\0")[:-1]
    return folder, beam, commands.get_command(None, name).make_context(name, words).params


def test_the_next_command_is_the_same_run_with_the_remedy(tmp_path):
    (folder := tmp_path / "it's $HOME").mkdir()
    limits = Limits(3, max_tasks=7, max_gpu_memory=Size(share=0.8), guard=False)
    request = Request(f"{folder}/a b.py", "/env/python", str(folder), "cuda:0,1", limits=limits)
    request = replace(request, budget_s=7200.0, seed=0)
    origin = replace(ORIGIN, provenance={"$BEAM": "2; exit", "$SLURM_JOB_ID": "5"})
    ended = LEAK, p.StateChanged(6, "finished")
    (advice,) = said(state_of(*ended, request=request), origin)["next"]
    where, beam, given = parsed(advice.command, tmp_path)
    assert (where, beam) == (str(folder), "2; exit") and "SLURM" not in advice.command
    assert (
        given.items()
        >= {
            "spec": "a b.py",
            "python": "/env/python",
            "device": "cuda:0,1",
            "seed": 0,
            "budget": 7200,
            "workers": 3,
            "max_tasks": 7,
            "max_rss_bytes": 3 << 29,
            "max_gpu_memory": Size(share=0.8),
            "guard": False,
            "timeout_s": None,
        }.items()
    )

    words = ("python", "-c", "print('$(id)')\n# `x`", "--max-rss", "")
    job = Job("job", shlex.join(words), is_whole=True, tune=True, kernel="k", space={"B": [1, "a"]})
    request = Request(None, "", str(folder), job=job, limits=Limits(timeout_s=300))
    (advice,) = said(state_of(*ended, request=request))["next"]
    given = parsed(advice.command, tmp_path)[2]
    assert (given["command"], given["space"], given["inspect"]) == (
        words,
        (("B", [1, "a"]),),
        "auto",
    )

    for lacking in (
        replace(request, job=replace(job, command="run --key ***")),
        replace(request, parts=2),
    ):
        (advice,) = said(state_of(*ended, request=lacking))["next"]
        assert not advice.command and advice.text.startswith("--max-rss 1536M ")
    (advice,) = said(state_of(LEAK))["next"]
    assert advice.command == "gpumon ctl id set --max-rss 1536M"
    capped = replace(reference.REQUEST, limits=Limits(max_rss_bytes=1 << 30))
    assert "next" not in said(state_of(*ended, request=capped))


def test_the_finals_say_how_many_shapes_are_left():
    *events, _ = reference.events(5, 4, workers=1, gpus=1)
    state = state_of(*events, p.RetimeStarted(5, "matmul", reference.SHAPES[0], "p1"))
    assert wording.outlook(state) == "re-timing the finalists, 4 shapes left"


def test_a_hung_sweep_is_given_a_timeout_and_no_time_left():
    facts = CandidateStall("k a=4", 7, None, 0, 90, 0.5, "Worker 1", 7, None, is_job=False)
    request = replace(reference.REQUEST, limits=Limits(timeout_s=None))
    *events, _ = reference.events(5, 4, workers=1, gpus=1)
    state = state_of(*events[:-3], request=request)
    state.apply(replace(state.plan, total=100))
    state.apply(p.LimitsChanged(5, request.limits))
    assert wording.outlook(state).endswith(" left")
    state.apply(finding("Worker 1", facts, level="alarm"))
    assert said(state)["next"][0].command == "gpumon ctl id set --timeout 300"
    assert not wording.outlook(state)
    assert "next" not in said(
        state_of(
            state.findings["stall", "Worker 1"].found,
            request=replace(request, limits=Limits(timeout_s=300)),
        )
    )
    state.apply(p.StateChanged(99, "stopped", ending=RunEnding("stopped")))
    assert said(state)["next"][-1].command.endswith("--timeout 300")


def test_only_a_run_that_can_be_resumed_says_so():
    *events, _ = reference.events(5, 4, workers=1, gpus=1)
    state = state_of(*events, p.StateChanged(9, "stopped", ending=RunEnding("stopped")))
    assert said(state)["next"][0].command == "gpumon resume id"
    assert "next" not in said(state, replace(ORIGIN, is_archive=True))


def test_restarts_are_summed_up():
    restarts = [p.Notice(n, "restart", f"Number {n}.", freed_bytes=1 << 30) for n in (1, 2, 3)]
    (done,) = said(state_of(*restarts))["actions"]
    assert done.text == "Restarted workers 3 times, which freed 3 GiB." and done.time_s == 3


@pytest.mark.parametrize(
    "run", sorted(each.name for each in DATA.glob("format-*[0-9bn]") if each.suffix != ".json")
)
def test_a_stored_run_s_report_and_page_lead_with_its_summary(run, tmp_path):
    source = open_source(str(DATA / run))
    sections = summary.sections(source.origin, source.snapshot())
    printed = command("report", DATA / run)
    command("export", DATA / run, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert sections[0].title == "How it ended"
    assert page.index("How it ended") < page.index("<svg")
    for each in sections:
        assert f"<h2>{each.title}</h2>" in page
        assert all(statement.text in printed for statement in each.statements)
