"""``A @ B + C @ D`` in one Triton kernel, with no intermediate matrix."""

from typing import Any

import torch
import triton
import triton.language as tl

import gpumon
from gpumon.kernels import tiles
from gpumon.kernels.inputs import INTERPRETED, random_half
from gpumon.kernels.tiles import add_product, store_tile, tile_of_program

SIZES = [(300, 72, 136)] if INTERPRETED else [(2048, 1536, 64), (2048, 2048, 2048)]


@triton.jit
def mm_plus_mm_kernel(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    d: tl.tensor,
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
    total = add_product(total, c, d, rows, columns, m, n, k, BLOCK_K)
    store_tile(out, total, rows, columns, m, n)


@gpumon.kernel(
    space=tiles.SPACE,
    shapes=[{"m": m, "n": n, "k": k} for m, n, k in SIZES],
    where=tiles.fits_registers,
)
def mm_plus_mm(config: dict[str, int], shape: dict[str, int], device: str) -> gpumon.Case:
    m, n, k = shape["m"], shape["n"], shape["k"]
    a, b, c, d = (random_half(*size, device=device) for size in [(m, k), (k, n)] * 2)
    out = torch.empty(m, n, dtype=a.dtype, device=device)
    launch = mm_plus_mm_kernel[tiles.grid(config, m, n)]

    def run() -> Any:
        launch(a, b, c, d, out, m, n, k, **config)
        return out

    moved_bytes = 2 * (2 * m * k + 2 * k * n + m * n)
    return gpumon.Case(run, lambda: a @ b + c @ d, flops=4 * m * n * k, bytes=moved_bytes)
