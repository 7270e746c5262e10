"""Real Triton with no GPU: its interpreter, and its compilers for NVIDIA and AMD."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from probe_support import needs_version
from support import gpumon, write_spec

from gpumon.kernels import TRITON

triton = pytest.importorskip("triton")

USER_SPEC = """
import torch, triton, triton.language as tl

@triton.jit
def add(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + 1, mask=at < n)

@gpumon.kernel(space=[{"name": name, "options": {"BLOCK": 64, **more}} for name, more in CASES])
def k(config, shape, device):
    x = torch.randn(200, device=device)
    out = torch.empty_like(x)
    def run():
        add[(4,)](x, out, 200, **config["options"])
        return out
    return gpumon.Case(run, lambda: x + 1)
"""


def user_spec(folder, **cases):
    return write_spec(folder, f"CASES = {list(cases.items())!r}\n{USER_SPEC}")


@pytest.mark.parametrize("name", TRITON)
def test_each_built_in_agrees_with_pytorch_in_the_interpreter(tune, name):
    run = tune(name, "--device", "interpreter", "--trials", 4, "--workers", 1)
    assert {(t.outcome.status, t.outcome.checked, t.timing) for t in run.state.trials.latest} == {
        ("ok", True, "interpreted")
    }
    (best,) = run.report()["best"]
    assert (best["timing"], best["tflops"], best["gb_per_s"]) == ("interpreted", None, None)
    assert "say nothing of GPU speed" in run.stdout
    assert "interpreted" in gpumon("report", run.path, "--triton").stdout


@pytest.mark.parametrize(
    "target", ["cuda:90", pytest.param("hip:gfx942", marks=needs_version("triton", "3.5"))]
)
def test_every_built_in_compiles_for_both_vendors(tmp_path, tune, target):
    body = f"""
    from importlib import import_module
    for name in {list(TRITON)}:
        import_module("gpumon.kernels." + name)
        marked = gpumon.spec.MARKED.pop()
        first = [{{key: values[0] for key, values in marked.space.items()}}]
        globals()[name] = gpumon.kernel(first, marked.shapes[:1])(marked.function)
    """
    run = tune(write_spec(tmp_path, body), "--target", target)
    assert {trial.candidate.kernel for trial in run.state.trials.latest} == set(TRITON)
    for trial in run.state.trials.latest:
        outcome = trial.outcome
        assert (outcome.status, trial.timing, outcome.time_ms) == ("ok", "compile_only", None)
        assert outcome.compile_ms > 0
        assert outcome.resources.registers > 0
        assert outcome.resources.spill_bytes == 0
    assert "Compile only" in run.stdout
    assert run.report()["best"] == []


@needs_version("triton", "3.5")  # 3.4 raises an error where later ones abort
def test_bad_configs_of_a_real_compiler_each_cost_one_row(tmp_path, tune):
    spec = user_spec(
        tmp_path,
        fine={},
        llvm_error={"ptx_version": 70},
        raises={"BLOCK": 48},
        too_many_threads={"num_warps": 64},
        after={"BLOCK": 128},
    )
    outcomes = tune(spec, "--target", "cuda:90", "--workers", 1).outcomes("name")
    assert {name: outcome.status for name, outcome in outcomes.items()} == {
        "fine": "ok",
        "llvm_error": "crashed",
        "raises": "failed",
        "too_many_threads": "out_of_resources",
        "after": "ok",
    }
    assert "LLVM ERROR" in outcomes["llvm_error"].error
    assert "spec.py" in outcomes["llvm_error"].stack
    assert "power of 2" in outcomes["raises"].error.partition("\n")[0]


def test_the_interpreter_catches_a_wrong_kernel(tmp_path, tune):
    spec = user_spec(tmp_path, right={}, covers_too_little={"BLOCK": 32})
    outcomes = tune(spec, "--device", "interpreter", "--workers", 1).outcomes("name")
    assert (outcomes["right"].status, outcomes["covers_too_little"].status) == ("ok", "wrong")


def test_resources_match_cuobjdump_and_what_does_not_fit_is_named(tmp_path, tune, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    body = """
    from gpumon.kernels import matmul as built_in
    CONFIG = dict(BLOCK_M=128, BLOCK_N=256, BLOCK_K=128, num_warps=4, num_stages=4)

    @gpumon.kernel([CONFIG], [dict(m=256, n=256, k=256)])
    def k(config, shape, device):
        return built_in.matmul(config, shape, device)
    """
    run = tune(write_spec(tmp_path, body), "--target", "cuda:80", "--workers", 1, expect=1)
    gpumon("export", run.path, "-o", "trials.jsonl")
    row = json.loads(Path("trials.jsonl").read_text())
    (cubin,) = (tmp_path / "cache").glob("*/matmul*.cubin")
    tool = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
    dumped = subprocess.check_output([tool, "--dump-resource-usage", cubin], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", dumped).groups())
    assert (row["registers"], row["spill_bytes"]) == (registers, stack)
    assert stack > 0
    assert (row["status"], row["timing"]) == ("out_of_resources", "compile_only")
    assert row["shared_bytes"] > 163 << 10
    assert "of shared memory; cuda:80 has 163 KiB" in row["error"]
