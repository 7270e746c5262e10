"""For a machine with a real GPU: `pytest -m gpu`. These need no Qt and no display."""

import json
import subprocess
import sys

import pytest
from support import MIB, gpu_spec, gpumon, write_spec

from gpumon.kernels import TRITON

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", autouse=True)
def gpus():
    """Asked in another process, so that the tests hold no context of their own."""
    code = (
        "import torch; names = [*map(torch.cuda.get_device_name, range(torch.cuda.device_count()))]"
        "; print(names.count(names[0]))"
    )
    asked = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    if asked.returncode:
        pytest.skip("PyTorch sees no GPU")
    return {"count": int(asked.stdout)}


@pytest.mark.parametrize("name", TRITON)
def test_each_built_in_is_right_and_timed(tune, name):
    run = tune(name, "--trials", 9, "--device", "cuda:0")
    assert run.state.trials.statuses.keys() <= {"ok", "out_of_resources"}
    assert run.report()["best"]
    for best in run.report()["best"]:
        assert best["checked"]
        assert best["retimed"]
        assert best["gb_per_s"] > 0


def test_the_doctor_s_checks_hold():
    done = gpumon("doctor", "--gpu", "--json", expect=None)
    checks = json.loads(done.stdout)["checks"]
    assert not [each for each in checks if each["status"] in ("problem", "fatal")]
    assert any(each["name"].endswith(": time") for each in checks)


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


def test_a_leak_is_named_and_fills_no_gpu(tmp_path, tune, gpus):
    setup = """
    KEPT.append(take(torch.cuda.mem_get_info()[1] // 20 >> 20))
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    note("shares", 1 - free_bytes / total_bytes)
    """
    run = tune(gpu_spec(tmp_path, 40 * gpus["count"], setup))
    assert run.state.trials.statuses.keys() == {"ok"} and run.notices("restart")[0].freed_gpu_bytes
    assert max(map(float, (tmp_path / "shares").read_text().split())) < 0.95
    assert any(each["kind"] == "leak" and each["pid"] for each in run.report()["findings"])


def test_candidates_that_fit_only_alone_are_all_timed(tmp_path, tune):
    setup = "big = take(torch.cuda.mem_get_info()[1] * 6 // 10 >> 20)"
    run = tune(gpu_spec(tmp_path, 6, setup, "lambda: big[:8].zero_()"), "--device", "cuda:0")
    assert run.state.trials.statuses == {"ok": 6} and run.report()["best"][0]["retimed"]


def test_work_on_a_stream_of_its_own_is_waited_for(tmp_path, tune):
    setup = """
    a, stream = torch.randn(4096, 4096, device=device), torch.cuda.Stream()
    def run():
        with torch.cuda.stream(stream if i else None):
            return a @ a
    """
    options = ("--device", "cuda:0", "--workers", 1)
    plain, apart = map(
        tune(gpu_spec(tmp_path, 2, setup, "run"), *options).outcomes("i").get, (0, 1)
    )
    assert (plain.timed_by, apart.timed_by) == ("events", "gpu_wait")
    assert apart.time_ms > plain.time_ms / 2


def test_workers_are_spread_over_every_gpu_of_one_model(tmp_path, tune, gpus):
    body = """
    import torch

    @gpumon.kernel(space={"i": range(%d)})
    def k(config, shape, device):
        assert torch.cuda.device_count() == 1
        x = torch.ones(1 << 20, device=device)
        time.sleep(0.2)
        return lambda: x + 1
    """
    state = tune(write_spec(tmp_path, body % (60 * gpus["count"])), "--device", "cuda").state
    assert state.trials.statuses.keys() == {"ok"}
    assert len({trial.gpu for trial in state.trials.latest}) == gpus["count"]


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
    assert {trial.outcome.footprint.gpu_left_bytes for trial in run.state.trials.latest} == {
        1024 * MIB
    }
    assert "GPU cap" in run.notices("restart")[0].reason
