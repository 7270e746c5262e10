"""The parts of a tiled matrix product, for ``matmul`` and ``mm_plus_mm``."""

import triton
import triton.language as tl

from gpumon.kernels.inputs import launch_options

SPACE = {
    "BLOCK_M": [32, 64, 128, 256],
    "BLOCK_N": [32, 64, 128, 256],
    "BLOCK_K": [32, 64, 128],
    **launch_options(warps=[4, 8], stages=[2, 3, 4]),
}


def fits_registers(config: dict[str, int], shape: dict[str, int]) -> bool:
    """Past 128 sums a thread, a tile spills, and can take minutes to compile."""
    return config["BLOCK_M"] * config["BLOCK_N"] <= 128 * 32 * config.get("num_warps", 8)


def grid(config: dict[str, int], m: int, n: int) -> tuple[int]:
    return (triton.cdiv(m, config["BLOCK_M"]) * triton.cdiv(n, config["BLOCK_N"]),)


@triton.jit
def tile_of_program(
    m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """This program's rows and columns. Programs walk down bands of 8 tiles, to share B in L2."""
    tiles_in_band = 8 * tl.cdiv(n, BLOCK_N)
    top = tl.program_id(0) // tiles_in_band * 8
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - top, 8)
    place = tl.program_id(0) % tiles_in_band
    rows = (top + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = place // height * BLOCK_N + tl.arange(0, BLOCK_N)
    return rows, columns


@triton.jit
def add_product(
    total: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Add one tile of ``a @ b``, both contiguous, to ``total``."""
    for start in range(0, k, STEP):
        inner = start + tl.arange(0, STEP)
        in_a = (rows[:, None] < m) & (inner[None, :] < k)
        in_b = (inner[:, None] < k) & (columns[None, :] < n)
        left = tl.load(a + rows[:, None] * k + inner[None, :], mask=in_a, other=0.0)
        right = tl.load(b + inner[:, None] * n + columns[None, :], mask=in_b, other=0.0)
        total = tl.dot(left, right, total)
    return total


@triton.jit
def store_tile(
    out: tl.tensor,
    total: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
) -> None:
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(out + rows[:, None] * n + columns[None, :], total.to(tl.float16), mask=inside)
