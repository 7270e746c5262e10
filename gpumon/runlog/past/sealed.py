"""A sealed segment's three Parquet files. Damage to one costs only what that one holds."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpumon.protocol.events import Event, LaterEvent, Sample, Trial, decode_event
from gpumon.runlog.damage import Damage
from gpumon.runlog.files import write_whole
from gpumon.runlog.past import sample_table, trial_table
from gpumon.runlog.past.arrow_tables import read_parquet, to_parquet
from gpumon.runlog.segments import FOLDER, Segment

_EVENTS = pa.schema(
    {"line": pa.int64(), "time_s": pa.float64(), "type": pa.string(), "json": pa.binary()}
)
"""Every line but a trial's. One with no ``json`` is a sample, whose readings are in their table."""
_SCHEMAS = {
    "events": _EVENTS,
    "samples": sample_table.SCHEMA,
    "trials": trial_table.SCHEMA.append(pa.field("line", pa.int64())),
}
_DELTAS = {"line", "trial", *sample_table.DELTAS}
_MAX_ROWS = 20_000_000

Line = tuple[int, bytes, Event | None]
"""A line of the journal: its number, its text, and its event unless it is damaged."""


def write_sealed(
    segment: Segment, lines: Sequence[Line], first_trial: int, starts_s: Sequence[float]
) -> dict[Path, bytes]:
    """Returns what was written."""
    rows: list[tuple[int, float, str, bytes | None]] = []
    samples, trials, trial_lines = [], [], []
    for number, text, event in lines:
        if isinstance(event, Trial):
            trials.append(event)
            trial_lines.append(number)
        elif isinstance(event, Sample) and sample_table.fits(event):
            samples.append(event)
            rows.append((number, event.time_s, "sample", None))
        elif event is not None:
            tag = event.__struct_config__.tag
            kind = event.fields.get("type") if isinstance(event, LaterEvent) else tag
            rows.append((number, event.time_s, str(kind), text))
        elif text.strip():
            rows.append((number, 0.0, "damaged", text))
    tables = {
        "events": pa.table([[row[n] for row in rows] for n in range(len(_EVENTS))], _EVENTS),
        "samples": sample_table.to_table(samples),
        "trials": trial_table.to_table(trials, first_trial, starts_s).append_column(
            "line", pa.array(trial_lines, pa.int64())
        ),
    }
    files = {segment.table(n): to_parquet(t, _DELTAS, {"json"}, level=6) for n, t in tables.items()}
    for path, content in files.items():
        write_whole(path, content, sync=True)
    return files


@contextlib.contextmanager
def _or_lost(path: Path, damage: Damage) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException):
        damage.lose_file(f"{FOLDER}/{path.name}")


def read_table(
    segment: Segment, name: str, damage: Damage, columns: Sequence[str] | None = None
) -> Any:
    """With no rows, if the file cannot be read. Whole trials keep a later release's columns."""
    path, names = segment.table(name), columns or _SCHEMAS[name].names
    schema = pa.schema(map(_SCHEMAS[name].field, names))
    is_whole = set(names).issuperset(trial_table.SCHEMA.names)
    with _or_lost(path, damage), path.open("rb") as file:
        table = read_parquet(file, _MAX_ROWS, None if is_whole else names)
        if name == "trials":
            table = trial_table.completed(table, names)
            return table.select([n for n in table.schema.names if n != "line" or n in names])
        found = dict(zip(table.column_names, table.columns, strict=True))
        if not found:
            raise ValueError("it has none of its columns")
        nulls = {each.name: pa.nulls(len(table), each.type) for each in schema}
        table = pa.table({each: found.get(each, nulls[each]) for each in names})
        is_lacking = name == "events" and any(each.null_count for each in table.columns[:3])
        if is_lacking or not table.schema.equals(schema):
            raise ValueError("these are not its columns")
        return table
    return schema.empty_table()


def read_sealed(
    segment: Segment, cursor: int, damage: Damage, samples: bool = True, trials: bool = True
) -> tuple[list[int], list[Event]]:
    """The events from a cursor on, and their line numbers."""
    by_line: dict[int, Event | None] = {}
    table = read_table(segment, "events", damage)
    if not trials:
        table = table.filter(pc.not_equal(table["type"], "trial_started"))
    tabled = []
    for line, time_s, kind, text in zip(*table.to_pydict().values(), strict=True):
        if text is None:
            tabled.append((line, time_s))
        elif samples or kind != "sample":
            by_line[line] = decode_event(text)
    damage.count_lines(segment.first, sum(event is None for event in by_line.values()))
    if samples and tabled:
        with _or_lost(segment.table("samples"), damage):
            readings = sample_table.to_readings(read_table(segment, "samples", damage), len(tabled))
            pairs = zip(tabled, readings, strict=True)
            by_line |= {line: Sample(time_s, values) for (line, time_s), values in pairs if values}
    if trials:
        with _or_lost(segment.table("trials"), damage):
            table = read_table(segment, "trials", damage)
            by_line |= zip(table["line"].to_pylist(), trial_table.to_trials(table), strict=True)
    wanted = sorted(each for each in by_line.items() if each[1] and cursor <= each[0] < segment.end)
    return [line for line, _ in wanted], [event for _, event in wanted if event]
