"""What a GPU sampler sends back, and what each vendor's reader offers it."""

from collections.abc import Callable
from typing import Protocol

from msgspec import field

from gpumon.protocol.records import Gpu
from gpumon.protocol.values import Value


class GpuReading(Value, frozen=True):
    """``values`` is by metric. ``by_pid`` is None if the driver lists no processes."""

    gpu: Gpu
    values: dict[str, int | float | None] = field(default_factory=dict)
    by_pid: dict[int, int | None] | None = None
    problem: str | None = None
    displays: list[int] = field(default_factory=list)
    """Those of the processes that only draw."""


class GpuReadings(Value, frozen=True):
    """``pending`` GPUs are still being read or opened. ``problem`` is a fault; ``note`` is not."""

    readings: list[GpuReading] = field(default_factory=list)
    pending: list[str] = field(default_factory=list)
    problem: str | None = None
    note: str | None = None
    remedy: str | None = None
    """For the problem, or else for the note."""
    source: str | None = None
    """The driver and the bindings, with their versions."""
    has_bindings: bool = False

    @property
    def problems(self) -> list[str]:
        return list(filter(None, (self.problem, *(each.problem for each in self.readings))))


class Device(Protocol):
    gpu: Gpu

    def read(self) -> GpuReading: ...


class Unopened(Exception):
    """A GPU or driver cannot be opened. Unless ``faulty``, it is absent or another user's."""

    def __init__(self, why: str, remedy: str | None = None, faulty: bool = True) -> None:
        super().__init__(why)
        self.remedy, self.faulty = remedy, faulty


Opener = Callable[[], list[Device]]
"""Opens one card, which may hang. It gives the card and its slices."""
Opened = tuple[list[Opener], GpuReadings]
"""A vendor's cards, and what there is to say about its driver."""
