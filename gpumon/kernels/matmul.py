"""A tiled fp16 matrix product in Triton."""

from typing import Any

import torch
import triton
import triton.language as tl

import gpumon
from gpumon.kernels import tiles
from gpumon.kernels.inputs import INTERPRETED, random_half
from gpumon.kernels.tiles import add_product, store_tile, tile_of_program

SIZES = [(300, 72, 136)] if INTERPRETED else [(1024,) * 3, (4096,) * 3, (8192, 1024, 2048)]


@triton.jit
def matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows, columns = tile_of_program(m, n, BLOCK_M, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    total = add_product(total, a, b, rows, columns, m, n, k, BLOCK_K)
    store_tile(out, total, rows, columns, m, n)


@gpumon.kernel(
    space=tiles.SPACE,
    shapes=[{"m": m, "n": n, "k": k} for m, n, k in SIZES],
    where=tiles.fits_registers,
)
def matmul(config: dict[str, int], shape: dict[str, int], device: str) -> gpumon.Case:
    m, n, k = shape["m"], shape["n"], shape["k"]
    a, b = random_half(m, k, device=device), random_half(k, n, device=device)
    out = torch.empty(m, n, dtype=a.dtype, device=device)
    launch = matmul_kernel[tiles.grid(config, m, n)]

    def run() -> Any:
        launch(a, b, out, m, n, k, **config)
        return out

    return gpumon.Case(run, lambda: a @ b, flops=2 * m * n * k, bytes=2 * (m * k + k * n + m * n))
