"""Tables of trials as they cross a link: Parquet, checked on arrival."""

import zlib
from typing import Any

import pyarrow as pa

from gpumon.runlog.past.arrow_tables import read_parquet, to_parquet
from gpumon.runlog.past.trial_table import completed

MAX_ROWS = 20_000


def checksum_of(table: Any, before: int) -> int:
    """It tells which trials these are, however they are split into tables."""
    return zlib.crc32(table["time_s"].to_numpy().astype("<f8").tobytes(), before)


def pack_table(table: Any) -> bytes:
    counts = {each.name for each in table.schema if each.type == pa.int64()}
    reals = {each.name for each in table.schema if each.type == pa.float64()}
    return to_parquet(table, deltas=counts, unique=reals, level=1)


def unpack_table(packed: bytes) -> Any:
    """Raises ValueError unless it is a table of one or more trials."""
    try:
        if len(table := read_parquet(pa.BufferReader(packed), MAX_ROWS)):
            return completed(table)
    except (OSError, pa.ArrowException) as error:
        raise ValueError(str(error)) from None
    raise ValueError("the table is empty")
