"""Every way in which another program's job can stand still."""

from gpumon.findings.lookups import Lookups
from gpumon.findings.stalls.idle_gpus import IdleGpus
from gpumon.findings.stalls.idle_job import IdleJob
from gpumon.findings.stalls.progress import Progress
from gpumon.findings.stalls.sidecars import Sidecars
from gpumon.findings.stalls.spinners import find_spinner
from gpumon.protocol.events import Event, Found
from gpumon.state.current import CurrentState


class JobStalls:
    def __init__(self, current: CurrentState, lookups: Lookups) -> None:
        self._current, self._lookups = current, lookups
        self._progress = progress = Progress(current, lookups)
        self._idle_job = IdleJob(current, lookups, progress)
        self._sidecars = Sidecars(current, lookups, progress)
        self._idle_gpus = IdleGpus(current, lookups, progress)
        self._found: list[Found] = []

    def apply(self, event: Event) -> None:
        if self._current.request.job:
            for part in (self._progress, self._sidecars, self._idle_gpus):
                part.apply(event)

    def findings(self) -> list[Found]:
        if not (self._current.request.job and self._current.processes.alive):
            return []
        if self._progress.update():
            self._found = [*filter(None, self._of_processes()), *self._idle_gpus.find()]
        return self._found

    def _of_processes(self) -> list[Found | None]:
        """One stall is told of once, by the finding that says most about it."""
        current, lookups = self._current, self._lookups
        sidecar = self._sidecars.find()
        doing = (source for source, each in current.processes.alive.items() if each.doing)
        has_candidate = any(lookups.busy_s_of(source) is not None for source in doing)
        if has_candidate or (sidecar and sidecar.level == "alarm"):
            return [sidecar]
        return [sidecar, self._idle_job.find() or find_spinner(current, lookups, self._progress)]
