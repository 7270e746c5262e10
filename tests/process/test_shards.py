"""Shards that are run by hand, ranks under torchrun's variables, and a run on another host."""

import json
import os
import subprocess
import sys

import msgspec
import pytest
from support import GPUMON, Run, gpumon, grid_spec, is_running, wait_for

from gpumon.errors import InputError
from gpumon.protocol.commands import Pause
from gpumon.runlog import heartbeat
from gpumon.runlog.listing import listed_runs
from gpumon.sources.opening import open_source, open_sources


def together(commands):
    started = [
        subprocess.Popen(
            [*GPUMON, *map(str, words)], env=os.environ | variables, stderr=subprocess.PIPE
        )
        for words, variables in commands
    ]
    return [(each.communicate(timeout=200)[1].decode(), each.returncode)[::-1] for each in started]


def test_shards_given_one_folder_at_once_read_as_one_run(tmp_path):
    spec, out = grid_spec(tmp_path, 40), tmp_path / "sweep"
    sweep = ("tune", spec, "--device", "cpu", "--workers", 1, "--trials", 2, "--out", out)
    endings = together(((*sweep, "--shard", f"{n}/3"), {}) for n in range(3))
    assert [code for code, _ in endings] == [0, 0, 0], endings
    assert sum("This shard has no candidates." in said for _, said in endings) == 1
    assert [(each.state, each.done, each.candidates) for each in listed_runs()] == [
        ("finished", 2, 2)
    ]
    report = json.loads(gpumon("report", out, "--json").stdout)
    assert (report["run"]["state"], report["trials"]) == ("finished", {"total": 2, "ok": 2})
    assert [each["shard"] for each in report["shards"]] == [0, 1, 2] and len(report["best"]) == 1
    assert open_sources([str(out / f"shard-{n}") for n in (2, 0, 1, 0)]).snapshot().done == 2
    assert "same spec, N" in gpumon(*sweep, "--shard", "0/4", expect=2).stderr
    assert "gpumon resume" in gpumon(*sweep, "--shard", "0/3", expect=2).stderr


def test_a_shard_that_is_requeued_to_another_model_keeps_its_winners_apart(tmp_path):
    setup = "KEPT.append(i)\nif len(KEPT) > 2 and os.environ['SLURM_X'] == 'Old': wait_at('never')"
    spec, out = grid_spec(tmp_path, 10, setup), tmp_path / "sweep"
    spec.write_text(
        spec.read_text()
        + "from gpumon.worker.devices import Cpu\nCpu.name = lambda _: os.environ['SLURM_X']\n"
    )
    sweep = ("tune", spec, "--device", "cpu", "--workers", 1, "--shard", "1/2", "--out", out)
    gpumon(*sweep, "--detach", env=os.environ | {"SLURM_X": "Old"})
    shard = Run(out / "shard-1")
    shard.until(lambda state: state.done == 2)
    shard.backend.terminate()
    assert shard.finish().state == "interrupted"
    gpumon(*sweep, env=os.environ | {"SLURM_X": "New", "SLURM_RESTART_COUNT": "1"})
    state = open_source(str(out)).snapshot()
    assert [(group.device, group.ok) for group in state.trials.groups.values()] == [
        ("New", 3),
        ("Old", 2),
    ]
    assert [winner.retimed for winner in state.trials.winners()] == [True, False]
    assert (state.state, [part.state for part in state.parts]) == (
        "finished",
        ["absent", "finished"],
    )


def test_ranks_stay_apart_and_one_that_is_started_again_gets_a_new_folder(tmp_path):
    def rank(number, code, **more):
        job = (sys.executable, "-c", f"raise SystemExit({code})")
        variables = {"RANK": str(number), "WORLD_SIZE": "2", **more}
        return ("run", "--out", tmp_path / "job", "--", *job), variables

    assert [code for code, _ in together([rank(0, 0), rank(1, 3)])] == [0, 3]
    state = open_source("job").snapshot()
    assert (state.state, state.exit_code) == ("failed", 3)
    assert together([rank(1, 0, TORCHELASTIC_RESTART_COUNT="1")])[0][0] == 0
    state = open_source("job").snapshot()
    assert (state.state, state.exit_code) == ("finished", 0)
    assert [part.label for part in state.parts] == ["rank 0", "rank 1", "rank 1 (2)"]


def test_a_backend_on_another_host_is_live_takes_commands_and_yields_when_replaced(
    tmp_path, start, monkeypatch
):
    run = start(grid_spec(tmp_path, 4, "wait_at('never')"), "--device", "cpu", "--workers", 1)
    backend = run.backend
    (run.path / "lock").unlink()  # as where each node has its own locks
    monkeypatch.setattr(heartbeat, "_machine", lambda: "login")
    source = open_source(str(run.path))
    assert source.snapshot().state == "running"
    assert source.send(Pause()).startswith("Paused")
    with pytest.raises(InputError, match="still going on"):
        run.folder.lock()

    usurper = msgspec.structs.replace(heartbeat.read(run.path), token="another")
    wait_for(
        lambda: (
            (run.path / "heartbeat").write_bytes(msgspec.json.encode(usurper))
            and not is_running(backend)
        )
    )
    assert "taken this run over" in run.folder.backend_log.read_text()
