"""Naming a run, listing runs, and printing a run's output."""

import json
import time
from pathlib import Path

import pytest
import reference
from msgspec.structs import replace
from rich.cells import cell_len
from small_runs import command, stored

from gpumon.errors import InputError
from gpumon.findings.health import health_of
from gpumon.protocol import events as p
from gpumon.protocol.endings import RunEnding
from gpumon.protocol.records import Job, Request
from gpumon.runlog import heartbeat
from gpumon.runlog.folder import Summary
from gpumon.runlog.home import create_run, find_run
from gpumon.runlog.labels import annotate
from gpumon.runlog.listing import listed_runs
from gpumon.sources.opening import open_source
from gpumon.state.run import RunState
from gpumon.units import printable

JOB = Request(None, "", "/", job=Job("tune.py", "python tune.py"))


def test_latest_is_the_run_started_last_unless_a_folder_has_that_name(tmp_path):
    with pytest.raises(InputError, match="no run folder or run id 'latest'"):
        find_run("latest")
    create_run(reference.REQUEST)
    second = create_run(reference.REQUEST, tmp_path / "elsewhere")
    assert find_run("latest").path == second.path
    named = create_run(reference.REQUEST, tmp_path / "latest")
    create_run(reference.REQUEST)
    assert find_run("latest").path == named.path


def test_a_name_or_the_start_of_an_id_serves_if_it_fits_one_run():
    job, sweep = create_run(JOB), create_run(reference.REQUEST)
    Path("tune.py").write_text("import triton\n")
    for name in ("try 2: bigger", "a/b.csv", "taken"):
        Path("taken").mkdir(exist_ok=True)
        annotate(sweep, name)
        assert open_source(name).origin.id == sweep.meta.id
    assert open_source("tune.py").origin.id == job.meta.id
    longer = next(n for n in range(30) if not sweep.meta.id.startswith(job.meta.id[:n]))
    assert find_run(job.meta.id[:longer]).path == job.path
    annotate(sweep, "tune.py")
    for name in ("tune.py", job.meta.id[:2]):
        refusal = command("delete", "--yes", name, expect=2)
        assert "fits 2 runs" in refusal and job.meta.id in refusal and sweep.meta.id in refusal
    assert len(listed_runs()) == 2


def test_health_is_that_of_the_most_urgent_finding_and_an_ending_comes_first():
    state = RunState(JOB)
    died = RunEnding("signal", signal="SIGSEGV")
    for event, expected in (
        (p.Found(1, "throttled", "GPU 0", "It is hot."), ("healthy", None, None)),
        (p.Found(2, "leak", "Job", "It leaks.", level="note"), ("leaking", "note", "It leaks.")),
        (p.Found(3, "stall", "Job", "It stands."), ("hung", "alarm", "It stands.")),
        (p.Found(4, "stall", "Job", active=False), ("leaking", "note", "It leaks.")),
        (
            p.StateChanged(5, "failed", ending=died),
            ("leaked", "note", "The job was killed by SIGSEGV."),
        ),
    ):
        state.apply(event)
        assert health_of(state, state.findings) == expected


def test_a_list_never_calls_a_dead_or_frozen_backend_or_a_lost_rank_healthy(monkeypatch):
    well = Summary("running", health="healthy", left_s=60, step=7)
    dead, frozen = create_run(JOB), create_run(JOB)
    parent = create_run(replace(JOB, parts=2))
    ranks = [create_run(replace(JOB, parts=2, part=n), parent.path / f"rank-{n}") for n in (0, 1)]
    for each in (dead, frozen, ranks[0]):
        each.write_summary(well)
    ranks[1].write_summary(Summary("failed", cause="signal", message="It was killed."))
    with open(frozen.lock()), open(ranks[0].lock()):  # noqa: PTH123
        assert [run.health for run in listed_runs() if run.id == frozen.meta.id] == ["healthy"]
        now_s = time.time() + 2 * heartbeat.SILENCE_S
        monkeypatch.setattr(time, "time", lambda: now_s)
        rows = {row["id"]: row for row in json.loads(command("list", "--json"))}
        printed = command("list")
    assert [
        (rows[f.meta.id]["health"], rows[f.meta.id]["message"][:22]) for f in (dead, frozen, parent)
    ] == [
        (None, "The backend died."),
        ("silent", "Its backend has not be"),
        ("rank lost", "Rank 1: It was killed."),
    ]
    assert "step 7" in printed and "Rank 1: It was killed." in printed


def test_logs_prints_all_that_was_kept_as_text_or_says_why_not(tmp_path):
    lines = [p.Output(1 + n / 1000, "p1", f"line {n}\x1b[2J\n") for n in range(2300)]
    worker = p.ProcessStarted(0, "p1", 5, "worker", "python"), p.WorkerChanged(0, "p1", "ready", 2)
    stored(tmp_path / "job", *lines, request=JOB, segment_bytes=60_000)
    stored(tmp_path / "sweep", *worker, *lines)
    for follow in ([], ["--follow"]):
        assert command("logs", "job", *follow).splitlines() == [f"line {n}" for n in range(2300)]
    assert command("logs", "sweep").splitlines() == [f"worker 2: line {n}" for n in range(2300)]
    stored(tmp_path / "old", p.Output(1, "p1", "{'wandb': {'key': 'madeup'}}\n"), request=JOB)
    assert command("logs", "old") == "{'wandb': {'key': '***'}}\n"
    command("export", "job", "-o", "job.gpumon")
    assert "--with-output" in command("logs", "job.gpumon")
    Path("memory.csv").write_text("time,rss_mb\n0,1\n1,2\n2,3\n")
    assert "another tool's file" in command("logs", "memory.csv")


def test_delete_refuses_a_name_that_may_mean_something_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "results").mkdir()
    runs = [create_run(JOB) for _ in range(3)]
    annotate(runs[0], "latest")
    annotate(runs[1], "results")
    for name, why in (("latest", "fits 2 runs"), ("results", "is a folder with no run in it")):
        assert why in command("delete", name, "--yes", expect=2)
    assert len(listed_runs()) == 3


def test_a_list_fits_a_narrow_terminal(monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "dumb", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    annotate(run := create_run(JOB), "矩阵" * 40, "A long note. " * 9)
    lines = command("list").splitlines()
    assert max(map(cell_len, lines)) <= 80 and lines[1].startswith(f"{run.meta.id}  矩阵")


def test_titles_and_links_leave_nothing_of_their_escape_codes():
    link = "\x1b]8;;file:///a.py\x1b\\a.py\x1b]8;;\x1b\\"
    assert printable(f"\x1b]0;title\x07see {link}\x1b(B\x1b[m") == "see a.py"
