"""A candidate that takes far longer than is usual."""

import math
import statistics
from collections import deque

from gpumon.findings.lives import RECENT_TRIALS
from gpumon.findings.lookups import Lookups
from gpumon.findings.stalls.evidence import (
    LONG_PATIENCE_S,
    PATIENCE_S,
    USUAL_TIMES,
    command_of,
    stacks_of,
    stall,
)
from gpumon.findings.stalls.meters import ActivityMeters
from gpumon.findings.words.candidates import candidate_name
from gpumon.findings.words.stalls import CandidateStall
from gpumon.protocol.events import (
    Event,
    Found,
    Inspected,
    InspectionStarted,
    JobEnded,
    Trial,
    TrialStarted,
)
from gpumon.state.current import CurrentState
from gpumon.state.processes import ProcessState
from gpumon.units import format_kernel

_LEAST_S = 30.0


class CandidateStalls:
    def __init__(self, current: CurrentState, lookups: Lookups) -> None:
        self._current, self._lookups = current, lookups
        self._durations_s: deque[float] = deque(maxlen=RECENT_TRIALS)
        self._meters = ActivityMeters(lookups, every_s=0)
        self._computed_s: dict[str, float] = {}
        """When each process of the slowest worker's family was last seen to use the CPU."""
        self._restarts = 0
        self._traced_pid = 0
        """A sweep's worker whose candidates are slow because of the tracer."""

    def apply(self, event: Event) -> None:
        if isinstance(event, JobEnded):
            self._restarts += event.again
        elif isinstance(event, InspectionStarted | Inspected) and not self._current.request.job:
            self._traced_pid = event.pid if isinstance(event, InspectionStarted) else 0
        elif isinstance(event, Trial) and event.outcome.status != "timeout":
            worker = self._current.processes.alive.get(event.source)
            if worker and worker.last_began_s is not None:
                self._durations_s.append(event.time_s - worker.last_began_s)

    def findings(self) -> list[Found]:
        current, lookups = self._current, self._lookups
        alive, timeout_s = current.processes.alive.values(), current.limits.timeout_s
        busy = (each for each in alive if each.doing and each.pid != self._traced_pid)
        worker = max(busy, key=lambda each: lookups.busy_s_of(each.source) or 0, default=None)
        if worker is None or (doing := worker.doing) is None:
            return []
        waited_s = lookups.busy_s_of(worker.source) or 0
        usual_s = statistics.median(self._durations_s) if self._durations_s else None
        least_s = min(PATIENCE_S if usual_s is None else _LEAST_S, (timeout_s or math.inf) / 2)
        patience_s = max(least_s, USUAL_TIMES * (usual_s or 0))
        if waited_s < patience_s / 2:
            return []
        family = [worker, *(each for each in alive if each.owner == worker.source)]
        family += [each for each in alive if each.owner in {one.source for one in family[1:]}]
        working = self._working(family, within_s=patience_s / 2)
        if waited_s < patience_s or lookups.wait_of(worker.pid or 0, 0).kind == "terminal":
            return []
        if isinstance(doing, TrialStarted):
            kernel, task = doing.candidate.kernel, candidate_name(doing.candidate)
        else:
            kernel, task = doing.kernel, f"a finalist of {format_kernel(doing.kernel, doing.shape)}"
        child = max(reversed(working or family), key=lambda each: each.cpu_percent or 0)
        job = None if worker.is_own_worker else current.request.job
        can_restart = job is None or job.restarts > self._restarts
        facts = CandidateStall(
            candidate=task,
            pid=child.pid,
            command=None if child is worker else command_of(child, lookups),
            cpu_percent=child.cpu_percent,
            waited_s=round(waited_s),
            usual_s=usual_s,
            worker_name=worker.series,
            worker_pid=worker.pid,
            timeout_s=timeout_s,
            is_job=job is not None,
            is_working=bool(working),
            has_restart=can_restart,
            restarts=job.restarts if job else 0,
        )
        # A slow compile looks just the same, and is far more common than one that never ends.
        is_hung = waited_s >= (LONG_PATIENCE_S if working else PATIENCE_S)
        is_alarm = is_hung and not (timeout_s and can_restart and waited_s < 2 * timeout_s)
        found = stall(kernel, facts, stacks_of(family, doing.time_s, lookups), is_alarm)
        return [found] if found else []

    def _working(self, family: list[ProcessState], within_s: float) -> list[ProcessState]:
        """Compilers that come and go between two samples count for the process that ran them."""
        now_s = self._current.time_s
        for source, activity in (self._meters.read(now_s, family) or {}).items():
            if activity.has_computed or activity.is_busy:
                self._computed_s[source] = now_s
        self._computed_s = {s: t for s, t in self._computed_s.items() if now_s - t <= within_s}
        return [each for each in family if each.source in self._computed_s]
