"""An export replaces nothing by surprise, and passes on no secret and no output unasked."""

import json
import os
from pathlib import Path

import pytest
import reference
from msgspec.structs import replace
from small_runs import command, stored, timed, trial
from unpacking import everything_in

from gpumon.errors import InputError
from gpumon.formats.exports.destination import replacing
from gpumon.launch import slurm
from gpumon.protocol import events as p
from gpumon.protocol.records import Finalist, Job, Outcome, Ruling
from gpumon.redact import Secrets
from gpumon.runlog import provenance
from gpumon.runlog.folder import FORMAT, Meta, RunFolder
from gpumon.sources.opening import open_source

MEMORY = "time_s,rss_bytes\n" + "".join(f"{n},{300_000_000 + n}\n" for n in range(5))
IN_OPTION, IN_VARIABLE, IN_DICT = "SECRET-option", "SECRET-variable", "SECRET-nested"
ENDINGS = ["csv", "jsonl", "parquet", "html", "trace.json", "gpumon"]


def as_the_release_stored(path, **request):
    """Each secret is both in a sealed segment and in the journal."""

    def some(at):
        said = f"{IN_OPTION} {IN_VARIABLE} {{'wandb': {{'key': '{IN_DICT}'}}}}"
        failed = Outcome("failed", error=said, stack=said, stderr=said)
        config = {"block": at, "api_key": IN_DICT, "url": f"x/{IN_VARIABLE}", "token": "prefill"}
        leaky = timed(at, "k", 1.0, config=config, shape={"of": IN_VARIABLE})
        yield p.TrialStarted(at, leaky.candidate, "p1")
        yield from (leaky, trial(at + 1, failed), p.Notice(at + 1, "crash", said))
        yield from (p.Output(at + 1, "p1", each) for each in (f"PRINTED {said[:3]}", said[3:]))
        yield p.Output(at + 1, "p1", " last words")

    job = Job("train.py", f"python train.py --wandb.key={IN_OPTION}")
    request = replace(reference.REQUEST, job=job, **request)
    filler = [timed(n, "other", 2.0) for n in range(3, 40)]
    plan = p.Planned(0, job.name, job.command, "job", "", "measured", [], 0, False, {})
    folder = stored(path, plan, *some(1), *filler, *some(40), segment_bytes=6000, request=request)
    folder.journal.write_bytes(
        folder.journal.read_bytes()
        + b"".join(map(p.encode, [*some(50), p.StateChanged(52, "finished")]))
    )
    provenance.store(path, {"job": job.command})
    folder.backend_log.write_text(f"KeyError: {IN_OPTION}")
    return folder.path


@pytest.fixture(params=["one", "ranks", "stretch"])
def old_run(request, tmp_path, monkeypatch):
    monkeypatch.setenv("GH_TOKEN_2", IN_VARIABLE)
    if request.param != "ranks":
        return [as_the_release_stored(tmp_path / "run"), *["--to", 99] * (request.param != "one")]
    whole = replace(reference.REQUEST, job=Job("train.py", f"x --wandb.key={IN_OPTION}"), parts=2)
    RunFolder.create(tmp_path / "run", Meta(FORMAT, "run", 0, "", whole))
    for rank in (0, 1):
        as_the_release_stored(tmp_path / "run" / f"rank-{rank}", parts=2, part=rank)
    return [tmp_path / "run"]


def test_no_export_of_an_old_run_has_its_secrets_or_its_output(old_run):
    for name, *options in [[f"x.{each}"] for each in ENDINGS] + [["e.csv", "--table=events"]]:
        command("export", *old_run, "-o", name, *options)
        held = everything_in(name)
        assert ("SECRET" in held, "PRINTED" in held) == (False, False), name
    assert "prefill" in everything_in("x.csv")
    copy, original = open_source("x.gpumon"), open_source(str(old_run[0]))
    assert copy.snapshot().done == original.snapshot().done == sum(map(len, copy.trial_tables()))
    assert (copy.snapshot().log.outputs, copy.damage.warnings) == ([], [])


def test_an_archive_has_the_output_if_asked_but_not_its_secrets(old_run):
    command("export", *old_run, "-o", "x.gpumon", "--with-output")
    assert "RET-" not in everything_in("x.gpumon")
    copy = open_source("x.gpumon")
    line = "PRINTED *** *** {'wandb': {'key': '***'}} last words"
    recorded = [each for each in copy.events() if isinstance(each, p.Output)]
    for pieces in (recorded, [each for _, each in copy.snapshot().log.outputs]):
        assert sorted("".join(each.text for each in pieces).replace(" ", "")) == sorted(
            line.replace(" ", "") * 3 * (len(copy.snapshot().parts) or 1)
        )
    assert not copy.damage.warnings


def test_a_stored_spec_loses_only_its_secrets():
    source = """\
KEY = os.environ["HF_TOKEN"]  # or correct-horse
login(token=token, password='hunter2 hunter2', url=f"https://h/?token={token}")
@triton.autotune(configs, key=["n_elements"])
def kernel(): ...
"""
    hidden = Secrets((), {"A_TOKEN": "correct-horse"}).hide_in_code(source)
    assert hidden == source.replace("correct-horse", "***").replace("hunter2 hunter2", "***")


def test_sbatch_s_secrets_are_not_stored_and_a_resume_takes_them_from_its_shell(monkeypatch):
    given = ["--export=ALL,HF_TOKEN=abc,MAX_TOKENS=4096", "--export", "DB=x://me:secret@h", "-c4"]
    kept = slurm._without_secrets(given)
    assert kept == ["--export=ALL,HF_TOKEN=***,MAX_TOKENS=4096", "--export", "DB=x://***@h", "-c4"]
    with pytest.raises(InputError, match="HF_TOKEN"):
        slurm._with_secrets(kept)
    monkeypatch.setenv("HF_TOKEN", "abc")
    monkeypatch.setenv("DB", "x://me:secret@h")
    assert slurm._with_secrets(kept) == given


@pytest.mark.parametrize("spelling", ["b.csv", "./b.csv", "link.csv", "hard.csv", "here/b.csv"])
def test_no_input_is_replaced_under_any_name(tmp_path, spelling):
    Path("a b.csv").write_text(MEMORY)
    command("export", stored(tmp_path / "run", timed(1, "k", 1.0)).path, "-o", "b.csv")
    before = Path("b.csv").read_bytes()
    Path("link.csv").symlink_to("b.csv")
    Path("here").symlink_to(".")
    os.link("b.csv", "hard.csv")
    assert "being read" in command("export", "a b.csv", "b.csv", "-o", spelling, expect=2)
    assert Path("b.csv").read_bytes() == before


def test_an_earlier_export_is_replaced_but_another_tool_s_log_is_not():
    for name in ("a.csv", "b.csv"):
        Path(name).write_text(MEMORY)
    assert "is no export" in command("export", "a.csv", "-o", "b.csv", expect=2)
    assert Path("b.csv").read_text() == MEMORY
    for ending in ("csv", "jsonl", "parquet"):
        for table in ("samples", "trials", "events", "steps", "samples"):
            command("export", "a.csv", "-o", f"out.{ending}", "--table", table)


def test_a_reproducer_replaces_only_a_reproducer(tmp_path):
    for name in ("spec.py", "helpers.py"):
        Path(name).write_text("mine = 1\n")
    Path("link.py").symlink_to("spec.py")
    plan = p.Planned(
        0, "spec", str(tmp_path / "spec.py"), "cpu", "CPU", "measured", [], 1, True, {}
    )
    failed = trial(1, Outcome("failed", error="401 for token=SECRET-value"))
    request = replace(reference.REQUEST, spec=plan.spec)
    run = stored(tmp_path / "run", plan, failed, request=request).path
    for name in ("spec.py", "link.py", "helpers.py", "run/journal.jsonl"):
        before = Path(name).read_text()
        assert "Choose another name" in command("reproduce", run, 1, "-o", name, expect=2)
        assert Path(name).read_text() == before
    for _ in range(2):
        command("reproduce", run, 1, "-o", "trial.py")
    assert "401 for token=***" in Path("trial.py").read_text()


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_export_is_no_more_readable_than_the_file_that_it_replaces(tmp_path, ending):
    run, path = stored(tmp_path / "run", timed(1, "k", 1.0)).path, Path(f"x.{ending}")
    command("export", run, "-o", path)
    Path("plain").touch()
    new_mode = 0o100600 if ending == "gpumon" else Path("plain").stat().st_mode
    assert path.stat().st_mode == new_mode
    for mode in (0o600, 0o640):
        path.chmod(mode)
        command("export", run, "-o", path)
        assert path.stat().st_mode & 0o777 == mode


def test_the_draft_of_a_live_export_is_private_and_is_left_alone(tmp_path):
    run = stored(tmp_path / "run", timed(1, "k", 1.0)).path
    Path("first.json").touch(0o600)
    with replacing(Path("first.json")) as draft:
        assert Path(draft.name).stat().st_mode & 0o077 == 0
        command("export", run, "-o", "second.csv")
        draft.write(b"1")
    assert json.loads(Path("first.json").read_text()) == 1


def test_an_archived_stretch_has_no_winner_that_was_rejected_after_it(tmp_path):
    trials = [timed(n, "k", float(n)) for n in (1, 2, 3)]
    ruled = p.CrossChecked(500, "k", {}, [Ruling(id=1, error="It disagrees.")])
    final = p.Retimed(501, "k", {}, "p1", [Finalist(2, error="It crashed.")])
    run = stored(tmp_path / "run", *trials, ruled, final).path
    command("export", run, "-o", "x.gpumon", "--to", 5)
    assert [each.time_ms for each in open_source("x.gpumon").snapshot().trials.winners()] == [3]
