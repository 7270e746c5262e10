"""The same verdicts for memory that another tool recorded, as a live watcher would have had."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from gpumon.findings.kinds import finding
from gpumon.findings.log import announcement
from gpumon.findings.verdicts import verdict_of
from gpumon.findings.words.leaks import ColumnLeak
from gpumon.leaks.detector import Leak, LeakDetector
from gpumon.protocol import metrics
from gpumon.protocol.events import Event, Found, Judged
from gpumon.protocol.records import Evidence, Forecast

_MISSED_SAMPLES = 10


def judge_traces(
    times_s: Sequence[float],
    columns: Mapping[str, Sequence[float]],
    limit_bytes: int | None,
    metric: str = metrics.TRACE,
) -> Iterator[Event]:
    """A column at a time. NaN is no reading, and ``limit_bytes`` applies to each column alone."""
    for name, values in columns.items():
        detector, first_s, last = LeakDetector(), None, None
        known = [pair for pair in zip(times_s, values, strict=True) if not math.isnan(pair[1])]
        for time_s, value in known:
            detector.add(time_s, value)
            if detector.leak:
                last = detector.leak
                if first_s is None:
                    first_s = time_s
                    yield (found := _found(time_s, name, last, limit_bytes))
                    yield announcement(found)
        if last:
            steps = (later[0] - each[0] for each, later in itertools.pairwise(known))
            has_ended = times_s[-1] - known[-1][0] > _MISSED_SAMPLES * statistics.median(steps)
            found = _found(times_s[-1], name, last, limit_bytes)
            yield msgspec.structs.replace(found, active=bool(detector.leak) and not has_ended)
        if known:
            yield Judged(times_s[-1], {metric: {name: verdict_of(detector)}})


def _found(time_s: float, name: str, leak: Leak, limit_bytes: int | None) -> Found:
    rates = (leak.bytes_per_s, leak.low_bytes_per_s, leak.high_bytes_per_s)
    forecast = Forecast(leak.peak_bytes, *rates, limit_bytes) if limit_bytes else None
    evidence: Evidence = {"since_s": leak.since_s, "level_bytes": round(leak.level_bytes)}
    found = finding(name, ColumnLeak(name), evidence, bytes_per_s=rates[0], forecast=forecast)
    return msgspec.structs.replace(found, time_s=time_s)
