"""Arrow tables from the columns of records, and as Parquet that may have been damaged.

Nothing may run on Arrow's own threads, as a filter by an expression and a default read do. One that
lets go of a Python buffer while the interpreter exits aborts the process.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpumon.protocol.columns import RecordField

_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
_MAX_UNPACKED_BYTES = 1 << 30


def schema_of(columns: Mapping[str, RecordField]) -> Any:
    return pa.schema({name: _TYPES.get(each.kind, pa.string()) for name, each in columns.items()})


def table_of(columns: Mapping[str, Any], schema: Any) -> Any:
    return pa.table([_array(columns[each.name], each.type) for each in schema], schema=schema)


def _array(values: Sequence[Any], kind: Any) -> Any:
    try:
        return pa.array(values, kind)
    except (OverflowError, pa.ArrowInvalid):  # a count that the type cannot hold is no reading
        return pa.array([None if each and abs(each) > 2**53 else each for each in values], kind)


def rows_between(table: Any, column: str, least: Any, most: Any) -> Any:
    """Both are included."""
    values = table[column]
    return table.filter(pc.and_(pc.greater_equal(values, least), pc.less_equal(values, most)))


def to_parquet(table: Any, deltas: Collection[str], unique: Collection[str], level: int) -> bytes:
    """``deltas`` are columns whose neighbouring values are close; ``unique`` ones seldom repeat."""
    sink, names = pa.BufferOutputStream(), table.schema.names
    pq.write_table(
        table,
        sink,
        compression="zstd",
        compression_level=level,
        use_dictionary=[name for name in names if name not in {*deltas, *unique}],
        column_encoding={name: "DELTA_BINARY_PACKED" for name in names if name in deltas},
        write_statistics=False,
        write_page_checksum=True,
        store_schema=False,
    )
    return bytes(sink.getvalue())


def read_parquet(file: Any, max_rows: int, columns: Sequence[str] | None = None) -> Any:
    """Leaves out the columns that the file lacks."""
    reader = pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)
    groups = list(map(reader.metadata.row_group, range(reader.num_row_groups)))
    rows = sum(each.num_rows for each in groups)
    if rows > max_rows or sum(each.total_byte_size for each in groups) > _MAX_UNPACKED_BYTES:
        raise ValueError("the table is too large")
    table = reader.read(columns, use_threads=False)
    table.validate(full=True)
    return table
