"""gpumon's own exported tables, as the events that they were made from."""

from collections.abc import Iterator, Sequence
from typing import get_args

from gpumon.findings.replay import with_findings
from gpumon.formats.imports.exported_rows import TableFile, Values, rows_in_order
from gpumon.formats.imports.exported_samples import read_samples
from gpumon.formats.imports.reading import Reading
from gpumon.formats.table_rows import UNEXPORTED, EventRow
from gpumon.protocol.columns import RecordField, columns_of, record_of
from gpumon.protocol.events import Event, Found, Notice, StateChanged, Step, Trial
from gpumon.protocol.records import LIVE_STATES, State

_RATE = RecordField(float, float | None, may_be_none=True)
_ENDINGS = set(get_args(State)) - set(LIVE_STATES)


def _fill_blanks(row: Values) -> None:
    for name, blank in (("kernel", ""), ("shape", {}), ("config", {}), ("timing", "measured")):
        row[name] = row[name] or blank
    row["status"], row["timing"] = row["status"] and row["status"].lower(), row["timing"].lower()


def _read_trials(file: TableFile, reading: Reading) -> Iterator[Event]:
    """The table lacks a few of a trial's fields, which are worked out from the others."""
    columns = {name: each for name, each in columns_of(Trial).items() if name not in UNEXPORTED}
    of_memory = columns["left_bytes"].beside
    columns |= {"tflops": _RATE, "gb_per_s": _RATE}
    seen: set[int | None] = set()
    for number, row in enumerate(rows_in_order(file, columns, reading, _fill_blanks)):
        pid, timing, seconds = row["pid"], row["timing"], (row["time_ms"] or 0) / 1000
        if not number:
            yield reading.plan("", timing="measured" if timing == "cached" else timing)
        row["id"], row["source"] = number, "log" if pid is None else str(pid)
        row["flops"] = (row["tflops"] or 0) * 1e12 * seconds or None
        row["bytes"] = (row["gb_per_s"] or 0) * 1e9 * seconds or None
        if any(row.get(name) is not None for name in of_memory):
            row["first"] = pid not in seen
        seen.add(pid)
        yield record_of(Trial, row)


def _read_steps(file: TableFile, reading: Reading) -> Iterator[Event]:
    steps = (record_of(Step, row) for row in rows_in_order(file, columns_of(Step), reading))
    return with_findings(steps, reading.request, ("host_bound", "non_finite_loss"))


def _read_events(file: TableFile, reading: Reading) -> Iterator[Event]:
    """A finding comes back as it was first announced: the table does not say how it ended."""
    complete = None if "series" in file.names else _add_facts_to_old_event
    ending = None
    for row in rows_in_order(file, columns_of(EventRow), reading, complete):
        if ending:  # the run was resumed
            yield ending[1]
        notice, ending = record_of(Notice, row), None
        if notice.reason in _ENDINGS:
            ending = StateChanged(notice.time_s, row["reason"], row.get("cause")), notice
            continue
        if notice.series is not None:
            yield Found(notice.time_s, row["kind"], notice.series, notice.message)
        yield notice
    if ending:
        yield ending[0]


def _add_facts_to_old_event(row: Values) -> None:
    """A table that was exported with no ``series`` and ``cause`` has them only in its sentences."""
    findings = (
        "leak pressure runaway stall allocator_gap fragmentation throttled gpu_refused oom_kill "
        "orphan sensor host_bound non_finite_loss warning"
    )
    first_sentence, _, rest = (row["message"] or "").partition(". ")
    row["cause"] = rest or None
    if row["kind"] in findings.split() and row["reason"] == row["kind"].replace("_", " "):
        row["series"] = first_sentence.partition(" leak")[0][:80]


_READERS = (
    ({"time_s", "kernel", "config", "status"}, _read_trials),
    ({"time_s", "source", "metric", "value"}, read_samples),
    ({"time_s", "step", "run_ms"}, _read_steps),
    ({"time_s", "kind", "message"}, _read_events),
)


def is_exported(names: Sequence[str]) -> bool:
    return any(columns <= set(names) for columns, _ in _READERS)


def read_exported(file: TableFile, reading: Reading) -> Iterator[Event]:
    read = next(read for columns, read in _READERS if columns <= set(file.names))
    return read(file, reading)
