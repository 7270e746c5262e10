"""For a machine with a real GPU: `pytest -m gpu`. These need no Qt and no display."""

import json
import subprocess
import sys

import pytest
from support import MIB, reached, write_spec

from gpumon.kernels import TRITON

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", autouse=True)
def gpus():
    """Asked in another process, so that the tests hold no context of their own."""
    code = "import torch; print([torch.cuda.device_count(), int(bool(torch.version.hip))])"
    asked = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    count, amd = json.loads(asked.stdout) if asked.returncode == 0 else (0, 0)
    if not count:
        pytest.skip("PyTorch sees no GPU")
    return {"count": count, "amd": amd}


@pytest.mark.parametrize("name", TRITON)
def test_each_built_in_is_right_and_timed(tune, name):
    run = tune(name, "--trials", 9, "--device", "cuda:0")
    assert run.state.statuses.keys() <= {"ok", "out_of_resources"}
    assert run.report()["best"]
    for best in run.report()["best"]:
        assert best["checked"]
        assert best["retimed"]
        assert best["gb_per_s"] > 0


def test_times_agree_with_triton_s_own_benchmark(tmp_path, tune):
    body = """
    import torch, triton.testing

    @gpumon.kernel(space={"n": [4096]})
    def k(config, shape, device):
        a = torch.randn(config["n"], config["n"], dtype=torch.half, device=device)
        note("triton", triton.testing.do_bench(lambda: a @ a, return_mode="median"))
        return lambda: a @ a
    """
    (best,) = tune(write_spec(tmp_path, body), "--device", "cuda:0", "--workers", 1).report()[
        "best"
    ]
    assert best["time_ms"] == pytest.approx(
        float((tmp_path / "triton").read_text().split()[-1]), rel=0.3
    )


def test_an_illegal_access_costs_only_its_candidate(tmp_path, tune):
    body = """
    import torch, triton, triton.language as tl

    @triton.jit
    def poke(out, offset):
        tl.store(out + offset, 1.0)

    @gpumon.kernel(space={"offset": [0, 1 << 42, 2]})
    def k(config, shape, device):
        out = torch.zeros(4, device=device)
        return lambda: poke[(1,)](out, config["offset"])
    """
    outcomes = tune(write_spec(tmp_path, body), "--device", "cuda:0", "--workers", 1).outcomes(
        "offset"
    )
    assert (outcomes[0].status, outcomes[2].status) == ("ok", "ok")
    assert outcomes[1 << 42].status in ("failed", "crashed")


def test_a_kernel_that_writes_nothing_does_not_inherit_a_right_answer(tmp_path, tune):
    body = """
    import torch

    @gpumon.kernel(space={"writes": [True, False]})
    def k(config, shape, device):
        x = torch.arange(1.0, 4097.0, device=device)
        run = lambda: x * 2 if config["writes"] else torch.empty_like(x)
        return gpumon.Case(run, lambda: x * 2)
    """
    outcomes = tune(write_spec(tmp_path, body), "--device", "cuda:0", "--workers", 1).outcomes(
        "writes"
    )
    assert (outcomes[True].status, outcomes[False].status) == ("ok", "wrong")


def test_gpu_memory_rises_with_a_leak_and_falls_at_a_restart(tmp_path, start):
    body = """
    import torch

    @gpumon.kernel(space={"i": range(2)})
    def k(config, shape, device):
        if config["i"] == 0:
            KEPT.append(torch.ones(2 << 30, dtype=torch.int8, device=device))
            wait_at("gate")
        return work
    """
    run = start(write_spec(tmp_path, body), "--device", "cuda:0", "--workers", 1)
    reached(tmp_path, "gate")
    uuid = run.state.workers[1].gpu
    state = run.until(
        lambda s: uuid in s.gpu_memory and (s.gpu_memory[uuid].last or 0) > 2048 * MIB
    )
    high = state.gpu_memory[uuid].last
    state = run.until(
        lambda s: (s.allocators().get(uuid, {}).get("allocated_bytes") or 0) > 2048 * MIB
    )
    assert state.allocators()[uuid]["reserved_bytes"] <= state.gpus[uuid].total_bytes
    assert state.gpus[uuid].visible is not False and state.gpu_figures[uuid]["gpu_power_w"] > 0
    run.ctl("pause")
    run.ctl("restart-workers", "--now")
    run.until(lambda state: state.gpu_memory[uuid].last < high - 1500 * MIB)


def test_workers_are_spread_over_every_gpu(tmp_path, tune, gpus):
    body = """
    import torch

    @gpumon.kernel(space={"i": range(%d)})
    def k(config, shape, device):
        assert torch.cuda.device_count() == 1
        x = torch.ones(1 << 20, device=device)
        time.sleep(0.2)
        return lambda: x + 1
    """
    state = tune(write_spec(tmp_path, body % (60 * gpus["count"]))).state
    assert state.statuses.keys() == {"ok"}
    assert len({trial.gpu for trial in state.trials}) == gpus["count"]


def test_a_trial_s_peak_and_the_gpu_cap(tmp_path, tune):
    body = """
    import torch

    @gpumon.kernel(space={"i": range(4)})
    def k(config, shape, device):
        KEPT.append(torch.ones(1 << 30, dtype=torch.int8, device=device))
        time.sleep(1.5)
        return work
    """
    options = ("--device", "cuda:0", "--workers", 1, "--max-gpu-memory", "3G")
    run = tune(write_spec(tmp_path, body), *options)
    run.assert_each_once(4)
    assert {trial.outcome.footprint.gpu_left_bytes for trial in run.state.trials} == {1024 * MIB}
    assert "GPU cap" in run.notices("restart")[0].reason
