"""What a tuner's log can tell."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from gpumon.protocol.events import Step

UNKNOWN_KERNEL = "unknown"

Status = Literal["ok", "failed", "out_of_resources", "out_of_memory", "timeout"]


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


@dataclass(frozen=True)
class LoggedStep:
    """One step of a training loop. None is unknown."""

    step: int
    run_ms: float | None
    python_ms: float | None
    fetch_ms: float | None
    device_ms: float | None
    devices: int | None
    loss: float | None  # may be NaN or inf
    used_bytes: int | None
    gflops: float | None

    def at(self, time_s: float) -> Step:
        is_finite = self.loss is None or math.isfinite(self.loss)
        fields: dict[str, Any] = vars(self) | {"loss": self.loss if is_finite else None}
        return Step(time_s, **fields, non_finite=not is_finite)


Entry = LoggedTrial | LoggedStep
