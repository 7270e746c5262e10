"""Arrow tables as CSV, JSON Lines and Parquet. Text is made a column at a time, for speed.

Arrow's own CSV writer will not do: it quotes every text, and spells flags and numbers its own way.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpumon.formats.exports.tables import JSON_COLUMNS
from gpumon.units import printable

_FORMULA_STARTS = ("=", "+", "-", "@", "\t")
_TEXT_BYTES, _GROUP_BYTES = 4 << 20, 24 << 20
"""Of Arrow's memory: for one round of making text, and for one of Parquet's row groups."""
_THREADS = 2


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


def _csv_cells(column: Any, name: str) -> Any:
    if name in JSON_COLUMNS:
        return _each_distinct(column, lambda text: _csv_cell(_spaced(text)))
    if pa.types.is_string(column.type):
        return _each_distinct(column, _csv_cell)
    if pa.types.is_boolean(column.type):
        return pa.array(["False", "True"]).take(column.cast(pa.int8()))
    return _numbers(column, name, b"")


def _json_cells(column: Any, name: str) -> Any:
    if pa.types.is_string(column.type):
        return _each_distinct(column, _ascii_json if name in JSON_COLUMNS else json.dumps)
    return _numbers(column, name, b"null")


def _lines(part: Any, cells: Callable[[Any, str], Any], around: list[str], null: str) -> Any:
    """``around`` has the text before each cell, and then the line's end."""
    pieces: list[Any] = [around[0]]
    for column, name, after in zip(part.columns, part.column_names, around[1:], strict=True):
        if column.null_count == len(column):
            pieces[-1] += null + after
        else:
            pieces += (cells(column.combine_chunks(), name), after)
    pieces = [pa.scalar(each, pa.string()) if isinstance(each, str) else each for each in pieces]
    options = pc.JoinOptions("replace", null)
    lines = pc.binary_join_element_wise(*pieces, pa.scalar("", pa.string()), options=options)
    return lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]


def _write_text(file: BinaryIO, parts: Iterable[Any], text_of: Callable[[Any], Any]) -> None:
    """Arrow lets go of the GIL, so the next part is read while the last ones become text."""
    with ThreadPoolExecutor(_THREADS) as pool:
        pending: deque[Future[Any]] = deque()
        for part in filter(len, _grouped(parts, _TEXT_BYTES)):
            pending.append(pool.submit(text_of, part))
            if len(pending) > _THREADS:
                file.write(pending.popleft().result())
        for each in pending:
            file.write(each.result())


def write_csv(file: BinaryIO, parts: Iterator[Any]) -> None:
    first = next(parts)
    file.write(f"{','.join(map(_csv_cell, first.column_names))}\r\n".encode())
    around = ["", *[","] * (first.num_columns - 1), "\r\n"]
    _write_text(file, chain([first], parts), lambda part: _lines(part, _csv_cells, around, ""))


def write_json_lines(file: BinaryIO, parts: Iterator[Any]) -> None:
    def text_of(part: Any) -> Any:
        first, *rest = map(json.dumps, part.column_names)
        around = [f"{{{first}: ", *(f", {name}: " for name in rest), "}\n"]
        return _lines(part, _json_cells, around, "null")

    _write_text(file, parts, text_of)


def write_parquet(file: BinaryIO, parts: Iterator[Any]) -> None:
    first = next(parts)
    texts = [each.name for each in first.schema if pa.types.is_string(each.type)]
    with pq.ParquetWriter(file, first.schema, compression="zstd", use_dictionary=texts) as writer:
        for group in _grouped(chain([first], parts), _GROUP_BYTES):
            for name in filter(group.column_names.__contains__, JSON_COLUMNS):
                spaced = _each_distinct(group[name].combine_chunks(), _spaced)
                group = group.set_column(group.column_names.index(name), name, spaced)
            writer.write_table(group)


WRITERS = {".csv": write_csv, ".jsonl": write_json_lines, ".parquet": write_parquet}
