"""Softmax over the rows of an fp16 matrix, in Triton. A row is read in blocks, twice."""

from typing import Any

import torch
import triton
import triton.language as tl

import gpumon
from gpumon.kernels.inputs import INTERPRETED, launch_options, random_half

SIZES = [(9, 1100)] if INTERPRETED else [(8192, 1024), (4096, 4096), (1024, 32768)]


@triton.jit
def softmax_kernel(x: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0) * width
    peaks = tl.full((BLOCK,), -1e30, dtype=tl.float32)  # finite, so that no lane computes inf - inf
    sums = tl.zeros((BLOCK,), dtype=tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + columns, mask=columns < width, other=float("-inf"))
        higher = tl.maximum(peaks, values.to(tl.float32))
        sums = sums * tl.exp(peaks - higher) + tl.exp(values.to(tl.float32) - higher)
        peaks = higher
    peak = tl.max(peaks, axis=0)
    total = tl.sum(sums * tl.exp(peaks - peak), axis=0)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + columns, mask=columns < width, other=0.0)
        shares = tl.exp(values.to(tl.float32) - peak) / total
        tl.store(out + row + columns, shares.to(tl.float16), mask=columns < width)


@gpumon.kernel(
    space={"BLOCK": [256, 512, 1024, 2048, 4096, 8192], **launch_options([2, 4, 8, 16], [1, 3])},
    shapes=[{"rows": rows, "width": width} for rows, width in SIZES],
    where=lambda config, shape: config["BLOCK"] < 2 * shape["width"],
)
def softmax(config: dict[str, int], shape: dict[str, int], device: str) -> gpumon.Case:
    rows, width = shape["rows"], shape["width"]
    x = random_half(rows, width, device=device)
    out = torch.empty_like(x)

    def run() -> Any:
        softmax_kernel[(rows,)](x, out, width, **config)
        return out

    return gpumon.Case(run, lambda: torch.softmax(x, dim=1), bytes=4 * rows * width)
