"""What `nvidia-smi --query-gpu=... --format=csv -l 1` and `dmon` write: a row a GPU and reading.

timestamp, index, name, memory.used [MiB], memory.total [MiB], utilization.gpu [%]
2026/03/02 11:40:00.012, 0, NVIDIA GeForce RTX 4090, 1180 MiB, 24564 MiB, 97 %

#Date       Time        gpu   pwr gtemp    sm    fb
#YYYYMMDD   HH:MM:SS    Idx     W     C     %    MB
 20260302   11:40:00      0    37    19    97  1180
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from gpumon.findings.replay import with_findings
from gpumon.formats.imports import cells, smi_columns
from gpumon.formats.imports.reading import MAX_GPUS, DamagedError, Reading, began, in_order
from gpumon.formats.imports.rows import Cells, Rows
from gpumon.formats.imports.turns import GpuLine, in_turns
from gpumon.protocol import metrics
from gpumon.protocol.events import Event, GpusFound, Sample
from gpumon.protocol.records import Gpu
from gpumon.units import MIB

# The first field that a file has gives the metric.
_FIELDS = {
    metrics.GPU_BUSY: ("utilization.gpu",),
    metrics.GPU_TEMPERATURE: ("temperature.gpu",),
    metrics.GPU_POWER: ("power.draw", "power.draw.average", "power.draw.instant"),
    metrics.GPU_CLOCK: ("clocks.current.sm", "clocks.current.graphics"),
    metrics.GPU_MEMORY_CLOCK: ("clocks.current.memory",),
}
_SLOWDOWNS = {
    "reasons.hw_slowdown": metrics.HARDWARE,
    "reasons.sw_thermal_slowdown": metrics.HEAT,
    "reasons.hw_thermal_slowdown": metrics.HARDWARE_HEAT,
    "reasons.hw_power_brake_slowdown": metrics.POWER_BRAKE,
}
_READINGS = {"memory.used", "memory.free", *itertools.chain(*_FIELDS.values())}
_CONSTANTS = ("index", "memory.total", "power.limit", "enforced.power.limit")
_IDENTITIES = ("uuid", "pci.bus_id", "index", "serial")
_BITS = re.compile(r"0x[0-9a-f]{1,16}", re.IGNORECASE)
_DMON = {"pwr", "sm", "fb", "pclk", "pviol", "rxpci", "sbecc"}  # one of each that -s selects
_PEAKS = {metrics.GPU_POWER: " W", metrics.GPU_TEMPERATURE: " °C", metrics.GPU_BUSY: "% busy"}


def _is_nvidia_smi(names: Sequence[str]) -> bool:
    fields = set(map(smi_columns.field_of, names))
    if "pid" in fields or not any("." in name for name in names):
        return "pid" not in fields and "gpu" in names[:3] and not _DMON.isdisjoint(names)
    # With another clock or other sizes than its own, it is somebody's table that borrows a name.
    has_other_clock = "timestamp" not in fields and any(map(cells.names_time, fields))
    sizes = [name for name in names if cells.SIZE_UNITS.keys() & cells.words_of(name)]
    has_other_units = any(
        name.startswith("memory.") and "mib" not in name.replace("_", "") for name in sizes
    )
    has_other_sizes = any("." not in name for name in sizes)
    is_borrowed = (has_other_clock or has_other_sizes) and fields.isdisjoint(_IDENTITIES)
    has_readings = any("." in name and smi_columns.field_of(name) in _READINGS for name in names)
    return has_readings and not (has_other_units or is_borrowed)


def read(reading: Reading) -> Iterator[Event] | None:
    smi_columns.guess_header(reading)
    rows = Rows.find(reading, _is_nvidia_smi)
    kinds = ("leak", "throttled")
    return with_findings(_Gpus(rows, reading).events(), reading.request, kinds) if rows else None


class _Gpus:
    def __init__(self, rows: Rows, reading: Reading) -> None:
        self._rows, self._reading = rows, reading
        # Most cells repeat from row to row.
        self._number = functools.lru_cache(1024)(lambda c: rows.number(smi_columns.without_unit(c)))
        self._times = smi_columns.reading_times(rows, reading)
        self._gpus: dict[str, dict[str, Any]] = {}  # what is known of each, by its identity

    def events(self) -> Iterator[Event]:
        rows = self._identified(self._reading.converted(self._rows.named(), self._convert))
        first, ordered = self._reading.peek(in_order(rows), "an nvidia-smi log with no readings")
        gpus, first_s = self._found(), first[0]
        yield from began(first_s)
        yield GpusFound(0, sorted(gpus.values(), key=lambda gpu: gpu.index))
        values: metrics.Readings = {}
        start_s, count, peaks = first_s, 0, dict[str, float]()
        for time_s, (identity, figures) in ordered:
            uuid = gpus[identity].uuid
            if uuid in values.get(metrics.GPU_USED, ()):  # its turn again
                yield Sample(round(start_s - first_s, 6) if self._times else count, values)
                values, start_s, count = {}, time_s, count + 1
            for metric, value in figures.items():
                values.setdefault(metric, {})[uuid] = value
                if value is not None and value >= peaks.get(metric, 0):
                    peaks[metric] = value
        yield Sample(round(start_s - first_s, 6) if self._times else count, values)
        if metrics.GPU_USED not in peaks:
            most = ", ".join(f"{peaks[m]:g}{unit}" for m, unit in _PEAKS.items() if m in peaks)
            self._reading.note(
                "there is no memory.used, so no leak can show. Query it, or give dmon -s pucm."
                + f" The highest readings are: {most}." * bool(most)
            )

    def _convert(self, named: Cells) -> GpuLine:
        row = smi_columns.fields_of(named)
        figures: dict[str, float | None] = {metrics.GPU_USED: self._used_bytes(row)}
        for metric, fields in _FIELDS.items():
            if field := next(filter(row.__contains__, fields), None):
                figures[metric] = self._number(row[field])
        if _BITS.fullmatch(bits := row.get("reasons.active", "")):
            figures[metrics.GPU_THROTTLE] = int(bits, 16) & metrics.SLOWDOWNS
        elif reasons := [name for name in _SLOWDOWNS if row.get(name)]:
            active = (_SLOWDOWNS[name] for name in reasons if row[name].lower() == "active")
            figures[metrics.GPU_THROTTLE] = sum(active)
        elif row.get("tviol"):
            figures[metrics.GPU_THROTTLE] = metrics.HEAT if self._number(row["tviol"]) else 0
        for name in filter(row.__contains__, _CONSTANTS):
            self._number(row[name])
        if "index" in row and not row["index"]:
            raise DamagedError("it names no GPU.")
        if not (self._times or "index" in row) and all(each is None for each in figures.values()):
            raise DamagedError("it has no reading.")
        time_s = self._times.seconds(named) if self._times else None
        return GpuLine(time_s, self._rows.headers, row, figures)

    def _bytes(self, row: Cells, field: str) -> int | None:
        size = self._number(row.get(field, ""))
        return None if size is None else round(size * MIB)

    def _used_bytes(self, row: Cells) -> int | None:
        if "memory.used" in row:
            return self._bytes(row, "memory.used")
        total, free = self._bytes(row, "memory.total"), self._bytes(row, "memory.free")
        if total is None or free is None:
            return None
        return max(0, total - free - (self._bytes(row, "memory.reserved") or 0))

    def _identified(self, rows: Iterator[GpuLine]) -> Iterator[tuple[float, Any]]:
        first = list(itertools.islice(rows, 1))
        rows = itertools.chain(first, rows)
        field = next((name for name in _IDENTITIES if first and first[0].cells.get(name)), None)
        named = ((each.cells.get(field or ""), each) for each in rows)
        for identity, (time_s, _, row, figures) in (
            named if field else in_turns(rows, self._reading)
        ):
            if not identity:
                self._reading.skip("it names no GPU.")
                continue
            if identity not in self._gpus and len(self._gpus) == MAX_GPUS:
                raise self._reading.too_many_gpus()
            known = self._gpus.setdefault(identity, {})
            if len(known) < len(row):
                known |= {name: cell for name, cell in row.items() if cell}
            yield time_s or 0.0, (identity, figures)

    def _found(self) -> dict[str, Gpu]:
        gpus: dict[str, Gpu] = {}
        for position, (identity, row) in enumerate(self._gpus.items()):
            number = self._number(row.get("index", ""))
            index = position if number is None else int(number)
            limit = row.get("enforced.power.limit") or row.get("power.limit", "")
            gpu = Gpu(
                row.get("uuid") or row.get("pci.bus_id") or f"GPU {index}",
                index,
                row.get("name") or "unknown model",
                self._bytes(row, "memory.total"),
                bus=row.get("pci.bus_id"),
                power_limit_w=self._number(limit),
            )
            is_taken = any(gpu.uuid == other.uuid for other in gpus.values())
            gpus[identity] = msgspec.structs.replace(gpu, uuid=identity) if is_taken else gpu
        return gpus
