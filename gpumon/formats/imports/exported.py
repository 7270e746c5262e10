"""gpumon's own exported tables, as the events that they were made from."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

from msgspec.structs import asdict, replace

from gpumon.errors import InputError
from gpumon.findings.replay import with_findings
from gpumon.formats.imports.exported_rows import CsvTable, JsonLinesTable, ParquetTable, TableFile
from gpumon.formats.imports.exported_samples import read_samples
from gpumon.formats.imports.reading import Reading
from gpumon.formats.imports.rows import Rows
from gpumon.formats.table_rows import UNEXPORTED, EventRow
from gpumon.formats.text import first_bytes
from gpumon.legacy.sentences import add_facts_to_event_row
from gpumon.protocol.columns import columns_of, record_of
from gpumon.protocol.events import Event, Found, Level, Notice, StateChanged, Step, Trial
from gpumon.protocol.records import LIVE_STATES, State, Timing

_PARQUET = b"PAR1"
_ENDINGS: dict[str | None, State] = {n: n for n in get_args(State) if n not in LIVE_STATES}
_PLANNED_TIMINGS: dict[str, Timing] = {n: n for n in get_args(Timing) if n != "cached"}


def read(reading: Reading) -> Iterator[Event] | None:
    table: TableFile
    if first_bytes(reading.path, len(_PARQUET)) == _PARQUET:
        table = ParquetTable(reading)
    elif rows := Rows.find(reading, _reader_of):
        table = CsvTable(reading, rows)
    else:
        table = JsonLinesTable(reading)
    if reader := _reader_of(table.names):
        return reader(table)
    if isinstance(table, ParquetTable):
        cause = "is a Parquet file, but none of the tables that gpumon exports."
        raise InputError(f"{reading.path} {cause}")
    return None


def _reader_of(names: Sequence[str]) -> Callable[[TableFile], Iterator[Event]] | None:
    readers = (
        ({"time_s", "kernel", "config", "status"}, _read_trials),
        ({"time_s", "source", "metric", "value"}, read_samples),
        ({"time_s", "step", "run_ms"}, _read_steps),
        ({"time_s", "kind", "message"}, _read_events),
    )
    return next((reader for columns, reader in readers if columns.issubset(names)), None)


def _complete_trial(row: dict[str, Any]) -> None:
    """The table lacks a few of a trial's fields, which are worked out from the others."""
    for name, blank in (("kernel", ""), ("shape", {}), ("config", {}), ("timing", "measured")):
        row[name] = row.get(name) or blank
    for name in ("status", "timing"):
        if isinstance(row.get(name), str):
            row[name] = row[name].lower()
    seconds = (row.get("time_ms") or 0) / 1000
    row["flops"] = (row.get("tflops") or 0) * 1e12 * seconds or None
    row["bytes"] = (row.get("gb_per_s") or 0) * 1e9 * seconds or None
    row["id"], row["source"] = 0, "log" if row.get("pid") is None else str(row["pid"])


def _read_trials(table: TableFile) -> Iterator[Event]:
    columns = {name: each for name, each in columns_of(Trial).items() if name not in UNEXPORTED}
    columns["tflops"] = columns["gb_per_s"] = columns["time_ms"]
    seen: set[int | None] = set()
    for number, trial in enumerate(table.in_order(Trial, _complete_trial, columns)):
        outcome, timing = trial.outcome, trial.timing
        if not number:
            yield table.reading.plan("", timing=_PLANNED_TIMINGS.get(timing, "measured"))
        if outcome.footprint and trial.pid not in seen:
            outcome = replace(outcome, footprint=replace(outcome.footprint, first=True))
        seen.add(trial.pid)
        yield replace(trial, candidate=replace(trial.candidate, id=number), outcome=outcome)


def _read_steps(table: TableFile) -> Iterator[Event]:
    kinds = ("host_bound", "non_finite_loss")
    return with_findings(table.in_order(Step), table.reading.request, kinds)


def _read_events(table: TableFile) -> Iterator[Event]:
    """A finding comes back as it was first announced: the table does not say how it ended."""
    complete = None if "series" in table.names else add_facts_to_event_row
    ending = None
    alarms_s: dict[tuple[str, str], float] = {}
    for row in table.in_order(EventRow, complete):
        if ending:  # the run was resumed
            yield ending[1]
        notice, ending = record_of(Notice, asdict(row)), None
        if row.reason in _ENDINGS:
            ending = StateChanged(row.time_s, _ENDINGS[row.reason], row.cause), notice
            continue
        if row.series is not None:
            key, is_alarm = (row.kind, row.series), row.code == "alarm"
            alarm_s = alarms_s.setdefault(key, row.time_s) if is_alarm else alarms_s.get(key)
            level: Level | None = "alarm" if is_alarm else "note" if row.code else None
            yield Found(row.time_s, *key, row.message, level=level, alarm_s=alarm_s)
        yield notice
    if ending:
        yield ending[0]
