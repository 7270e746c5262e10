"""Records when a job's process has warmed up, which is once its probe tells of nothing new.

No import is known to be the last, and the probe has no thread with which to notice a pause.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from gpumon.backend.job import messages
from gpumon.backend.job.probes import Probe
from gpumon.backend.recorder import Recorder
from gpumon.backend.sampling.allocators import Allocators
from gpumon.protocol.events import WarmedUp
from gpumon.sensors.starvation import OwnTime

_QUIET_S = 2.0
_FIRSTS = (messages.ProbeHello, messages.PoolWorker, messages.CandidateEnded, Allocators)


@dataclass
class _Warming:
    quiet: OwnTime | None = None
    """Since its last sign of warming up. None once that has been recorded."""
    is_compiling: bool = False
    firsts: set[type] = field(default_factory=set)


class WarmUps:
    def __init__(self, recorder: Recorder, source_of: Callable[[int], str | None]) -> None:
        self._recorder, self._source_of = recorder, source_of
        self._processes: dict[Probe, _Warming] = {}

    def note(self, probe: Probe, message: messages.FromProbe) -> None:
        if isinstance(message, messages.Warming):
            process = self._processes.setdefault(probe, _Warming())
            process.quiet = OwnTime(probe.pid)
            if message.is_compiling is not None:
                process.is_compiling = message.is_compiling
        elif isinstance(message, _FIRSTS):
            process = self._processes.setdefault(probe, _Warming())
            if type(message) not in process.firsts:
                process.firsts.add(type(message))
                process.quiet = OwnTime(probe.pid)

    def check(self, connected: list[Probe]) -> None:
        self._processes = {each: self._processes.get(each) or _Warming() for each in connected}
        for probe, process in self._processes.items():
            if process.quiet and not process.is_compiling and process.quiet.check() > _QUIET_S:
                process.quiet = None
                if source := self._source_of(probe.pid):
                    self._recorder.record(WarmedUp(self._recorder.now(), source))
