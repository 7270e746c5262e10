"""What a sweep's workers and a job's probes both report: their GPUs, and PyTorch's allocators."""

from typing import Literal, Protocol

import msgspec

from gpumon.protocol import metrics
from gpumon.protocol.events import Message
from gpumon.protocol.values import Value


class ChosenGpu(Value, frozen=True):
    uuid: str
    name: str
    environment: dict[str, str]
    vendor: Literal["nvidia", "amd"]
    bus: str | None
    total_bytes: int
    is_integrated: bool = False


class Allocators(Message, frozen=True):
    """Sent at any time: PyTorch's figures by device number, then by metric."""

    devices: dict[int, dict[str, int | None]]
    gpus: dict[int, ChosenGpu] = msgspec.field(default_factory=dict)
    """From a job, which numbers its GPUs as it likes."""


class Holder(Protocol):
    """A process that reports PyTorch's allocator, by its own device numbers."""

    pid: int
    source: str
    allocators: dict[int, dict[str, int | None]]

    @property
    def is_opening(self) -> bool:
        """Whether it may have a context that its allocator does not show yet."""

    def gpu_at(self, ordinal: int) -> ChosenGpu | None: ...


def reserved_bytes(holder: Holder) -> int | None:
    return sum(figures.get(metrics.RESERVED) or 0 for figures in holder.allocators.values()) or None
