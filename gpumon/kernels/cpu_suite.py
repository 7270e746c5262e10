"""PyTorch kernels that need no GPU. The sweep takes a few minutes.

The smaller shapes are also tried traced. PyTorch never gives back all the memory of a function that
``torch.jit.trace`` has seen, so this suite's workers really leak.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import gpumon

torch.set_num_threads(1)  # steadier times, and the same length of sweep on any machine
warnings.filterwarnings("ignore", module="torch.jit")
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)

MODES = ["eager", "traced"]
CONV_SIZES = [(64, 28), (128, 20), (256, 14), (128, 28), (256, 20)]


def timed(mode: str, function: Callable[[Any], Any], x: Any) -> Callable[[], Any]:
    if mode == "traced":
        function = torch.jit.trace(function, x, check_trace=False)
    return lambda: function(x)


def worth_tracing(config: dict[str, Any], shape: dict[str, int]) -> bool:
    """Tracing saves Python's overhead, which only the smaller products feel."""
    return config["mode"] == "eager" or shape["m"] <= 512


@gpumon.kernel(
    space={
        "rows": [16, 32, 64, 128, 256],
        "columns": [64, 128, 256, 512],
        "depth": [128, 256, 512],
        "mode": MODES,
    },
    shapes=[{"m": m, "n": 512, "k": 512} for m in (512, 1024, 2048, 4096)],
    where=worth_tracing,
)
def blocked_matmul(config: dict[str, Any], shape: dict[str, int], device: str) -> gpumon.Case:
    m, n, k = shape["m"], shape["n"], shape["k"]
    a, b = torch.randn(m, k, device=device), torch.randn(k, n, device=device)
    panels = [panel.split(config["depth"]) for panel in b.split(config["columns"], dim=1)]

    def tile(strips: Any, blocks: Any) -> Any:
        total = strips[0] @ blocks[0]
        for strip, block in zip(strips[1:], blocks[1:], strict=True):
            total = torch.addmm(total, strip, block)
        return total

    def product(a: Any) -> Any:
        rows = [band.split(config["depth"], dim=1) for band in a.split(config["rows"])]
        return torch.cat([torch.cat([tile(row, panel) for panel in panels], 1) for row in rows])

    return gpumon.Case(timed(config["mode"], product, a), lambda: a @ b, flops=2 * m * n * k)


@gpumon.kernel(
    space={
        "queries": [32, 64, 128, 256, 512],
        "heads_at_once": [1, 2, 4, 8],
        "softmax": ["fused", "by_steps"],
        "mode": MODES,
    },
    shapes=[{"heads": 8, "length": n, "width": 64} for n in (256, 512, 768, 1024, 1280)],
    where=lambda config, shape: (
        config["queries"] <= shape["length"]
        and (config["mode"] == "eager" or shape["length"] <= 512)
    ),
)
def chunked_attention(config: dict[str, Any], shape: dict[str, int], device: str) -> gpumon.Case:
    heads, length, width = shape["heads"], shape["length"], shape["width"]
    q, k, v = (torch.randn(1, heads, length, width, device=device) for _ in range(3))
    keys, values = (x.split(config["heads_at_once"], dim=1) for x in (k, v))

    def attend(q: Any, k: Any, v: Any) -> Any:
        if config["softmax"] == "fused":
            return functional.scaled_dot_product_attention(q, k, v)
        return (q @ k.transpose(-1, -2) * width**-0.5).softmax(-1) @ v

    def attention(q: Any) -> Any:
        groups = zip(q.split(config["heads_at_once"], dim=1), keys, values, strict=True)
        outputs = [
            torch.cat([attend(chunk, k, v) for chunk in group.split(config["queries"], dim=2)], 2)
            for group, k, v in groups
        ]
        return torch.cat(outputs, dim=1)

    return gpumon.Case(
        timed(config["mode"], attention, q),
        lambda: functional.scaled_dot_product_attention(q, k, v),
        flops=4 * heads * length**2 * width,
    )


@gpumon.kernel(
    space={
        "layout": ["nchw", "nhwc"],
        "images": [1, 2, 4, 8],
        "filters": [32, 64, 128, 256],
        "mode": MODES,
    },
    shapes=[{"channels": c, "size": size} for c, size in CONV_SIZES],
    where=lambda config, shape: (
        config["filters"] <= shape["channels"]
        and (config["mode"] == "eager" or shape["channels"] * shape["size"] ** 2 < 60_000)
    ),
)
def conv_layouts(config: dict[str, Any], shape: dict[str, int], device: str) -> gpumon.Case:
    batch, channels, size = 8, shape["channels"], shape["size"]
    x = torch.randn(batch, channels, size, size, device=device)
    weight = torch.randn(channels, channels, 3, 3, device=device)
    layout = torch.channels_last if config["layout"] == "nhwc" else torch.contiguous_format
    banks = [bank.contiguous(memory_format=layout) for bank in weight.split(config["filters"])]

    def convolve(x: Any) -> Any:
        return torch.cat(
            [
                torch.cat([functional.conv2d(images, bank, padding=1) for bank in banks], dim=1)
                for images in x.split(config["images"])
            ]
        )

    return gpumon.Case(
        timed(config["mode"], convolve, x.contiguous(memory_format=layout)),
        lambda: functional.conv2d(x, weight, padding=1),
        flops=2 * batch * channels**2 * size**2 * 9,
    )
