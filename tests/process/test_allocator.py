"""PyTorch's allocator and the GPU cap, with the stand-in CUDA and the stand-in driver."""

import json
from pathlib import Path

import pytest
from support import GIB, MIB, gpumon, reached, write_spec

from gpumon import metrics

FLUSH = 256 * MIB
CARDS = ("gpu 0 uuid=GPU-standin-0 used=8G", "gpu 1 uuid=GPU-standin-1")
ONE = ("--device", "cuda:0", "--workers", 1)


def spec(folder, count, setup):
    body = f"""
    import torch
    from sitecustomize import hold
    GIB = 1 << 30

    @gpumon.kernel(space={{"i": range({count})}})
    def k(config, shape, device):
        i = config["i"]
        {setup}
        return work
    """
    return write_spec(folder, body)


def test_the_allocator_is_reported_while_a_candidate_runs(tmp_path, start, cuda, drivers):
    drivers(*CARDS)
    setup = "hold(allocated=GIB, waiting=2 * GIB, split=GIB, retries=3, ooms=1); wait_at('gate')"
    run = start(spec(tmp_path, 1, setup), *ONE)
    state = run.until(lambda state: ("fragmentation", "GPU 0") in state.findings)
    expected = {
        "allocated_bytes": FLUSH + GIB,
        "active_bytes": FLUSH + 3 * GIB,
        "reserved_bytes": FLUSH + 4 * GIB,
        "inactive_split_bytes": GIB,
        "alloc_retries": 3,
        "alloc_ooms": 1,
    }
    assert state.workers[1].allocators == {"GPU-standin-0": expected}
    assert state.bands["Worker 1"][metrics.ACTIVE].last == FLUSH + 3 * GIB
    assert run.report()["gpus"][0]["allocator_peaks"] == expected
    # The driver lists no process, though one plainly has memory there.
    run.until(lambda state: state.gpu_figures["GPU-standin-0"][metrics.GPU_JOB] is None)
    gpumon("export", run.path, "--table", "samples", "-o", "samples.jsonl")
    rows = [json.loads(line) for line in Path("samples.jsonl").read_text().splitlines()]
    pid = state.workers[1].pid
    assert {(r["source"], r["gpu"]) for r in rows if r["metric"] == "active_bytes"} == {
        (f"worker:{pid}", "GPU-standin-0")
    }


def test_a_trial_s_peak_is_exact_or_says_that_it_is_not(tmp_path, tune, cuda, drivers):
    drivers(*CARDS, "gpu 2 throttle=4")
    setup = "hold(allocated=[4, 3, 6][i] * GIB); hold(allocated=[1, 2, 2][i] * GIB)"
    run = tune(spec(tmp_path, 3, setup), *ONE)
    footprints = [outcome.footprint for outcome in run.outcomes("i").values()]
    assert [(f.gpu_left_bytes, f.gpu_peak_bytes, f.gpu_peak_exact) for f in footprints] == [
        (GIB, 4 * GIB, True),
        (GIB, GIB, False),
        (0, 4 * GIB, True),
    ]
    assert "reset peaks" not in cuda.read_text()
    assert not run.state.findings, "another GPU's throttling is not this job's"


def test_a_worker_that_uses_no_gpu_does_not_initialise_cuda(tmp_path, tune, cuda):
    run = tune(spec(tmp_path, 1, "assert not torch.cuda.is_initialized()"), "--device", "cpu")
    assert run.state.statuses == {"ok": 1}
    assert not run.state.bands and run.state.trials[0].outcome.footprint.gpu_peak_bytes is None


def test_with_no_driver_s_figure_the_cap_acts_on_reserved_bytes(tmp_path, tune, cuda):
    setup = "KEPT.append(i); hold(cached=len(KEPT) * GIB)"
    run = tune(spec(tmp_path, 3, setup), *ONE, "--max-gpu-memory", "12.5%")
    run.assert_each_once(3)
    first, second, third = (trial.pid for trial in run.state.trials)
    assert first == second != third
    assert run.notices("restart")[0].reason == "over the 2 GiB GPU cap"


def test_the_cap_acts_on_the_driver_s_figure(tmp_path, start, drivers):
    drivers("gpu 0")
    body = "@gpumon.kernel(space={'i': [0]})\ndef k(config, shape, device):\n    wait_at('gate')"
    run = start(write_spec(tmp_path, f"{body}\n    return work"), "--workers", 1)
    run.ctl("set", "--max-gpu-memory", "2G")
    drivers("gpu 0", f"proc 0 pid={reached(tmp_path, 'gate')} mem=3G")
    run.until(lambda _: run.notices("kill"))
    assert run.notices("kill")[0].reason == "reached 3 GiB, far over the 2 GiB GPU cap"
    (tmp_path / "gate").touch()
    run.finish()
    run.assert_each_once(1)


def test_trials_timed_under_throttling_are_flagged(tmp_path, start, cuda, drivers):
    drivers(*CARDS)
    run = start(spec(tmp_path, 2, "i and wait_at('gate')"), *ONE)
    reached(tmp_path, "gate")
    drivers(f"{CARDS[0]} throttle=32", CARDS[1])
    run.until(lambda state: ("throttled", "GPU 0") in state.findings)
    (tmp_path / "gate").touch()
    assert [trial.throttled for trial in run.finish().trials] == [None, "heat"]


@pytest.mark.parametrize("size", ["200%", "0%", "lots", "12"])
def test_a_bad_gpu_cap_is_refused(size):
    assert "--max-gpu-memory" in gpumon("tune", "--max-gpu-memory", size, expect=2).stderr
