"""The GPU code path, on the stand-in CUDA and Triton drivers. No time here is a real one."""

import json

from support import gpumon, write_spec

TRITON_SPEC = """
import torch, triton, triton.language as tl

@triton.jit
def square(a, out, BLOCK: tl.constexpr, DEPTH: tl.constexpr):
    rows, inner = tl.arange(0, BLOCK), tl.arange(0, DEPTH)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for step in range(8):
        left = tl.load(a + step * DEPTH + rows[:, None] * 4096 + inner[None, :])
        right = tl.load(a + step * DEPTH * 4096 + inner[:, None] * 4096 + rows[None, :])
        total = tl.dot(left, right, total)
    tl.store(out + rows[:, None] * BLOCK + rows[None, :], total)

@gpumon.kernel(space=[
    triton.Config({"BLOCK": 32, "DEPTH": 32}, num_stages=2),
    triton.Config({"BLOCK": 64, "DEPTH": 256}, num_stages=5),
])
def k(config, shape, device):
    a, out = torch.empty(16, dtype=torch.half, device=device), torch.empty(16, device=device)
    return lambda: square[(1,)](a, out, **config)
"""


def entries(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def test_with_a_gpu_the_default_is_the_triton_matmul(tune, cuda):
    # The stand-in's launches compute nothing, so the check must catch every candidate.
    state = tune("--trials", 1, "--device", "cuda:1", "--workers", 1, expect=1).state
    assert (state.plan.name, state.plan.device) == ("matmul", "cuda")
    (trial,) = state.trials
    assert (trial.outcome.status, trial.gpu) == ("wrong", "GPU-standin-1")
    assert trial.outcome.resources.registers > 0
    assert {entry["gpu"] for entry in entries(cuda)} == {1}


def test_a_launch_is_timed_between_events_after_a_flush(tmp_path, tune, cuda, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    run = tune(write_spec(tmp_path, TRITON_SPEC), "--workers", 1)
    fits, too_big = (run.outcomes("BLOCK")[block] for block in (32, 64))
    assert (fits.status, too_big.status) == ("ok", "out_of_resources")
    assert "shared memory" in too_big.error
    assert fits.compile_ms > 0
    assert {trial.gpu for trial in run.state.trials} == {"GPU-standin-1"}
    steps = " ".join(entry["what"] for entry in entries(cuda))
    assert steps.count("flush event launch event") * 2 == steps.count("event") >= 2 * fits.repeats
    assert "num_warps=4, num_stages=2" in gpumon("report", run.path, "--triton").stdout


def test_nothing_else_touches_a_gpu_while_a_candidate_is_timed(tmp_path, tune, cuda):
    body = """
    import torch
    torch.zeros(1, device="cuda")

    @gpumon.kernel(space={"i": range(40)})
    def k(config, shape, device):
        for _ in range(5):
            torch.zeros(1, device=device)
            time.sleep(0.01)
        return lambda: time.sleep(0.005)
    """
    run = tune(write_spec(tmp_path, body), "--workers", 4, "--max-tasks", 15)
    run.assert_each_once(40)
    assert {(trial.worker % 2, trial.gpu) for trial in run.state.trials} == {
        (1, "GPU-standin-0"),
        (0, "GPU-standin-1"),
    }
    for gpu in (0, 1):
        uses = sorted((each for each in entries(cuda) if each["gpu"] == gpu), key=lambda e: e["at"])
        flushes = [index for index, use in enumerate(uses) if use["what"] == "flush"]
        assert len(flushes) > 20
        for index in flushes:
            assert [(use["what"], use["pid"]) for use in uses[index + 1 : index + 3]] == [
                ("event", uses[index]["pid"])
            ] * 2


def test_a_compile_leaves_the_gpu_to_others(tmp_path, tune, cuda):
    # The first candidate's compile cannot end until the second has been timed on the same GPU.
    body = TRITON_SPEC.partition("@gpumon.kernel")[0] + (
        "@gpumon.kernel(space={'i': range(2)})\n"
        "def k(config, shape, device):\n"
        "    if config['i'] == 0:\n"
        "        triton.knobs.compilation.listener = lambda **_: wait_at('gate')\n"
        "        a = torch.empty(16, dtype=torch.half, device=device)\n"
        "        return lambda: square[(1,)](a, a.float(), 32, 32)\n"
        "    calls = iter(range(10**9))\n"
        "    return lambda: next(calls) > 3 and (HERE / 'gate').touch()\n"
    )
    run = tune(write_spec(tmp_path, body), "--device", "cuda:0", "--workers", 2, "--timeout", 60)
    run.assert_each_once(2)


def test_a_poisoned_context_costs_only_its_candidate(tmp_path, tune, cuda):
    body = """
    import sitecustomize, torch

    @gpumon.kernel(space={"i": range(3)})
    def k(config, shape, device):
        def run():  # a GPU reports the fault only at the next synchronisation
            sitecustomize.state.poisoned |= config["i"] == 1
        return run
    """
    run = tune(write_spec(tmp_path, body), "--device", "cuda:0", "--workers", 1)
    first, bad, last = run.state.trials
    assert [each.outcome.status for each in (first, bad, last)] == ["ok", "failed", "ok"]
    assert "illegal memory access" in bad.outcome.error
    assert first.pid == bad.pid != last.pid
    assert run.notices("restart")[0].reason == "its GPU context was poisoned"


def test_another_gpu_model_is_named_on_resume(tmp_path, start, cuda, monkeypatch):
    body = "import torch\n@gpumon.kernel({'i': [0]})\ndef k(*_): wait_at('gate')"
    run = start(write_spec(tmp_path, body), "--device", "cuda:0", "--workers", 1)
    run.until(lambda state: state.plan)
    run.ctl("stop")
    monkeypatch.setenv("STANDIN_CUDA", "Newer")
    assert "the device was Stand-in and is now Newer" in gpumon("resume", run.path, expect=2).stderr
    refusal = gpumon("tune", "spec.py", "--device", "cuda:3", expect=2).stderr
    assert "There is no cuda:3" in refusal
