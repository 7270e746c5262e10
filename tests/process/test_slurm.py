"""Sweeps and ranks under a real Slurm."""

import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import cluster
import pytest
from support import GIB, GPUMON, Run, gpumon, grid_spec, wait_for

from gpumon.launch import resuming
from gpumon.protocol.commands import RestartWorkers, SetLimits, Stop
from gpumon.protocol.events import StateChanged
from gpumon.runlog import slurm_queue
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.listing import listed_runs
from gpumon.sources.opening import open_source

TWO_THEN_WAIT = """
KEPT.append(i)
if len(KEPT) > 2:
    wait_at("go")
"""


@pytest.fixture(scope="module")
def servers():
    if missing := cluster.missing():
        pytest.skip(f"Slurm is not installed: there is no {', '.join(missing)}")
    with cluster.running() as running:
        yield running


@pytest.fixture
def slurm(servers, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", servers.variables["SLURM_CONF"])
    monkeypatch.setattr(slurm_queue, "_ASK_EVERY_S", 0.2)
    return servers


def submit(spec, count, out, *more, **options):
    sweep = ("tune", spec, "--device", "cpu", "--workers", 1, "--slurm", count, "--out", out)
    return gpumon(*sweep, *more, **options)


def until(source, condition):
    return wait_for(lambda: condition(state := source.snapshot()) and state, 120)


def states(state):
    return [part.state for part in state.parts]


def tried(source):
    rows = [row for table in source.trial_tables() for row in table.to_pylist()]
    assert {row["status"] for row in rows} == {"ok"}
    return sorted(json.loads(row["config"])["i"] for row in rows)


def test_shards_are_controlled_requeued_and_preempted_and_lose_nothing(slurm, tmp_path):
    out, comment = tmp_path / "100% a; b", "$(touch injected); x"
    spec = grid_spec(tmp_path, 21, TWO_THEN_WAIT)
    run_id = submit(spec, 3, out, "--detach", "--sbatch", f"--comment '{comment}'").stdout.strip()
    job = slurm_queue.read_submission(out).arrays[0].id
    assert slurm("squeue", "-h", "-j", f"{job}_2", "-o", "%k") == comment
    source = open_source(run_id)
    state = until(source, lambda state: state.done == 4)
    assert states(state) == ["running", "running", "queued"]
    assert (state.plan.total, state.plan.exact) == (21, False)
    assert [(each.id, each.state) for each in listed_runs()] == [(run_id, "running")]

    # A backend on another node has no socket here.
    Path(RunFolder.open(out / "shard-0").status().socket).unlink()
    answer = source.send(SetLimits(max_rss_bytes=3 * GIB))
    assert answer == "2 shards: Set max RSS 3 GiB. 1 in the queue: will start with that."
    assert source.send(RestartWorkers(now=True)).startswith("2 shards: Restarting every worker")
    until(source, lambda state: state.done == 8)

    slurm("scontrol", "requeue", f"{job}_0")
    until(source, lambda state: states(state) == ["queued", "running", "running"])
    assert Run(out / "shard-0").events(StateChanged)[-1].state == "interrupted"
    node = slurm("squeue", "-h", "-j", f"{job}_1", "-o", "%N")
    slurm("sbatch", "-p", "urgent", "-w", node, "-o", "/dev/null", "--wrap", "true")
    slurm.hurry(f"{job}_1")
    slurm.hurry(f"{job}_0")
    assert "since it was pre-empted" in (out / "slurm-1.log").read_text()

    (tmp_path / "go").touch()
    state = until(source, lambda state: not state.is_live)
    assert (state.state, [part.starts for part in state.parts]) == ("finished", [2, 2, 1])
    assert tried(source) == tried(open_source(run_id)) == list(range(21))
    assert {Run(out / f"shard-{n}").state.limits.max_rss_bytes for n in range(3)} == {3 * GIB}
    assert [winner.retimed for winner in state.trials.winners()] == [True]
    assert not list(tmp_path.rglob("injected"))


def test_stopping_failing_resuming_and_ranks(slurm, tmp_path):
    out, spec = tmp_path / "run", grid_spec(tmp_path, 9, TWO_THEN_WAIT)
    refused = submit(spec, 3, out, "--sbatch=--partition=nowhere", expect=2)
    assert "invalid partition" in refused.stderr.lower() and not out.exists()

    submit(spec, 3, out, "--detach")
    source = open_source(str(out))
    until(source, lambda state: state.done == 4)
    shutil.copytree(out, tmp_path / "copy")
    copy = open_source("copy").snapshot()
    assert copy.state == "interrupted"
    assert any("moved or copied" in (part.reason or "") for part in copy.parts)
    assert source.send(Stop()) == "2 shards: Stopped. 1 in the queue: cancelled."
    assert states(source.snapshot()) == ["stopped"] * 3
    wait_for(lambda: not slurm("squeue", "-h"))

    (tmp_path / "go").touch()
    (out / "shard-2").write_text("in the way")
    resuming.resume(RunFolder.open(out))
    state = until(source, lambda state: not state.is_live)
    assert (state.state, states(state)) == ("failed", ["finished", "finished", "failed"])
    wait_for(lambda: not slurm("squeue", "-h"))
    (out / "shard-2").unlink()
    part = until(source, lambda state: "slurm-2.log" in state.parts[2].reason).parts[2]
    assert part.state == "failed" and "already exists" in (out / "slurm-2.log").read_text()
    assert "9 / 9 candidates: 9 ok" in gpumon("resume", out).stdout
    assert slurm_queue.read_submission(out).arrays[-1].shards == [2]
    assert tried(open_source(str(out))) == list(range(9))

    job = [sys.executable, "-c", "import os; print('rank', os.environ['SLURM_PROCID'])"]
    printed = slurm("srun", "-N2", "-n2", *GPUMON, "run", "--out", tmp_path / "ranks", "--", *job)
    assert sorted(printed.splitlines()) == ["rank 0", "rank 1"]
    state = open_source("ranks").snapshot()
    assert (state.state, state.exit_code) == ("finished", 0)
    assert sorted((who[:6], each.text) for who, each in state.log.outputs) == [
        ("rank 0", "rank 0\n"),
        ("rank 1", "rank 1\n"),
    ]


@pytest.mark.parametrize("name", ["TERM", "USR1"])
def test_a_shard_that_is_warned_of_its_time_limit_is_requeued(slurm, tmp_path, name):
    out, spec = tmp_path / "run", grid_spec(tmp_path, 6, TWO_THEN_WAIT)
    submit(spec, 2, out, "--detach", "--sbatch", f"--signal=B:{name}@60")
    job, source = slurm_queue.read_submission(out).arrays[0].id, open_source(str(out))
    until(source, lambda state: state.done == 4)
    slurm("scancel", "--batch", f"--signal={name}", f"{job}_0")
    wait_for(lambda: "since its time is nearly up" in (out / "slurm-0.log").read_text())
    (tmp_path / "go").touch()
    slurm.hurry(f"{job}_0")
    state = until(source, lambda state: state.state == "finished")
    assert [part.starts for part in state.parts] == [2, 1]
    assert tried(source) == list(range(6))
    assert not [each for each in state.log.notices if each.kind == "died"]


def test_a_shell_under_srun_is_no_rank_but_the_tasks_that_it_starts_are(slurm, tmp_path):
    wrapped = f"{' '.join(GPUMON)} run --out"
    script = f"{wrapped} alone -- true; srun --overlap -n2 {wrapped} ranks -- true"
    ours, theirs = pty.openpty()
    command = ["srun", "-N2", "-n2", "--pty", "sh", "-c", f"[ $SLURM_PROCID = 1 ] || ({script})"]
    subprocess.run(command, stdin=theirs, stdout=theirs, check=True)
    os.close(theirs), os.close(ours)
    assert not open_source("alone").snapshot().parts
    assert states(open_source("ranks").snapshot()) == ["finished"] * 2
