"""A run as it is at this moment, with no history, so that a backend can keep it for weeks."""

from dataclasses import dataclass, field

from gpumon.protocol import metrics
from gpumon.protocol.events import Event, RetimeStarted, Sample
from gpumon.state.gpus import Gpus
from gpumon.state.header import Header
from gpumon.state.host import HostFigures
from gpumon.state.processes import Processes


def ceiling_of(
    total_bytes: int, available_bytes: float | None, *limits: float | None
) -> int | None:
    """The most that a job can hold: its limits, and what other programs leave it."""
    reachable = None if available_bytes is None else total_bytes + available_bytes
    return min((int(each) for each in (reachable, *limits) if each), default=None)


@dataclass(eq=False)
class CurrentState(Header):
    processes: Processes = field(default_factory=lambda: Processes(keeps_ended=False))
    host: HostFigures = field(default_factory=HostFigures)
    gpus: Gpus = field(default_factory=Gpus)

    @property
    def is_comparing(self) -> bool:
        return any(isinstance(each.doing, RetimeStarted) for each in self.processes.alive.values())

    @property
    def limit_bytes(self) -> int | None:
        """The tightest of RAM, the cgroup's limit and --max-total. Several parts have no one."""
        if self.parts:
            limits = [part.limit_bytes for part in self.parts if part.peak_total_bytes]
            return limits[0] if len(limits) == 1 else None
        machine = self.host.latest.get(metrics.LIMIT) or (self.began and self.began.memory_bytes)
        return ceiling_of(0, None, machine or None, self.limits.max_total_bytes)

    @property
    def ceiling_bytes(self) -> int | None:
        available_bytes = self.host.latest.get(metrics.AVAILABLE)
        return ceiling_of(self.host.total_bytes or 0, available_bytes, self.limit_bytes)

    def gpus_in_use(self) -> set[str]:
        used = {uuid for uuid, each in self.gpus.latest.items() if each.get(metrics.GPU_JOB)}
        for process in self.processes.alive.values():
            used.update(process.allocators, [process.gpu] if process.gpu else ())
        return used

    def apply(self, event: Event) -> None:
        super().apply(event)
        self.processes.apply(event)
        self.gpus.apply(event)
        if isinstance(event, Sample):
            self.host.apply(event)
