"""Sweeps through the real torch.cuda and Triton launcher, on stand-in GPUs. No time is real."""

import itertools
import json
import subprocess
import sys

from support import GPU_0, GPU_1, gpu_spec, gpumon, write_spec

from gpumon.worker.devices import pinned_to

ONE = ("--device", "cuda:0", "--workers", 1)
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


def test_with_gpus_the_default_is_the_triton_matmul_and_it_runs_to_its_winners(tune, cuda):
    run = tune("--trials", 9)
    state, best = run.state, run.report()["best"]
    assert (state.plan.name, state.plan.device, state.trials.statuses) == (
        "matmul",
        "cuda",
        {"ok": 9},
    )
    assert {worker.gpu for worker in state.processes.known.values() if worker.number} >= {
        GPU_0,
        GPU_1,
    }
    assert all(trial.outcome.resources.registers > 0 for trial in state.trials.latest)
    assert len(best) == 3 and not state.findings
    assert {(w["retimed"], w["checked"], w["device_name"], w["contended"]) for w in best} == {
        (True, True, "H100", False)
    }


def test_a_worker_sees_only_its_gpu_and_too_much_shared_memory_is_named(
    tmp_path, tune, cuda, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    run = tune(write_spec(tmp_path, TRITON_SPEC), "--workers", 1)
    fits, too_big = (run.outcomes("BLOCK")[block] for block in (32, 64))
    assert (fits.status, too_big.status) == ("ok", "out_of_resources")
    assert "shared memory" in too_big.error and fits.compile_ms > 0
    assert {trial.gpu for trial in run.state.trials.latest} == {GPU_1}
    assert {gpu for gpu, *_ in cuda.claims()} == {1}
    assert "num_warps=4, num_stages=2" in gpumon("report", run.path, "--triton").stdout


def test_nothing_else_touches_a_gpu_while_a_candidate_is_timed(tmp_path, tune, cuda):
    setup = """
    log = lambda what: note("log", f"{time.monotonic()} {os.getpid()} {i} {what}")
    log("set-up"), time.sleep(0.03), log("set-up")
    calls = iter(range(10**9))
    run = lambda: (log("timed" if next(calls) else "set-up"), time.sleep(0.002))
    """
    run = tune(gpu_spec(tmp_path, 30, setup, "run"), "--device", "cuda:0", "--workers", 2)
    run.assert_each_once(30)
    uses = sorted(
        map(str.split, (tmp_path / "log").read_text().splitlines()), key=lambda u: float(u[0])
    )
    sweep = itertools.takewhile(lambda use, seen=set(): len(seen.add(use[2]) or seen) < 30, uses)
    blocks = [key for key, _ in itertools.groupby(tuple(use[1:]) for use in sweep)]
    timings = [block for block in blocks if block[2] == "timed"]
    assert len(timings) == len(set(timings)) > 20 and len({pid for pid, *_ in timings}) == 2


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
    setup = """
    os.environ["STANDIN_CUDA_ERROR"] = "700" if i == 1 else "0"
    """
    run = tune(gpu_spec(tmp_path, 3, setup), *ONE)
    first, bad, last = run.state.trials.latest
    assert [each.outcome.status for each in (first, bad, last)] == ["ok", "failed", "ok"]
    assert "illegal memory access" in bad.outcome.error
    assert first.pid == bad.pid != last.pid
    assert run.notices("restart")[0].reason == "its GPU context was poisoned"


def test_another_gpu_model_is_named_on_resume(tmp_path, start, cuda):
    run = start(gpu_spec(tmp_path, 1, "wait_at('gate')"), *ONE)
    run.until(lambda state: state.plan)
    run.ctl("stop")
    cuda("gpu 0 name=B200")
    assert "the device was H100 and is now B200" in gpumon("resume", run.path, expect=2).stderr
    refusal = gpumon("tune", "spec.py", "--device", "cuda:3", expect=2).stderr
    assert "There is no cuda:3" in refusal


def test_on_rocm_a_worker_is_pinned_as_pytorch_and_hip_both_read_it(monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "2,5,7")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,0")
    assert set(pinned_to(0, is_amd=True).values()) == {"2"}
    monkeypatch.delenv("HIP_VISIBLE_DEVICES")
    for name, value in pinned_to(1, is_amd=True).items():
        monkeypatch.setenv(name, value)
    code = "import torch; torch.version.hip = '7'; print(torch.cuda._parse_visible_devices())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[1]\n"


def doctor(expect):
    document = json.loads(gpumon("doctor", "--gpu", "--json", expect=expect).stdout)
    return {each["name"]: each for each in document["checks"]}


def test_the_doctor_proves_each_thing_on_a_free_gpu_with_no_qt(cuda, tmp_path, monkeypatch):
    (tmp_path / "PySide6.py").write_text("raise ImportError('no Qt here')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("STANDIN_FAULTY_KERNEL", "poke_out_of_bounds")
    monkeypatch.setenv("STANDIN_KERNEL_US", "3")
    other = cuda.other_program(0)
    found = doctor(expect=0)
    assert {each["status"] for each in found.values()} == {"ok"}
    proofs = ["allocator", "driver, process", "driver, GPU", "recycling", "illegal access", "time"]
    assert {f"H100: {name}" for name in proofs} < found.keys()
    assert {pid for gpu, pid, _ in cuda.claims() if gpu == 0} == {other.pid}


def test_the_doctor_passes_nothing_that_it_did_not_see(cuda):
    cuda("gpu 0 name=H100 total=8G", "fault 0 call=procs error=not_supported")
    found = doctor(expect=1)
    assert found["H100: illegal access"]["detail"] == "a write far out of bounds raised no error"
    assert found["H100: driver, process"]["status"] == "absent"
    cuda()
    assert doctor(expect=1)["GPU"]["detail"] == "PyTorch sees no GPU"
