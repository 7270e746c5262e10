"""The same verdicts for memory that another tool recorded, as a live watcher would have had."""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator

from gpumon.findings.kinds import finding
from gpumon.findings.log import FindingLog
from gpumon.findings.rooms import ended
from gpumon.findings.verdicts import verdict_of
from gpumon.findings.words.leaks import ColumnLeak
from gpumon.leaks.detector import Leak, LeakDetector
from gpumon.leaks.room import RoomWatch
from gpumon.protocol import metrics
from gpumon.protocol.events import Event, Found, Judged
from gpumon.protocol.records import Evidence, Forecast
from gpumon.state.findings import Findings

_MISSED_SAMPLES = 10


def judge_trace(
    name: str,
    readings: Iterable[tuple[float, float]],
    end_s: float,
    limit_bytes: int | None,
    metric: str = metrics.TRACE,
) -> Iterator[Event]:
    """Of times and sizes, in a log that goes on until ``end_s``. NaN is no reading."""
    if known := [pair for pair in readings if not math.isnan(pair[1])]:
        column = _JudgedColumn(name, limit_bytes)
        for time_s, value in known:
            column.add(time_s, value)
        steps = [later[0] - each[0] for each, later in itertools.pairwise(known)] or [0]
        column.finish(end_s, end_s - known[-1][0] > _MISSED_SAMPLES * statistics.median(steps))
        yield from column.events
        yield Judged(end_s, {metric: {name: verdict_of(column.detector)}})


class _JudgedColumn:
    """Its finding is recorded only when it begins, becomes an alarm or ends, and at the end."""

    def __init__(self, name: str, limit_bytes: int | None) -> None:
        self.detector, self.events = LeakDetector(), list[Event]()
        self._name, self._limit_bytes, self._room, self._now_s = name, limit_bytes, RoomWatch(), 0.0
        self._log = FindingLog(lambda: self._now_s, self.events.append, Findings())
        self._leak: Leak | None = None
        self._is_alarm = False

    def add(self, time_s: float, size_bytes: float) -> None:
        self._now_s, room, before = time_s, self._room, self._leak
        self.detector.add(time_s, size_bytes)
        room.add(time_s, size_bytes, self._limit_bytes)
        self._leak = leak = room.fastest(self.detector.leak)
        if leak and not self._is_alarm:
            above_bytes = max(0, leak.peak_bytes - size_bytes)
            self._is_alarm = room.is_threat(leak.since_s, leak.bytes_per_s, above_bytes)
            if self._is_alarm or not before:
                self._log.post(self._found(leak))
        elif before and not leak:
            self._log.post(ended(self._found(before), room))
            self._is_alarm = False

    def finish(self, time_s: float, has_ended: bool) -> None:
        self._now_s = time_s
        if self._leak:
            self._log.post(self._found(self._leak, active=not has_ended), is_last=True)

    def _found(self, leak: Leak, active: bool = True) -> Found:
        rates = (leak.bytes_per_s, leak.low_bytes_per_s, leak.high_bytes_per_s)
        limit_bytes = self._limit_bytes
        evidence: Evidence = {"since_s": leak.since_s, "level_bytes": round(leak.level_bytes)}
        return finding(
            self._name,
            ColumnLeak(self._name),
            evidence,
            active=active,
            bytes_per_s=leak.bytes_per_s,
            forecast=Forecast(leak.peak_bytes, *rates, limit_bytes) if limit_bytes else None,
            level="alarm" if self._is_alarm else "note",
        )
