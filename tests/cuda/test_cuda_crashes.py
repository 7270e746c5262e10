"""A compiler's crash in a worker that holds a stand-in GPU."""

from support import write_spec

SPEC = """
import torch, triton, triton.language as tl

@triton.constexpr_function
def crash():
    __import__("os").abort()

@triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 32)], key=[])
@triton.jit
def fill(out, N: tl.constexpr, BLOCK: tl.constexpr):
    if BLOCK == 32 and N < 3:
        crash()
    tl.store(out + tl.arange(0, BLOCK), N)

@gpumon.kernel(space=fill.configs[1:], shapes=[{"n": n} for n in (1, 2, 3)])
def k(config, shape, device):
    out = torch.empty(32, device=device)
    return lambda: fill[(1,)](out, shape["n"])
"""


def test_a_compile_that_crashed_costs_no_worker_on_the_next_shape(tmp_path, tune, cuda):
    run = tune(write_spec(tmp_path, SPEC), "--device", "cuda:0", "--workers", 1)
    trials = run.state.trials.latest
    by_shape = {each.candidate.shape["n"]: each for each in trials}
    assert [by_shape[n].outcome.status for n in (1, 2, 3)] == ["crashed", "crashed", "ok"]
    assert by_shape[2].pid == by_shape[3].pid and by_shape[2].outcome.signal == "SIGABRT"
