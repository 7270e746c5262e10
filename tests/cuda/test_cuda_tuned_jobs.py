"""`gpumon run --tune` with real compiles, on the stand-in's GPUs."""

import sys
from pathlib import Path

from support import GPU_1, Run, gpumon

from gpumon.protocol.events import Trial

JOB = """
import os, torch, triton, triton.language as tl
from triton import knobs

SCRIPT, ONE = os.getpid(), tl.constexpr(1)

@triton.jit
def plus(values):
    return values + ONE

def slow_or_poison(named):
    os.environ["STANDIN_KERNEL_US"] = str({64: 400, 128: 200, 512: 100}.get(named["BLOCK"], 0))
    if named["BLOCK"] == 256:
        os.environ["STANDIN_CUDA_ERROR"] = "700"

@triton.autotune([triton.Config({"BLOCK": b}, pre_hook=slow_or_poison) for b in (256, 64, 128)], [])
@triton.jit
def bump(x, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, plus(tl.load(x + at)))

torch.cuda.set_device(1)
knobs.compilation.listener = lambda cache_hit, **_: print("compiled before:", cache_hit)
bump[lambda meta: (1024 // meta["BLOCK"],)](torch.ones(1025, device="cuda")[1:])
torch.cuda.synchronize()
print(bump.best_config.kwargs)

@triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], [], do_bench=lambda *_, **k: 1)
@triton.jit
def huge(x):
    tl.store(x, 1)

filler = torch.empty(5 << 30, dtype=torch.int8, device="cuda")
knobs.compilation.listener = None
huge[(1,)](torch.empty(1 << 30, dtype=torch.int8, device="cuda"))
"""


def test_a_poisoned_context_costs_a_row_and_the_script_finds_the_winner_compiled(cuda, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(Path("cache").absolute()))
    Path("job.py").write_text(JOB)
    options = ["--tune", "--kernel", "bump", "--space", "BLOCK=512", "--workers", 1]
    done = gpumon("run", *options, "--out", "run", "--", sys.executable, "job.py", timeout=600)
    assert done.stdout == "compiled before: True\n{'BLOCK': 512}\n"
    run = Run("run")
    tried = [
        (each.candidate.config.get("BLOCK"), each.outcome.status) for each in run.events(Trial)
    ]
    assert tried == [(256, "failed"), *((block, "ok") for block in (64, 128, 512, None, None))]
    assert "huge is tuned in place, since its tensors take 1,024 MiB" in done.stderr
    winner, _ = run.state.trials.winners()
    assert winner.retimed and winner.trial.gpu == GPU_1 and 1.5 < winner.speedup < 2.5
    assert {gpu for gpu, *_ in cuda.claims()} == {1}
