"""A run's processes: all that are alive, and a bounded number of those that have ended."""

import copy
import heapq
from dataclasses import dataclass, field

from gpumon.protocol import events, metrics
from gpumon.protocol.events import RetimeStarted, Trial, TrialStarted
from gpumon.protocol.records import Verdict
from gpumon.state.header import is_break
from gpumon.state.placement import Placed
from gpumon.units import format_kernel

MOST_ENDED = 2000
TOTAL, WORKERS, COMPILERS, OWN, SPARE = "Total", "Workers", "Compilers", "Backend", "Spare"
MAIN, HELPERS = "Main", "Helpers"


_SERIES_OF = {"spare": SPARE, "compiler": COMPILERS, "main": MAIN, "worker": WORKERS}
_MAX_IN_FLIGHT = 16


def worker_series(number: int) -> str:
    return f"Worker {number}"


@dataclass
class ProcessState:
    source: str
    pid: int | None
    role: str
    name: str
    owner: str | None = None
    """The source of the worker that it descends from."""
    alive: bool = True
    rss_bytes: int | None = None
    peak_rss_bytes: int | None = None
    cpu_percent: float | None = None
    gpu_bytes: int | None = None
    allocators: dict[str, metrics.Figures] = field(default_factory=dict)
    """By GPU."""
    verdict: Verdict | None = None
    number: int | None = None
    phase: str | None = None
    gpu: str | None = None
    pool: str | None = None
    cooperative: bool = False
    tasks: int = 0
    doing: TrialStarted | RetimeStarted | None = None
    last_began_s: float | None = None
    part: str | None = None
    """Whose it is, where several parts are read as one run."""
    gpu_verdict: Verdict | None = None

    @property
    def leaks(self) -> bool:
        return any(each and each.bytes_per_s for each in (self.verdict, self.gpu_verdict))

    @property
    def is_own_worker(self) -> bool:
        """A sweep's, or one under ``run --tune``, and not one of a job's pool."""
        return bool(self.phase and not self.pool)

    @property
    def series(self) -> str:
        if self.number:
            return worker_series(self.number)
        if self.role == "helper" and self.owner:  # a job's own, where gpumon's have no owner
            return HELPERS
        return _SERIES_OF.get(self.role, OWN)

    @property
    def label(self) -> str:
        label = f"worker {self.number}" if self.number else self.name
        return f"{self.part}, {label}" if self.part else label

    def note_rss(self, rss_bytes: int) -> None:
        self.rss_bytes = rss_bytes
        if self.peak_rss_bytes is None or rss_bytes > self.peak_rss_bytes:
            self.peak_rss_bytes = rss_bytes


def summed(allocators: list[metrics.Figures]) -> metrics.Figures:
    """Unknown if any part is."""
    sums: metrics.Figures = {}
    for metric in metrics.OF_ALLOCATORS if allocators else ():
        known = [value for each in allocators if (value := each.get(metric)) is not None]
        sums[metric] = sum(known) if len(known) == len(allocators) else None
    return sums


@dataclass(eq=False)
class Processes:
    known: dict[str, ProcessState] = field(default_factory=dict)
    """By source, in the order in which they started."""
    omitted: int = 0
    """How many that ended are no longer known."""
    keeps_ended: bool = True

    def __post_init__(self) -> None:
        self.alive = {source: each for source, each in self.known.items() if each.alive}

    @property
    def workers(self) -> dict[int, ProcessState]:
        """Who holds each seat. For a moment a seat can have two: the newer counts."""
        seated = {process.number: process for process in self.alive.values() if process.number}
        return dict(sorted(seated.items()))

    def in_flight(self) -> tuple[str, ...]:
        """What is being run, for the few that a sentence can name."""
        doing = [each.doing for each in self.alive.values() if each.doing][:_MAX_IN_FLIGHT]
        return tuple(
            format_kernel(each.candidate.kernel, each.candidate.shape | each.candidate.config)[:200]
            if isinstance(each, TrialStarted)
            else f"the finalists of {format_kernel(each.kernel, each.shape)[:200]}"
            for each in doing
        )

    def allocators(self) -> dict[str, metrics.Figures]:
        """PyTorch's allocators on each GPU, summed over the job's processes."""
        parts: dict[str, list[metrics.Figures]] = {}
        for process in self.alive.values():
            for uuid, figures in process.allocators.items():
                parts.setdefault(uuid, []).append(figures)
        return {uuid: summed(each) for uuid, each in parts.items()}

    def apply(self, event: events.Event) -> None:
        match event:
            case events.Sample():
                self._take_readings(event.values)
            case TrialStarted() | RetimeStarted():
                if process := self.alive.get(event.source):
                    process.doing, process.last_began_s = event, event.time_s
            case Trial() | events.Retimed():
                if process := self.alive.get(event.source):
                    process.doing = None
                    process.tasks += 1
                    if isinstance(event, Trial) and event.rss_bytes:
                        process.note_rss(event.rss_bytes)
            case events.TaskDropped():
                if process := self.alive.get(event.source):
                    process.doing = None
            case events.ProcessStarted():
                process = ProcessState(event.source, event.pid, event.role, event.name, event.owner)
                self.known[event.source] = self.alive[event.source] = process
            case events.ProcessEnded():
                self._end(event.source)
            case events.WorkerChanged():
                if process := self.alive.get(event.source):
                    process.phase, process.number = event.phase, event.number
                    process.gpu = event.gpu
                    process.pool, process.cooperative = event.pool, event.cooperative
                    process.role = process.name = "worker" if event.number else "spare"
            case events.Judged():
                for source, verdict in event.verdicts.get(metrics.RSS, {}).items():
                    if process := self.alive.get(source):
                        process.verdict = verdict
                for source, verdict in event.verdicts.get(metrics.PROCESS_GPU, {}).items():
                    if process := self.alive.get(source):
                        process.gpu_verdict = verdict
            case _ if is_break(event):
                for source in list(self.alive):
                    self._end(source)

    def trim(self) -> list[str]:
        """Forget ended processes, if there are too many. Returns their sources."""
        dropped = self._surplus(MOST_ENDED)
        self.omitted += len(dropped)
        for source in dropped:
            del self.known[source]
        return dropped

    @classmethod
    def merge(cls, parts: Placed["Processes"]) -> "Processes":
        known, omitted = {}, 0
        is_crowded = sum(len(own.known) - len(own.alive) for _, own in parts) > MOST_ENDED
        for place, own in parts:
            dropped = set(own._surplus(MOST_ENDED // len(parts)) if is_crowded else ())
            omitted += own.omitted + len(dropped)
            for source, process in own.known.items():
                if source not in dropped:
                    known[place.source(source)] = copied = copy.copy(process)
                    copied.source, copied.part = place.source(source), place.label
                    copied.owner = process.owner and place.source(process.owner)
                    copied.allocators, copied.doing = dict(process.allocators), None
        return cls(known, omitted)

    def _surplus(self, most: int) -> list[str]:
        """The newest half of ``most`` stay, and a quarter more that leaked or were the largest."""
        if len(self.known) - len(self.alive) <= most:
            return []
        ended = [each for each in self.known.values() if not each.alive]
        older = ended[: len(ended) - most // 2]
        notable = heapq.nlargest(most // 4, older, lambda p: (p.leaks, p.peak_rss_bytes or 0))
        kept = {each.source for each in notable}
        return [each.source for each in older if each.source not in kept]

    def _take_readings(self, values: metrics.Readings) -> None:
        cpu = values.get(metrics.CPU, {})
        for source, rss_bytes in values.get(metrics.RSS, {}).items():
            if rss_bytes is not None and (process := self.alive.get(source)):
                process.note_rss(int(rss_bytes))
                process.cpu_percent = cpu.get(source)
        if (readings := values.get(metrics.PROCESS_GPU)) is not None:
            for source, process in self.alive.items():
                process.gpu_bytes = int(readings.get(source) or 0) or None
        for key in values.get(metrics.ALLOCATED, ()):
            source, _, uuid = key.partition("@")
            if source in self.alive:
                figures = {m: values.get(m, {}).get(key) for m in metrics.OF_ALLOCATORS}
                self.alive[source].allocators[uuid] = figures

    def _end(self, source: str) -> None:
        if process := self.alive.pop(source, None):
            process.alive, process.doing = False, None
            if not self.keeps_ended:
                del self.known[source]
