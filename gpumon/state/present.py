"""A run as it is at this moment, with no history, so that a backend can keep it for weeks."""

from dataclasses import dataclass, field

from gpumon.protocol import metrics
from gpumon.protocol.events import (
    Began,
    Event,
    GpusFound,
    Judged,
    LimitsChanged,
    Planned,
    ProcessEnded,
    ProcessStarted,
    Retimed,
    RetimeStarted,
    Sample,
    StateChanged,
    Trial,
    TrialStarted,
    WorkerChanged,
)
from gpumon.protocol.records import LIVE_STATES, Gpu, Phase, PoolKind, Request, Role, State, Verdict
from gpumon.state.progress import WorkClock

TOTAL, WORKERS, COMPILERS, OWN, SPARE = "Total", "Workers", "Compilers", "Backend", "Spare"
MAIN, HELPERS = "Main", "Helpers"

Figures = dict[str, float | None]
"""Readings by metric."""


_SERIES_OF = {"spare": SPARE, "compiler": COMPILERS, "main": MAIN, "worker": WORKERS}


def worker_series(number: int) -> str:
    return f"Worker {number}"


def ceiling_of(
    total_bytes: int, available_bytes: float | None, *limits: float | None
) -> int | None:
    """The most that a job can hold: its limits, and what other programs leave it."""
    reachable = None if available_bytes is None else total_bytes + available_bytes
    return min((int(each) for each in (reachable, *limits) if each), default=None)


@dataclass
class ProcessState:
    source: str
    pid: int | None
    role: Role
    name: str
    owner: str | None = None
    """The source of the worker that it descends from."""
    alive: bool = True
    rss_bytes: int | None = None
    peak_rss_bytes: int | None = None
    cpu_percent: float | None = None
    gpu_bytes: int | None = None
    allocators: dict[str, Figures] = field(default_factory=dict)
    """By GPU."""
    verdict: Verdict | None = None
    number: int | None = None
    phase: Phase | None = None
    gpu: str | None = None
    pool: PoolKind | None = None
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


def summed(allocators: list[Figures]) -> Figures:
    """Unknown if any part is."""
    sums: Figures = {}
    for metric in metrics.OF_ALLOCATORS if allocators else ():
        known = [value for each in allocators if (value := each.get(metric)) is not None]
        sums[metric] = sum(known) if len(known) == len(allocators) else None
    return sums


class Present:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.status = StateChanged(0, "running")
        self.time_s = 0.0
        self.began: Began | None = None
        self.plan: Planned | None = None
        self.limits = request.limits
        self.allowed_workers: int | None = None
        self.done = 0
        self.alive: dict[str, ProcessState] = {}
        self.gpus: dict[str, Gpu] = {}
        self.gpus_found: GpusFound | None = None
        self.gpu_figures: dict[str, Figures] = {}
        self.host_figures: Figures = {}
        self.total_bytes: int | None = None
        self.job_swap_bytes: float | None = None
        self.clock = WorkClock()

    @property
    def state(self) -> State:
        return self.status.state

    @property
    def is_live(self) -> bool:
        return self.state in LIVE_STATES

    @property
    def workers(self) -> dict[int, ProcessState]:
        """Who holds each seat. For a moment a seat can have two: the newer counts."""
        seated = {process.number: process for process in self.alive.values() if process.number}
        return dict(sorted(seated.items()))

    @property
    def is_comparing(self) -> bool:
        return any(isinstance(process.doing, RetimeStarted) for process in self.alive.values())

    @property
    def limit_bytes(self) -> int | None:
        """The tightest of RAM, the cgroup's limit and --max-total."""
        machine = self.host_figures.get(metrics.LIMIT) or (self.began and self.began.memory_bytes)
        return ceiling_of(0, None, machine or None, self.limits.max_total_bytes)

    @property
    def ceiling_bytes(self) -> int | None:
        available_bytes = self.host_figures.get(metrics.AVAILABLE)
        return ceiling_of(self.total_bytes or 0, available_bytes, self.limit_bytes)

    def gpu_label(self, uuid: str) -> str:
        """``GPU 2``, ``GPU 2.1`` for a MIG slice, and ``AMD 0`` where vendors are mixed."""
        gpu = self.gpus.get(uuid)
        if gpu is None:
            return uuid[:12]
        return gpu_label(gpu, mixed=any(each.vendor != gpu.vendor for each in self.gpus.values()))

    def allocators(self) -> dict[str, Figures]:
        """PyTorch's allocators on each GPU, summed over the job's processes."""
        parts: dict[str, list[Figures]] = {}
        for process in self.alive.values():
            for uuid, figures in process.allocators.items():
                parts.setdefault(uuid, []).append(figures)
        return {uuid: summed(each) for uuid, each in parts.items()}

    def gpus_in_use(self) -> set[str]:
        used = {uuid for uuid, each in self.gpu_figures.items() if each.get(metrics.GPU_JOB)}
        for process in self.alive.values():
            used.update(process.allocators, [process.gpu] if process.gpu else ())
        return used

    def share_done(self) -> float:
        """Of the candidates, or of the budget if that will end first."""
        budget_s = self.request.budget_s
        of_budget = self.clock.worked_s(self.time_s) / budget_s if budget_s else 0
        return min(1, max(self.done / max(1, self.plan.total), of_budget)) if self.plan else 0

    def left_s(self) -> float | None:
        if self.plan is None or self.state != "running" or self.done >= self.plan.total:
            return None
        return self.clock.left_s(self.time_s, self.plan.total - self.done, self.request.budget_s)

    def apply(self, event: Event) -> None:
        self.time_s = max(self.time_s, event.time_s)
        self.clock.apply(event)
        match event:
            case Sample():
                self._take_host(event.values)
                self._take_gpus(event.values)
            case TrialStarted() | RetimeStarted():
                if process := self.alive.get(event.source):
                    process.doing, process.last_began_s = event, event.time_s
            case Trial() | Retimed():
                self._finish_task(event)
            case ProcessStarted():
                self.alive[event.source] = ProcessState(
                    event.source, event.pid, event.role, event.name, event.owner
                )
            case ProcessEnded():
                self._end_process(event.source)
            case WorkerChanged():
                if process := self.alive.get(event.source):
                    process.phase, process.number = event.phase, event.number
                    process.gpu = event.gpu
                    process.pool, process.cooperative = event.pool, event.cooperative
                    process.role = process.name = "worker" if event.number else "spare"
            case Judged():
                for source, verdict in event.verdicts.get(metrics.RSS, {}).items():
                    if process := self.alive.get(source):
                        process.verdict = verdict
                for source, verdict in event.verdicts.get(metrics.PROCESS_GPU, {}).items():
                    if process := self.alive.get(source):
                        process.gpu_verdict = verdict
            case GpusFound():
                self.gpus_found = event
                self.gpus = {gpu.uuid: gpu for gpu in event.gpus} | {
                    uuid: gpu
                    for uuid, gpu in self.gpus.items()
                    if all(uuid != each.uuid for each in event.gpus)
                }
            case Planned():
                self.plan = event
            case LimitsChanged():
                self.limits, self.allowed_workers = event.limits, event.allowed_workers
            case Began() | StateChanged():
                if isinstance(event, Began):
                    self.began = event
                running = StateChanged(event.time_s, "running")
                self.status = running if isinstance(event, Began) else event
                if isinstance(event, Began) or not self.is_live:
                    for source in list(self.alive):
                        self._end_process(source)

    def _take_host(self, values: metrics.Readings) -> None:
        if not (readings := values.get(metrics.RSS)):
            return
        cpu, summed_bytes = values.get(metrics.CPU, {}), 0
        for source, rss_bytes in readings.items():
            if rss_bytes is not None and (process := self.alive.get(source)):
                process.note_rss(int(rss_bytes))
                process.cpu_percent = cpu.get(source)
                summed_bytes += int(rss_bytes)
        self.total_bytes = int(values.get(metrics.PSS, {}).get(metrics.JOB) or summed_bytes) or None
        self.job_swap_bytes = values.get(metrics.SWAP, {}).get(metrics.JOB)
        self.host_figures = {
            metric: each[metrics.HOST] for metric, each in values.items() if metrics.HOST in each
        }

    def _take_gpus(self, values: metrics.Readings) -> None:
        for uuid in values.get(metrics.GPU_USED, ()):
            self.gpu_figures[uuid] = {m: values.get(m, {}).get(uuid) for m in metrics.OF_GPUS}
        if (readings := values.get(metrics.PROCESS_GPU)) is not None:
            for source, process in self.alive.items():
                process.gpu_bytes = int(readings.get(source) or 0) or None
        for key in values.get(metrics.ALLOCATED, ()):
            source, _, uuid = key.partition("@")
            if source in self.alive:
                figures = {m: values.get(m, {}).get(key) for m in metrics.OF_ALLOCATORS}
                self.alive[source].allocators[uuid] = figures

    def _finish_task(self, result: Trial | Retimed) -> None:
        self.done += isinstance(result, Trial)
        if process := self.alive.get(result.source):
            process.doing = None
            process.tasks += 1
            if isinstance(result, Trial) and result.rss_bytes:
                process.note_rss(result.rss_bytes)

    def _end_process(self, source: str) -> None:
        if process := self.alive.pop(source, None):
            process.alive, process.doing = False, None


def gpu_label(gpu: Gpu, mixed: bool) -> str:
    vendor = gpu.vendor.upper() if mixed else "GPU"
    label = f"{vendor} {gpu.index}" + ("" if gpu.slot is None else f".{gpu.slot}")
    return f"{gpu.host} {label}" if gpu.host else label
