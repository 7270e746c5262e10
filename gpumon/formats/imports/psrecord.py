"""psrecord's log of one process. Its "MB" are MiB. Virtual memory and I/O say nothing of a leak."""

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
    if not (rows := Rows.find(reading, _is_psrecord)):
        return None

    def convert(row: Cells) -> tuple[float, float | None, float | None]:
        cpu, rss = row.get("cpu_(%)") or row.get("cpu"), row.get("real_(mb)") or row.get("mem_real")
        time_s = time_of(rows.number(row["elapsed_time"]))
        return time_s, rows.number(cpu or ""), rows.number(rss or "")

    name = "Real (MB)" if "real_(mb)" in rows.names else "mem_real"
    lines, times_s, loads, sizes = array("q"), array("d"), array("d"), array("d")
    readings = reading.converted(rows.named(), convert)
    _, readings = reading.peek(readings, "a psrecord log with no readings")
    for time_s, load, size in readings:
        lines.append(reading.line)
        times_s.append(time_s)
        loads.append(math.nan if load is None else load)
        sizes.append(math.nan if size is None else round(size * MIB))
    return _events(reading, name, *sorted_by_time(reading, lines, times_s, (loads, sizes)))


def _events(
    reading: Reading,
    name: str,
    times_s: Sequence[float],
    loads: Sequence[float],
    sizes: Sequence[float],
) -> Iterator[Event]:
    yield ProcessStarted(0, name, None, "main", name)
    samples = (
        Sample(
            time_s,
            {
                metrics.RSS: {name: None if math.isnan(size) else int(size)},
                metrics.CPU: {name: None if math.isnan(load) else load},
            },
        )
        for time_s, load, size in zip(times_s, loads, sizes, strict=True)
    )
    findings = judge_traces(times_s, {name: sizes}, reading.limit_bytes, metrics.RSS)
    yield from merged(samples, findings)
