"""Finding one of gpumon's exported tables in a Parquet, JSON Lines or CSV file."""

from collections.abc import Iterator

from gpumon.errors import InputError
from gpumon.formats.imports import exported, exported_rows
from gpumon.formats.imports.reading import Reading
from gpumon.formats.imports.rows import Rows
from gpumon.formats.text import first_bytes
from gpumon.protocol.events import Event


def read(reading: Reading) -> Iterator[Event] | None:
    if first_bytes(reading.path, len(exported_rows.PARQUET)) == exported_rows.PARQUET:
        if not exported.is_exported((table := exported_rows.from_parquet(reading)).names):
            cause = "is a Parquet file, but none of the tables that gpumon exports."
            raise InputError(f"{reading.path} {cause}")
        return exported.read_exported(table, reading)
    lines = exported_rows.from_json_lines(reading.text, reading)
    if lines and exported.is_exported(lines.names):
        return exported.read_exported(lines, reading)
    rows = Rows.find(reading, exported.is_exported)
    return exported.read_exported(exported_rows.from_csv(rows, reading), reading) if rows else None
