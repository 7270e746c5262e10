"""AMD readings through amdsmi, or else sysfs. Only a sampler's main thread makes these calls."""

import ctypes
import functools
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from gpumon.protocol import metrics
from gpumon.protocol.records import Gpu
from gpumon.sensors import amd_sysfs
from gpumon.sensors.readings import Device, GpuReading, GpuReadings, Opened, Unopened
from gpumon.units import printable

_UNSUPPORTED, _NO_PERMISSION, _NO_DRIVER = 2, 10, 34
_LIBRARY_OF_ROCM = {(6, 0): 23, (6, 1): 24, (6, 2): 24, (6, 3): 24, (6, 4): 25, (7, 0): 26}
"""PyPI's bindings carry ROCm's version. ROCm's own carry the library's."""
_POOLS = ("vram_mem", "gtt_mem", "cpu_mem")
_TABLE_FORMAT = "common_header.format_revision"
_TICKS = "accumulation_counter"
_SLOWED_TICKS = {
    "socket_thm_residency_acc": metrics.HEAT,
    "vr_thm_residency_acc": metrics.HEAT,
    "hbm_thm_residency_acc": metrics.HEAT,
    "prochot_residency_acc": metrics.HARDWARE_HEAT,
}
"""Ticks spent at each limit. The power limit is left out: a busy GPU is normally at it."""
_SLOWED_SHARE = 0.01
_MATCH_ROCM = "Remove PyPI's amdsmi, or install the release that matches your ROCm."


def open_devices() -> Opened:
    try:
        return _open_smi(_import_smi())
    except Unopened as error:
        if cards := amd_sysfs.open_cards():
            note = f"{error}, so AMD GPUs are read from sysfs, which gives no throttle reasons"
            about = GpuReadings(note=note, remedy=error.remedy, source="amdgpu, through sysfs")
            return [lambda: [*cards]], about
        return [], GpuReadings(problem=str(error) if error.faulty else None, remedy=error.remedy)


def _import_smi() -> Any:
    # By default the library locks each card with a mutex that all of its users share. A sampler
    # that hung or was killed while it held one would block them.
    os.environ["RSMI_MUTEX_THREAD_ONLY"] = "1"
    rocm = os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or "/opt/rocm"
    sys.path.insert(0, str(Path(rocm, "share", "amd_smi")))  # these match ROCm's library
    try:
        import amdsmi
    except AttributeError as error:  # every symbol is bound at import
        raise Unopened(f"amdsmi does not match ROCm's library ({error})", _MATCH_ROCM) from None
    except (ImportError, KeyError, OSError):
        remedy = "Install ROCm's amd-smi-lib, or gpumon's `amd` extra, for throttle reasons."
        raise Unopened("amdsmi or its library is not installed", remedy, faulty=False) from None
    # Bindings of another release can import, and then misread every record. The first field of the
    # version is the library's major number in all of its layouts.
    record = amdsmi.amdsmi_wrapper.amdsmi_version_t()
    amdsmi.amdsmi_wrapper.amdsmi_get_lib_version(ctypes.byref(record))
    library = ctypes.c_uint32.from_buffer(record).value
    if numbers := re.match(r"(\d+)\.(\d+)", version := getattr(amdsmi, "__version__", "")):
        major, minor = map(int, numbers.groups())
        expected = major if major >= min(_LIBRARY_OF_ROCM.values()) else None
        expected = expected or _LIBRARY_OF_ROCM.get((major, minor))
        if library and expected and library != expected:
            why = f"amdsmi {version} does not match ROCm's library, version {library}"
            raise Unopened(why, _MATCH_ROCM)
    return amdsmi


def _code(error: Exception) -> int | None:
    return getattr(error, "get_error_code", lambda: None)()


def _why(error: Exception) -> str:
    return " ".join(str(error).split())


def _open_smi(smi: Any) -> Opened:
    try:
        smi.amdsmi_init()
        handles = smi.amdsmi_get_processor_handles()
    except smi.AmdSmiException as error:
        why = f"AMD's driver cannot be used: {_why(error)}"
        raise Unopened(why, faulty=_code(error) != _NO_DRIVER) from None
    cards = {card.gpu.bus: card for card in amd_sysfs.open_cards()}

    def open_one(index: int) -> list[Device]:
        try:
            return [_AmdDevice(smi, handles[index], index, cards)]
        except smi.AmdSmiException as error:
            raise Unopened(f"AMD GPU {index} cannot be opened: {_why(error)}") from None

    source = f"amdgpu, through amdsmi {getattr(smi, '__version__', '')}".strip()
    about = GpuReadings(source=source, has_bindings=True)
    return [functools.partial(open_one, index) for index in range(len(handles))], about


def _number(value: Any) -> int | None:
    """A missing value is "N/A", or in older releases a field with every bit set."""
    return value if type(value) is int and value not in (0xFFFF, 0xFFFFFFFF) else None


class _Slowdowns:
    """Why a GPU was slowed since its last reading, from the counters in its table of metrics.

    ``amdsmi_get_violation_status`` compares the same counters, but sleeps 100 ms to do so.
    """

    def __init__(self) -> None:
        self._before: dict[str, int] = {}
        self._bits: int | None = None

    def read(self, table: Mapping[str, Any]) -> int | None:
        names = (_TICKS, *_SLOWED_TICKS)
        now = {name: table[name] for name in names if type(table.get(name)) is int}
        if _TICKS not in now:  # there is only a flag, which the power limit raises too
            return 0 if table.get("throttle_status") is False else None
        passed = {name: now[name] - self._before.get(name, now[name]) for name in now}
        if (ticks := passed.pop(_TICKS)) > 0:
            reached = (name for name in passed if passed[name] >= _SLOWED_SHARE * ticks)
            self._bits = sum({_SLOWED_TICKS[name] for name in reached})
        self._before = now
        return self._bits


class _AmdDevice:
    def __init__(
        self, smi: Any, handle: Any, index: int, cards: dict[str | None, amd_sysfs.SysfsCard]
    ) -> None:
        self._smi, self._handle = smi, handle
        bus = str(smi.amdsmi_get_gpu_device_bdf(handle)).lower()
        self._card = cards.get(bus)
        self._slowdowns = _Slowdowns()
        table = self._ask("amdsmi_get_gpu_metrics_info") or {}
        self._slowdowns.read(table)
        if self._card:
            self._is_apu = self._card.is_apu
        else:
            vram = self._ask("amdsmi_get_gpu_memory_total", smi.AmdSmiMemoryType.VRAM)
            gtt = self._ask("amdsmi_get_gpu_memory_total", smi.AmdSmiMemoryType.GTT)
            self._is_apu = amd_sysfs.is_apu(vram, gtt, table.get(_TABLE_FORMAT))
        order = self._ask("amdsmi_get_gpu_enumeration_info") or {}
        known = self._card.gpu if self._card else None
        names = (
            (self._ask("amdsmi_get_gpu_asic_info") or {}).get("market_name"),
            (self._ask("amdsmi_get_gpu_board_info") or {}).get("product_name"),
            known.name if known else None,
        )
        name = next((each for each in names if each and each != "N/A"), "AMD GPU")
        limit_uw = _number((self._ask("amdsmi_get_power_cap_info") or {}).get("power_cap"))
        driver = (self._ask("amdsmi_get_gpu_driver_info") or {}).get("driver_version")
        is_driver_known = isinstance(driver, str) and driver not in ("", "N/A")
        hip_id = _number(order.get("hip_id"))
        self.gpu = Gpu(
            uuid=smi.amdsmi_get_gpu_device_uuid(handle),
            index=index,
            name=printable(name),
            vendor="amd",
            bus=bus,
            hip_id=known.hip_id if hip_id is None and known else hip_id,
            hip_uuid=order.get("hip_uuid") or (known.hip_uuid if known else None),
            driver=printable(str(driver)) if is_driver_known else None,
            power_limit_w=limit_uw / 1e6 if limit_uw else None,
        )

    def read(self) -> GpuReading:
        try:
            used_bytes, total_bytes = self._memory()
        except self._smi.AmdSmiException as error:  # no status means "lost", so any other may
            problem = f"AMD GPU {self.gpu.index} cannot be read: {_why(error)}"
            return GpuReading(self.gpu, problem=problem)
        self.gpu = msgspec.structs.replace(self.gpu, total_bytes=total_bytes or None)
        by_pid, values = self._processes(), {metrics.GPU_USED: used_bytes, **self._health()}
        computing = self._card.processes() if self._card else None  # amdsmi lists a desktop too
        displays = [] if computing is None else sorted((by_pid or {}).keys() - computing.keys())
        return GpuReading(self.gpu, values, by_pid, displays=displays)

    def _ask(self, name: str, *arguments: Any) -> Any:
        """None for a call that fails, or that these bindings lack."""
        function = getattr(self._smi, name, None)
        try:
            return function(self._handle, *arguments) if function else None
        except (self._smi.AmdSmiException, ValueError):  # ValueError: a name that is not UTF-8
            return None

    def _memory(self) -> tuple[int | None, int | None]:
        """Used and total."""
        if self._is_apu and self._card:  # the library may pass GTT off as VRAM, as on MI300A
            return self._card.used_bytes(), self._card.gpu.total_bytes
        return (
            self._add_pools(self._smi.amdsmi_get_gpu_memory_usage),
            self.gpu.total_bytes or self._add_pools(self._smi.amdsmi_get_gpu_memory_total),
        )

    def _add_pools(self, function: Callable[..., int]) -> int | None:
        kinds = self._smi.AmdSmiMemoryType
        pools = (kinds.VRAM, kinds.GTT) if self._is_apu else (kinds.VRAM,)
        try:
            return sum(function(self._handle, pool) for pool in pools)
        except self._smi.AmdSmiException as error:
            if _code(error) in (_UNSUPPORTED, _NO_PERMISSION):
                return None
            raise

    def _health(self) -> dict[str, int | float | None]:
        smi = self._smi
        sensors, now = smi.AmdSmiTemperatureType, smi.AmdSmiTemperatureMetric.CURRENT
        temperature = self._ask("amdsmi_get_temp_metric", sensors.EDGE, now)
        if _number(temperature) is None:  # MI300 has no edge sensor
            temperature = self._ask("amdsmi_get_temp_metric", sensors.HOTSPOT, now)
        power = self._ask("amdsmi_get_power_info") or {}
        watts = (_number(power.get(f"{kind}_socket_power")) for kind in ("current", "average"))

        def clock(domain: Any) -> int | None:
            clocks = self._ask("amdsmi_get_clock_info", domain) or {}
            return _number(clocks.get("clk", clocks.get("cur_clk")))

        activity = self._ask("amdsmi_get_gpu_activity") or {}
        table = self._ask("amdsmi_get_gpu_metrics_info") or {}
        return {
            metrics.GPU_BUSY: _number(activity.get("gfx_activity")),
            metrics.GPU_TEMPERATURE: _number(temperature),
            metrics.GPU_POWER: next(filter(None, watts), None),
            metrics.GPU_CLOCK: clock(smi.AmdSmiClkType.GFX),
            metrics.GPU_MEMORY_CLOCK: clock(smi.AmdSmiClkType.MEM),
            metrics.GPU_THROTTLE: self._slowdowns.read(table),
        }

    def _processes(self) -> dict[int, int | None] | None:
        try:
            records = self._smi.amdsmi_get_gpu_process_list(self._handle)
        except UnicodeDecodeError:  # one process's name spoils the bindings' whole list
            records = self._raw_processes()
        except self._smi.AmdSmiException:
            records = None
        # Before ROCm 6.1.2 these are handles, and bindings that misread them give PID 0.
        if records is None or not all(isinstance(each, dict) and each["pid"] for each in records):
            return self._card.processes() if self._card else None
        by_pid = {record["pid"]: self._held_bytes(record) for record in records}
        return by_pid or (self._card.processes() if self._card else None) or {}

    def _held_bytes(self, record: Mapping[str, Any]) -> int | None:
        vram, gtt, cpu = (_number(record["memory_usage"].get(pool)) or 0 for pool in _POOLS)
        # `mem` is what the process asked the compute driver for. In ROCm 6.2 it is all three pools.
        asked = 0 if record["mem"] == vram + gtt + cpu else _number(record["mem"]) or 0
        return (max(vram + gtt, asked) if self._is_apu else vram or asked) or None

    def _raw_processes(self) -> list[dict[str, Any]] | None:
        wrapper, count = self._smi.amdsmi_wrapper, ctypes.c_uint32(1024)
        records = (wrapper.amdsmi_proc_info_t * count.value)()
        if wrapper.amdsmi_get_gpu_process_list(self._handle, ctypes.byref(count), records):
            return None
        return [
            {
                "pid": each.pid,
                "mem": each.mem,
                "memory_usage": {pool: getattr(each.memory_usage, pool) for pool in _POOLS},
            }
            for each in records[: count.value]
        ]
