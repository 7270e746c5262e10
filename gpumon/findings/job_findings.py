"""Trouble in another program's job: its training steps, and standing still."""

import statistics
from collections import deque

from gpumon.findings.kinds import finding
from gpumon.findings.lookups import Lookups
from gpumon.findings.stalls.job import JobStalls
from gpumon.findings.words.jobs import HostBound, NonFiniteLoss
from gpumon.protocol.events import Event, Found, Step, withdrawn
from gpumon.state.current import CurrentState
from gpumon.state.steps import compile_steps

_RECENT_STEPS = 20
_MIN_STEPS = 3
_SERIES = "Steps"


class JobFindings:
    def __init__(self, current: CurrentState, lookups: Lookups) -> None:
        self._stalls = JobStalls(current, lookups)
        self._steps: deque[Step] = deque(maxlen=_RECENT_STEPS)
        self._seen = 0
        self._host_bound: Found | None = None
        self._non_finite: Found | None = None
        self._passed: dict[str, Found] = {}

    def apply(self, event: Event) -> None:
        self._stalls.apply(event)
        if isinstance(event, Step):
            self._steps.append(event)
            self._seen += 1
            self._judge_loss(event)
            self._judge_pace()

    def findings(self) -> list[Found]:
        holding = {f.kind: f for f in (self._host_bound, self._non_finite) if f}
        passed, self._passed = self._passed, {}
        return [*(passed | holding).values(), *self._stalls.findings()]

    def _judge_loss(self, step: Step) -> None:
        if step.non_finite and self._non_finite is None:
            self._non_finite = finding(_SERIES, NonFiniteLoss(step.step))
        elif step.loss is not None and self._non_finite:
            # A log may be read faster than it is judged.
            self._passed[self._non_finite.kind] = withdrawn(self._non_finite)
            self._non_finite = None

    def _judge_pace(self) -> None:
        steps = list(self._steps)
        steady = steps[compile_steps(steps) :] if self._seen == len(steps) else steps
        pairs = [
            (s.python_ms, s.device_ms) for s in steady if s.python_ms is not None and s.device_ms
        ]
        bound = [pair for pair in pairs if pair[0] > pair[1]]
        share = len(bound) / max(1, len(pairs))
        if len(pairs) < _MIN_STEPS or share <= (0.3 if self._host_bound else 0.5):
            self._host_bound = None
            return
        python_ms, device_ms = (statistics.median(times) for times in zip(*bound, strict=True))
        devices = max(step.devices or 1 for step in steady)
        self._host_bound = finding(_SERIES, HostBound(python_ms, device_ms, devices))
