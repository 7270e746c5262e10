"""What `gpumon doctor --gpu` runs. It talks to the doctor through files in the current folder."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
import triton.testing

import gpumon
from gpumon.kernels import softmax

KEPT: list[Any] = []


@triton.jit
def poke(out: tl.tensor, offset: tl.tensor) -> None:
    tl.store(out + offset, 1.0)


@triton.jit
def poke_out_of_bounds(out: tl.tensor) -> None:
    tl.store(out + (1 << 42), 1.0)


@gpumon.kernel(space={"step": ["before", "holding", "after"]})
def allocation(config: dict[str, str], shape: dict[str, int], device: str) -> Callable[[], Any]:
    gate = Path(config["step"])
    if gate.name == "holding" and not gate.exists():
        KEPT.append(torch.ones(1 << 30, dtype=torch.uint8, device=device))
    gate.with_suffix(".reached").touch()
    while not gate.exists():
        time.sleep(0.02)
    out = torch.empty(1, device=device)
    return lambda: out.zero_()


@gpumon.kernel(space={"illegal": [True, False]})
def fault(config: dict[str, bool], shape: dict[str, int], device: str) -> Callable[[], Any]:
    out = torch.zeros(4, device=device)
    if config["illegal"] and not Path("shared").exists():
        return lambda: poke_out_of_bounds[(1,)](out)
    return lambda: poke[(1,)](out, 0)


@gpumon.kernel(space={"BLOCK": [4096], "num_warps": [8]}, shapes=[{"rows": 16384, "width": 4096}])
def built_in(config: dict[str, int], shape: dict[str, int], device: str) -> gpumon.Case:
    case = softmax.softmax(config, shape, device)
    Path("built_in.ms").write_text(str(triton.testing.do_bench(case.run, return_mode="median")))
    return case


@gpumon.kernel(space={"offset": [0]})
def tiny(config: dict[str, int], shape: dict[str, int], device: str) -> Callable[[], Any]:
    out = torch.zeros(4, device=device)

    def run() -> None:
        poke[(1,)](out, config["offset"])

    Path("tiny.ms").write_text(str(triton.testing.do_bench_cudagraph(run, return_mode="median")))
    return run
