"""Taking an earlier run's outcomes, for the candidates that it ran on the same code and device."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from gpumon.backend.recorder import Recorder
from gpumon.backend.sweep.messages import Ready
from gpumon.errors import GpumonError
from gpumon.protocol.events import LimitsChanged, Notice, Planned, Retimed, Trial
from gpumon.protocol.records import Candidate, Outcome, Request
from gpumon.runlog.source import Source
from gpumon.state.revisions import of_finalist
from gpumon.state.winners import group_key
from gpumon.views.wording import counted
from gpumon.worker.identity import SPACE, SPEC

_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")
_OF_THE_MACHINE = re.compile(r"(ModuleNotFound|Import|FileNotFound|Permission|OS)Error\b")
_Differences = Callable[[dict[str, str]], dict[str, str]]
"""From an earlier identity to what differs now, in words."""


def key_of(candidate: Candidate) -> bytes:
    return msgspec.json.encode(replace(candidate, id=0), order="sorted")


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

        def note(trial: Trial, **changes: Any) -> None:
            outcome = replace(trial.outcome, **changes)
            if _still_holds(outcome, has_more_time=(timeout_s or math.inf) > (had_s or 0)):
                run.trials[trial.candidate.id] = replace(trial, outcome=outcome)

        for event in source.events(samples=False):
            match event:
                case Planned():
                    run.plan = event
                case LimitsChanged():
                    had_s = event.limits.timeout_s
                case Notice(kind="changed"):
                    run.is_mixed = True
                case Trial(candidate=candidate, outcome=outcome):
                    kind = group_key(candidate.kernel, candidate.shape), outcome.output_class
                    sketch = sketches[kind] = outcome.output_sketch or sketches.get(kind)
                    note(event, output_class=None, output_sketch=sketch, footprint=None)
                case Retimed():
                    for each in event.finalists:
                        if trial := run.trials.pop(each.id, None):
                            note(trial, **of_finalist(each, trial.outcome) | {"first_ms": None})
        return run

    def objection(self, kernel: str, ready: Ready, differences: _Differences) -> str | None:
        """Why the outcomes of this kernel cannot be reused."""
        if self.plan is None or kernel not in self.plan.code:
            return "that run does not say what it depended on"
        if self.is_mixed:
            return "its code or its device changed while it ran"
        changes = differences(self.plan.identity)
        reasons = [words for name, words in changes.items() if not name.endswith((SPEC, SPACE))]
        if not reasons and self.plan.code[kernel] != ready.code[kernel]:
            return f"the code of {kernel} has changed, or an environment variable that it names"
        return "; ".join(reasons)


def _still_holds(outcome: Outcome, has_more_time: bool) -> bool:
    """Not if it may have come of that day's limits, other programs or missing files."""
    is_killed = outcome.status == "out_of_memory" or outcome.signal in _FROM_OUTSIDE
    is_late = outcome.status == "timeout" and has_more_time
    return not (is_killed or is_late or _OF_THE_MACHINE.match(outcome.error or ""))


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
            reasons = {name: run.objection(name, ready, differences) for name in ready.kernels}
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
