"""Reusing an earlier sweep, crashes that repeat on every shape, and stopping with the finals."""

import csv
import json
import os
import pty
import signal
import subprocess

import pytest
from support import GPUMON, Run, gpumon, reached, wait_for, write_spec

from gpumon.protocol.events import Retimed, Trial, TrialStarted
from gpumon.sources.folder import FolderSource

SPEC = """
SHAPES = [{"n": 1}, {"n": 2}]

@gpumon.kernel(space={"block": [1, 2, 3, 4, 5]}, shapes=SHAPES)
def k(config, shape, device):
    import lazy
    block = config["block"]
    if block == 5:
        raise ValueError("too wide")
    return gpumon.Case(lambda: lazy.ANSWER + (block == 1), timer=lambda run: float(block))
"""


def events_of(run, kind):
    return [each for each in FolderSource(run.folder).events() if isinstance(each, kind)]


def started(run):
    candidates = (each.candidate for each in events_of(run, TrialStarted))
    return sorted((each.shape["n"], each.config["block"]) for each in candidates)


def report(run):
    return json.loads(gpumon("report", run.path, "--json").stdout)


@pytest.fixture
def first(tmp_path, tune):
    (tmp_path / "lazy.py").write_text("ANSWER = 7\n")
    return tune(write_spec(tmp_path, SPEC), "--workers", 1)


def test_only_what_is_new_is_run_and_the_finals_and_the_vote_are_held_again(tmp_path, tune, first):
    wider = SPEC.replace("[1, 2, 3", "[1.5, 1, 2, 3").replace('[{"n": 1}', '[{"n": 0}, {"n": 1}')
    run = tune(write_spec(tmp_path, wider), "--reuse", first.path, "--workers", 1)
    assert started(run) == [*((0, b) for b in (1, 1.5, 2, 3, 4, 5)), (1, 1.5), (2, 1.5)]
    assert "18 / 18 candidates: 12 ok, 3 " in run.stdout and "(10 reused)" in run.stdout
    document = report(run)
    assert document["run"]["reused"] == 10 and document["trials"]["wrong"] == 3
    winners = [(each["config"], each["retimed"], each["checked"]) for each in document["best"]]
    assert winners == [({"block": 1.5}, True, True)] * 3
    gpumon("export", run.path, "-o", "trials.csv")
    with (tmp_path / "trials.csv").open() as file:
        assert sum(row["reused"].lower() == "true" for row in csv.DictReader(file)) == 10
    gpumon("export", run.path, "-o", "second.gpumon")
    assert started(tune("spec.py", "--reuse", "second.gpumon", "--workers", 1)) == []


def test_nothing_is_reused_after_a_change_and_the_reason_is_given(tmp_path, tune, first):
    def refusal(*options):
        run = tune("spec.py", "--reuse", first.path, "--workers", 1, *options)
        assert len(started(run)) == 10 and "reused)" not in run.stdout
        return run.stderr

    assert "the device was" in refusal("--device", "interpreter")
    write_spec(tmp_path, SPEC.replace("float(block)", "2.0 * block"))
    assert "Not reusing 10 results" in refusal()
    write_spec(tmp_path, SPEC)
    (tmp_path / "lazy.py").write_text("ANSWER = 80\n")
    assert "lazy.py has changed" in refusal()
    assert "nowhere" in gpumon("tune", "spec.py", "--reuse", "nowhere", expect=2).stderr


def test_what_came_of_a_missing_file_or_a_variable_is_run_again(tmp_path, tune, monkeypatch):
    body = """
    @gpumon.kernel(space={"block": [1, 2, 3]}, shapes=[{"n": 1}])
    def k(config, shape, device):
        note(os.environ["CALLS"], config["block"])
        if config["block"] == 2 or (config["block"] == 1 and os.path.exists("swept")):
            open("data").close()  # the first block lacks it only in the finals
        if config["block"] == 3:
            open("swept", "w").close()
        return gpumon.Case(work, timer=lambda run: float(os.environ["SCALE"]))
    """
    monkeypatch.setenv("SCALE", "1")
    monkeypatch.setenv("CALLS", str(tmp_path / "first"))
    first = tune(write_spec(tmp_path, body), "--workers", 1)
    (tmp_path / "data").touch()
    monkeypatch.setenv("CALLS", str(tmp_path / "second"))
    second = tune("spec.py", "--reuse", first.path, "--workers", 1)
    assert started(second) == [(1, 1), (1, 2)]
    monkeypatch.setenv("SCALE", "2")
    third = tune("spec.py", "--reuse", second.path, "--workers", 1)
    assert len(started(third)) == 3 and "environment variable" in third.stderr


def test_the_shards_of_a_sweep_are_reused_together(tmp_path, tune):
    (tmp_path / "lazy.py").write_text("ANSWER = 7\n")
    write_spec(tmp_path, SPEC)
    for shard in ("0/2", "1/2"):
        gpumon("tune", "spec.py", "--shard", shard, "--out", "sharded", "--workers", 1)
    run = tune("spec.py", "--reuse", "sharded", "--workers", 1)
    assert started(run) == [] and report(run)["trials"]["wrong"] == 2


def test_a_config_that_crashes_costs_workers_on_one_shape_and_is_still_tried_on_all(tmp_path, tune):
    body = """
    @gpumon.kernel(space={"block": [1, 2]}, shapes=[{"n": n} for n in range(8)])
    def k(config, shape, device):
        if config["block"] == 2 and shape["n"] != 6:
            print("LLVM ERROR: no such layout", file=sys.stderr)
            os.abort()
        return gpumon.Case(work, timer=lambda run: 1 / config["block"])
    """
    run = tune(write_spec(tmp_path, body), "--workers", 1)
    trials = [each for each in events_of(run, Trial) if each.candidate.config["block"] == 2]
    assert [each.outcome.status for each in trials] == ["crashed"] * 6 + ["ok", "crashed"]
    assert len({each.pid for each in trials[1:]}) == 1
    last = trials[-1].outcome
    assert (last.signal, last.error) == ("SIGABRT", "killed by SIGABRT: LLVM ERROR: no such layout")
    assert "spec.py" in last.stack


GATED = """
@gpumon.kernel(space={"i": range(8)})
def k(config, shape, device):
    if config["i"] == 4:
        wait_at("gate")
    return gpumon.Case(lambda: int(config["i"] == 0), timer=lambda run: 1.0 + config["i"])
"""


def test_a_sweep_that_is_stopped_after_its_finals_has_a_fair_winner_and_resumes(tmp_path, start):
    run = start(write_spec(tmp_path, GATED), "--workers", 1)
    reached(tmp_path, "gate")
    with subprocess.Popen(
        [*GPUMON, "ctl", run.path, "stop", "--finals"], stdout=subprocess.PIPE
    ) as ctl:
        answer = ctl.stdout.readline()
        (tmp_path / "gate").touch()
    assert b"finalists" in answer and ctl.returncode == 0
    state = run.state
    [winner] = state.trials.winners()
    assert (state.state, state.done, state.plan.total) == ("stopped", 5, 8)
    assert winner.retimed and winner.trial.candidate.config == {"i": 1}
    assert report(run)["best"][0]["checked"]
    wait_for(lambda: not run.folder.has_backend())
    gpumon("resume", run.path)
    assert report(run)["trials"] == {"total": 8, "ok": 7, "wrong": 1}


@pytest.mark.parametrize(("answer", "finals"), [(b"y\n", 1), (b"\n", 0), (b"\x03", 0)])
def test_ctrl_c_in_a_terminal_offers_the_finals(tmp_path, monkeypatch, answer, finals):
    monkeypatch.setenv("TERM", "xterm")
    command = [*GPUMON, "tune", write_spec(tmp_path, GATED), "--workers", "1", "--out", "run"]
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        ["setsid", "-c", *command], stdin=theirs, stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    shown = bytearray()

    def read_until(text):
        while text not in shown:
            shown.extend(os.read(ours, 4096))

    try:
        read_until(b"4 / 8")
        process.send_signal(signal.SIGINT)
        read_until(b"Time the finalists first?")
        os.write(ours, answer)
        if finals:
            read_until(b"Stopping once")
            (tmp_path / "gate").touch()
        read_until(b"gpumon resume")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
    assert len(events_of(Run(tmp_path / "run"), Retimed)) == finals
