"""``gpumon run --winners``."""

from __future__ import annotations

import functools
import json
import os
from typing import Any

from . import channel, winners

_WITHIN = 2.0
"""A shape that is this many times larger or smaller is tuned, since the run then records it."""


def hook(triton: Any) -> None:
    if path := os.environ.get("GPUMON_WINNERS"):
        with open(path, "rb") as file:
            winners.Applier(json.load(file), _tell, _WITHIN).install()


@functools.cache
def _tell(kernel: str, problem: str | None) -> None:
    channel.send("winner", kernel=kernel, problem=problem)
