"""What every kind of run is given by its backend, and what the backend asks of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from gpumon.analysis.present import Present
from gpumon.backend.board import Board
from gpumon.backend.children import Children
from gpumon.backend.gpu_watch import GpuWatch
from gpumon.backend.history import History
from gpumon.backend.monitor import Monitor
from gpumon.backend.recorder import Recorder
from gpumon.protocol import Command, Reply
from gpumon.records import State
from gpumon.runlog.folder import RunFolder


@dataclass(frozen=True)
class Stage:
    folder: RunFolder
    history: History
    present: Present
    recorder: Recorder
    children: Children
    board: Board
    step_soon: Callable[[], None]
    set_state: Callable[[State, str | None], None]
    end: Callable[[State, str | None], None]


class Subject(Protocol):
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

    def look(self) -> None:
        """Check on what no message would announce. A step follows."""

    def reap(self) -> None: ...

    def busy_s(self, source: str) -> float | None: ...

    def obey(self, command: Command) -> Reply: ...

    def forgive(self, seconds: float) -> None:
        """Everything stood still for this long."""

    async def close(self) -> None: ...
