"""psrecord's log of one process. Its "MB" are MiB. Virtual memory and I/O say nothing of a leak."""

from collections.abc import Iterator, Sequence

from gpumon.formats.imports.reading import Reading, time_of
from gpumon.formats.imports.rows import Cells, Rows
from gpumon.formats.imports.traces import Traces
from gpumon.protocol import metrics
from gpumon.protocol.events import Event
from gpumon.units import MIB


def _is_psrecord(names: Sequence[str]) -> bool:
    """Its plain log and its CSV name their columns differently."""
    return "elapsed_time" in names and ("real_(mb)" in names or "mem_real" in names)


def read(reading: Reading) -> Iterator[Event] | None:
    rows = Rows.find(reading, _is_psrecord)
    return _events(rows, reading) if rows else None


def _events(rows: Rows, reading: Reading) -> Iterator[Event]:
    def convert(row: Cells) -> tuple[float, float | None, float | None]:
        size = rows.number(row.get("real_(mb)") or row.get("mem_real", ""))
        load = rows.number(row.get("cpu_(%)") or row.get("cpu", ""))
        return time_of(rows.number(row["elapsed_time"])), size and size * MIB, load

    name = "Real (MB)" if "real_(mb)" in rows.names else "mem_real"
    traces = Traces(reading, metrics.RSS)
    for time_s, size_bytes, load in reading.converted(rows.named(), convert):
        traces.add(name, time_s, size_bytes)
        traces.add(name, time_s, load, metrics.CPU)
    yield from traces.events("a psrecord log with no readings")
