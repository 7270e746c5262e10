"""Leaks that RSS does not show: series that each have a limit of their own.

Those are the job's part of /dev/shm, its memfds, and each process's open files.
"""

from dataclasses import dataclass, field

from gpumon.findings.kinds import finding
from gpumon.findings.lookups import Lookups
from gpumon.findings.rooms import Rooms, ended
from gpumon.findings.verdicts import Verdicts
from gpumon.findings.words.holdings import HandleLeak, SharedLeak
from gpumon.findings.words.leaks import Leakers
from gpumon.leaks.detector import Leak
from gpumon.leaks.room import RoomWatch
from gpumon.protocol import metrics
from gpumon.protocol.events import Event, Found, ProcessEnded, Sample
from gpumon.protocol.metrics import HOST, JOB, MEMFD, OPEN_FILES, SHM
from gpumon.protocol.records import Evidence, Forecast, Remedy
from gpumon.state.current import CurrentState
from gpumon.state.processes import OWN, WORKERS, ProcessState

_FULL = 0.98
_EXPLAINED = 0.5
_NAMES = {SHM: "/dev/shm", MEMFD: "memfd"}


@dataclass
class _Limited:
    metric: str
    source: str
    room: RoomWatch = field(default_factory=RoomWatch)
    level: float = 0
    limit: float | None = None
    is_full: bool = False
    """By the job's own doing."""
    fills_memory: bool = False
    """The host's memory is the nearer limit."""
    leak: Leak | None = None
    takers: list[ProcessState] = field(default_factory=list)
    """These and the pattern of their files are kept, since a process that ends shows neither."""
    pattern: str | None = None

    @property
    def weight(self) -> int:
        return metrics.WEIGHTS.get(self.metric, 1)

    def forecast(self) -> Forecast | None:
        if not (self.leak and self.limit):
            return None
        leak, weight = self.leak, self.weight
        level = self.limit if self.is_full else max(self.level, leak.peak_bytes / weight)
        rates = (leak.bytes_per_s, leak.low_bytes_per_s, leak.high_bytes_per_s)
        likely, low, high = (rate / weight for rate in rates)
        return Forecast(level, likely, low, high, self.limit, metric=self.metric)


class Holdings:
    def __init__(
        self, current: CurrentState, verdicts: Verdicts, rooms: Rooms, lookups: Lookups
    ) -> None:
        self._current, self._verdicts, self._rooms = current, verdicts, rooms
        self._lookups = lookups
        self._series: dict[tuple[str, str], _Limited] = {}
        self._growing: dict[tuple[str, str], tuple[Found, _Limited]] = {}

    def apply(self, event: Event) -> None:
        """After the state has it."""
        if isinstance(event, ProcessEnded):
            self._series.pop((OPEN_FILES, event.source), None)
        if not isinstance(event, Sample):
            return
        values, current = event.values, self._current
        for source, count in values.get(OPEN_FILES, {}).items():
            process = current.processes.alive.get(source)
            if process and process.series != OWN and count:  # gpumon's own grow with the job
                limit = values.get(metrics.FILE_LIMIT, {}).get(source)
                self._add(OPEN_FILES, source, count, limit, limit)
        available = current.host.latest.get(metrics.AVAILABLE)
        if (held := values.get(SHM, {}).get(JOB)) is not None:
            size, free = (values.get(m, {}).get(HOST) for m in (metrics.SHM_SIZE, metrics.SHM_FREE))
            left = min((each for each in (free, available) if each is not None), default=None)
            series = self._add(SHM, JOB, held, None if left is None else held + left, size)
            series.fills_memory = left != free
        if (held := values.get(MEMFD, {}).get(JOB)) is not None:
            limit = None if available is None else held + available
            if limit and (most := current.limits.max_total_bytes):
                limit = min(limit, max(1, most - (current.host.total_bytes or 0)))
            self._add(MEMFD, JOB, held, limit, None).fills_memory = True

    def explains(self, found: Found) -> bool:
        """Whether a leak of the host's memory is only these pages, where they have been touched."""
        since_s, shared = found.evidence.get("since_s"), filter(None, map(self._of_job, _NAMES))
        if not isinstance(since_s, int | float) or not found.forecast or found.region != "shared":
            return False
        grown_bytes = sum(each.room.kept_bytes(since_s) for each in shared)
        return grown_bytes > _EXPLAINED * self._rooms.of().kept_bytes(since_s)

    def findings(self) -> list[Found]:
        groups: dict[str, list[_Limited]] = {}
        for each in self._series.values():
            each.room.warm_s = self._rooms.of().warm_s
            leak = each.room.fastest(self._verdicts.leak(each.metric, each.source))
            # Growth that has filled its room stands still, but has not levelled off.
            each.leak = leak or (each.leak if each.is_full else None)
            if each.leak or each.is_full:
                groups.setdefault(self._name_of(each), []).append(each)
            else:
                each.takers, each.pattern = [], None
        before, self._growing = self._growing, {}
        for name, group in groups.items():
            worst = max(group, key=lambda each: (each.is_full, each.level if each.leak else 0))
            found = self._found(name, worst, group)
            self._growing[found.key] = found, worst
        over = [
            ended(found, each.room)
            for key, (found, each) in before.items()
            if key not in self._growing and (each.metric, each.source) in self._series
        ]
        return [*(found for found, _ in self._growing.values()), *over]

    def _of_job(self, metric: str) -> _Limited | None:
        return self._series.get((metric, JOB))

    def _add(
        self, metric: str, source: str, level: float, limit: float | None, whole: float | None
    ) -> _Limited:
        """``whole`` is what the limit would be without other programs."""
        if (series := self._series.get((metric, source))) is None:
            series = self._series[metric, source] = _Limited(metric, source)
        series.level, series.limit = level, limit
        series.is_full = bool(limit and whole and level >= max(_FULL * limit, whole / 2))
        series.room.add(
            self._current.time_s, level * series.weight, limit and limit * series.weight
        )
        return series

    def _name_of(self, series: _Limited) -> str:
        if process := self._current.processes.alive.get(series.source):
            return WORKERS if process.role in ("worker", "spare") else process.series
        return _NAMES[series.metric]

    def _takers(self, metric: str, since_s: float) -> list[ProcessState]:
        """The live processes that took a good part of the job's, the one with most first."""
        alive = self._current.processes.alive
        grown = {source: self._verdicts.growth(metric, source, since_s) for source in alive}
        least = max(grown.values(), default=0) / 4
        ranked = sorted(grown, key=grown.__getitem__, reverse=True)
        return [alive[source] for source in ranked if grown[source] > least]

    def _found(self, name: str, worst: _Limited, group: list[_Limited]) -> Found:
        current, leak, forecast = self._current, worst.leak, worst.forecast()
        if is_files := worst.metric == OPEN_FILES:
            alive = current.processes.alive
            takers = [alive[each.source] for each in sorted(group, key=lambda e: e is not worst)]
        else:
            takers = self._takers(worst.metric, leak.since_s if leak else 0) or worst.takers
        worst.takers, pid = takers, takers[0].pid if takers else None
        rate = leak.bytes_per_s / worst.weight if leak else None
        ends_in_s = self._rooms.sweep_ends_in_s(forecast)
        is_threat = worst.is_full
        if leak:
            above_bytes, pace = leak.peak_bytes - worst.level * worst.weight, leak.bytes_per_s
            is_threat |= self._rooms.is_threat(
                worst.room, forecast, leak.since_s, pace, above_bytes
            )
        who = Leakers.of(takers) if takers else None
        pattern = worst.pattern = worst.pattern or self._lookups.pattern_of(worst.metric, pid)
        level, limit = int(worst.level), int(worst.limit or 0) or None
        facts: HandleLeak | SharedLeak
        if is_files:
            facts = HandleLeak(who, pattern, level, limit, rate, sweep_ends_in_s=ends_in_s)
        else:
            facts = SharedLeak(
                who, pattern, name, level, limit, worst.fills_memory, sweep_ends_in_s=ends_in_s
            )
        evidence: Evidence = {"since_s": leak.since_s} if leak else {}
        is_sweep, region = current.request.job is None, "files" if is_files else "shared"
        return finding(
            name,
            facts,
            evidence,
            bytes_per_s=None if is_files else rate,
            forecast=forecast,
            remedy=Remedy(restart=True) if is_sweep and worst.metric != SHM else None,
            pid=pid,
            level="alarm" if is_threat else "note",
            region=region,
            regions={region: 1},
        )
