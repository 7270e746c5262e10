"""What every kind of run is given by its backend."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from gpumon.backend.children import Children
from gpumon.backend.inspection_order import InspectionOrder
from gpumon.backend.recorder import Recorder
from gpumon.backend.shortage import Shortage
from gpumon.findings.log import FindingLog
from gpumon.protocol.endings import RunEnding
from gpumon.protocol.records import Request, State
from gpumon.runlog.folder import RunFolder
from gpumon.state.current import CurrentState
from gpumon.state.header import Header


class EndRun(Protocol):
    def __call__(
        self, state: State, reason: str | None, *, ending: RunEnding | None = None
    ) -> None:
        """``ending`` need only have what the workload alone knows."""


@dataclass(frozen=True)
class RunContext:
    folder: RunFolder
    request: Request
    earlier: Header
    """The run as its earlier backends left it."""
    current: CurrentState
    """What this backend has recorded."""
    recorder: Recorder
    children: Children
    shortage: Shortage
    findings: FindingLog
    step_soon: Callable[[], None]
    set_state: Callable[[State, str | None], None]
    end: EndRun
    orders: dict[int, InspectionOrder] = field(default_factory=dict)
    """By PID: the process that is to trace its allocations, if one is."""

    @property
    def done(self) -> int:
        return self.earlier.done + self.current.done
