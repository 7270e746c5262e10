"""A run as it stands after some number of its events. Live and finished runs are read alike.

Each part folds the events that concern it (``apply``), stays bounded (``trim``), and can be made
from the parts of several shards (``merge``). The whole is stored and sent as it is, so a new
field needs only a default.
"""

from dataclasses import dataclass, field

from gpumon.protocol.endings import RunEnding
from gpumon.protocol.events import (
    CrossChecked,
    Event,
    Retimed,
    SegmentBegan,
    StateChanged,
    Step,
    Trial,
)
from gpumon.state.current import CurrentState
from gpumon.state.curves import BUCKETS, Curves
from gpumon.state.findings import Findings, died
from gpumon.state.inspections import Inspections
from gpumon.state.log import Log
from gpumon.state.processes import Processes
from gpumon.state.series import bucket_for
from gpumon.state.steps import Steps
from gpumon.state.trials import Trials
from gpumon.state.verdicts import LatestVerdicts


@dataclass(eq=False)
class RunState(CurrentState):
    processes: Processes = field(default_factory=Processes)
    trials: Trials = field(default_factory=Trials)
    curves: Curves = field(default_factory=Curves)
    steps: Steps = field(default_factory=Steps)
    log: Log = field(default_factory=Log)
    findings: Findings = field(default_factory=Findings)
    verdicts: LatestVerdicts = field(default_factory=LatestVerdicts)
    inspections: Inspections = field(default_factory=Inspections)
    first_model: str | None = None
    """Of the GPU that a job's first trial ran on."""
    segment_began: tuple[float, int] | None = None
    """When the newest segment did, and how many trials were done by then."""

    @property
    def lacks_finals(self) -> bool:
        """Whether a stop would leave a sweep's winners with only their first timings."""
        groups = self.trials.groups.values()
        return self.request.job is None and any(group.needs_final for group in groups)

    def device_of(self, event: Trial | Retimed | CrossChecked) -> str | None:
        """The model of GPU that a result is ranked under, if that is not the run's first."""
        if self.request.job is None:  # a shard may be requeued to another model
            device = self.plan.device_name if self.plan and self.request.parts else None
            return None if device == self.first_device else device
        if isinstance(event, Trial) and (gpu := self.gpus.cards.get(event.gpu or "")):
            self.first_model = self.first_model or gpu.name
            return None if gpu.name == self.first_model else gpu.name
        return None

    def name_of(self, source: str) -> str:
        """As exports name it: ``ROLE:PID`` for a process, after its part if the run has several."""
        process = self.processes.known.get(source)
        if process is None or not process.pid:
            return source
        return f"{process.part}/" * bool(process.part) + f"{process.role}:{process.pid}"

    def become(self, other: "RunState") -> None:
        """Take on another state, for those who hold this one."""
        vars(self).update(vars(other))

    def lose_backend(self, has_died: bool = True) -> None:
        """There will be no more events. If the run had not ended, its backend died.

        That is not known of a copy, which may have been made while the run was going.
        """
        if not self.is_live:
            return
        reason = "The backend died. Everything that it recorded is kept."
        if has_died and self.request.job:
            reason += " The job may still be running, unwatched."
        ending = RunEnding(
            "lost",
            reason,
            in_flight=self.processes.in_flight(),
            total_bytes=self.host.total_bytes,
            limit_bytes=self.limit_bytes,
        )
        if has_died and not self.parts:
            self.apply(died(ending, self.time_s))
        self.apply(StateChanged(self.time_s, "interrupted", reason, False, "backend_died", ending))

    def apply(self, event: Event) -> None:
        super().apply(event)
        match event:
            case Trial():
                process = self.processes.known.get(event.source)
                began_s = process.last_began_s if process else None
                began_s = event.time_s if began_s is None else began_s
                self.add_trial(event, self.done, began_s, self.device_of(event))
            case Retimed() | CrossChecked():
                if changed := self.trials.revise(event, self.device_of(event)):
                    self.curves.dots = self.curves.dots.revised(changed)
            case Step():
                self.steps.apply(event)
            case SegmentBegan():
                if self.segment_began:  # the one before last has surely been sealed
                    self.trim(*self.segment_began)
                self.segment_began = event.time_s, self.done
            case _:
                self.curves.apply(event, self)
                self.log.apply(event, self.processes)
                self.findings.apply(event)
                self.inspections.apply(event)
                self.verdicts.apply(event)
                self.verdicts.trim(self.processes.trim())

    def add_trial(self, trial: Trial, number: int, began_s: float, device: str | None) -> None:
        trial = self.trials.add(trial, number, began_s, device)
        self.curves.dots.add(trial, self.trials.kernels[trial.candidate.kernel], number)

    def trim(self, until_s: float, done: int) -> None:
        """Keep only an overview of what is sealed, so that weeks take no more room than hours."""
        self.trials.trim(done)
        self.curves.trim(bucket_for(until_s, BUCKETS), until_s)
        self.curves.thinned_until_s = until_s
