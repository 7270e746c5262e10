"""A run as it stands after some number of its events. Live and finished runs are read alike."""

from collections import Counter, deque
from dataclasses import dataclass

from gpumon import protocol
from gpumon.analysis.progress import WorkClock
from gpumon.analysis.series import Series, SeriesSet
from gpumon.analysis.winners import Groups, Winner
from gpumon.protocol import (
    LIVE_STATES,
    Began,
    Event,
    Gpu,
    GpusFound,
    Notice,
    Phase,
    Planned,
    Request,
    RetimeStarted,
    Role,
    Sample,
    State,
    StateChanged,
    Trial,
    TrialStarted,
)

TOTAL, COMPILERS, OWN, SPARE = "Total", "Compilers", "Backend", "Spare"
BACKEND_DIED = "The backend died. Everything that it recorded is kept."
_KEPT_OUTPUTS = 2000
_STATE_NOTICES = {
    "running": ("continue", "Continued."),
    "paused": ("pause", "Paused."),
    "finished": ("finish", "Finished."),
    "stopped": ("stop", "Stopped."),
    "failed": ("fail", "Failed."),
    "interrupted": ("interrupt", "Interrupted."),
}


def worker_series(number: int) -> str:
    return f"Worker {number}"


@dataclass
class ProcessState:
    source: str
    pid: int
    role: Role
    name: str
    alive: bool = True
    rss_bytes: int | None = None
    peak_rss_bytes: int | None = None
    gpu_bytes: int | None = None
    number: int | None = None
    phase: Phase | None = None
    gpu: str | None = None
    tasks: int = 0
    doing: TrialStarted | RetimeStarted | None = None

    @property
    def series(self) -> str:
        if self.number:
            return worker_series(self.number)
        return {"spare": SPARE, "compiler": COMPILERS}.get(self.role, OWN)

    @property
    def label(self) -> str:
        return f"worker {self.number}" if self.number else self.name


def notice_of(event: Event) -> Notice | None:
    """The row that an event has in the Events table, if any."""
    if isinstance(event, Notice):
        return event
    if isinstance(event, Began):
        return Notice(event.time_s, "start", f"Backend {event.pid} started on {event.host}.")
    if isinstance(event, StateChanged):
        kind, message = _STATE_NOTICES[event.state]
        return Notice(event.time_s, kind, f"{message} {event.reason or ''}".strip(), event.state)
    return None


class RunState:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.status = StateChanged(0, "running")
        self.time_s = 0.0
        self.began: Began | None = None
        self.plan: Planned | None = None
        self.limits = request.limits
        self.processes: dict[str, ProcessState] = {}
        self.alive: dict[str, ProcessState] = {}
        self.gpus: dict[str, Gpu] = {}
        self.gpus_found: GpusFound | None = None
        self.caps = Series()
        """--max-rss, with a point at each change."""
        self.host = SeriesSet()
        self.gpu_memory = SeriesSet()
        self.trials: list[Trial] = []
        self.statuses: Counter[str] = Counter()
        self.groups = Groups()
        self.notices: list[Notice] = []
        self.outputs: deque[tuple[str, protocol.Output]] = deque(maxlen=_KEPT_OUTPUTS)
        self.output_count = 0
        self._clock = WorkClock()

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

    def share_done(self) -> float:
        """Of the candidates, or of the budget if that will end first."""
        budget_s = self.request.budget_s
        of_budget = self._clock.worked_s(self.time_s) / budget_s if budget_s else 0
        return (
            min(1, max(len(self.trials) / max(1, self.plan.total), of_budget)) if self.plan else 0
        )

    def left_s(self) -> float | None:
        if self.plan is None or self.state != "running" or len(self.trials) >= self.plan.total:
            return None
        trials_left = self.plan.total - len(self.trials)
        return self._clock.left_s(self.time_s, trials_left, self.request.budget_s)

    def winners(self) -> list[Winner]:
        return [winner for group in self.groups.values() if (winner := group.winner())]

    def lose_backend(self) -> None:
        """There will be no more events. If the run had not ended, its backend died."""
        if self.is_live:
            self.apply(StateChanged(self.time_s, "interrupted", BACKEND_DIED))

    def apply(self, event: Event) -> None:
        self.time_s = max(self.time_s, event.time_s)
        self._clock.apply(event)
        self.groups.apply(event)
        if notice := notice_of(event):
            self.notices.append(notice)
        match event:
            case Sample():
                self._add_sample(event)
            case TrialStarted() | RetimeStarted():
                if process := self.alive.get(event.source):
                    process.doing = event
            case Trial():
                self._add_trial(event)
            case protocol.Retimed():
                self._finish_task(event.source)
            case protocol.ProcessStarted():
                process = ProcessState(event.source, event.pid, event.role, event.name)
                self.processes[event.source] = self.alive[event.source] = process
            case protocol.ProcessEnded():
                self._end_process(event.source)
            case protocol.WorkerChanged():
                if process := self.alive.get(event.source):
                    process.phase, process.number, process.gpu = (
                        event.phase,
                        event.number,
                        event.gpu,
                    )
                    process.role = process.name = "worker" if event.number else "spare"
            case protocol.Output():
                process = self.processes.get(event.source)
                self.outputs.append((process.label if process else "worker", event))
                self.output_count += 1
            case GpusFound():
                self.gpus_found = event
                self.gpus.update({gpu.uuid: gpu for gpu in event.gpus})
            case Planned():
                self.plan = event
            case protocol.LimitsChanged():
                self.limits = event.limits
                self.caps.add(event.time_s, event.limits.max_rss_bytes)
            case Began():
                self.began, self.status = event, StateChanged(event.time_s, "running")
                self._end_all(event.time_s)
            case StateChanged():
                self.status = event
                if not self.is_live:
                    self._end_all(event.time_s)

    def _add_sample(self, sample: Sample) -> None:
        if (readings := sample.values.get("rss_bytes")) is not None:
            sums: dict[str, float | None] = {}
            for source, rss_bytes in readings.items():
                if rss_bytes is not None and (process := self.processes.get(source)):
                    _note_rss(process, int(rss_bytes))
                    for name in (TOTAL, process.series):
                        sums[name] = (sums.get(name) or 0) + rss_bytes
            for number, process in self.workers.items():  # never a worker plus its predecessor
                if readings.get(process.source):
                    sums[worker_series(number)] = process.rss_bytes
            self.host.add(sample.time_s, sums)
        if (readings := sample.values.get("gpu_used_bytes")) is not None:
            self.gpu_memory.add(sample.time_s, dict(readings))
        if (readings := sample.values.get("gpu_process_bytes")) is not None:
            for source, process in self.alive.items():
                process.gpu_bytes = int(readings.get(source) or 0) or None

    def _add_trial(self, trial: Trial) -> None:
        self.trials.append(trial)
        self.statuses[trial.outcome.status] += 1
        self._finish_task(trial.source)
        if trial.rss_bytes and (process := self.alive.get(trial.source)):
            _note_rss(process, trial.rss_bytes)

    def _finish_task(self, source: str) -> None:
        if process := self.alive.get(source):
            process.doing = None
            process.tasks += 1

    def _end_process(self, source: str) -> None:
        if process := self.alive.pop(source, None):
            process.alive, process.doing = False, None

    def _end_all(self, time_s: float) -> None:
        for source in list(self.alive):
            self._end_process(source)
        self.host.add(time_s, {})
        self.gpu_memory.add(time_s, {})


def _note_rss(process: ProcessState, rss_bytes: int) -> None:
    process.rss_bytes = rss_bytes
    process.peak_rss_bytes = max(rss_bytes, process.peak_rss_bytes or 0)
