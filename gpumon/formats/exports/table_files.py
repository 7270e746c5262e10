"""Arrow tables as CSV, JSON Lines and Parquet. Text is made a column at a time, for speed.

Arrow's own CSV writer would change values that programs read: it writes a size of 40 GiB as
4.294967296e+10, and a time of 1.0 as 1.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpumon.formats.exports.stretch import Excerpt
from gpumon.formats.exports.tables import ExportTable
from gpumon.units import printable

_FORMULA_STARTS = ("=", "+", "-", "@", "\t")
_TEXT_BYTES, _GROUP_BYTES = 4 << 20, 24 << 20
"""Of Arrow's memory: for one round of making text, and for one of Parquet's row groups."""
_THREADS = 2
_PLAIN = (pa.string(), pa.float64(), pa.int64(), pa.bool_())
_JSON_MARK = {"holds": "json"}
"""The metadata of a column whose text is JSON. No other column has any."""

_Writer = Callable[[BinaryIO, Any, Iterable[Any]], None]


def write_table(file: BinaryIO, table: ExportTable, excerpt: Excerpt, write: _Writer) -> int:
    """Returns how many rows were written.

    A file has one schema, but a later release may have written some of a run's segments. Should a
    column turn up late, the file is begun again, with all the columns that the run has.
    """
    types: dict[str, Any] = {}
    rows, is_whole = 0, False

    def fitting(schema: Any, parts: Iterator[Any]) -> Iterator[Any]:
        nonlocal rows, is_whole
        rows, is_whole = 0, True
        for part in parts:
            if not part.schema.equals(schema):
                is_whole &= not _widen(types, part.schema)
                part = pa.table([_fitted(part, each) for each in schema], schema.names)
            if is_whole:
                rows += len(part)
                yield part

    while not is_whole:
        first = next(parts := table.parts(excerpt))
        _widen(types, first.schema)
        marks = dict.fromkeys(table.json_columns, _JSON_MARK)
        schema = pa.schema(pa.field(n, kind, metadata=marks.get(n)) for n, kind in types.items())
        file.seek(0)
        file.truncate()
        write(file, schema, fitting(schema, chain([first], parts)))
    return rows


def _widen(types: dict[str, Any], schema: Any) -> bool:
    """Returns whether anything changed. A column of an odd type, or of two types, becomes text."""
    before = dict(types)
    for name, kind in zip(schema.names, schema.types, strict=True):
        types[name] = kind if kind in _PLAIN and types.get(name, kind) == kind else pa.string()
    return types != before


def _fitted(part: Any, field: Any) -> Any:
    if (index := part.schema.get_field_index(field.name)) < 0:
        return pa.nulls(len(part), field.type)
    if (column := part.column(index)).type == field.type:
        return column
    return pa.array([None if v is None else str(v) for v in column.to_pylist()], pa.string())


def _grouped(parts: Iterable[Any], size_bytes: int) -> Iterator[Any]:
    """Each call into Arrow has a cost, so small tables are joined."""
    held, held_bytes = [], 0
    for part in parts:
        held.append(part)
        held_bytes += part.get_total_buffer_size()
        if held_bytes >= size_bytes:
            yield pa.concat_tables(held)
            held, held_bytes = [], 0
    if held:
        yield pa.concat_tables(held)


def _each_distinct(column: Any, convert: Callable[[str], str]) -> Any:
    coded = column.dictionary_encode()
    return pa.array([*map(convert, coded.dictionary.to_pylist())], pa.string()).take(coded.indices)


def _spaced(text: str) -> str:
    """JSON as ``json.dumps`` spaces it."""
    try:
        return msgspec.json.format(text, indent=0)
    except (msgspec.DecodeError, RecursionError):
        return "null"


def _ascii_json(text: str) -> str:
    spaced = _spaced(text)
    return spaced if spaced.isascii() else json.dumps(json.loads(spaced))


def _csv_cell(text: str) -> str:
    text = text if text.isprintable() else printable(text)
    if text.startswith(_FORMULA_STARTS):
        text = f"'{text}"  # stays text in a spreadsheet
    is_plain = not ('"' in text or "," in text or "\n" in text or ";" in text or "\t" in text)
    return text if is_plain else '"' + text.replace('"', '""') + '"'


def _numbers(column: Any, name: str, null: bytes) -> Any:
    """A whole float keeps its ``.0``, except as a sample's value, which is mostly bytes."""
    if not pa.types.is_floating(column.type):
        return column.cast(pa.string())
    # msgspec is several times faster at this than Arrow, and takes NaN and infinity for null.
    text = msgspec.json.encode(column.to_numpy(zero_copy_only=False).tolist())[1:-1] + b","
    text = text.replace(b".0,", b",") if name == "value" else text
    joined = pa.array([text[:-1].replace(b"null", null)], pa.binary())
    return pc.split_pattern(joined, ",").flatten().view(pa.string())


def _csv_cells(column: Any, field: Any) -> Any:
    if field.metadata:
        return _each_distinct(column, lambda text: _csv_cell(_spaced(text)))
    if pa.types.is_string(column.type):
        return _each_distinct(column, _csv_cell)
    if pa.types.is_boolean(column.type):
        return pa.array(["False", "True"]).take(column.cast(pa.int8()))
    return _numbers(column, field.name, b"")


def _json_cells(column: Any, field: Any) -> Any:
    if pa.types.is_string(column.type):
        return _each_distinct(column, _ascii_json if field.metadata else json.dumps)
    return _numbers(column, field.name, b"null")


def _lines(
    schema: Any, part: Any, cells: Callable[[Any, Any], Any], around: list[str], null: str
) -> Any:
    """``around`` has the text before each cell, and then the line's end."""
    pieces: list[Any] = [around[0]]
    for column, field, after in zip(part.columns, schema, around[1:], strict=True):
        if column.null_count == len(column):
            pieces[-1] += null + after
        else:
            pieces += (cells(column.combine_chunks(), field), after)
    pieces = [pa.scalar(each, pa.string()) if isinstance(each, str) else each for each in pieces]
    options = pc.JoinOptions("replace", null)
    lines = pc.binary_join_element_wise(*pieces, pa.scalar("", pa.string()), options=options)
    return lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]


def _overlapped(work: Callable[[Any], Any], parts: Iterable[Any], threads: int) -> Iterator[Any]:
    """Arrow lets go of the GIL, so the next part is read while the last ones are worked on."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Any]] = deque()
        for part in filter(len, parts):
            pending.append(pool.submit(work, part))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)


def write_csv(file: BinaryIO, schema: Any, parts: Iterable[Any]) -> None:
    file.write(f"{','.join(map(_csv_cell, schema.names))}\r\n".encode())
    around = ["", *[","] * (len(schema) - 1), "\r\n"]
    text_of = partial(_lines, schema, cells=_csv_cells, around=around, null="")
    file.writelines(_overlapped(text_of, _grouped(parts, _TEXT_BYTES), _THREADS))


def write_json_lines(file: BinaryIO, schema: Any, parts: Iterable[Any]) -> None:
    first, *rest = map(json.dumps, schema.names)
    around = [f"{{{first}: ", *(f", {name}: " for name in rest), "}\n"]
    text_of = partial(_lines, schema, cells=_json_cells, around=around, null="null")
    file.writelines(_overlapped(text_of, _grouped(parts, _TEXT_BYTES), _THREADS))


def write_parquet(file: BinaryIO, schema: Any, parts: Iterable[Any]) -> None:
    def write(group: Any) -> None:
        columns = [
            _each_distinct(column.combine_chunks(), _spaced) if field.metadata else column
            for column, field in zip(group.columns, schema, strict=True)
        ]
        writer.write_table(pa.table(columns, schema=plain))

    plain = pa.schema(each.remove_metadata() for each in schema)
    texts = [each.name for each in schema if pa.types.is_string(each.type)]
    with pq.ParquetWriter(file, plain, compression="zstd", use_dictionary=texts) as writer:
        list(_overlapped(write, _grouped(parts, _GROUP_BYTES), threads=1))
