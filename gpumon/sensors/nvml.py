"""NVIDIA readings. Calls can hang or crash, so only a sampler's process makes them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import pynvml
from msgspec.structs import replace

from gpumon.protocol import metrics
from gpumon.protocol.records import Gpu
from gpumon.sensors.readings import Device, GpuReading, GpuReadings, Opened, Unopened
from gpumon.units import printable

_FAILED = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)
_TOO_OLD = (
    pynvml.NVMLError_FunctionNotFound,
    pynvml.NVMLError_ArgumentVersionMismatch,
    pynvml.NVMLLibraryMismatchError,
)
_NOT_OFFERED = (*_TOO_OLD, pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission)
_HEAT_CALLS = ["nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"]
_THROTTLE_CALLS = [f"nvmlDeviceGetCurrentClocks{word}Reasons" for word in ("Event", "Throttle")]


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    """A reading, or None. Only a lost GPU is worth an exception."""
    try:
        return function(*arguments)
    except pynvml.NVMLError_GpuIsLost:
        raise
    except _FAILED:
        return None


def _text(function: Callable[..., Any], *arguments: Any) -> str | None:
    try:
        text = _ask(function, *arguments)
    except UnicodeDecodeError as error:
        text = error.object.decode(errors="replace")
    return None if text is None else printable(text)


def _newest(names: list[str], *arguments: Any) -> Any:
    """The answer of the first function that both the bindings and the driver have."""
    for function in filter(None, (getattr(pynvml, name, None) for name in names)):
        try:
            return function(*arguments)
        except _TOO_OLD:
            continue
        except pynvml.NVMLError_GpuIsLost:
            raise
        except _FAILED:
            break
    return None


def open_devices() -> Opened:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError_LibraryNotFound:
        return [], GpuReadings()
    except pynvml.NVMLError_DriverNotLoaded:
        note = "NVIDIA's library is installed, but its driver is not loaded"
        remedy = "If there is an NVIDIA GPU, load its driver, or start the container with --gpus."
        return [], GpuReadings(note=note, remedy=remedy)
    except pynvml.NVMLError_LibRmVersionMismatch:
        problem = "NVIDIA's library and its loaded driver are of different versions"
        remedy = "Reboot, or reload the NVIDIA kernel modules, to finish the upgrade."
        return [], GpuReadings(problem=problem, remedy=remedy)
    except _FAILED as error:
        return [], GpuReadings(problem=f"NVIDIA's driver cannot be used: {error}")
    version = _text(pynvml.nvmlSystemGetDriverVersion) or "of an unknown version"
    about = GpuReadings(source=f"driver {version}, through NVML", has_bindings=True)
    return [functools.partial(_open, index) for index in range(count)], about


def _open(index: int) -> list[Device]:
    try:
        card = _NvidiaDevice(pynvml.nvmlDeviceGetHandleByIndex(index), index)
        return [card, *card.slices()]
    except pynvml.NVMLError_NoPermission:
        remedy = "Ask for that GPU in your job, or for access to its /dev/nvidia file."
        raise Unopened(f"This user may not read NVIDIA GPU {index}", remedy, faulty=False) from None
    except _FAILED as error:
        raise Unopened(f"NVIDIA GPU {index} cannot be opened: {error}") from None


class _NvidiaDevice:
    def __init__(
        self, handle: Any, index: int, parent: Gpu | None = None, slot: int | None = None
    ) -> None:
        self._handle = handle
        self._versions = [pynvml.nvmlMemory_v2, None]
        self._is_sliced = False
        pci = None if parent else _ask(pynvml.nvmlDeviceGetPciInfo, handle)
        limit_mw = None if parent else _ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)
        self.gpu = Gpu(
            uuid=_text(pynvml.nvmlDeviceGetUUID, handle) or pynvml.nvmlDeviceGetUUID(handle),
            index=index,
            name=_text(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
            bus=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}" if pci else None,
            model_id=pci.pciDeviceId if pci else None,
            parent=parent.uuid if parent else None,
            slot=slot,
            driver=_text(pynvml.nvmlSystemGetDriverVersion),
            power_limit_w=limit_mw / 1000 if limit_mw else None,
        )

    def slices(self) -> list["_NvidiaDevice"]:
        mode = _ask(pynvml.nvmlDeviceGetMigMode, self._handle)
        self._is_sliced = bool(mode) and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        slots = _ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, self._handle) if self._is_sliced else 0
        found = []
        for slot in range(slots or 0):
            with contextlib.suppress(*_FAILED):  # an empty slot, or another user's
                handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(self._handle, slot)
                found.append(_NvidiaDevice(handle, self.gpu.index, self.gpu, slot))
        return found

    def read(self) -> GpuReading:
        try:
            values = {metrics.GPU_USED: self._used_bytes(), **self._health()}
            by_pid, displays = (None, []) if self._is_sliced else self._processes()
        except pynvml.NVMLError_GpuIsLost:
            return GpuReading(self.gpu, problem=f"NVIDIA GPU {self.gpu.index} is lost")
        except _FAILED as error:
            problem = f"NVIDIA GPU {self.gpu.index} cannot be read: {error}"
            return GpuReading(self.gpu, problem=problem)
        return GpuReading(self.gpu, values, by_pid, displays=displays)

    def _used_bytes(self) -> int | None:
        # Version 2 leaves out what the driver reserves, as nvidia-smi does. The two differ by up to
        # 900 MB, so a device keeps the version that first answers.
        unified = False
        for version in self._versions:
            try:
                memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle, version)
            except _NOT_OFFERED as error:
                unified = isinstance(error, pynvml.NVMLError_NotSupported)
                continue
            self._versions = [version]
            if memory.total != self.gpu.total_bytes:
                self.gpu = replace(self.gpu, total_bytes=memory.total, unified=False)
            return int(memory.used)
        if unified and self.gpu.total_bytes is None and not self._is_sliced:
            self.gpu = replace(self.gpu, unified=True)
        return None

    def _health(self) -> dict[str, int | float | None]:
        if self.gpu.parent:  # these belong to the whole card
            return {}
        handle = self._handle
        clock = functools.partial(_ask, pynvml.nvmlDeviceGetClockInfo, handle)
        busy = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
        power_mw = _ask(pynvml.nvmlDeviceGetPowerUsage, handle)
        reasons = _newest(_THROTTLE_CALLS, handle)
        return {
            metrics.GPU_BUSY: busy.gpu if busy else None,
            metrics.GPU_TEMPERATURE: _newest(_HEAT_CALLS, handle, pynvml.NVML_TEMPERATURE_GPU),
            metrics.GPU_POWER: None if power_mw is None else power_mw / 1000,
            metrics.GPU_CLOCK: clock(pynvml.NVML_CLOCK_SM),
            metrics.GPU_MEMORY_CLOCK: clock(pynvml.NVML_CLOCK_MEM),
            metrics.GPU_THROTTLE: None if reasons is None else reasons & metrics.SLOWDOWNS,
        }

    def _processes(self) -> tuple[dict[int, int | None] | None, list[int]]:
        """Each one's memory, and those that only draw. A sliced card's are listed by its slices."""
        by_pid: dict[int, int | None] = {}
        computing = set()
        for kind in ("Compute", "Graphics", "MPSCompute"):
            name = f"nvmlDeviceGet{kind}RunningProcesses"
            processes = _newest([f"{name}_v3", f"{name}_v2"], self._handle)
            if processes is None and kind == "Compute":
                return None, []
            for process in processes or ():
                # Each list repeats a process's whole memory. 0 is what a container gets instead.
                known = max(process.usedGpuMemory or 0, by_pid.get(process.pid) or 0)
                by_pid[process.pid] = known or None
                if kind != "Graphics":
                    computing.add(process.pid)
        return by_pid, sorted(by_pid.keys() - computing)
