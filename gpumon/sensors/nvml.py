"""NVIDIA memory readings. Calls can hang or crash, so only the sampler's process makes them."""

from typing import Any

import pynvml

from gpumon.protocol import Gpu
from gpumon.sensors.readings import GpuReading, GpuReadings

_NOT_THERE = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)


class Nvml:
    def __init__(self) -> None:
        self._devices: list[tuple[Gpu, Any, int | None]] = []
        self._problem: str | None = None
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
            return
        except _NOT_THERE as error:
            self._problem = f"NVIDIA's driver does not answer: {error}"
            return
        for index in range(count):
            try:
                self._devices.append(_open(index))
            except _NOT_THERE as error:
                self._problem = f"GPU {index} cannot be read: {error}"

    def read(self) -> GpuReadings:
        return GpuReadings([_read(*device) for device in self._devices], self._problem)


def _open(index: int) -> tuple[Gpu, Any, int | None]:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    # Version 2 leaves out what the driver reserves, as nvidia-smi does. The two differ by up to
    # 900 MB, so a device keeps the version that it starts with.
    version = pynvml.nvmlMemory_v2
    if _memory(handle, version) is None and _memory(handle, None) is not None:
        version = None
    memory = _memory(handle, version)
    try:
        name = pynvml.nvmlDeviceGetName(handle)
    except (*_NOT_THERE, UnicodeDecodeError):
        name = "NVIDIA GPU"
    gpu = Gpu(pynvml.nvmlDeviceGetUUID(handle), index, name, memory.total if memory else None)
    return gpu, handle, version


def _memory(handle: Any, version: int | None) -> Any:
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle, version)
    except _NOT_THERE:
        return None


def _read(gpu: Gpu, handle: Any, version: int | None) -> GpuReading:
    memory = _memory(handle, version)
    try:
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except _NOT_THERE:
        processes = []
    by_pid = {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory}
    return GpuReading(gpu, memory.used if memory else None, by_pid)
