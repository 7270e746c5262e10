"""Trials as an Arrow table, with a column for each field, and back again."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from gpumon.protocol.columns import JSON_KINDS, RecordField, columns_of, record_of, values_by_column
from gpumon.protocol.events import Event, Trial, TrialStarted
from gpumon.runlog.past.arrow_tables import rows_between, schema_of, table_of

_FIELDS = {name: field for name, field in columns_of(Trial).items() if name != "later"}
_WHOLE = RecordField(int, may_be_none=False)
_COLUMNS = {"trial": _WHOLE, "began_s": RecordField(float, may_be_none=False), **_FIELDS}
SCHEMA = schema_of(_COLUMNS)
"""After these, a table may have ``shard`` and ``host``, and the columns of a later release."""
_KNOWN = _COLUMNS | {"line": _WHOLE, "shard": _WHOLE, "host": RecordField(str, may_be_none=True)}
_TYPES = schema_of(_KNOWN)
_REQUIRED = {name for name, field in _KNOWN.items() if field.is_required}
_ROWS = 20_000


def completed(table: Any, names: Sequence[str] = tuple(_COLUMNS)) -> Any:
    """A table of any release, with these columns first. Raises ValueError if it is not of trials.

    A column that the table lacks takes its field's default, and one that is unknown is carried.
    """
    pa.unify_schemas([_TYPES, table.schema])  # which refuses a column of another type
    stored = table.schema.names
    for name in set(names).difference(stored):
        table = table.append_column(name, _defaults(_KNOWN[name], _TYPES.field(name).type, table))
    if any(table[name].null_count for name in _REQUIRED.intersection([*names, *stored])):
        raise ValueError("a value is missing")
    if "status" in names and not all(map(str.isidentifier, table["status"].unique().to_pylist())):
        raise ValueError("a status is not a word")
    return table.select(list(dict.fromkeys([*names, *stored])))


def _defaults(field: RecordField, kind: Any, table: Any) -> Any:
    if field.default is None:
        return pa.nulls(len(table), kind)
    default = msgspec.json.encode(field.default) if field.kind in JSON_KINDS else field.default
    defaults = pa.repeat(pa.scalar(default, kind), len(table))
    if not field.beside:
        return defaults
    # The field's record is absent from some rows, where all of its columns must stay null.
    flag, *others = field.beside
    signs = [table[name].is_valid() for name in others if name in table.schema.names]
    signs += [table[flag].fill_null(False)] if flag in table.schema.names else []
    return pc.if_else(functools.reduce(pc.or_, signs, False), defaults, None)


def to_table(trials: Sequence[Trial], first_number: int, starts_s: Sequence[float]) -> Any:
    columns = {"trial": range(first_number, first_number + len(trials)), "began_s": list(starts_s)}
    table = table_of(columns | values_by_column(Trial, trials), SCHEMA)
    for name in {n: None for each in trials for n in each.later or () if n not in _KNOWN}:
        values = [(each.later or {}).get(name) for each in trials]
        if any(value is not None for value in values):
            table = table.append_column(name, _later_column(values))
    return table


def _later_column(values: list[Any]) -> Any:
    """What is not plainly of one type is JSON, as it would be in a column of this release."""
    with contextlib.suppress(pa.ArrowException, OverflowError):
        if not any(isinstance(each, dict | list) for each in values):
            return pa.array(values)
    texts = [v if v is None or isinstance(v, str) else msgspec.json.encode(v) for v in values]
    return pa.array(texts, pa.string())


def to_trials(table: Any) -> list[Trial]:
    """Raises ValueError if a value is not one that a trial can have."""
    try:
        columns = [_values(table[name], field) for name, field in _FIELDS.items()]
        later = table.drop_columns([name for name in table.schema.names if name in _KNOWN])
        columns.append(later.to_pylist() if later.num_columns else [None] * len(table))
        names = (*_FIELDS, "later")
        rows = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
        return [record_of(Trial, row) for row in rows]
    except (msgspec.MsgspecError, TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _values(column: Any, field: RecordField) -> list[Any]:
    if column.null_count == len(column):  # as many are, and Arrow takes its time over each null
        return [None] * len(column)
    if field.kind in JSON_KINDS:
        return [text and msgspec.json.decode(text) for text in column.to_pylist()]
    return list(column.to_pylist())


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
    has_ended, has_begun = pc.less(table["time_s"], start_s), pc.less_equal(table["began_s"], end_s)
    return table.filter(pc.and_not(has_begun, has_ended))


def number_of(trial: Trial, tables: Iterable[Any]) -> int | None:
    candidate = trial.candidate
    config, time_ms = msgspec.json.encode(candidate.config).decode(), trial.outcome.time_ms
    wanted = {"id": candidate.id, "kernel": candidate.kernel, "config": config, "time_ms": time_ms}
    for table in tables:
        for column, value in wanted.items():
            table = table if value is None else rows_between(table, column, value, value)
        if len(table):
            return int(table["trial"][0].as_py())
    return None
