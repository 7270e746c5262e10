"""Trials as an Arrow table, with a column for each field, and back again."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from gpumon.protocol.events import Event, Trial, TrialStarted
from gpumon.protocol.records import Footprint, Resources

_TEXT, _REAL, _WHOLE, _FLAG = pa.string(), pa.float64(), pa.int64(), pa.bool_()
_OF_TRIAL = {"time_s": _REAL, "timing": _TEXT, "source": _TEXT, "pid": _WHOLE, "worker": _WHOLE}
_OF_TRIAL |= {"gpu": _TEXT, "rss_bytes": _WHOLE, "throttled": _TEXT, "contended": _FLAG}
_OF_CANDIDATE = {"id": _WHOLE, "kernel": _TEXT, "shape": _TEXT, "config": _TEXT}
_OF_OUTCOME = {"status": _TEXT, "time_ms": _REAL, "spread_ms": _REAL, "repeats": _WHOLE}
_OF_OUTCOME |= {"cut_short": _FLAG, "checked": _FLAG, "compile_ms": _REAL, "flops": _REAL}
_OF_OUTCOME |= {"bytes": _REAL, **dict.fromkeys(("error", "signal", "stack", "stderr"), _TEXT)}
_OF_OUTCOME |= {"timed_by": _TEXT}
_OF_RESOURCES = dict.fromkeys(Resources.__struct_fields__, _WHOLE)
_OF_FOOTPRINT = dict.fromkeys(Footprint.__struct_fields__, _WHOLE)
_OF_FOOTPRINT |= {"gpu_peak_exact": _FLAG, "first": _FLAG}
SCHEMA = pa.schema(
    {"trial": _WHOLE, "began_s": _REAL, **_OF_TRIAL, **_OF_CANDIDATE, **_OF_OUTCOME}
    | {"has_resources": _FLAG, **_OF_RESOURCES, **_OF_FOOTPRINT}
)
"""``shape`` and ``config`` are JSON. ``first`` is null for a trial with no footprint."""
_ROWS = 20_000


def read_columns(file: Any, schema: Any) -> Any:
    """From a Parquet file of any release: a column that it lacks is null."""
    table = file.read([n for n in schema.names if n in file.schema_arrow.names], use_threads=False)
    found = dict(zip(table.column_names, table.columns, strict=True))
    columns = [found.get(each.name, pa.nulls(len(table), each.type)) for each in schema]
    if not found or [column.type for column in columns] != schema.types:
        raise ValueError("these are not its columns")
    return pa.table(columns, schema=schema)


def _column(values: list[Any], kind: Any) -> Any:
    try:
        return pa.array(values, kind)
    except OverflowError:  # a count past 64 bits is no reading
        return pa.array([each if each and abs(each) < 2**63 else None for each in values], kind)


def to_table(trials: Sequence[Trial], first_number: int, starts_s: Sequence[float]) -> Any:
    candidates, outcomes = [each.candidate for each in trials], [each.outcome for each in trials]
    columns: dict[str, list[Any]] = {
        "trial": list(range(first_number, first_number + len(trials))),
        "began_s": list(starts_s),
        "has_resources": [each.resources is not None for each in outcomes],
    }
    parts: tuple[tuple[dict[str, Any], Sequence[object]], ...] = (
        (_OF_TRIAL, trials),
        (_OF_CANDIDATE, candidates),
        (_OF_OUTCOME, outcomes),
        (_OF_RESOURCES, [each.resources for each in outcomes]),
        (_OF_FOOTPRINT, [each.footprint for each in outcomes]),
    )
    for names, owners in parts:
        columns |= {name: [getattr(each, name, None) for each in owners] for name in names}
    for name in ("shape", "config"):
        columns[name] = list(map(msgspec.json.encode, columns[name]))
    return pa.table([_column(columns[each.name], each.type) for each in SCHEMA], schema=SCHEMA)


def to_trials(table: Any) -> list[Trial]:
    """Raises ValueError if a value is not one that a trial can have."""

    def rows(names: dict[str, Any]) -> list[dict[str, Any]]:
        columns = (table[name].to_pylist() for name in names)
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

    parts = map(rows, (_OF_TRIAL, _OF_CANDIDATE, _OF_OUTCOME, _OF_RESOURCES, _OF_FOOTPRINT))
    trials = []
    try:
        for has_resources, trial, candidate, outcome, resources, footprint in zip(
            table["has_resources"].to_pylist(), *parts, strict=True
        ):
            for name in ("shape", "config"):
                candidate[name] = msgspec.json.decode(candidate[name])
            outcome["resources"] = resources if has_resources else None
            outcome["footprint"] = None if footprint["first"] is None else footprint
            trials.append({**trial, "candidate": candidate, "outcome": outcome})
        return msgspec.convert(trials, list[Trial])
    except (msgspec.MsgspecError, TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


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
