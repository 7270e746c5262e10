"""Memory over time: a table with a column for each series, or psrecord's log of one process."""

import math
from array import array
from collections.abc import Iterator, Sequence

from gpumon.errors import InputError
from gpumon.findings.traces import judge_traces
from gpumon.formats.imports.reading import Reading, began, merged, time_of
from gpumon.formats.imports.rows import Cells, Rows
from gpumon.formats.imports.wide_csv import RESTART, Traces, read_traces, restart_of
from gpumon.formats.text import TextFile
from gpumon.protocol import metrics
from gpumon.protocol.events import Event, ProcessStarted, Sample
from gpumon.units import MIB

# Time, CPU, RSS, and the header of that as psrecord spells it: in its plain log, then in its CSV.
_PSRECORD_COLUMNS = (
    ("elapsed_time", "cpu_(%)", "real_(mb)", "Real (MB)"),
    ("elapsed_time", "cpu", "mem_real", "mem_real"),
)


def read_columns(file: TextFile, reading: Reading) -> Iterator[Event]:
    traces = read_traces(file)
    if not any(value >= MIB for values in traces.columns.values() for value in values):
        raise InputError(
            f"{file.path}: no value reaches 1 MiB. If they are not bytes, name the unit in each "
            "header, as in: rss (MiB)"
        )
    if traces.skipped_lines:
        skipped = f"skipped {traces.skipped_lines:,} damaged line(s) of {reading.name}."
        reading.warnings.append(skipped)
    yield from began(traces.start_unix_s)
    findings = judge_traces(traces.times_s, traces.columns, reading.limit_bytes)
    yield from merged(_samples(traces), findings)


def _samples(traces: Traces) -> Iterator[Sample]:
    """A series that stops gets one unknown reading, and no more until it goes on."""
    names, before = list(traces.columns), set[str]()
    for time_s, *row in zip(traces.times_s, *traces.columns.values(), strict=True):
        known: dict[str, float | None] = {
            name: round(value)
            for name, value in zip(names, row, strict=True)
            if not math.isnan(value)
        }
        stopped, before = before - known.keys(), set(known)
        known |= dict.fromkeys(sorted(stopped))
        yield Sample(time_s, {metrics.TRACE: known} if known else {})


def _psrecord_columns(names: Sequence[str]) -> tuple[str, ...] | None:
    return next((each for each in _PSRECORD_COLUMNS if {each[0], each[2]} <= set(names)), None)


def is_psrecord(names: Sequence[str]) -> bool:
    return _psrecord_columns(names) is not None


def read_psrecord(rows: Rows, reading: Reading) -> Iterator[Event]:
    """Its "MB" are MiB. Virtual memory and I/O say nothing of a leak, and are left out."""

    def convert(row: Cells) -> tuple[float, float | None, float | None]:
        time, cpu, rss, _ = _psrecord_columns(rows.names) or ()
        time_s = time_of(rows.number(row[time]))
        return time_s, rows.number(row.get(cpu, "")), rows.number(row[rss])

    *_, name = _psrecord_columns(rows.names) or ()
    times_s, loads, sizes, lines = array("d"), array("d"), array("d"), array("q")
    for time_s, load, size in rows.read(convert):
        times_s.append(time_s)
        loads.append(math.nan if load is None else load)
        sizes.append(math.nan if size is None else round(size * MIB))
        lines.append(rows.line)
    if not times_s:
        raise reading.nothing("a psrecord log with no readings")
    if (again := restart_of(times_s)) is not None:
        raise InputError(f"{reading.path}, line {lines[again]}: {RESTART}")
    order = sorted(range(len(times_s)), key=times_s.__getitem__)
    times_s, loads, sizes = (
        array("d", (each[at] for at in order)) for each in (times_s, loads, sizes)
    )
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
