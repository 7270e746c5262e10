"""A table that gpumon exported, as CSV, JSON Lines or Parquet, read as the same records."""

import contextlib
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from gpumon.errors import InputError
from gpumon.formats.imports.cells import quoted
from gpumon.formats.imports.reading import MAX_WHOLE, DamagedError, Reading, in_order, time_of
from gpumon.formats.imports.rows import Rows
from gpumon.formats.text import FREE_UNPACKED_BYTES, MAX_LINE_CHARACTERS
from gpumon.protocol.columns import RecordField, columns_of, record_of
from gpumon.protocol.values import Value
from gpumon.units import GIB, format_size

MAX_GROUP_BYTES = GIB
MAX_PARQUET_PACKING = 2000  # beyond FREE_UNPACKED_BYTES

_GUARDED = re.compile(r"'(?=\s*[-=+@]|[\t\r\n]|$)")  # what would begin a spreadsheet's formula
_FLAGS = {"true": True, "false": False, "1": True, "0": False}
_PLAIN_TYPE = re.compile(r"u?int\d+|float|double|bool|null|(?:large_)?string")
_BATCH_ROWS = 20_000
_AMOUNTS, _MAX_AMOUNT = ("_ms", "tflops", "gb_per_s"), 1e10

Values = dict[str, Any]
Record = TypeVar("Record", bound=Value)


class TableFile(ABC):
    def __init__(self, reading: Reading, names: Sequence[str]) -> None:
        self.reading, self.names = reading, names

    def in_order(
        self,
        record: type[Record],
        complete: Callable[[Values], None] | None = None,
        columns: Mapping[str, RecordField] | None = None,
        note: Callable[[Record], None] | None = None,
    ) -> Iterator[Record]:
        """The undamaged rows by time, once ``complete`` has filled in what it can.

        ``note`` hears of every record before the first is given.
        """
        kinds = {name: each.kind for name, each in (columns or columns_of(record)).items()}
        amounts = [name for name in kinds if name.endswith(_AMOUNTS) and kinds[name] is float]
        value = self._value

        def convert(cells: Values) -> tuple[float, Record]:
            row = {
                name: None if cell is None or cell == "" else value(cell, kinds[name])
                for name, cell in cells.items()
                if name in kinds
            }
            for name in amounts:
                amount = row.get(name) or 0
                if not (isinstance(amount, int | float) and 0 <= amount < _MAX_AMOUNT):
                    raise _fault(row, name)
            if complete:
                complete(row)
            try:
                result = record_of(record, row)
            except msgspec.ValidationError as error:  # its last word names the field
                raise _fault(row, re.findall(r"[a-z]\w*", str(error))[-1]) from None
            time_s = time_of(row["time_s"])
            if note:
                note(result)
            return time_s, result

        rows = in_order(self.reading.converted(self._rows(kinds), convert), record)
        _, rows = self.reading.peek(rows, "one of gpumon's tables, with no rows")
        return (each for _, each in rows)

    @abstractmethod
    def _rows(self, wanted: Collection[str]) -> Iterator[Values]: ...

    def _value(self, cell: Any, kind: type) -> Any:
        """pandas turns a column of whole numbers with a gap into floats, and the gap into NaN."""
        if kind is str and type(cell) is str and cell.isascii():
            return cell
        if type(cell) is float:
            if not math.isfinite(cell):
                return None
            cell = int(cell) if kind is not float and cell.is_integer() else cell
        if kind is float or kind is int:
            return cell
        if kind is bool:
            return _FLAGS.get(str(cell).lower(), cell)
        if kind is str:
            return self.reading.plain(str(cell) if type(cell) in (int, float) else cell)
        return self.reading.plain(self._json(cell) if type(cell) is str else cell)

    def _json(self, text: str) -> Any:
        try:
            try:
                return msgspec.json.decode(text)
            except msgspec.DecodeError:  # Python's own is slower, but takes NaN, as it writes it
                return json.loads(text)
        except RecursionError:
            raise self.reading.too_deep() from None
        except ValueError:
            raise DamagedError(f"{quoted(text.strip())} is cut short, or is not JSON.") from None


def _fault(row: Values, name: str) -> DamagedError:
    if row.get(name) is None:
        return DamagedError(f"it has no {name}.")
    return DamagedError(f"{quoted(str(row[name]))} is not a valid {name}.")


class CsvTable(TableFile):
    def __init__(self, reading: Reading, rows: Rows) -> None:
        super().__init__(reading, rows.names)
        self._csv = rows

    def _rows(self, wanted: Collection[str]) -> Iterator[Values]:
        return self._csv.named(has_text=True)

    def _value(self, cell: Any, kind: type) -> Any:
        if kind is str:
            return cell[1:] if cell[0] == "'" and _GUARDED.match(cell) else cell
        if kind is int or kind is float:
            if cell.isdecimal() and len(cell) < 19:
                return int(cell)
            cell = self._csv.number(cell.removeprefix("'"), -MAX_WHOLE, MAX_WHOLE)
        return cell if kind is float else super()._value(cell, kind)


class JsonLinesTable(TableFile):
    def __init__(self, reading: Reading) -> None:
        """It has no names unless it begins with an object, perhaps after a line that is cut."""
        super().__init__(reading, [])
        for line in list(filter(str.strip, reading.text.first_lines))[:2]:
            if not self.names and line.lstrip().startswith("{"):
                with contextlib.suppress(DamagedError):
                    self.names = list(self._json(line))

    def _rows(self, wanted: Collection[str]) -> Iterator[Values]:
        lines = filter(str.strip, self.reading.counted(self.reading.text.lines()))
        return self.reading.converted(lines, self._object)

    def _object(self, line: str) -> Values:
        if not isinstance(row := self._json(line), dict):
            raise DamagedError("it is not a JSON object.")
        return row


class ParquetTable(TableFile):
    """A few bytes of Parquet can stand for any number of rows, so what they unpack to is capped."""

    def __init__(self, reading: Reading) -> None:
        import pyarrow.parquet as pq

        self._path, reading.unit = reading.path, "row"
        with self._opened() as handle:
            self._schema = pq.read_schema(handle)
            super().__init__(reading, self._schema.names)
        self._left_bytes = max(FREE_UNPACKED_BYTES, MAX_PARQUET_PACKING * self._path.stat().st_size)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        import pyarrow as pa

        try:
            with self._path.open("rb") as handle:
                yield handle
        except (pa.ArrowException, OSError, ValueError, OverflowError, LookupError):
            cause = "is a damaged or incomplete Parquet file. Copy it again."
            raise InputError(f"{self._path} {cause}") from None

    def _rows(self, wanted: Collection[str]) -> Iterator[Values]:
        import pyarrow.parquet as pq

        names = [name for name in wanted if name in self.names]
        with self._opened() as handle:
            self._check(names, pq.read_metadata(handle))
            # As dictionaries, one long text in many rows is held once.
            file = pq.ParquetFile(handle, read_dictionary=names, pre_buffer=False)
            batches = file.iter_batches(_BATCH_ROWS, columns=names, use_threads=False)
            columns = ([self._values_of(batch[name]) for name in names] for batch in batches)
            rows = (row for each in columns for row in zip(*each, strict=True))
            yield from (dict(zip(names, row, strict=True)) for row in self.reading.counted(rows))

    def _check(self, names: list[str], metadata: Any) -> None:
        import pyarrow as pa

        for name in names:
            kind = self._schema.field(name).type
            plain = kind.value_type if pa.types.is_dictionary(kind) else kind
            if not _PLAIN_TYPE.fullmatch(str(plain)):
                raise InputError(f"{self._path}: the column {name} holds neither numbers nor text.")
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            if group.total_byte_size > MAX_GROUP_BYTES:
                cause = f"has a row group of over {format_size(MAX_GROUP_BYTES)}."
                raise InputError(f"{self._path} {cause} Write smaller ones.")
            self._spend(max(0, group.num_rows) * 32 + group.total_byte_size)

    def _values_of(self, column: Any) -> list[Any]:
        if not hasattr(column, "dictionary"):  # only text is read as one
            return list(column.to_pylist())
        words = column.dictionary.to_pylist()
        if max(map(len, words), default=0) > MAX_LINE_CHARACTERS:
            cause = f"a cell is longer than {MAX_LINE_CHARACTERS:,} characters."
            raise InputError(f"{self._path}: {cause}")
        texts = [None if at is None else words[at] for at in column.indices.to_pylist()]
        self._spend(sum(map(len, filter(None, texts))))
        return texts

    def _spend(self, size_bytes: int) -> None:
        self._left_bytes -= size_bytes
        if self._left_bytes < 0:
            raise InputError(
                f"{self._path} unpacks to more than {format_size(FREE_UNPACKED_BYTES)}, and "
                f"{MAX_PARQUET_PACKING:,} times its size. If you trust it, save it as CSV first."
            )
