"""Trouble in another program's job: its training steps, and standing still."""

import statistics
from collections import deque

from gpumon.findings.kinds import finding
from gpumon.findings.lookups import Lookups
from gpumon.findings.words.jobs import HostBound, JobStall, NonFiniteLoss
from gpumon.protocol.events import Event, Found, ProcessEnded, StateChanged, Step, Trial, withdrawn
from gpumon.state.current import CurrentState
from gpumon.state.steps import compile_steps

_RECENT_STEPS = 20
_MIN_STEPS = 3
_SERIES = "Steps"
_STALL_S = 60.0
_STALL_TIMES = 10
_BUSY_PERCENT = 5


class JobFindings:
    def __init__(self, current: CurrentState, lookups: Lookups) -> None:
        self._current, self._lookups = current, lookups
        self._steps: deque[Step] = deque(maxlen=_RECENT_STEPS)
        self._seen = 0
        self._host_bound: Found | None = None
        self._non_finite: Found | None = None
        self._passed: dict[str, Found] = {}
        self._active_s: float | None = None
        self._gaps_s: deque[float] = deque([0], maxlen=_RECENT_STEPS)
        self._progress_s = 0.0

    def apply(self, event: Event) -> None:
        if isinstance(event, Step):
            self._steps.append(event)
            self._seen += 1
            self._judge_loss(event)
            self._judge_pace()
        if isinstance(event, Step | Trial):
            self._gaps_s.append(event.time_s - self._progress_s)
            self._active_s = self._progress_s = event.time_s
        elif self._active_s and isinstance(event, ProcessEnded | StateChanged):
            self._active_s = event.time_s

    def findings(self) -> list[Found]:
        holding = {f.kind: f for f in (self._host_bound, self._non_finite, self._stall()) if f}
        passed, self._passed = self._passed, {}
        return list((passed | holding).values())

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

    def _stall(self) -> Found | None:
        """With no word of its candidates: nothing ends, and only a compiler is at work, if any."""
        current = self._current
        alive = list(current.processes.alive.values())
        if current.request.job is None or not alive or current.state != "running":
            return None
        busy = [each for each in alive if (each.cpu_percent or 0) >= _BUSY_PERCENT]
        if any(each.doing for each in alive) or any(each.role != "compiler" for each in busy):
            self._active_s = current.time_s
        if self._active_s is None and current.processes.workers:  # it may have hung before we came
            self._active_s = current.time_s
        waited_s = 0 if self._active_s is None else current.time_s - self._active_s
        if waited_s < max(_STALL_S, _STALL_TIMES * statistics.median(self._gaps_s)):
            return None
        process = max(alive, key=lambda each: each.cpu_percent or 0)
        command = self._lookups.command_of(process.pid or 0)[:200] or process.name
        return finding("Job", JobStall(process.pid, command, round(waited_s), is_busy=bool(busy)))
