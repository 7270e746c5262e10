"""What a tuner's log can tell."""

from dataclasses import dataclass
from typing import Any, Literal

from gpumon.protocol.events import Step
from gpumon.protocol.records import Status

UNKNOWN_KERNEL = "unknown"
Tuner = Literal["triton", "inductor", "tinygrad"]


@dataclass(frozen=True)
class LoggedTrial:
    tuner: Tuner
    kernel: str
    shape: dict[str, Any]  # flat JSON values
    config: dict[str, Any]
    status: Status
    time_ms: float | None  # None where the tuner prints none; never inf or NaN
    error: str | None = None
    is_candidate: bool = True  # False for a plain run of a kernel
    left_out: int = 0  # if not 0, it stands for so many that get no trial, and ``error`` says which


def left_out(tuner: Tuner, what: str, count: int = 1, is_candidate: bool = True) -> LoggedTrial:
    return LoggedTrial(tuner, UNKNOWN_KERNEL, {}, {}, "skipped", None, what, is_candidate, count)


Entry = LoggedTrial | Step
"""A step's ``time_s`` is 0 until it is recorded."""
