"""Where a candidate runs: the CPU, a GPU, Triton's interpreter, or nowhere (compile only)."""

import contextlib
import math
import os
import platform
import sys
import time
from pathlib import Path
from typing import Any

from gpumon.errors import InputError
from gpumon.worker.channel import Json
from gpumon.worker.timing import Run

_MIN_SAMPLE_S = 10e-6  # a hundred times the cost of reading the clock
_MIN_FLUSH_BYTES = 256 << 20


class Cpu:
    kind = "cpu"
    torch_name = "cpu"
    timing = "measured"

    def name(self) -> str:
        with contextlib.suppress(OSError):
            for line in Path("/proc/cpuinfo").read_text().splitlines():
                if line.startswith("model name"):
                    return " ".join(line.partition(":")[2].split())
        return f"{platform.machine()} CPU"

    def gpus(self) -> list[Json]:
        return []

    def synchronize(self) -> None:
        pass

    def stopwatch(self, run: Run, count: int) -> list[float]:
        samples: list[float] = []
        calls = 1
        while len(samples) < count:
            began = time.perf_counter()
            for _ in range(calls):
                run()
            elapsed_s = time.perf_counter() - began
            if elapsed_s < _MIN_SAMPLE_S:
                calls = math.ceil(1.3 * calls * _MIN_SAMPLE_S / max(elapsed_s, _MIN_SAMPLE_S / 100))
            else:
                samples.append(elapsed_s * 1000 / calls)
        return samples


class Interpreter(Cpu):
    kind = "interpreter"
    timing = "interpreted"

    def name(self) -> str:
        return "Triton's interpreter"


class CompileTarget(Cpu):
    kind = "target"
    timing = "compile_only"

    def __init__(self, target: str) -> None:
        self.target = target

    def name(self) -> str:
        return self.target


class Cuda(Cpu):
    """An NVIDIA or AMD GPU: PyTorch calls both ``cuda``."""

    kind = "cuda"
    torch_name = "cuda"

    def __init__(self, ordinals: list[int]) -> None:
        import torch

        self._torch = torch
        self._flush_buffer: Any = None
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if not count:
            built = torch.version.cuda or torch.version.hip
            why = "sees no GPU" if built else "is a CPU-only build"
            raise InputError(
                f"--device cuda needs a GPU, but PyTorch {torch.__version__} in {sys.executable} "
                f"{why}. Use --device cpu, --device interpreter or --target cuda:90."
            )
        if missing := [ordinal for ordinal in ordinals if ordinal >= count]:
            raise InputError(f"There is no cuda:{missing[0]}: PyTorch sees {count}, from cuda:0.")
        self._ordinals = ordinals or list(range(count))

    def name(self) -> str:
        return " + ".join(sorted({gpu["name"] for gpu in self.gpus()}))

    def gpus(self) -> list[Json]:
        """Each chosen GPU, with the environment in which a worker sees that one alone."""
        variable = "CUDA_VISIBLE_DEVICES"
        if self._torch.version.hip and "HIP_VISIBLE_DEVICES" in os.environ:
            variable = "HIP_VISIBLE_DEVICES"
        visible = [entry.strip() for entry in os.environ.get(variable, "").split(",") if entry]
        found = []
        for ordinal in self._ordinals:
            properties = self._torch.cuda.get_device_properties(ordinal)
            entry = visible[ordinal] if ordinal < len(visible) else str(ordinal)
            uuid = getattr(properties, "uuid", None)  # from PyTorch 2.5
            place: list[Any] = [
                getattr(properties, f"pci_{p}_id", None) for p in ("domain", "bus", "device")
            ]
            found.append(
                {
                    "uuid": f"GPU-{uuid}" if uuid else f"cuda:{entry}",
                    "vendor": "amd" if self._torch.version.hip else "nvidia",
                    "bus": None if None in place else "{:04x}:{:02x}:{:02x}".format(*place),
                    "total_bytes": properties.total_memory,
                    "name": properties.name,
                    "environment": {variable: entry},
                }
            )
        return found

    def synchronize(self) -> None:
        self._torch.cuda.synchronize()

    def prepare(self) -> None:
        """Create the context, and a buffer that is larger than the L2 cache."""
        cache_bytes = getattr(self._torch.cuda.get_device_properties(0), "L2_cache_size", 0)
        words = max(_MIN_FLUSH_BYTES, 2 * cache_bytes) // 4
        self._flush_buffer = self._torch.empty(words, dtype=self._torch.int32, device="cuda")
        self.synchronize()

    def stopwatch(self, run: Run, count: int) -> list[float]:
        event = self._torch.cuda.Event
        pairs = [(event(enable_timing=True), event(enable_timing=True)) for _ in range(count)]
        for start, end in pairs:
            self._flush_buffer.zero_()  # also keeps the GPU busy while Python launches the kernel
            start.record()
            run()
            end.record()
        self.synchronize()
        return [start.elapsed_time(end) for start, end in pairs]


Device = Cpu


def has_gpu() -> bool:
    import torch

    return bool(torch.cuda.is_available())


def choose_device(asked: str, target: str | None, uses_torch: bool) -> Device:
    """``auto`` takes the GPUs only for a spec that uses PyTorch: no other needs it installed."""
    if target:
        return CompileTarget(target)
    if asked == "interpreter" or ("triton" in sys.modules and _is_interpreting()):
        return Interpreter()
    if asked.startswith("cuda"):
        return Cuda([int(ordinal) for ordinal in asked[5:].split(",") if ordinal])
    return Cuda([]) if asked == "auto" and uses_torch and has_gpu() else Cpu()


def _is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
