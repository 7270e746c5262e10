"""Trials as an Arrow table, with a column for each field, and back again."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from gpumon.protocol.columns import (
    JSON_KINDS,
    RecordField,
    columns_of,
    record_of,
    values_by_column,
)
from gpumon.protocol.events import Event, Trial, TrialStarted
from gpumon.runlog.past.arrow_tables import schema_of, table_of

_FIELDS = columns_of(Trial)
_WHOLE = RecordField(int, int, may_be_none=False)
_COLUMNS = {"trial": _WHOLE, "began_s": RecordField(float, float, may_be_none=False), **_FIELDS}
SCHEMA = schema_of(_COLUMNS)
"""After these, a table may have ``shard`` and ``host``, and the columns of a later release."""
_KNOWN = _COLUMNS | {"line": _WHOLE, "shard": _WHOLE, "host": RecordField(str, str, True)}
_TYPES = {each.name: each.type for each in schema_of(_KNOWN)}
_ROWS = 20_000


def completed(table: Any, names: Sequence[str] = tuple(_COLUMNS)) -> Any:
    """A table of any release, with these columns first. Raises ValueError if it is not of trials.

    A column that the table lacks takes its field's default, and one that is unknown is carried.
    """
    stored = dict(zip(table.column_names, table.columns, strict=True))
    columns = {n: stored[n] if n in stored else _defaults(n, stored, len(table)) for n in names}
    columns |= stored
    for name, column in columns.items():
        is_lacking = name in _KNOWN and _KNOWN[name].is_required and column.null_count
        if is_lacking or column.type != _TYPES.get(name, column.type):
            raise ValueError(f"a trial's {name} is missing, or of another type")
    statuses = pc.unique(columns["status"]).to_pylist() if "status" in columns else ()
    if not all(each.isidentifier() for each in statuses):
        raise ValueError("a status is not a word")
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def _defaults(name: str, stored: dict[str, Any], rows: int) -> Any:
    field, nulls = _KNOWN[name], pa.nulls(rows, _TYPES[name])
    if field.default is None:
        return nulls
    default = msgspec.json.encode(field.default) if field.kind in JSON_KINDS else field.default
    defaults = pa.repeat(pa.scalar(default, nulls.type), rows)
    if not field.beside:
        return defaults
    signs = (
        stored[each].fill_null(False) if each == field.beside[0] else stored[each].is_valid()
        for each in field.beside
        if each in stored
    )
    return pc.if_else(functools.reduce(pc.or_, signs, False), defaults, nulls)


def to_table(trials: Sequence[Trial], first_number: int, starts_s: Sequence[float]) -> Any:
    columns = {"trial": range(first_number, first_number + len(trials)), "began_s": list(starts_s)}
    return table_of(columns | values_by_column(Trial, trials), SCHEMA)


def to_trials(table: Any) -> list[Trial]:
    """Raises ValueError if a value is not one that a trial can have."""
    try:
        columns = [_checked(table[name].to_pylist(), field) for name, field in _FIELDS.items()]
        rows = (dict(zip(_FIELDS, row, strict=True)) for row in zip(*columns, strict=True))
        return [record_of(Trial, row) for row in rows]
    except (msgspec.MsgspecError, TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _checked(values: list[Any], field: RecordField) -> list[Any]:
    """Choices are not checked, since a later release may have more."""
    if field.kind in JSON_KINDS:
        decode = msgspec.json.Decoder(field.annotation).decode
        return [None if text is None else decode(text) for text in values]
    kind: Any = field.kind if field.choices else field.annotation
    return msgspec.convert(values, list[kind | None])


def tables_of(events: Iterable[Event], first_number: int = 1) -> Iterator[Any]:
    began_s: dict[str, float] = {}
    trials: list[Trial] = []
    starts_s: list[float] = []
    for event in events:
        if isinstance(event, TrialStarted):
            began_s[event.source] = event.time_s
        elif isinstance(event, Trial):
            trials.append(event)
            starts_s.append(began_s.pop(event.source, event.time_s))
            if len(trials) == _ROWS:
                yield to_table(trials, first_number, starts_s)
                first_number, trials, starts_s = first_number + _ROWS, [], []
    if trials:
        yield to_table(trials, first_number, starts_s)


def ran_during(table: Any, start_s: float, end_s: float) -> Any:
    return table.filter((pc.field("time_s") >= start_s) & (pc.field("began_s") <= end_s))


def number_of(trial: Trial, tables: Iterable[Any]) -> int | None:
    candidate = trial.candidate
    same = (pc.field("id") == candidate.id) & (pc.field("kernel") == candidate.kernel)
    same &= pc.field("config") == msgspec.json.encode(candidate.config).decode()
    if trial.outcome.time_ms is not None:
        same &= pc.field("time_ms") == trial.outcome.time_ms
    rows = (table.filter(same) for table in tables)
    return next((int(row["trial"][0].as_py()) for row in rows if len(row)), None)
