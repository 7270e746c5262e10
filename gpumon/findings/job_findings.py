"""Trouble in another program's job: its training steps, and standing still."""

import statistics
from collections import deque

from gpumon.findings.lookups import Lookups
from gpumon.protocol.events import Event, Found, ProcessEnded, StateChanged, Step, Trial, withdrawn
from gpumon.state.present import Present
from gpumon.state.steps import compile_steps
from gpumon.units import format_duration, format_ms

_RECENT_STEPS = 20
_MIN_STEPS = 3
_SERIES = "Steps"
_STALL_S = 60.0
_STALL_TIMES = 10
_BUSY_PERCENT = 5


class JobFindings:
    def __init__(self, present: Present, lookups: Lookups) -> None:
        self._present, self._lookups = present, lookups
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
            message = f"The loss is not a finite number from step {step.step:,}."
            advice = "Later steps are wasted. Lower the learning rate, or look for an overflow."
            self._non_finite = Found(
                0, "non_finite_loss", _SERIES, message, advice, evidence={"step": step.step}
            )
        elif (
            step.loss is not None and self._non_finite
        ):  # a log may be read faster than it is judged
            self._passed["non_finite_loss"] = withdrawn(self._non_finite)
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
        self._host_bound = Found(
            0,
            "host_bound",
            _SERIES,
            f"Python takes {format_ms(python_ms)} of a step, and "
            f"{f'the {devices} devices' if devices > 1 else 'the device'} {format_ms(device_ms)}.",
            "Faster kernels or more GPUs will gain little. Use a JIT or graphs, or larger batches.",
            evidence={"python_ms": python_ms, "device_ms": device_ms, "devices": devices},
        )

    def _stall(self) -> Found | None:
        """With no word of its candidates: nothing ends, and only a compiler is at work, if any."""
        present = self._present
        alive = list(present.alive.values())
        if present.request.job is None or not alive or present.state != "running":
            return None
        if any(
            p.doing or (p.role != "compiler" and (p.cpu_percent or 0) >= _BUSY_PERCENT)
            for p in alive
        ):
            self._active_s = present.time_s
        if self._active_s is None and present.workers:  # it may have hung before we came
            self._active_s = present.time_s
        waited_s = 0 if self._active_s is None else present.time_s - self._active_s
        if waited_s < max(_STALL_S, _STALL_TIMES * statistics.median(self._gaps_s)):
            return None
        process = max(alive, key=lambda each: each.cpu_percent or 0)
        command = self._lookups.command_of(process.pid or 0)[:200] or process.name
        is_busy = (process.cpu_percent or 0) >= _BUSY_PERCENT
        return Found(
            present.time_s,
            "stall",
            "Job",
            f"The job has made no progress for {format_duration(round(waited_s))}. "
            f"Process {process.pid}, `{command}`, is {'all that is busy' if is_busy else 'idle'}.",
            "A compile may be running away."
            if is_busy
            else "A pool that lost a worker waits for good.",
            evidence={"pid": process.pid, "command": command, "waited_s": round(waited_s)},
        )
