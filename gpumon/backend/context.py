"""What every kind of run is given by its backend, and what the backend asks of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from gpumon.backend.children import Children
from gpumon.backend.history import History
from gpumon.backend.recorder import Recorder
from gpumon.backend.sampling.gpu_watch import GpuWatch
from gpumon.backend.sampling.monitor import Monitor
from gpumon.findings.log import FindingLog
from gpumon.protocol.commands import Command, Reply
from gpumon.protocol.records import State
from gpumon.runlog.folder import RunFolder
from gpumon.state.current import CurrentState


@dataclass(frozen=True)
class RunContext:
    folder: RunFolder
    history: History
    present: CurrentState
    recorder: Recorder
    children: Children
    findings: FindingLog
    step_soon: Callable[[], None]
    set_state: Callable[[State, str | None], None]
    end: Callable[[State, str | None], None]


class Workload(Protocol):
    """A sweep, or another program's job."""

    gpus: GpuWatch

    @property
    def monitor(self) -> Monitor: ...

    @property
    def done(self) -> int: ...

    def begin(self) -> None:
        """It may raise, which ends the run."""

    def step(self) -> float:
        """Act on what has changed. Returns the seconds for which it may now be left alone."""

    def poll(self) -> None:
        """Check on what no message would announce. A step follows."""

    def reap(self) -> None: ...

    def busy_s(self, source: str) -> float | None: ...

    def handle_command(self, command: Command) -> Reply: ...

    def extend_deadlines(self, seconds: float) -> None:
        """Everything stood still for this long."""

    async def close(self) -> None: ...
