"""What `nvidia-smi --query-gpu=... --format=csv -l 1` writes: a row for each GPU at each reading.

timestamp, index, name, memory.used [MiB], memory.total [MiB], utilization.gpu [%]
2026/03/02 11:40:00.012, 0, NVIDIA GeForce RTX 4090, 1180 MiB, 24564 MiB, 97 %
"""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from gpumon.errors import InputError
from gpumon.findings.replay import with_findings
from gpumon.formats import dates
from gpumon.formats.imports import cells
from gpumon.formats.imports.reading import MAX_GPUS, DamagedError, Reading, began, in_order
from gpumon.formats.imports.rows import Cells, Rows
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
_UNIT = re.compile(r"\s?(?:mib|%|w|mhz)$", re.IGNORECASE)
_UNKNOWN = re.compile(r"\[[^\]]*\]|ERR!|N/A|")  # also [Not Supported] and [GPU is lost]
_BITS = re.compile(r"0x[0-9a-f]{1,16}", re.IGNORECASE)
_NO_HEADER = re.compile(r"(?:^|, )\d+ MiB(?:,|$)")
_HOUR_S = 3600
_FIRST_ROWS = 200
_PAUSE_TIMES = 3


@functools.lru_cache(maxsize=1024)
def _field(name: str) -> str:
    """Drivers before 535 said "throttle" for "event"."""
    return re.sub(r"^clocks_(?:event|throttle)_", "", name.partition("[")[0].strip("_"))


def _is_nvidia_smi(names: Sequence[str]) -> bool:
    fields = set(map(_field, names))
    # With another clock or other sizes than its own, it is somebody's table that borrows a name.
    has_other_clock = "timestamp" not in fields and any(map(cells.names_time, fields))
    sizes = [name for name in names if cells.SIZE_UNITS.keys() & cells.words_of(name)]
    has_other_units = any(
        name.startswith("memory.") and "mib" not in name.replace("_", "") for name in sizes
    )
    has_other_sizes = any("." not in name for name in sizes) and fields.isdisjoint(_IDENTITIES)
    return bool(fields & _READINGS) and not (has_other_clock or has_other_units or has_other_sizes)


def _is_compute_apps(names: Sequence[str]) -> bool:
    fields = set(map(_field, names))
    return "pid" in fields and bool(fields & {"used_memory", "used_gpu_memory"})


def read(reading: Reading) -> Iterator[Event] | None:
    if rows := Rows.find(reading, _is_nvidia_smi):
        return with_findings(_Gpus(rows, reading).events(), reading.request, ("leak", "throttled"))
    if Rows.find(reading, _is_compute_apps):
        raise InputError(
            f"{reading.path} lists the processes on GPUs. gpumon reads nvidia-smi --query-gpu."
        )
    if reading.headers and all(_NO_HEADER.search(each.text) for each in reading.headers[:10]):
        raise InputError(
            f"{reading.path} looks like nvidia-smi's CSV without its header. Leave out noheader, "
            "or add a first line that names the columns, such as: timestamp, index, memory.used"
        )
    return None


class _Gpus:
    def __init__(self, rows: Rows, reading: Reading) -> None:
        self._rows, self._reading = rows, reading
        # Most cells repeat from row to row.
        self._number = functools.lru_cache(1024)(lambda cell: rows.number(_UNIT.sub("", cell)))
        self._has_clock = "timestamp" in rows.names
        self._gpus: dict[str, dict[str, Any]] = {}  # what is known of each, by its identity
        self._last_s = -math.inf
        self._set_back_s = 0.0

    def events(self) -> Iterator[Event]:
        rows = self._identified(self._reading.converted(self._rows.named(), self._convert))
        first, ordered = self._reading.peek(in_order(rows), "an nvidia-smi log with no readings")
        first_s, (_, _, first_stamp) = first
        gpus = self._found()
        if self._has_clock:
            yield from began(dates.to_unix_s(first_stamp))
        else:
            self._reading.warnings.append(
                f"{self._reading.name} has no timestamp column, so each reading counts as a "
                "second. Times and rates are right only if it was recorded with -l 1."
            )
        yield GpusFound(0, sorted(gpus.values(), key=lambda gpu: gpu.index))
        values: metrics.Readings = {}
        start_s, count = first_s, 0
        for time_s, (identity, figures, _) in ordered:
            uuid = gpus[identity].uuid
            if uuid in values.get(metrics.GPU_USED, ()):  # its turn again
                yield Sample(round(start_s - first_s, 6) if self._has_clock else count, values)
                values, start_s, count = {}, time_s, count + 1
            for metric, value in figures.items():
                values.setdefault(metric, {})[uuid] = value
        yield Sample(round(start_s - first_s, 6) if self._has_clock else count, values)

    def _convert(self, named: Cells) -> tuple[float, Cells, dict[str, float | None]]:
        row = {
            _field(name): "" if _UNKNOWN.fullmatch(cell) else cell for name, cell in named.items()
        }
        figures: dict[str, float | None] = {metrics.GPU_USED: self._used_bytes(row)}
        for metric, fields in _FIELDS.items():
            if field := next(filter(row.__contains__, fields), None):
                figures[metric] = self._number(row[field])
        if _BITS.fullmatch(bits := row.get("reasons.active", "")):
            figures[metrics.GPU_THROTTLE] = int(bits, 16) & metrics.SLOWDOWNS
        elif reasons := [name for name in _SLOWDOWNS if row.get(name)]:
            active = (_SLOWDOWNS[name] for name in reasons if row[name].lower() == "active")
            figures[metrics.GPU_THROTTLE] = sum(active)
        for name in filter(row.__contains__, _CONSTANTS):
            self._number(row[name])
        if "index" in row and not row["index"]:
            raise DamagedError("it names no GPU.")
        if not self._has_clock and all(value is None for value in figures.values()):
            raise DamagedError("it has no reading.")
        return self._time_s(row.get("timestamp", "")) if self._has_clock else 0.0, row, figures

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

    def _time_s(self, cell: str) -> float:
        """Its clock is local, and so goes back an hour at the end of summer time."""
        if (moment := dates.to_moment(cell)) is None:
            raise DamagedError(f"{cells.quoted(cell)} is not a time like 2026/01/31 12:00:00.")
        time_s = moment.total_seconds() + self._set_back_s
        if not self._set_back_s and _HOUR_S - 120 < self._last_s - time_s < _HOUR_S:
            self._set_back_s, time_s = _HOUR_S, time_s + _HOUR_S
            self._reading.warnings.append(
                f"the clock of {self._reading.name} goes back an hour at line "
                f"{self._reading.line:,}, which is taken as the end of summer time."
            )
        self._last_s = time_s
        return time_s

    def _identified(
        self, read: Iterator[tuple[float, Cells, dict[str, float | None]]]
    ) -> Iterator[tuple[float, Any]]:
        first = list(itertools.islice(read, _FIRST_ROWS))
        field = next((name for name in _IDENTITIES if first and first[0][1].get(name)), None)
        count = 1 if field or not self._has_clock else _rows_a_reading([row[0] for row in first])
        if first and not field and (count > 1 or not self._has_clock):
            self._reading.warnings.append(
                f"{self._reading.name} has no index or uuid column. "
                f"Its rows are taken as those of {count} GPU(s), in turn."
            )
        for number, (time_s, row, figures) in enumerate(itertools.chain(first, read)):
            if not (identity := row.get(field) if field else str(number % count)):
                self._reading.skip("it names no GPU.")
                continue
            if identity not in self._gpus and len(self._gpus) == MAX_GPUS:
                raise self._reading.too_many_gpus()
            known = self._gpus.setdefault(identity, {})
            if len(known) < len(row):
                known |= {name: cell for name, cell in row.items() if cell}
            yield time_s, (identity, figures, row.get("timestamp"))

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


def _rows_a_reading(times_s: list[float]) -> int:
    """The GPUs are read in a burst, and a pause follows."""
    gaps_s = [abs(late - early) for early, late in itertools.pairwise(times_s)]
    for count in range(2, min(len(gaps_s), 64) + 1):
        pauses_s = gaps_s[count - 1 :: count]
        within_s = [gap_s for at, gap_s in enumerate(gaps_s, 1) if at % count]
        if min(pauses_s) > _PAUSE_TIMES * max(within_s) and max(within_s) < 0.5:
            return count
    return 1
