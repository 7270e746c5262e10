"""Tables of trials as they cross a link: Parquet, checked on arrival."""

import zlib
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gpumon.runlog.past.arrow_tables import read_parquet
from gpumon.runlog.past.trial_table import completed

MAX_ROWS = 20_000


def checksum_of(table: Any, before: int) -> int:
    """It tells which trials these are, however they are split into tables."""
    return zlib.crc32(table["time_s"].to_numpy().astype("<f8").tobytes(), before)


def pack_table(table: Any) -> bytes:
    sink = pa.BufferOutputStream()
    repeating = [each.name for each in table.schema if each.type == pa.string()]
    counts = [each.name for each in table.schema if each.type == pa.int64()]
    pq.write_table(
        table,
        sink,
        compression="zstd",
        use_dictionary=repeating,
        column_encoding=dict.fromkeys(counts, "DELTA_BINARY_PACKED"),
        write_statistics=False,
        store_schema=False,
    )
    return bytes(sink.getvalue())


def unpack_table(packed: bytes) -> Any:
    """Raises ValueError unless it is a table of one or more trials."""
    if not len(table := read_parquet(pa.BufferReader(packed), MAX_ROWS)):
        raise ValueError("the table is empty")
    return completed(table)
