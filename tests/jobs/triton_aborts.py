"""An unmodified Triton script, two of whose six configs abort the process. BLOCK=128 wins."""

import os
import resource

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton
import triton.language as tl

SIZE = 512
TIMES_MS = {16: 4.0, 32: None, 64: 2.0, 128: 1.0, 256: None, 512: 3.0}  # None aborts
launched = []


def before_launch(arguments):
    launched.append(arguments["BLOCK"])
    if TIMES_MS[arguments["BLOCK"]] is None:
        os.abort()


def do_bench(launch, quantiles):
    """The interpreter's own times are noise, and the winner must be known."""
    launch()
    time_ms = TIMES_MS[launched[-1]]
    return [time_ms, time_ms * 0.75, time_ms * 1.25]


@triton.autotune(
    [triton.Config({"BLOCK": block}, pre_hook=before_launch) for block in TIMES_MS],
    key=["size"],
    do_bench=do_bench,
)
@triton.jit
def add(x, y, out, size, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < size
    tl.store(out + places, tl.load(x + places, inside) + tl.load(y + places, inside), inside)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    x, y, out = torch.rand(SIZE), torch.rand(SIZE), torch.zeros(SIZE)
    add[lambda config: (triton.cdiv(SIZE, config["BLOCK"]),)](x, y, out, SIZE)
    assert torch.equal(out, x + y)
    print(f"winner BLOCK={add.best_config.kwargs['BLOCK']}, result correct")
