"""A run as it stands after some number of its events. Live and finished runs are read alike."""

import math
from array import array
from collections import Counter, defaultdict, deque

from gpumon.protocol import metrics
from gpumon.protocol.events import (
    Began,
    Event,
    JobEnded,
    Judged,
    LimitsChanged,
    Notice,
    Output,
    Planned,
    ProcessStarted,
    Sample,
    SegmentBegan,
    StateChanged,
    Step,
    Trial,
)
from gpumon.protocol.records import Request, Verdict
from gpumon.state.causes import Causes
from gpumon.state.dots import Dots, Staircase, descend
from gpumon.state.findings import Findings
from gpumon.state.parts import Part
from gpumon.state.present import TOTAL, Figures, Present, ProcessState, summed, worker_series
from gpumon.state.series import Series, SeriesSet
from gpumon.state.winners import Groups, Winner, group_key

BACKEND_DIED = "The backend died. Everything that it recorded is kept."
BUCKETS = 2048
"""The most in an overview: one or two for each pixel."""
_KEPT_OUTPUTS = 2000
KEPT_EXAMPLES = 50
_STATE_NOTICES = {
    "running": ("continue", "Continued."),
    "paused": ("pause", "Paused."),
    "finished": ("finish", "Finished."),
    "stopped": ("stop", "Stopped."),
    "failed": ("fail", "Failed."),
    "interrupted": ("interrupt", "Interrupted."),
}


def notice_of(event: Event) -> Notice | None:
    """The row that an event has in the Events table, if any."""
    if isinstance(event, Notice):
        return event
    if isinstance(event, Began) and event.pid is not None:
        return Notice(event.time_s, "start", f"Backend {event.pid} started on {event.host}.")
    if isinstance(event, StateChanged):
        kind, message = _STATE_NOTICES[event.state]
        return Notice(event.time_s, kind, f"{message} {event.reason or ''}".strip(), event.state)
    return None


class RunState(Present):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.processes: dict[str, ProcessState] = {}
        self.caps = Series()
        """--max-rss, with a point at each change."""
        self.host = SeriesSet()
        self.peak_total_bytes: int | None = None
        self.peak_swap_bytes: float | None = None
        self.gpu_memory = SeriesSet()
        self.job_gpu_memory = SeriesSet()
        """The driver's figure for this job on each GPU, and for each seat in the pool."""
        self.bands: defaultdict[str, SeriesSet] = defaultdict(SeriesSet)
        """The allocator's figures by metric, for each GPU and each seat."""
        self.bucket_s = 0.0
        self.thinned_until_s = 0.0
        """Up to then, a series may hold only the least and greatest value of each bucket."""
        self.trials: list[Trial] = []
        """The latest of the ``done`` trials: all of them, unless some are in sealed segments."""
        self.trial_starts_s = array("d")
        self.failures: list[tuple[int, Trial]] = []
        """The first few, with their numbers, as is ``compiled``."""
        self.compiled: list[tuple[int, Trial]] = []
        self.compiled_count = 0
        self.kernels: dict[str, int] = {}
        self.dots = Dots()
        self.best_so_far: dict[str, Staircase] = {}
        self.counted_causes = Causes()
        self.causes_counted = 0
        self.segment_began: tuple[float, int] | None = None
        """When the newest segment did, and how many trials were done by then."""
        self.statuses: Counter[str] = Counter()
        self.groups = Groups()
        self.findings = Findings()
        self.verdicts: dict[tuple[str, str], Verdict] = {}
        """By metric and source."""
        self.steps: list[Step] = []
        self.exit_code: int | None = None
        self.notices: list[Notice] = []
        self.outputs: deque[tuple[str, Output]] = deque(maxlen=_KEPT_OUTPUTS)
        self.output_count = 0
        self.starts: list[Began] = []
        self.first_device: str | None = None
        self.first_model: str | None = None
        """Of the GPU that a job's first trial ran on."""
        self.parts: list[Part] = []
        """Shards, ranks or other sources, if this state is merged from theirs."""

    @property
    def limit_bytes(self) -> int | None:
        """Several parts have a limit each, and none together."""
        if not self.parts:
            return super().limit_bytes
        limits = [part.limit_bytes for part in self.parts if part.peak_total_bytes]
        return limits[0] if len(limits) == 1 else None

    @property
    def beginnings(self) -> list[tuple[float, float]]:
        """Pairs of the run's clock and the wall's, wherever the first started or went on."""
        starts = self.starts or ([self.began] if self.began else [])
        return [(each.time_s, each.unix_s) for each in starts if each.unix_s > 0]

    @property
    def later_device(self) -> str | None:
        """Set once a shard has been requeued to another model of GPU than it began on."""
        device = self.plan.device_name if self.plan and self.request.parts else None
        return None if device == self.first_device or self.request.job else device

    def device_of(self, event: Event) -> str | None:
        """The model of GPU that a result is ranked under, if that is not the run's first."""
        if self.request.job and isinstance(event, Trial) and event.gpu in self.gpus:
            model = self.gpus[event.gpu].name
            self.first_model = self.first_model or model
            return None if model == self.first_model else model
        return self.later_device if self.request.parts else None

    def left_s(self) -> float | None:
        if not self.parts:
            return super().left_s()
        if any(part.state in ("queued", "paused") for part in self.parts):
            return None
        return max((part.left_s for part in self.parts if part.left_s is not None), default=None)

    def winners(self) -> list[Winner]:
        return [winner for group in self.groups.values() if (winner := group.winner())]

    @property
    def forgotten(self) -> int:
        """How many trials came before ``trials``."""
        return self.done - len(self.trials)

    def causes(self) -> Causes:
        if new := self.done - self.causes_counted:
            self.counted_causes.add(self.trials[-new:])
            self.causes_counted = self.done
        return self.counted_causes

    def series_sets(self) -> dict[str, SeriesSet]:
        named = {"host": self.host, "gpus": self.gpu_memory, "job": self.job_gpu_memory}
        return named | {f"bands of {name}": each for name, each in self.bands.items()}

    def forget(self, until_s: float, done: int) -> None:
        """Keep only an overview of what is sealed, so that weeks take no more room than hours."""
        from gpumon.state import thinning  # a short run never waits for NumPy

        self.causes()
        count = max(0, done - self.forgotten)
        del self.trials[:count], self.trial_starts_s[:count]
        self.bucket_s, self.thinned_until_s = thinning.bucket_for(until_s, BUCKETS), until_s
        for each in self.series_sets().values():
            each |= {name: thinning.thinned(each[name], self.bucket_s, until_s) for name in each}
        if len(self.dots.times_s) > BUCKETS:
            self.dots = thinning.thinned_dots(self.dots, 4 * self.bucket_s, until_s)

    def name_of(self, source: str) -> str:
        """As exports name it: ``ROLE:PID`` for a process, after its part if the run has several."""
        process = self.processes.get(source)
        if process is None or not process.pid:
            return source
        return f"{process.part}/" * bool(process.part) + f"{process.role}:{process.pid}"

    def become(self, other: "RunState") -> None:
        """Take on another state, for those who hold this one."""
        vars(self).update(vars(other))

    def lose_backend(self) -> None:
        """There will be no more events. If the run had not ended, its backend died."""
        if self.is_live:
            self.apply(StateChanged(self.time_s, "interrupted", BACKEND_DIED))

    def apply(self, event: Event) -> None:
        if isinstance(event, Trial):
            self._add_trial(event)
        super().apply(event)
        self.groups.apply(event, self.device_of(event))
        self.findings.apply(event)
        if notice := notice_of(event):
            self.notices.append(notice)
        if isinstance(event, Began):
            self.starts.append(event)
        match event:
            case Sample():
                self._add_host_sample(event)
                self._add_gpu_sample(event)
                for name, value in event.values.get(metrics.TRACE, {}).items():
                    self.host.add_one(name, event.time_s, value)
            case ProcessStarted():
                self.processes[event.source] = self.alive[event.source]
            case Output():
                process = self.processes.get(event.source)
                self.outputs.append((process.label if process else "job", event))
                self.output_count += 1
            case SegmentBegan():
                if self.segment_began:  # the one before last has surely been sealed
                    self.forget(*self.segment_began)
                self.segment_began = event.time_s, self.done
            case Planned():
                self.first_device = self.first_device or event.device_name
            case Step():
                self.steps.append(event)
            case JobEnded():
                self.exit_code = None if event.again else event.exit_code
            case Judged():
                for metric, verdicts in event.verdicts.items():
                    self.verdicts.update({(metric, key): each for key, each in verdicts.items()})
            case LimitsChanged():
                self.caps.add(event.time_s, event.limits.max_rss_bytes)
            case Began() | StateChanged() if isinstance(event, Began) or not self.is_live:
                for each in self.series_sets().values():
                    each.add(event.time_s, {})

    def _add_host_sample(self, sample: Sample) -> None:
        if (readings := sample.values.get(metrics.RSS)) is None:
            return
        self.peak_total_bytes = max(self.peak_total_bytes or 0, self.total_bytes or 0) or None
        if self.job_swap_bytes is not None:
            self.peak_swap_bytes = max(self.peak_swap_bytes or 0, self.job_swap_bytes)
        sums: Figures = {TOTAL: self.total_bytes if readings else None}
        for source, rss_bytes in readings.items():
            if rss_bytes is not None and (process := self.alive.get(source)):
                name = process.series
                # Never a worker plus its predecessor: the newer comes later, and counts.
                sums[name] = rss_bytes + (0 if process.number else sums.get(name) or 0)
        self.host.add(sample.time_s, sums)

    def _add_gpu_sample(self, sample: Sample) -> None:
        time_s, values = sample.time_s, sample.values
        for uuid in values.get(metrics.GPU_USED, ()):
            self.gpu_memory.add_one(uuid, time_s, self.gpu_figures[uuid][metrics.GPU_USED])
            self.job_gpu_memory.add_one(uuid, time_s, self.gpu_figures[uuid][metrics.GPU_JOB])
        if metrics.PROCESS_GPU in values:
            for number, process in self.workers.items():
                self.job_gpu_memory.add_one(worker_series(number), time_s, process.gpu_bytes)
        if metrics.ALLOCATED in values:
            now = self.allocators() | {
                worker_series(number): summed(list(process.allocators.values()))
                for number, process in self.workers.items()
                if process.allocators
            }
            for name in {*self.bands, *now}:
                self.bands[name].add(time_s, now.get(name, {}))

    def _add_trial(self, trial: Trial) -> None:
        process = self.processes.get(trial.source)
        began_s = process.last_began_s if process else None
        self.trials.append(trial)
        self.trial_starts_s.append(trial.time_s if began_s is None else began_s)
        self.statuses[trial.outcome.status] += 1
        candidate, number = trial.candidate, self.done + 1
        if trial.outcome.status != "ok" and len(self.failures) < KEPT_EXAMPLES:
            self.failures.append((number, trial))
        if trial.timing == "compile_only" and trial.outcome.resources:
            self.compiled_count += 1
            if len(self.compiled) < KEPT_EXAMPLES:
                self.compiled.append((number, trial))
        kernel = self.kernels.setdefault(candidate.kernel, len(self.kernels))
        height = self.dots.add(trial, kernel, number)
        if trial.timing == "measured" and not math.isnan(height):
            key = group_key(candidate.kernel, candidate.shape, self.device_of(trial))
            descend(self.best_so_far.setdefault(key, []), trial.time_s, height)
