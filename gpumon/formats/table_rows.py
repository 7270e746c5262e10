"""The rows of the exported tables of samples and events. Trials and steps are their own rows."""

from gpumon.protocol.events import Notice
from gpumon.protocol.values import Value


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
