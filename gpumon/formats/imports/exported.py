"""gpumon's own exported tables, as the events that they were made from."""

from collections.abc import Iterator, Sequence
from typing import get_args

from gpumon.findings.replay import with_findings
from gpumon.formats.imports.exported_rows import TableFile, Values, rows_in_order
from gpumon.formats.imports.exported_samples import read_samples
from gpumon.formats.imports.reading import DamagedError, Reading
from gpumon.formats.table_rows import EventRow
from gpumon.protocol.columns import RecordField, columns_of, record_of
from gpumon.protocol.events import Event, Found, Notice, StateChanged, Step, Trial
from gpumon.protocol.records import LIVE_STATES, State

_RATE = RecordField(float, float | None, may_be_none=True)
_ENDINGS = set(get_args(State)) - set(LIVE_STATES)
_AMOUNTS = ("_ms", "tflops", "gb_per_s")
_MAX_AMOUNT = 1e10


def _check_amounts(row: Values) -> None:
    for name, value in row.items():
        is_amount = name.endswith(_AMOUNTS) and isinstance(value, int | float)
        if is_amount and not 0 <= value < _MAX_AMOUNT:
            raise DamagedError(f"{value:g} is no {name}.")


def _read_trials(file: TableFile, reading: Reading) -> Iterator[Event]:
    """The table lacks a few of a trial's fields, which are worked out from the others."""

    def complete(row: Values) -> None:
        _check_amounts(row)
        seconds = (row["time_ms"] or 0) / 1000
        row["flops"] = (row["tflops"] or 0) * 1e12 * seconds or None
        row["bytes"] = (row["gb_per_s"] or 0) * 1e9 * seconds or None
        row["id"], row["source"] = 0, "log" if row["pid"] is None else str(row["pid"])
        for name in ("status", "timing"):
            row[name] = row[name] and row[name].lower()
        for name, blank in (("kernel", ""), ("shape", {}), ("config", {}), ("timing", "measured")):
            row[name] = row[name] or blank

    columns = columns_of(Trial) | {"tflops": _RATE, "gb_per_s": _RATE}
    seen: set[int | None] = set()
    for number, row in enumerate(rows_in_order(file, columns, complete, reading)):
        if not number:
            yield reading.plan(
                "", timing="measured" if row["timing"] == "cached" else row["timing"]
            )
        if any(row.get(name) is not None for name in columns["first"].beside):
            row["first"] = row["pid"] not in seen
        seen.add(row["pid"])
        yield record_of(Trial, row | {"id": number})


def _read_steps(file: TableFile, reading: Reading) -> Iterator[Event]:
    rows = rows_in_order(file, columns_of(Step), _check_amounts, reading)
    steps = (record_of(Step, row) for row in rows)
    return with_findings(steps, reading.request, ("host_bound", "non_finite_loss"))


def _read_events(file: TableFile, reading: Reading) -> Iterator[Event]:
    """A finding comes back as it was first announced: the table does not say how it ended."""
    complete = _check_amounts if "series" in file.names else _add_facts_to_old_event
    ending = None
    for row in rows_in_order(file, columns_of(EventRow), complete, reading):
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
