"""What a row of an exported table holds, where that is not just the fields of an event."""

from typing import Annotated, Any

from msgspec import Meta

from gpumon.protocol.columns import columns_of
from gpumon.protocol.events import Notice, Trial
from gpumon.protocol.limits import MAX_WORKERS
from gpumon.protocol.records import TimedLaunch
from gpumon.protocol.values import Value, Whole

UNEXPORTED = {
    *("id", "source", "began_s", "flops", "bytes", "first"),
    *("gpu_cache_left_bytes", "gpu_outside_left_bytes", "later", "output_class", "output_sketch"),
    *(each.beside[0] for each in columns_of(Trial).values() if each.beside),  # has_resources
}
"""Of a trial's columns. A field that is added to a trial is exported."""


class BestRow(Value, frozen=True):
    """As in a report's ``best``. With the last three fields, the table also opens as a run."""

    kernel: str
    shape: dict[str, Any]
    config: dict[str, Any]
    time_ms: float | None
    spread_ms: float | None
    timing: str
    device_name: str | None
    tflops: float | None
    gb_per_s: float | None
    reference_ms: float | None
    speedup: float | None
    checked: bool
    retimed: bool
    timed_by: str | None
    noisy: bool
    contended: bool | None
    ties: list[dict[str, Any]]
    verdict: str
    time_s: float
    status: str
    launches: list[TimedLaunch] | None


class SampleRow(Value, frozen=True, gc=False):
    time_s: float
    source: Annotated[str, Meta(min_length=1)]
    metric: Annotated[str, Meta(min_length=1)]
    value: Annotated[float, Meta(ge=0, lt=2.0**63)] | None
    pid: Whole | None
    worker: Annotated[int, Meta(ge=0, le=MAX_WORKERS)] | None
    gpu: str | None


class EventRow(Notice, frozen=True):
    cause: str | None = None
    """Why the run's state changed, where ``reason`` is that state."""
