"""Where a candidate runs: the CPU, a GPU, Triton's interpreter, or nowhere (compile only)."""

import contextlib
import dataclasses
import gc
import math
import os
import platform
import sys
from typing import Any

from gpumon.errors import InputError
from gpumon.sensors.files import read_text
from gpumon.worker.channel import Json
from gpumon.worker.cuda_stopwatches import CudaStopwatches
from gpumon.worker.stopwatches import Run, Stopwatch, awaited, by_clock, gpu_wait, in_order

_LEAKED_SHARE = 0.08
"""Of the GPU: the most that the timing of a function that leaks may leave behind."""
_AMPLE_CALLS = 400


class Cpu:
    kind = "cpu"
    torch_name = "cpu"
    timing = "measured"

    def name(self) -> str:
        for line in read_text("/proc/cpuinfo").splitlines():
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
        return f"{platform.machine()} CPU"

    @property
    def is_spoiled(self) -> bool:
        """Whether a CUDA graph's capture broke off, so that later errors prove nothing."""
        return False

    def synchronize(self) -> None:
        if wait := gpu_wait():
            wait()

    def stopwatch(self, run: Run, reset: Run | None = None, method: str | None = None) -> Stopwatch:
        return by_clock(awaited(run), reset, gpu_wait())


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

    def __init__(self, asked: str) -> None:
        """It only looks at the GPUs, until it is opened."""
        import torch

        self._torch = torch
        self._stopwatches: CudaStopwatches | None = None
        self._own_share = 1.0
        self._allocated_bytes = self._reserved_bytes = 0
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if not count:
            built = torch.version.cuda or torch.version.hip
            why = "sees no GPU" if built else "is a CPU-only build"
            raise InputError(
                f"--device cuda needs a GPU, but PyTorch {torch.__version__} in {sys.executable} "
                f"{why}. Use --device cpu, --device interpreter or --target cuda:90."
            )
        ordinals = [int(ordinal) for ordinal in asked.partition(":")[2].split(",") if ordinal]
        if missing := [ordinal for ordinal in ordinals if ordinal >= count]:
            raise InputError(f"There is no cuda:{missing[0]}: PyTorch sees {count}, from cuda:0.")
        self._ordinals = ordinals or list(range(count))
        models = {self._properties(ordinal).name: ordinal for ordinal in reversed(ordinals)}
        if len(models) > 1:
            listed = " and ".join(f"cuda:{n} is {name}" for name, n in reversed(models.items()))
            raise InputError(
                f"{listed}. Times from unlike GPUs cannot be ranked together: run a sweep for each "
                "model, and then `gpumon compare` them."
            )

    def name(self) -> str:
        return str(self._properties(self._ordinals[0]).name)

    def gpus(self) -> list[Json]:
        """Each chosen GPU, with the environment in which a worker sees that one alone."""
        return [self._describe(ordinal) for ordinal in self._ordinals]

    def _describe(self, ordinal: int) -> Json:
        about, is_amd = self._properties(ordinal), bool(self._torch.version.hip)
        uuid = getattr(about, "uuid", None)  # from PyTorch 2.5
        place: Any = [getattr(about, f"pci_{p}_id", None) for p in ("domain", "bus", "device")]
        return {
            "uuid": f"GPU-{uuid}" if uuid else f"cuda:{ordinal}",
            "vendor": "amd" if is_amd else "nvidia",
            "bus": None if None in place else "{:04x}:{:02x}:{:02x}".format(*place),
            "total_bytes": about.total_memory,
            "name": about.name,
            "environment": pinned_to(ordinal, is_amd),
            "is_integrated": bool(getattr(about, "is_integrated", False)),
        }

    def open(self) -> None:
        """Create the context."""
        self._stopwatches = CudaStopwatches(self._torch)
        self.synchronize()
        with contextlib.suppress(AttributeError):  # from PyTorch 2.6
            self._own_share = self._torch.cuda.get_per_process_memory_fraction()
        self._allocated_bytes = self._torch.cuda.memory_allocated()
        self._reserved_bytes = self._torch.cuda.memory_reserved()
        gc.freeze()  # or each collection in `release` would walk all of PyTorch

    def limit(self, reserved_bytes: int | None) -> None:
        """Make the allocator raise, where it would otherwise reserve more than this."""
        share = 1 if reserved_bytes is None else reserved_bytes / self._properties(0).total_memory
        self._torch.cuda.set_per_process_memory_fraction(max(0.0, min(self._own_share, share)))

    def release(self) -> Json:
        """Give back what the last candidate has finished with, and say what is then in use."""
        cuda = self._torch.cuda
        taken_bytes = cuda.memory_reserved() - self._reserved_bytes
        if cuda.memory_allocated() > self._allocated_bytes:  # a cycle may be all that holds it
            gc.collect()
        self.synchronize()
        cuda.empty_cache()
        self._allocated_bytes = cuda.memory_allocated()
        self._reserved_bytes = cuda.memory_reserved()
        free_bytes, total_bytes = cuda.mem_get_info()
        return {"used_bytes": total_bytes - free_bytes, "taken_bytes": max(0, taken_bytes)}

    def taken_bytes(self) -> int:
        """The live tensors of the candidate in hand."""
        return max(0, int(self._torch.cuda.memory_allocated()) - self._allocated_bytes)

    @property
    def is_spoiled(self) -> bool:
        return self._stopwatches is not None and self._stopwatches.is_spoiled

    def synchronize(self) -> None:
        self._torch.cuda.synchronize()
        super().synchronize()

    def stopwatch(self, run: Run, reset: Run | None = None, method: str | None = None) -> Stopwatch:
        assert self._stopwatches
        if (waiting := awaited(run)) is not run:  # which events on PyTorch's stream would miss
            return by_clock(waiting, reset, self.synchronize)
        call = in_order(reset, run)
        leak_bytes = (first := self._kept_by(call)) and min(first, self._kept_by(call))
        spare_bytes = _LEAKED_SHARE * self._properties(0).total_memory
        most = spare_bytes / leak_bytes if leak_bytes else math.inf
        chosen = self._stopwatches.choose(run, reset, method if most > _AMPLE_CALLS else "events")
        return dataclasses.replace(chosen, most=most)

    def _kept_by(self, call: Run) -> int:
        """What one call leaves on the GPU, in tensors or outside the allocator."""
        cuda = self._torch.cuda

        def held() -> tuple[int, int]:
            return cuda.memory_allocated(), -cuda.mem_get_info()[0] - cuda.memory_reserved()

        before = held()
        call()
        return max(0, *(now - was for now, was in zip(held(), before, strict=True)))

    def _properties(self, ordinal: int) -> Any:
        return self._torch.cuda.get_device_properties(ordinal)


def pinned_to(ordinal: int, is_amd: bool) -> dict[str, str]:
    """The variables under which a process sees only what this one calls ``cuda:ordinal``.

    On ROCm, both number what ROCR_VISIBLE_DEVICES leaves. PyTorch reads only HIP's beside that.
    """
    names = ["HIP_VISIBLE_DEVICES"] * is_amd + ["CUDA_VISIBLE_DEVICES"]
    listed = next((os.environ[name] for name in names if os.environ.get(name)), "")
    visible = [entry.strip() for entry in listed.split(",") if entry]
    return dict.fromkeys(names, visible[ordinal] if ordinal < len(visible) else str(ordinal))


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
        return Cuda(asked)
    return Cuda(asked) if asked == "auto" and uses_torch and has_gpu() else Cpu()


def _is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
