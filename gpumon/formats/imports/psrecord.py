"""psrecord's log of one process. Its "MB" are MiB. Virtual memory and I/O say nothing of a leak."""

import itertools
import math
from array import array
from collections.abc import Iterator, Sequence

from gpumon.findings.traces import judge_traces
from gpumon.formats.imports.reading import Reading, merged, time_of
from gpumon.formats.imports.rows import Cells, Rows
from gpumon.formats.imports.traces import sorted_by_time
from gpumon.protocol import metrics
from gpumon.protocol.events import Event, ProcessStarted, Sample
from gpumon.units import MIB


def _is_psrecord(names: Sequence[str]) -> bool:
    """Its plain log and its CSV name their columns differently."""
    return "elapsed_time" in names and ("real_(mb)" in names or "mem_real" in names)


def read(reading: Reading) -> Iterator[Event] | None:
    rows = Rows.find(reading, _is_psrecord)
    return _events(rows, reading) if rows else None


def _events(rows: Rows, reading: Reading) -> Iterator[Event]:
    def figure(row: Cells, plain_name: str, csv_name: str) -> float:
        value = rows.number(row.get(plain_name) or row.get(csv_name, ""))
        return math.nan if value is None else value

    def convert(row: Cells) -> tuple[float, ...]:
        time_s = time_of(rows.number(row["elapsed_time"]))
        size = round(figure(row, "real_(mb)", "mem_real") * MIB, 0)
        return reading.line, time_s, figure(row, "cpu_(%)", "cpu"), size

    name = "Real (MB)" if "real_(mb)" in rows.names else "mem_real"
    results = reading.converted(rows.named(), convert)
    first, readings = reading.peek(results, "a psrecord log with no readings")
    figures = array("d", itertools.chain.from_iterable(readings))
    columns = (figures[at :: len(first)] for at in range(len(first)))
    times_s, loads, sizes = sorted_by_time(reading, *columns)
    yield ProcessStarted(0, name, None, "main", name)
    findings = judge_traces(times_s, {name: sizes}, reading.limit_bytes, metrics.RSS)
    yield from merged(map(_sample, itertools.repeat(name), times_s, loads, sizes), findings)


def _sample(name: str, time_s: float, load: float, size: float) -> Sample:
    rss = None if math.isnan(size) else int(size)
    cpu = None if math.isnan(load) else load
    return Sample(time_s, {metrics.RSS: {name: rss}, metrics.CPU: {name: cpu}})
