"""Layer normalisation of an fp16 matrix, with weight and bias, in Triton."""

from typing import Any

import torch
import triton
import triton.language as tl

import gpumon
from gpumon.kernels.inputs import INTERPRETED, launch_options, random_half

SIZES = [(9, 1100)] if INTERPRETED else [(8192, 768), (4096, 4096), (2048, 12288)]
EPSILON = 1e-5


@triton.jit
def layernorm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * width
    origin = tl.load(x + row).to(tl.float32)  # sums taken about a real value do not cancel
    sums = tl.zeros((BLOCK,), dtype=tl.float32)
    squares = tl.zeros((BLOCK,), dtype=tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + columns, mask=columns < width, other=0.0).to(tl.float32)
        offsets = tl.where(columns < width, values - origin, 0.0)
        sums += offsets
        squares += offsets * offsets
    shift = tl.sum(sums, axis=0) / width
    scale = 1.0 / tl.sqrt(tl.sum(squares, axis=0) / width - shift * shift + epsilon)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        values = tl.load(x + row + columns, mask=inside, other=0.0).to(tl.float32)
        result = (values - origin - shift) * scale * tl.load(weight + columns, mask=inside)
        result += tl.load(bias + columns, mask=inside)
        tl.store(out + row + columns, result.to(tl.float16), mask=inside)


@gpumon.kernel(
    space={"BLOCK": [128, 256, 512, 1024, 2048, 4096], **launch_options([1, 2, 4, 8], [1, 3])},
    shapes=[{"rows": rows, "width": width} for rows, width in SIZES],
    where=lambda config, shape: config["BLOCK"] < 2 * shape["width"],
)
def layernorm(config: dict[str, int], shape: dict[str, int], device: str) -> gpumon.Case:
    rows, width = shape["rows"], shape["width"]
    x = random_half(rows, width, device=device)
    weight, bias = random_half(2, width, device=device)
    out = torch.empty_like(x)

    def run() -> Any:
        layernorm_kernel[(rows,)](x, weight, bias, out, width, EPSILON, **config)
        return out

    def reference() -> Any:
        return torch.nn.functional.layer_norm(x, (width,), weight, bias, EPSILON)

    return gpumon.Case(run, reference, bytes=4 * rows * width + 4 * width)
