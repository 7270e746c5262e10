"""Tables of trials as they cross a link: Parquet, checked on arrival."""

import zlib
from typing import Any, get_args

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpumon.protocol.records import Status
from gpumon.runlog.past.trial_table import SCHEMA, read_columns

MAX_ROWS = 20_000
_MAX_UNPACKED_BYTES = 1 << 30
_OF_SHARDS = [pa.field("shard", pa.int64()), pa.field("host", pa.string())]
_NEVER_NULL = ("trial", "time_s", "began_s", "kernel", "shape", "config", "status")


def checksum_of(table: Any, before: int) -> int:
    """It tells which trials these are, however they are split into tables."""
    return zlib.crc32(table["time_s"].to_numpy().astype("<f8").tobytes(), before)


def pack_table(table: Any) -> bytes:
    sink = pa.BufferOutputStream()
    repeating = [each.name for each in table.schema if each.type == pa.string()]
    pq.write_table(
        table,
        sink,
        compression="zstd",
        use_dictionary=repeating,
        column_encoding={e.name: "DELTA_BINARY_PACKED" for e in SCHEMA if e.type == pa.int64()},
        write_statistics=False,
        store_schema=False,
    )
    return bytes(sink.getvalue())


def unpack_table(packed: bytes) -> Any:
    """Raises ValueError unless it is a table of one or more trials."""
    try:
        file = pq.ParquetFile(pa.BufferReader(packed))
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        rows = sum(each.num_rows for each in groups)
        if rows > MAX_ROWS or sum(each.total_byte_size for each in groups) > _MAX_UNPACKED_BYTES:
            raise ValueError("the table is too large")
        of_shards = _OF_SHARDS if "shard" in file.schema_arrow.names else []
        table = read_columns(file, pa.schema([*SCHEMA, *of_shards]))
        table.validate(full=True)
    except (OSError, pa.ArrowException) as error:
        raise ValueError(str(error)) from None
    if not len(table) or any(table[name].null_count for name in _NEVER_NULL):
        raise ValueError("a value is missing")
    if not set(pc.unique(table["status"]).to_pylist()) <= set(get_args(Status)):
        raise ValueError("a status is unknown")
    return table
