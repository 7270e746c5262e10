"""Curves of memory that are held whole, so that they can be sorted and judged."""

import heapq
import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter

from msgspec.structs import replace

from gpumon.findings.traces import judge_trace
from gpumon.formats.imports.reading import Reading, began, merged
from gpumon.formats.imports.turns import rows_a_reading
from gpumon.protocol import metrics
from gpumon.protocol.events import Event, Found, ProcessEnded, ProcessStarted, Sample

MAX_SERIES = 10_000
MAX_READINGS = 20_000_000

_LEAST_RUN_ROWS = 10
_LATE_START_S = 600
_FIRST = itemgetter(0)


@dataclass
class Trace:
    times_s: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    """NaN is no reading."""
    falls: dict[int, int] = field(default_factory=dict)
    """The line of each reading that is earlier than the one before it."""
    pid: int | None = None

    @property
    def peak(self) -> float | None:
        return max(itertools.filterfalse(math.isnan, self.values), default=None)


class Traces:
    """With RSS as their ``metric``, the first is a main process and the others are its children."""

    def __init__(self, reading: Reading, metric: str = metrics.TRACE) -> None:
        self.series: dict[tuple[str, str], Trace] = {}
        """By metric and name."""
        self._reading, self._metric, self._count = reading, metric, 0

    def add(self, name: str, time_s: float, value: float | None, metric: str = "") -> Trace:
        if (trace := self.series.get(key := (metric or self._metric, name))) is None:
            trace = self.series[key] = Trace()
        elif time_s < trace.times_s[-1]:
            trace.falls[len(trace.times_s)] = self._reading.line
        trace.times_s.append(time_s)
        trace.values.append(math.nan if value is None else value)
        self._count += 1
        if self._count > MAX_READINGS or len(self.series) > MAX_SERIES:
            cause = f"more than {MAX_SERIES:,} series or {MAX_READINGS:,} readings."
            raise self._reading.error(f"{cause} Split the file.")
        return trace

    def sort(self) -> None:
        """A table that holds two runs is refused."""
        for trace in self.series.values():
            times_s, falls = trace.times_s, trace.falls
            if len(falls) * _LEAST_RUN_ROWS <= len(times_s):  # else they are in no order at all
                for row, end in itertools.pairwise([*falls, len(times_s)]):
                    repeated = (times_s[0] <= each < times_s[row - 1] for each in times_s[row:end])
                    if sum(repeated) >= _LEAST_RUN_ROWS:
                        cause = "time starts again here, as if a second run were appended."
                        raise self._reading.text.error(falls[row], f"{cause} Split the file.")
            elif len(falls) < len(times_s) - 1:  # as in a column of durations
                self._reading.note("the times are in no order, so the rows are sorted by them.")
            if falls:
                order = sorted(range(len(times_s)), key=times_s.__getitem__)
                trace.times_s = array("d", map(times_s.__getitem__, order))
                trace.values, trace.falls = array("d", map(trace.values.__getitem__, order)), {}

    def split_turns(self) -> "Traces":
        """Each series whose rows are those of several, which no column tells apart."""
        self.sort()
        for metric, name in list(self.series):
            trace = self.series.pop((metric, name))
            count = rows_a_reading(trace.times_s, trace.values)
            for at in range(count):
                part = Trace(trace.times_s[at::count], trace.values[at::count], pid=trace.pid)
                self.series[metric, f"{name}, row {at + 1}" if count > 1 else name] = part
            if count > 1:
                self._reading.note(f"the rows are taken as those of {count} series, in turn.")
        return self

    def events(self, what: str) -> Iterator[Event]:
        """A file with no sizes is refused, as being ``what``."""
        judged = {name: each for (m, name), each in self.series.items() if m == self._metric}
        self._reading.peek((each for each in judged.values() if each.peak is not None), what)
        self.sort()
        first_s = min(each.times_s[0] for each in self.series.values())
        span_s = max(each.times_s[-1] for each in self.series.values()) - first_s
        if not span_s and self._count > len(self.series):
            self._reading.note("all rows have the same time, so no growth can be judged.")
        # Seconds count from 0, unless they are a clock's, such as the machine's uptime.
        origin_s = 0 if 0 <= first_s <= max(span_s, _LATE_START_S) else first_s
        for trace in self.series.values():
            trace.times_s = array("d", (round(each - origin_s, 6) for each in trace.times_s))
        end_s, starts, others = round(first_s + span_s - origin_s, 6), [], list[Event]()
        main = next(iter(judged))
        for name, trace in judged.items():
            times_s, limit_bytes = trace.times_s, self._reading.limit_bytes
            readings = zip(times_s, trace.values, strict=True)
            for event in judge_trace(name, readings, end_s, limit_bytes, self._metric):
                others.append(replace(event, pid=trace.pid) if isinstance(event, Found) else event)
            if self._metric == metrics.RSS:
                role, owner = ("main", None) if name == main else ("helper", main)
                starts.append(ProcessStarted(times_s[0], name, trace.pid, role, name, owner))
                others += [ProcessEnded(times_s[-1], name)] * (times_s[-1] < end_s)
        yield from began(first_s)
        starts.sort(key=lambda event: event.time_s)
        yield from heapq.merge(starts, merged(self._samples(), others), key=lambda e: e.time_s)

    def _samples(self) -> Iterator[Sample]:
        """A series that stops gets one unknown reading, and no more until it goes on."""
        curves = (zip(t.times_s, itertools.repeat(key), t.values) for key, t in self.series.items())
        stopped = set(self.series)
        for time_s, readings in itertools.groupby(heapq.merge(*curves, key=_FIRST), _FIRST):
            samples: defaultdict[int, metrics.Readings] = defaultdict(dict, {0: {}})
            for key, own in itertools.groupby(readings, itemgetter(1)):
                for repeat, (*_, value) in enumerate(own):  # a coarse clock repeats itself
                    if not math.isnan(value):
                        stopped.discard(key)
                        figure = round(value) if key[0] == self._metric else value
                        samples[repeat].setdefault(key[0], {})[key[1]] = figure
                    elif key not in stopped:
                        stopped.add(key)
                        samples[repeat].setdefault(key[0], {})[key[1]] = None
            yield from (Sample(time_s, samples[repeat]) for repeat in sorted(samples))
