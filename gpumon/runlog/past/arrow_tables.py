"""Arrow tables from the columns of records, and from Parquet that may be damaged."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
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


def read_parquet(file: Any, max_rows: int, columns: Sequence[str] | None = None) -> Any:
    """Leaves out the columns that the file lacks. Raises ValueError if the file is damaged."""
    try:
        reader = pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)
        groups = list(map(reader.metadata.row_group, range(reader.num_row_groups)))
        rows = sum(each.num_rows for each in groups)
        if rows > max_rows or sum(each.total_byte_size for each in groups) > _MAX_UNPACKED_BYTES:
            raise ValueError("the table is too large")
        table = reader.read(columns, use_threads=False)
        table.validate(full=True)
    except (OSError, pa.ArrowException) as error:
        raise ValueError(str(error)) from None
    return table
