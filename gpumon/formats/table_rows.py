"""What a row of an exported table holds, where that is not just the fields of an event."""

from gpumon.protocol.columns import columns_of
from gpumon.protocol.events import Notice, Trial
from gpumon.protocol.values import Value

UNEXPORTED = {
    *("id", "source", "began_s", "flops", "bytes", "first"),
    *("gpu_cache_left_bytes", "gpu_outside_left_bytes", "later"),
    *(each.beside[0] for each in columns_of(Trial).values() if each.beside),  # has_resources
}
"""Of a trial's columns. A field that is added to a trial is exported."""


class SampleRow(Value, frozen=True, gc=False):
    time_s: float
    source: str
    metric: str
    value: float | None
    pid: int | None
    worker: int | None
    gpu: str | None


class EventRow(Notice, frozen=True):
    cause: str | None = None
    """Why the run's state changed, where ``reason`` is that state."""
