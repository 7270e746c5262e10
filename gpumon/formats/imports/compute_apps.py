"""What `nvidia-smi --query-compute-apps=... -l 1` and `nvidia-smi pmon -s m` write.

timestamp, gpu_uuid, pid, process_name, used_gpu_memory [MiB]
2026/03/02 11:40:00.012, GPU-220671b6-4e9c, 4121, /usr/bin/python, 2856 MiB
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath

from gpumon.formats.imports.cells import SIZE_UNITS, unit_in
from gpumon.formats.imports.reading import DamagedError, Reading
from gpumon.formats.imports.rows import Cells, Rows
from gpumon.formats.imports.smi_columns import field_of, fields_of, reading_times, without_unit
from gpumon.formats.imports.traces import Traces
from gpumon.formats.imports.turns import ONE_READING_S
from gpumon.protocol.events import Event
from gpumon.units import MIB

_GPU_NAMES = ("index", "pci.bus_id", "uuid", "serial")
_PROGRAM = ("process_name", "name", "command")
_NOBODY = "an nvidia-smi log with no process's memory. pmon needs -s m, and Windows may hide it"


def _is_compute_apps(names: Sequence[str]) -> bool:
    """Somebody's own `used_memory` need not be in MiB, nor on a GPU."""
    own = (n for n in names if n != "used_memory" and unit_in(n, SIZE_UNITS) in (None, MIB))
    return {"pid", "memory.used"} <= set(map(field_of, own)) or {"gpu", "pid", "type"} <= {*names}


def read(reading: Reading) -> Iterator[Event] | None:
    rows = Rows.find(reading, _is_compute_apps)
    return _events(rows, reading) if rows else None


def _events(rows: Rows, reading: Reading) -> Iterator[Event]:
    times, traces = reading_times(rows, reading), Traces(reading)
    seen, count, last_s, headers = Counter[str](), 0, 0.0, rows.headers

    def convert(named: Cells) -> tuple[Cells, float | None, float | None, float | None]:
        row = {"memory.used": ""} | fields_of(named) | {"name": named.get("name", "")}
        if row["memory.used"] and not row["pid"][:1].isdigit():
            raise DamagedError("it names no process.")
        size = rows.number(without_unit(row["memory.used"]))
        time_s = times.seconds(named) if times else None
        return row, rows.number(row["pid"]), time_s, size and size * MIB

    for row, pid, time_s, size_bytes in reading.converted(rows.named(unquoted=_PROGRAM), convert):
        if pid is None:  # as in pmon's row for an idle GPU
            continue
        path = next(filter(None, map(row.get, _PROGRAM)), "").partition(" -")[0]
        gpu = next(filter(None, map(row.get, _GPU_NAMES)), "")
        where = gpu[:12] if gpu.startswith("GPU-") else f"GPU {gpu}" if gpu else "a GPU"
        name = f"{PureWindowsPath(path).name or 'process'} (PID {pid:.0f}) on {where}"
        # A process that uses several GPUs has several rows in a reading, which may not say which.
        if time_s is None:  # pmon repeats its header, and a shell's loop has one for each reading
            is_next = name in seen if gpu or rows.headers == 1 else rows.headers > headers
        else:
            is_next, last_s = abs(time_s - last_s) > ONE_READING_S, time_s
        if is_next and seen:
            seen, count = Counter(), count + 1
        seen[name], headers = seen[name] + 1, rows.headers
        if seen[name] > 1 and not gpu:
            reading.note("a PID's rows in one reading are taken as its GPUs, in turn.")
            name += f", row {seen[name]}"
        traces.add(name, count if time_s is None else time_s, size_bytes).pid = int(pid)
    yield from traces.split_turns().events(_NOBODY)
