"""The rows of a table that gpumon exported, from CSV, JSON Lines or Parquet, as the same values."""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from gpumon.errors import InputError
from gpumon.formats.imports import cells
from gpumon.formats.imports.reading import MAX_WHOLE, DamagedError, Reading, in_order, time_of
from gpumon.formats.imports.rows import Cells, Rows
from gpumon.formats.text import FREE_UNPACKED_BYTES, MAX_LINE_CHARACTERS, TextFile
from gpumon.protocol.columns import JSON_KINDS, RecordField
from gpumon.units import GIB, format_size

PARQUET = b"PAR1"
MAX_GROUP_BYTES = GIB
MAX_PARQUET_PACKING = 2000  # beyond FREE_UNPACKED_BYTES

_GUARDED = re.compile(r"'(?=\s*[-=+@]|[\t\r\n]|$)")  # what would begin a spreadsheet's formula
_FLAGS = {"true": True, "false": False, "1": True, "0": False, "": None}
_PLAIN_TYPE = re.compile(r"u?int\d+|float|double|bool|null|(?:large_)?string")
_BATCH_ROWS = 20_000
_AMOUNTS, _MAX_AMOUNT = ("_ms", "tflops", "gb_per_s"), 1e10

Values = dict[str, Any]
Kinds = Mapping[str, type]
"""By column: str, float, int, bool, dict for a JSON object, or object for any JSON."""
Result = TypeVar("Result")
Convert = Callable[[Values], Result]


@dataclass(frozen=True)
class TableFile:
    names: Sequence[str]
    read: Callable[[Kinds, Convert[Any]], Iterator[Any]]
    """Each row that ``Convert`` does not call damaged. It is given every column, None if absent."""


def sorted_by_time(rows: Iterator[tuple[float, Any]], reading: Reading) -> Iterator[Any]:
    if (first := next(ordered := in_order(rows), None)) is None:
        raise reading.nothing("one of gpumon's tables, with no rows")
    return itertools.chain([first], ordered)


def rows_in_order(
    file: TableFile,
    columns: Mapping[str, RecordField],
    reading: Reading,
    complete: Callable[[Values], None] | None = None,
) -> Iterator[Values]:
    """The rows that hold what their fields require, once ``complete`` has filled in what it can."""
    strict = {name: each for name, each in columns.items() if each.is_required or each.choices}
    amounts = [n for n, each in columns.items() if n.endswith(_AMOUNTS) and each.kind is float]
    # A column that the file lacks is left out of a row, so that its field takes its default.
    kept = [name for name, each in columns.items() if name in file.names or each.default is None]

    def convert(row: Values) -> tuple[float, list[Any]]:
        time_s = time_of(row["time_s"])
        if complete:
            complete(row)
        for name in amounts:
            if not 0 <= (row[name] or 0) < _MAX_AMOUNT:
                raise DamagedError(f"{row[name]:g} is no {name}.")
        for name, field in strict.items():
            if row[name] is None and field.is_required:
                raise DamagedError(f"it has no {name}.")
            if field.choices and row[name] not in (None, *field.choices):
                raise DamagedError(f"{cells.quoted(str(row[name]))} is not a known {name}.")
        return time_s, [row[name] for name in kept]

    rows = file.read({name: each.kind for name, each in columns.items()}, convert)
    return (dict(zip(kept, row, strict=True)) for _, row in sorted_by_time(rows, reading))


def _checked(value: Any, kind: type, reading: Reading) -> Any:
    """pandas turns a column of whole numbers with a gap into floats, and the gap into NaN."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return None
    if kind in JSON_KINDS and isinstance(value, str):
        try:
            value = json.loads(value or "{}")
        except RecursionError:
            raise reading.too_deep() from None
        except ValueError:
            raise DamagedError(f"{cells.quoted(value)} is not a JSON object.") from None
    if kind is str and isinstance(value, str | int | float):
        return str(value)
    if kind in JSON_KINDS and isinstance(value, kind):
        return reading.plain(value)
    if isinstance(value, int | float) and abs(value) < MAX_WHOLE:
        if kind is float:
            return value
        if kind in (int, bool) and value == int(value):
            return kind(value)
    what = {dict: "a JSON object", int: "a whole number", str: "text", bool: "true or false"}
    raise DamagedError(f"{cells.quoted(str(value))} is not {what.get(kind, 'a number')}.")


def from_csv(rows: Rows, reading: Reading) -> TableFile:
    def value_of(cell: str, kind: type) -> Any:
        if kind is str:
            return cell[1:] if cell[0] == "'" and _GUARDED.match(cell) else cell
        if kind in JSON_KINDS:
            return _checked(cell, kind, reading)
        if kind is bool:
            return _checked(_FLAGS.get(cell.lower(), cell), bool, reading)
        if cell.isdecimal() and len(cell) < 19:
            return int(cell)
        return _checked(rows.number(cell.removeprefix("'"), -MAX_WHOLE, MAX_WHOLE), kind, reading)

    def read(kinds: Kinds, convert: Convert[Result]) -> Iterator[Result]:
        def typed(row: Cells) -> Result:
            return convert(
                {
                    name: value_of(cell, kind) if (cell := row.get(name)) else None
                    for name, kind in kinds.items()
                }
            )

        return rows.read(typed, has_text=True)

    return TableFile(rows.names, read)


def _converted(
    rows: Iterator[tuple[int, Any]], kinds: Kinds, convert: Convert[Result], reading: Reading
) -> Iterator[Result]:
    for number, row in rows:
        try:
            if not isinstance(row, dict):
                raise DamagedError("it is cut short, or is not a JSON object.")
            result = convert(
                {name: _checked(row.get(name), kind, reading) for name, kind in kinds.items()}
            )
        except DamagedError as damage:
            reading.skip(number, damage)
        else:
            yield result


def _decoded(line: str, reading: Reading) -> Any:
    try:
        return msgspec.json.decode(line)
    except RecursionError:
        raise reading.too_deep() from None
    except msgspec.DecodeError:
        pass
    try:  # Python's own takes NaN, as it writes it
        return reading.plain(json.loads(line))
    except RecursionError:
        raise reading.too_deep() from None
    except ValueError:
        return None


def from_json_lines(file: TextFile, reading: Reading) -> TableFile | None:
    """None unless it begins with such a row, perhaps after one that is cut."""
    lines = [line for line in file.first_lines if line.strip()][:2]
    starts = (_decoded(line, reading) for line in lines if line.lstrip().startswith("{"))
    if not (first := next((each for each in starts if isinstance(each, dict)), None)):
        return None

    def read(kinds: Kinds, convert: Convert[Result]) -> Iterator[Result]:
        lines = enumerate(file.lines(), 1)
        rows = ((number, _decoded(line, reading)) for number, line in lines if line.strip())
        return _converted(rows, kinds, convert, reading)

    return TableFile(list(first), read)


def from_parquet(reading: Reading) -> TableFile:
    import pyarrow as pa
    import pyarrow.parquet as pq

    path, reading.unit = reading.path, "row"
    faults = (pa.ArrowException, OSError, ValueError, OverflowError)
    damaged = InputError(f"{path} is a damaged or incomplete Parquet file. Copy it again.")
    try:
        with path.open("rb") as handle:
            schema = pq.read_schema(handle)
            names = list(schema.names)
    except faults:
        raise damaged from None

    def rows(kinds: Kinds) -> Iterator[Values]:
        wanted = [name for name in kinds if name in names]
        for field in schema:
            kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
            if field.name in wanted and not _PLAIN_TYPE.fullmatch(str(kind)):
                raise InputError(f"{path}: the column {field.name} holds neither numbers nor text.")
        try:
            with path.open("rb") as handle:
                # As dictionaries, one long text in many rows is held once.
                file = pq.ParquetFile(handle, read_dictionary=wanted)
                budget = _Budget(reading, file.metadata)
                for batch in file.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False):
                    columns = [budget.values_of(batch[name]) for name in wanted]
                    for row in zip(*columns, strict=True):
                        yield dict(zip(wanted, row, strict=True))
        except (*faults, KeyError, IndexError):
            raise damaged from None

    def read(kinds: Kinds, convert: Convert[Result]) -> Iterator[Result]:
        return _converted(enumerate(rows(kinds), 1), kinds, convert, reading)

    return TableFile(names, read)


class _Budget:
    """A few bytes of Parquet can stand for any number of rows."""

    def __init__(self, reading: Reading, metadata: Any) -> None:
        self._path = reading.path
        self._most_bytes = max(FREE_UNPACKED_BYTES, MAX_PARQUET_PACKING * self._path.stat().st_size)
        self._used_bytes = 0
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        if any(group.total_byte_size > MAX_GROUP_BYTES for group in groups):
            size = format_size(MAX_GROUP_BYTES)
            raise InputError(f"{self._path} has a row group of over {size}. Write smaller ones.")
        self._spend(sum(max(0, group.num_rows) * 32 + group.total_byte_size for group in groups))

    def values_of(self, column: Any) -> list[Any]:
        import pyarrow as pa
        import pyarrow.compute as pc

        kind = column.type
        if pa.types.is_dictionary(kind):
            if "string" in str(kind.value_type):
                lengths = pc.utf8_length(column.dictionary)
                if (pc.max(lengths).as_py() or 0) > MAX_LINE_CHARACTERS:
                    cause = f"a cell is longer than {MAX_LINE_CHARACTERS:,} characters"
                    raise InputError(f"{self._path}: {cause}.")
                self._spend(pc.sum(lengths.take(column.indices)).as_py() or 0)
            words = column.dictionary.to_pylist()
            return [None if at is None else words[at] for at in column.indices.to_pylist()]
        return list(column.to_pylist())

    def _spend(self, size_bytes: int) -> None:
        self._used_bytes += size_bytes
        if self._used_bytes > self._most_bytes:
            raise InputError(
                f"{self._path} unpacks to more than {format_size(FREE_UNPACKED_BYTES)}, and "
                f"{MAX_PARQUET_PACKING:,} times its size. If you trust it, save it as CSV first."
            )
