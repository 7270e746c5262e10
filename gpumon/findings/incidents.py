"""Trouble with one candidate or process: a runaway, a stall, or the kernel's OOM killer."""

import math
from collections import Counter, deque

from gpumon.findings.kinds import finding
from gpumon.findings.lives import RECENT_TRIALS
from gpumon.findings.lookups import Lookups
from gpumon.findings.stalls.candidates import CandidateStalls
from gpumon.findings.words.candidates import Runaway, RunawayStage, candidate_name
from gpumon.findings.words.host import OomKill
from gpumon.protocol import metrics
from gpumon.protocol.events import Event, Found, Notice, ProcessEnded, Sample, Trial, TrialStarted
from gpumon.protocol.records import Candidate
from gpumon.state.current import CurrentState
from gpumon.state.processes import ProcessState
from gpumon.units import GIB

_RUNAWAY_BYTES = GIB
_RUNAWAY_SHARE = 0.25
_RUNAWAY_TIMES = 4


class Incidents:
    def __init__(self, current: CurrentState, lookups: Lookups) -> None:
        self._current, self._stalls = current, CandidateStalls(current, lookups)
        self._peaks_bytes: deque[int] = deque(maxlen=RECENT_TRIALS)
        self._most_bytes: dict[str, int] = {}
        """By worker: the most that its candidate has been seen to take."""
        self._runaways: Counter[str] = Counter()
        self._passed: dict[str, Found] = {}
        self._killed: dict[str, Found] = {}
        """A kernel has one finding, in which these come before any that only took much."""
        self._children: dict[str, list[ProcessState]] = {}
        self._oom_kills = 0
        self._oom_victim: int | None = None

    def apply(self, event: Event) -> None:
        self._stalls.apply(event)
        process = self._current.processes.alive.get(getattr(event, "source", ""))
        if isinstance(event, Trial):
            self._take_trial(event)
        elif isinstance(event, TrialStarted) and process:
            self._most_bytes[event.source] = 0
        elif isinstance(event, ProcessEnded):
            self._most_bytes.pop(event.source, None)
        elif isinstance(event, Notice) and event.code == "oom_killer":
            self._oom_victim = event.worker or 0
        elif isinstance(event, Sample):
            count = event.values.get(metrics.OOM_KILLS, {}).get(metrics.HOST)
            self._oom_kills = int(count or self._oom_kills)

    def findings(self) -> list[Found]:
        runaways, self._passed = self._passed, {}
        busy = [each for each in self._current.processes.alive.values() if each.doing]
        self._children = {}
        for process in self._current.processes.alive.values():
            if process.owner:
                self._children.setdefault(process.owner, []).append(process)
        for process in busy:
            if found := self._running_away(process):
                runaways[found.series] = found
        runaways, self._killed = runaways | self._killed, {}
        return [*runaways.values(), *self._stalls.findings(), *filter(None, [self._oom_kill()])]

    def _family(self, worker: ProcessState) -> list[ProcessState]:
        return [worker, *self._children.get(worker.source, ())]

    def _take_trial(self, trial: Trial) -> None:
        outcome = trial.outcome
        own_peak = outcome.footprint.peak_bytes if outcome.footprint else None
        peak_bytes = max(own_peak or 0, self._most_bytes.get(trial.source, 0))
        has_died = outcome.status == "out_of_memory" and trial.rss_bytes is None
        was_killed = has_died and not self._current.request.job
        is_usual = self._peaks_bytes and peak_bytes < _RUNAWAY_TIMES * self._peaks_bytes[-1]
        if was_killed or (not is_usual and peak_bytes >= self._too_much_bytes()):
            self._runaways[trial.candidate.kernel] += 1
            stage: RunawayStage = "killed" if was_killed else "ended"
            error = outcome.error if was_killed else None
            found = self._runaway(trial.candidate, stage, peak_bytes, trial.pid, error=error)
            (self._killed if was_killed else self._passed)[found.series] = found
        if outcome.status == "ok":
            self._peaks_bytes.append(peak_bytes)

    def _too_much_bytes(self) -> float:
        share_bytes = _RUNAWAY_SHARE * (self._current.limit_bytes or math.inf)
        if not self._peaks_bytes:  # with nothing to compare with, only the limit tells
            return 2 * share_bytes
        return max(min(_RUNAWAY_BYTES, share_bytes), _RUNAWAY_TIMES * max(self._peaks_bytes))

    def _running_away(self, worker: ProcessState) -> Found | None:
        if not isinstance(worker.doing, TrialStarted) or not worker.doing.rss_bytes:
            return None
        # The largest process, not the sum: a forked child repeats its parent's pages.
        largest = max(self._family(worker), key=lambda each: each.rss_bytes or 0)
        grown_bytes = (largest.rss_bytes or 0) - worker.doing.rss_bytes
        self._most_bytes[worker.source] = max(grown_bytes, self._most_bytes[worker.source])
        if grown_bytes < self._too_much_bytes():
            return None
        names = {
            "worker_name": worker.label,
            "child_name": None if largest is worker else largest.name,
        }
        return self._runaway(worker.doing.candidate, "running", grown_bytes, largest.pid, **names)

    def _runaway(
        self,
        candidate: Candidate,
        stage: RunawayStage,
        peak_bytes: int,
        pid: int | None,
        **texts: str | None,
    ) -> Found:
        is_running = stage == "running"
        facts = Runaway(
            candidate=candidate_name(candidate),
            stage=stage,
            peak_bytes=peak_bytes or None,
            usual_peak_bytes=max(self._peaks_bytes, default=None),
            pid=pid or 0,
            candidates=self._runaways[candidate.kernel] + is_running,
            is_job=self._current.request.job is not None,
            **texts,
        )
        return finding(candidate.kernel, facts, active=is_running)

    def _oom_kill(self) -> Found | None:
        current, victim = self._current, self._oom_victim
        if not (count := max(self._oom_kills, int(victim is not None))):
            return None
        is_guard_off = not (current.limits.guard or current.request.job)
        return finding("Host", OomKill(count, current.limit_bytes, victim, is_guard_off))
