"""What the GPU sampler sends to the backend."""

from gpumon.protocol import Gpu, Value


class GpuReading(Value, frozen=True):
    gpu: Gpu
    used_bytes: int | None
    used_bytes_by_pid: dict[int, int]


class GpuReadings(Value, frozen=True):
    readings: list[GpuReading]
    problem: str | None = None
