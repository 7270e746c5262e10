"""What the Triton built-ins share."""

import os
from typing import Any

import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
"""The interpreter runs a block at a time in Python. It gets small shapes, with ragged edges."""


def launch_options(warps: list[int], stages: list[int]) -> dict[str, list[int]]:
    """The parameters of a space that only a compiler reads."""
    return {} if INTERPRETED else {"num_warps": warps, "num_stages": stages}


def random_half(*size: int, device: str) -> Any:
    if device == "cpu" and not INTERPRETED:  # compile only: nothing will read the values
        return torch.empty(size, dtype=torch.float16)
    return torch.randn(size, dtype=torch.float16, device=device)
