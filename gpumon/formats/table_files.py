"""Arrow tables as CSV, JSON Lines and Parquet. Text is made a column at a time, for speed.

Arrow's own CSV writer will not do: it quotes every text, and spells flags and numbers its own way.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpumon.formats.tables import JSON_COLUMNS
from gpumon.units import printable

_FORMULA_STARTS = ("=", "+", "-", "@", "\t")
_GROUP_ROWS = 100_000
_GROUP_BYTES = 32 << 20
_LINES_AT_ONCE = 20_000


def _each_distinct(column: Any, convert: Callable[[str], str]) -> Any:
    coded = column.dictionary_encode()
    return pa.array(map(convert, coded.dictionary.to_pylist()), pa.string()).take(coded.indices)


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
    if text.startswith(_FORMULA_STARTS) or text.lstrip().startswith("="):
        text = f"'{text}"  # stays text in a spreadsheet
    is_plain = not ('"' in text or "," in text or "\n" in text or ";" in text or "\t" in text)
    return text if is_plain else '"' + text.replace('"', '""') + '"'


def _numbers(column: Any, name: str) -> Any:
    """A whole float keeps its ``.0``, except as a sample's value, which is mostly bytes."""
    if not pa.types.is_floating(column.type):
        return column.cast(pa.string())
    column = pc.if_else(pc.is_finite(column), column, None)
    is_whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**53))
    whole = pc.if_else(is_whole, column, None).cast(pa.int64()).cast(pa.string())
    whole = whole if name == "value" else pc.binary_join_element_wise(whole, ".0", "")
    return pc.coalesce(whole, pc.if_else(is_whole, None, column).cast(pa.string()))


def _csv_cells(column: Any, name: str) -> Any:
    if name in JSON_COLUMNS:
        return _each_distinct(column, lambda text: _csv_cell(_spaced(text)))
    if pa.types.is_string(column.type):
        return _each_distinct(column, _csv_cell)
    if pa.types.is_boolean(column.type):
        return pc.if_else(column, "True", "False")
    return _numbers(column, name)


def _json_cells(column: Any, name: str) -> Any:
    if pa.types.is_string(column.type):
        return _each_distinct(column, _ascii_json if name in JSON_COLUMNS else json.dumps)
    return _numbers(column, name)


def _write_lines(
    file: BinaryIO, part: Any, cells: Callable[[Any, str], Any], around: list[str], null: str
) -> None:
    """``around`` has the text before each cell, and then the line's end."""
    for batch in filter(len, part.to_batches(_LINES_AT_ONCE)):
        pieces: list[Any] = [around[0]]
        for column, name, after in zip(batch.columns, part.column_names, around[1:], strict=True):
            pieces += (cells(column, name), after)
        lines = pc.binary_join_element_wise(
            *pieces, "", null_handling="replace", null_replacement=null
        )
        file.write(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()])


def write_csv(file: BinaryIO, parts: Iterable[Any]) -> None:
    for index, part in enumerate(parts):
        if not index:
            file.write(f"{','.join(map(_csv_cell, part.column_names))}\r\n".encode())
        _write_lines(file, part, _csv_cells, ["", *[","] * (part.num_columns - 1), "\r\n"], "")


def write_json_lines(file: BinaryIO, parts: Iterable[Any]) -> None:
    for part in parts:
        first, *rest = map(json.dumps, part.column_names)
        around = [f"{{{first}: ", *(f", {name}: " for name in rest), "}\n"]
        _write_lines(file, part, _json_cells, around, "null")


def write_parquet(file: BinaryIO, parts: Iterable[Any]) -> None:
    writer, held = None, []
    try:
        for part in parts:
            for name in filter(part.column_names.__contains__, JSON_COLUMNS):
                spaced = _each_distinct(part[name].combine_chunks(), _spaced)
                part = part.set_column(part.column_names.index(name), name, spaced)
            writer = writer or pq.ParquetWriter(file, part.schema, compression="zstd")
            held.append(part)
            group = pa.concat_tables(held)
            if len(group) >= _GROUP_ROWS or group.nbytes >= _GROUP_BYTES:
                writer.write_table(group)
                held = []
        if writer and held:
            writer.write_table(pa.concat_tables(held))
    finally:
        if writer:
            writer.close()


WRITERS = {".csv": write_csv, ".jsonl": write_json_lines, ".parquet": write_parquet}
