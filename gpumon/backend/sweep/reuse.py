"""Taking an earlier run's outcomes, for the candidates that it ran on the same code and device."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from gpumon.backend.recorder import Recorder
from gpumon.backend.sweep.messages import Ready
from gpumon.errors import GpumonError
from gpumon.protocol.events import LimitsChanged, Notice, Planned, Retimed, Trial
from gpumon.protocol.records import Candidate, Request
from gpumon.runlog.source import Source
from gpumon.state.revisions import of_finalist
from gpumon.state.winners import group_key
from gpumon.views.wording import counted
from gpumon.worker.identity import SPACE, SPEC, THREADS

_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")
_Differences = Callable[[dict[str, str]], dict[str, str]]
"""From an earlier identity to what differs now, in words."""


def key_of(candidate: Candidate) -> bytes:
    return msgspec.json.encode(
        (candidate.kernel, candidate.shape, candidate.config), order="sorted"
    )


@dataclass
class EarlierRun:
    """A run, or one of its shards."""

    plan: Planned | None = None
    is_mixed: bool = False
    """Whether it went on after its code or its device had changed."""
    trials: dict[int, Trial] = field(default_factory=dict)

    @classmethod
    def read(cls, source: Source, timeout_s: float | None) -> "EarlierRun":
        """With the finals' outcomes, but not the votes': new configs may change the majority."""
        run, had_s = cls(), source.request.limits.timeout_s
        sketches: dict[tuple[str, int | None], str | None] = {}
        for event in source.events(samples=False):
            match event:
                case Planned():
                    run.plan = event
                case LimitsChanged():
                    had_s = event.limits.timeout_s
                case Notice(kind="changed"):
                    run.is_mixed = True
                case Trial(candidate=candidate, outcome=outcome):
                    if _depends_on_its_run(event, (timeout_s or math.inf) > (had_s or 0)):
                        continue
                    kind = group_key(candidate.kernel, candidate.shape), outcome.output_class
                    sketch = sketches[kind] = outcome.output_sketch or sketches.get(kind)
                    bare = replace(outcome, output_class=None, output_sketch=sketch, footprint=None)
                    run.trials[candidate.id] = replace(event, outcome=bare)
                case Retimed():
                    for each in event.finalists:
                        if trial := run.trials.get(each.id):
                            changes = of_finalist(each, trial.outcome) | {"first_ms": None}
                            outcome = replace(trial.outcome, **changes)
                            run.trials[each.id] = replace(trial, outcome=outcome)
        return run

    def reasons_against(self, ready: Ready, differences: _Differences) -> dict[str, str]:
        """For each kernel of the new run. An empty one lets its outcomes be reused."""
        if self.plan is None or THREADS not in self.plan.identity:
            return dict.fromkeys(ready.kernels, "that run does not say what it depended on")
        if self.is_mixed:
            return dict.fromkeys(ready.kernels, "its code or its device changed while it ran")
        changes = differences(self.plan.identity)
        others = "; ".join(words for name, words in changes.items() if name not in (SPEC, SPACE))
        reasons = dict.fromkeys(ready.kernels, others)
        for kernel in ready.kernels if SPEC in changes and not others else ():
            if kernel not in self.plan.code:
                reasons[kernel] = changes[SPEC]
            elif self.plan.code[kernel] != ready.code.get(kernel):
                reasons[kernel] = f"the spec of {kernel} has changed in more than its plain values"
        return reasons


def _depends_on_its_run(trial: Trial, has_more_time: bool) -> bool:
    outcome = trial.outcome
    is_killed = outcome.status == "out_of_memory" or outcome.signal in _FROM_OUTSIDE
    return is_killed or (outcome.status == "timeout" and has_more_time)


class Reuse:
    def __init__(self, request: Request, recorder: Recorder) -> None:
        self._place, self._recorder = request.reuse, recorder
        self._runs: list[EarlierRun] = []
        self._trials: dict[bytes, Trial] = {}
        try:
            if self._place:
                from gpumon.sources.opening import open_source  # most backends never need it

                with contextlib.closing(open_source(self._place)) as source:
                    timeout_s = request.limits.timeout_s
                    self._runs = [EarlierRun.read(part, timeout_s) for part in source.pieces()]
        except GpumonError as error:  # it may have been deleted before a resume
            recorder.notice("reuse", f"Nothing is reused. {error}")

    @property
    def names(self) -> list[str]:
        """In the earlier run's identity. A worker must say how each of them stands now."""
        return [name for run in self._runs if run.plan for name in run.plan.identity]

    def choose(self, ready: Ready, differences: _Differences) -> None:
        """Once the first worker has loaded the spec."""
        refusals: Counter[str] = Counter()
        for run in self._runs:
            reasons = run.reasons_against(ready, differences)
            for trial in run.trials.values():
                if reason := reasons.get(trial.candidate.kernel):
                    refusals[reason] += 1
                elif trial.candidate.kernel in reasons:
                    self._trials[key_of(trial.candidate)] = trial
        for reason, count in refusals.items():
            message = f"Not reusing {counted(count, 'result')} of {self._place}: {reason}."
            self._recorder.notice("reuse", message, code="refused")
        if self._trials or (self._runs and not refusals):
            message = f"Reusing up to {counted(len(self._trials), 'result')} of {self._place}."
            self._recorder.notice("reuse", message)
        self._runs = []

    def take(self, candidate: Candidate) -> Trial | None:
        return self._trials.pop(key_of(candidate), None) if self._trials else None
