"""Who leaks host memory, when that meets the limit, and what would cure it.

One cause is one finding: workers run the same code, so they share one, and the total has its own
only when no process explains it.
"""

import statistics
from collections import Counter, deque
from dataclasses import dataclass

from msgspec.structs import replace

from gpumon.findings.fitting import fitting_cap
from gpumon.findings.kinds import MAX_PIDS, finding
from gpumon.findings.lives import RECENT_TRIALS, Lives, Rates, trials_per_s
from gpumon.findings.rooms import Rooms
from gpumon.findings.verdicts import Verdicts
from gpumon.findings.words.leaks import Cure, HostLeak, Leakers, Who
from gpumon.leaks.detector import Leak
from gpumon.protocol import metrics
from gpumon.protocol.events import Event, Found, ProcessEnded, Sample, Trial, TrialStarted
from gpumon.protocol.records import Evidence, Footprint, Forecast, Remedy
from gpumon.state.caps import Cap
from gpumon.state.current import CurrentState
from gpumon.state.processes import COMPILERS, HELPERS, MAIN, OWN, TOTAL, WORKERS, ProcessState

_MIN_JOB_LIFE_S = 6
_EXPLAINED = 0.5
_MIN_PATIENCE_S = 15.0
_MAX_PATIENCE_S = 1200.0


@dataclass
class _Cause:
    series: str
    who: Who
    rates: Rates
    bytes_per_trial: float | None
    evidence: Evidence
    since_s: float
    above_bytes: float = 0
    """How far its peaks reach above what it holds now."""
    worker: int | None = None
    contained_by: Cure | None = None
    pid: int | None = None
    is_in_reach: bool = True
    """Whether a cap can have the processes that leak replaced."""


def _rates(leaks: list[Leak]) -> Rates:
    return (
        sum(leak.bytes_per_s for leak in leaks),
        sum(leak.low_bytes_per_s for leak in leaks),
        sum(leak.high_bytes_per_s for leak in leaks),
    )


class HostLeaks:
    def __init__(self, current: CurrentState, verdicts: Verdicts, rooms: Rooms) -> None:
        self._current, self._verdicts, self._rooms = current, verdicts, rooms
        self._is_job = current.request.job is not None
        self._lives = Lives(_MIN_JOB_LIFE_S) if self._is_job else Lives()
        self._lived_s = 0.0
        self._uncounted_bytes: Counter[str] = Counter()
        """By worker: what was left by candidates that made no trial, such as traced ones."""
        self._trials_s: deque[float] = deque(maxlen=RECENT_TRIALS)
        self._footprints: deque[Footprint] = deque(maxlen=RECENT_TRIALS)
        self._warm_bytes: deque[int] = deque(maxlen=8)
        self._unexplained_s: float | None = None
        self._has_surge_had_owner = False

    def apply(self, event: Event) -> None:
        processes = self._current.processes
        if isinstance(event, Trial):
            footprint = (event.rss_bytes and event.outcome.footprint) or Footprint()
            self._trials_s.append(event.time_s)
            self._footprints.append(footprint)
            if event.rss_bytes and event.source in processes.alive and not self._is_job:
                counted_bytes = event.rss_bytes - self._uncounted_bytes.get(event.source, 0)
                self._lives.add(event.source, event.time_s, counted_bytes)
                if footprint.first:
                    self._warm_bytes.append(event.rss_bytes)
        elif isinstance(event, TrialStarted) and (worker := processes.alive.get(event.source)):
            if (
                isinstance(last := worker.doing, TrialStarted)
                and last.rss_bytes
                and event.rss_bytes
            ):
                self._uncounted_bytes[event.source] += event.rss_bytes - last.rss_bytes
        elif isinstance(event, Sample) and self._is_job and metrics.RSS in event.values:
            # Another program's workers time nothing, so their lives are counted in seconds.
            if event.time_s - self._lived_s >= 0.95:
                self._lived_s = event.time_s
                for process in processes.workers.values():
                    if rss_bytes := event.values[metrics.RSS].get(process.source):
                        self._lives.add(process.source, event.time_s, rss_bytes)
        elif isinstance(event, ProcessEnded):
            self._lives.end(event.source)
            self._uncounted_bytes.pop(event.source, None)

    def findings(self) -> list[Found]:
        groups: dict[str, list[tuple[ProcessState, Leak]]] = {}
        leaks = self._verdicts.leaks(metrics.RSS)
        if surge := self._unexplained_surge(sum(each.bytes_per_s for each in leaks.values())):
            leaks |= self._shares_of(surge)
        for source, leak in leaks.items():
            if process := self._current.processes.alive.get(source):
                series = WORKERS if process.role in ("worker", "spare") else process.series
                groups.setdefault(series, []).append((process, leak))
        causes = [self._of_processes(series, members) for series, members in groups.items()]
        if WORKERS not in groups and (pooled := self._of_short_lives()):
            causes.append(pooled)
        if unexplained := self._of_total(sum(cause.rates[0] for cause in causes)):
            causes.append(unexplained)
        for cause in causes:
            cause.contained_by = self._container_of(cause) or cause.contained_by
        loose = [cause for cause in causes if not cause.contained_by]
        forecast = self._forecast([each for each in loose if each.series == TOTAL] or loose)
        fastest = max(loose, key=lambda cause: cause.rates[0], default=None)
        return [
            self._found(cause, None if cause.contained_by else forecast, cause is fastest)
            for cause in causes
        ]

    def _unexplained_surge(self, explained_bytes_per_s: float) -> Leak | None:
        """A sweep's guard deals with a surge, and the candidate behind it is a runaway."""
        room = self._rooms.of()
        return (
            None if self._rooms.is_guarded or room.explains(explained_bytes_per_s) else room.surge
        )

    def _shares_of(self, surge: Leak) -> dict[str, Leak]:
        """Of the processes that took it. Empty unless they took most of it."""
        grown: dict[str, float] = {}
        for source, process in self._current.processes.alive.items():
            low_bytes = self._verdicts.lowest_since(metrics.RSS, source, surge.since_s)
            if low_bytes is not None and process.rss_bytes:
                grown[source] = process.rss_bytes - low_bytes
        least_bytes = max(grown.values(), default=0) / 4
        grown = {source: size for source, size in grown.items() if size > least_bytes > 0}
        if sum(grown.values()) < _EXPLAINED * self._rooms.of().kept_bytes(surge.since_s):
            return {}
        return {source: surge.times(size / sum(grown.values())) for source, size in grown.items()}

    def _of_total(self, explained_bytes_per_s: float) -> _Cause | None:
        surge, now_s = self._unexplained_surge(explained_bytes_per_s), self._current.time_s
        # A surge is still seen for a moment after the process that made it has ended.
        self._has_surge_had_owner = bool(self._rooms.of().surge) and (
            self._has_surge_had_owner or not surge
        )
        surge = None if self._has_surge_had_owner else surge
        total = surge or self._verdicts.leak(metrics.PSS, metrics.JOB)
        if total is None or explained_bytes_per_s >= _EXPLAINED * total.bytes_per_s:
            self._unexplained_s = None
            return None
        if self._unexplained_s is None:
            self._unexplained_s = now_s
        # The total can show a leak before its owner does, and for a while after it is restarted.
        patience_s = min(_MAX_PATIENCE_S, self._unexplained_s - total.since_s)
        if not surge and now_s - self._unexplained_s < max(_MIN_PATIENCE_S, patience_s / 2):
            return None
        alive = self._current.processes.alive
        evidence: Evidence = {"since_s": total.since_s, "processes": len(alive)}
        return _Cause(TOTAL, "total", _rates([total]), None, evidence, total.since_s)

    def _trials_per_s(self) -> float | None:
        return trials_per_s(self._trials_s, self._current)

    def _of_processes(self, series: str, members: list[tuple[ProcessState, Leak]]) -> _Cause:
        members.sort(key=lambda member: member[0].number or 0)
        leaks = [leak for _, leak in members]
        rates, pace = _rates(leaks), self._trials_per_s()
        per_trial = rates[0] / pace if pace else None
        if series == WORKERS and not self._is_job:  # by the trials, whose pace may have changed
            lives = ((self._lives.alive.get(each.source), leak) for each, leak in members)
            slopes = (life.bytes_per_trial(leak.since_s) for life, leak in lives if life)
            per_trial = statistics.fmean([*filter(None, slopes)] or [0]) or None
        since_s = min(leak.since_s for leak in leaks)
        evidence: Evidence = {
            "since_s": since_s,
            "rss_bytes": sum(process.rss_bytes or 0 for process, _ in members),
            "pids": " ".join(str(process.pid) for process, _ in members[:MAX_PIDS]),
        }
        alive = self._current.processes.alive
        owners = {alive.get(process.owner or "", process).number for process, _ in members}
        return _Cause(
            series,
            Leakers.of([process for process, _ in members]),
            rates,
            per_trial,
            evidence,
            since_s,
            above_bytes=max(leak.peak_bytes - (p.rss_bytes or 0) for p, leak in members),
            worker=owners.pop() if len(owners) == 1 else None,
            pid=max(members, key=lambda member: member[1].bytes_per_s)[0].pid,
            is_in_reach=not self._is_job or all(process.cooperative for process, _ in members),
        )

    def _of_short_lives(self) -> _Cause | None:
        pooled, pace = self._lives.pooled(), self._trials_per_s()
        workers, each_s = self._current.processes.workers, max(1, self._current.request.interval_s)
        speed = len(workers) / each_s if self._is_job else pace
        if pooled is None or not speed:
            return None
        rates = tuple(bytes_per_trial * speed for bytes_per_trial in pooled)
        evidence: Evidence = {"workers_compared": len(self._lives.ended)}
        per_trial, now_s = rates[0] / pace if pace else None, self._current.time_s
        # Each restart frees it, so it is a threat only as a surge within one life.
        cause = _Cause(WORKERS, "workers", rates, per_trial, evidence, since_s=now_s)
        largest = max(workers.values(), key=lambda each: each.rss_bytes or 0, default=None)
        cause.pid = largest.pid if largest else None
        if self._is_job and not any(cap.acted for cap in self._current.caps.known.values()):
            cause.contained_by, cause.is_in_reach = "own_recycling", False
        return cause

    def _worker_count(self) -> int:
        current = self._current
        return (len(current.processes.workers) if self._is_job else current.limits.workers) or 1

    def _sizes(self) -> tuple[float, float, float]:
        """All but the workers; a worker after its first trial; and a candidate's peak."""
        alive, workers = self._current.processes.alive, self._current.processes.workers
        others = (p.rss_bytes or 0 for p in alive.values() if p.series in (OWN, MAIN, HELPERS))
        now = [each.rss_bytes or 0 for each in workers.values()]
        warm = statistics.median(self._warm_bytes) if self._warm_bytes else min(now, default=0)
        return sum(others), warm, max((f.peak_bytes or 0 for f in self._footprints), default=0)

    def _container_of(self, cause: _Cause) -> Cure | None:
        """The limit that already keeps this leak from filling the memory."""
        limits, ceiling_bytes = self._current.limits, self._current.ceiling_bytes
        is_limited = limits.max_rss_bytes or limits.max_tasks
        if not is_limited or cause.series not in (WORKERS, COMPILERS) or ceiling_bytes is None:
            return None
        others, warm, peak = self._sizes()
        room = (ceiling_bytes - others) / self._worker_count() - peak
        cap_bytes, per_trial = limits.max_rss_bytes, cause.bytes_per_trial
        if cap_bytes and cap_bytes < room and (cap := self._working_cap("max_rss", cause)):
            return "cap" if cap.acted else "cap_ahead"
        if limits.max_tasks and per_trial and warm + limits.max_tasks * per_trial < room:
            cap = self._working_cap("max_tasks", cause)
            return None if cap is None else "max_tasks" if cap.acted else "max_tasks_ahead"
        return None

    def _working_cap(self, name: str, cause: _Cause) -> Cap | None:
        """None if it has been seen to fail, or does not reach what leaks."""
        cap = self._current.caps.known.get(name)
        return cap if cap and cap.holds_workers and cause.is_in_reach else None

    def _forecast(self, causes: list[_Cause]) -> Forecast | None:
        total_bytes, ceiling_bytes = self._current.host.total_bytes, self._current.ceiling_bytes
        if not causes or total_bytes is None or ceiling_bytes is None:
            return None
        likely, low, high = (sum(cause.rates[n] for cause in causes) for n in range(3))
        do_workers_leak = any(cause.series == WORKERS for cause in causes)
        if do_workers_leak and len(self._current.processes.workers) > 1:
            # The first workers to be found out are seldom the only ones.
            left = [0 if each.first else each.left_bytes or 0 for each in self._footprints]
            of_all = statistics.fmean(left or [0]) * (self._trials_per_s() or 0)
            if of_all > high:
                likely, high = of_all, of_all * high / likely
        level_bytes = total_bytes + max(0, *(cause.above_bytes for cause in causes))
        return Forecast(level_bytes, likely, low, high, ceiling_bytes)

    def _found(self, cause: _Cause, forecast: Forecast | None, is_fastest: bool) -> Found:
        """The fastest cause answers for all that the forecast counts, so that one alarm is sent."""
        facts, remedy = self._advise(cause)
        ends_in_s, limit_bytes = self._rooms.sweep_ends_in_s(forecast), self._current.limit_bytes
        is_shared = bool(forecast and forecast.limit_bytes != limit_bytes)
        facts = replace(facts, sweep_ends_in_s=ends_in_s, is_limit_shared=is_shared)
        rate = forecast.bytes_per_s if forecast and is_fastest else cause.rates[0]
        is_threat = not cause.contained_by and self._rooms.is_threat(
            self._rooms.of(), forecast, cause.since_s, rate, cause.above_bytes
        )
        return finding(
            cause.series,
            facts,
            cause.evidence,
            bytes_per_s=cause.rates[0],
            bytes_per_trial=cause.bytes_per_trial,
            forecast=forecast,
            remedy=remedy,
            pid=cause.pid,
            level="alarm" if is_threat else "note",
        )

    def _advise(self, cause: _Cause) -> tuple[HostLeak, Remedy | None]:
        who, current, limits = cause.who, self._current, self._current.limits
        if held := cause.contained_by:
            return HostLeak(who, held, None, limits.max_rss_bytes, None, limits.max_tasks), None
        kind, is_parent = current.request.kind, cause.series in (MAIN, HELPERS)
        willing = any(each.cooperative for each in current.processes.workers.values())
        willing &= all(cap.holds_workers for cap in current.caps.known.values())
        wanted, ceiling_bytes = self._worker_count(), current.ceiling_bytes
        fit = fitting_cap(ceiling_bytes, *self._sizes(), wanted) if ceiling_bytes else None
        if fit and self._is_job and fit[0] < wanted:  # the job chooses how many workers it has
            fit = None
        count, cap_bytes = fit or (None, None)
        if kind == "attached":
            return HostLeak(who, "wrap", "parent" if is_parent else None, cap_bytes), None
        if kind == "wrapped" and (cause.series != WORKERS or not willing):
            facts = HostLeak(who, "restart_job", "parent" if is_parent else None)
            return facts, Remedy(restart_job=True)
        if cause.series == OWN:
            return HostLeak(who, "resume", "parent"), None
        if cause.series == TOTAL:
            return HostLeak(who, "restart_all"), Remedy(restart=True)
        is_compiler = cause.series == COMPILERS
        facts = HostLeak(who, "restart", "compiler" if is_compiler else None, cap_bytes, count)
        return facts, Remedy(True, cause.worker, None if self._is_job else count, cap_bytes)
