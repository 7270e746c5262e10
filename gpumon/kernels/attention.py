"""Causal fp16 attention in Triton, a block of keys at a time, never holding all the scores."""

from typing import Any

import torch
import triton
import triton.language as tl

import gpumon
from gpumon.kernels.inputs import INTERPRETED, launch_options, random_half

SIZES = [(2, 150, 32)] if INTERPRETED else [(64, 1024, 64), (32, 4096, 128)]


@triton.jit
def attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_KV: tl.constexpr,
) -> None:
    features = tl.program_id(1) * length * WIDTH + tl.arange(0, WIDTH)[None, :]
    rows = tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    queries = tl.load(q + rows[:, None] * WIDTH + features, mask=rows[:, None] < length, other=0.0)
    peak = tl.full((BLOCK_Q,), float("-inf"), dtype=tl.float32)
    total = tl.zeros((BLOCK_Q,), dtype=tl.float32)
    mixed = tl.zeros((BLOCK_Q, WIDTH), dtype=tl.float32)
    for start in range(0, tl.minimum((tl.program_id(0) + 1) * BLOCK_Q, length), BLOCK_KV):
        seen = start + tl.arange(0, BLOCK_KV)
        block = seen[:, None] * WIDTH + features
        keys = tl.load(k + block, mask=seen[:, None] < length, other=0.0)
        values = tl.load(v + block, mask=seen[:, None] < length, other=0.0)
        scores = tl.dot(queries, tl.trans(keys)) * scale
        scores = tl.where(seen[None, :] <= rows[:, None], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp(scores - higher[:, None])
        fade = tl.exp(peak - higher)
        total = total * fade + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(tl.float16), values, mixed * fade[:, None])
        peak = higher
    result = (mixed / total[:, None]).to(tl.float16)
    tl.store(out + rows[:, None] * WIDTH + features, result, mask=rows[:, None] < length)


@gpumon.kernel(
    space={
        "BLOCK_Q": [32, 64, 128],
        "BLOCK_KV": [32, 64, 128],
        **launch_options(warps=[4, 8], stages=[1, 2, 3, 4]),
    },
    shapes=[{"heads": heads, "length": length, "width": width} for heads, length, width in SIZES],
)
def attention(config: dict[str, int], shape: dict[str, int], device: str) -> gpumon.Case:
    heads, length, width = shape["heads"], shape["length"], shape["width"]
    q, k, v = random_half(3, 1, heads, length, width, device=device)
    out = torch.empty_like(q)
    launch = attention_kernel[(triton.cdiv(length, config["BLOCK_Q"]), heads)]

    def run() -> Any:
        launch(q, k, v, out, length, width**-0.5, width, **config)
        return out

    def reference() -> Any:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    flops, moved_bytes = 2 * heads * length**2 * width, 8 * heads * length * width
    return gpumon.Case(run, reference, flops=flops, bytes=moved_bytes, atol=4e-3)
