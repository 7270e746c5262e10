"""What a tuner's log can tell."""

from dataclasses import dataclass
from typing import Any, Literal

from gpumon.protocol.events import Step
from gpumon.protocol.records import Status

UNKNOWN_KERNEL = "unknown"


@dataclass(frozen=True)
class LoggedTrial:
    tuner: Literal["triton", "inductor", "tinygrad"]
    kernel: str
    shape: dict[str, Any]  # flat JSON values
    config: dict[str, Any]
    status: Status
    time_ms: float | None  # None where the tuner prints none; never inf or NaN
    error: str | None = None
    is_candidate: bool = True  # False for a plain run of a kernel


Entry = LoggedTrial | Step
"""A step's ``time_s`` is 0 until it is recorded."""
