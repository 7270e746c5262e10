"""Watching Triton compile and launch, and making it compile for a GPU that is not there."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from gpumon.errors import InputError
from gpumon.worker.resources import SHARED_KIB


class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return sys.modules["torch"].device("cpu")

    def get_benchmarker(self) -> Any:
        raise RuntimeError(
            "@triton.autotune cannot time anything under --target. "
            "Launch the @triton.jit function itself, and give its configs as the space."
        )


def compile_for(target: str) -> None:
    """From now on a launch compiles its kernel for ``target``, and runs nothing."""
    if target not in SHARED_KIB:
        raise InputError(f"Unknown target {target}. Choose from: {', '.join(SHARED_KIB)}.")
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.setdefault("TRITON_ALWAYS_COMPILE", "1")  # else a cache hit passes for compile time
    import triton

    backend, _, architecture = target.partition(":")
    gpu_target = triton.backends.compiler.GPUTarget
    if backend == "cuda":
        chosen = gpu_target(backend, int(architecture), 32)
    else:
        chosen = gpu_target(backend, architecture, 64 if architecture.startswith("gfx9") else 32)
    triton.runtime.driver.set_active(_AbsentGpu(chosen))
    launch = triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **options: launch(*args, **{**options, "warmup": True})


class TritonWatch:
    """Notes which kernels a candidate uses, and lets go of the device while they compile."""

    def __init__(self, off_device: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._off_device = off_device
        self._compile: Any = None
        self._watching = False
        self.kernels: list[Any] = []

    @property
    def compile_ms(self) -> float | None:
        """Of the kernels in use, whether this candidate or an earlier one compiled them."""
        times = [getattr(kernel, "_gpumon_compile_ms", None) for kernel in self.kernels]
        return sum(filter(None, times)) or None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Launches are wrapped only in here, so that timed ones pay nothing."""
        self.kernels = []
        triton: Any = sys.modules.get("triton")
        if triton is None or not hasattr(triton, "JITFunction"):
            yield
            return
        if self._compile is None:
            self._compile = triton.compiler.compile
            triton.compile = triton.compiler.compile = self._watched_compile
        launch = triton.JITFunction.run

        @functools.wraps(launch)
        def watched_launch(*args: Any, **options: Any) -> Any:
            return self._note(launch(*args, **options))

        triton.JITFunction.run, self._watching = watched_launch, True
        try:
            yield
        finally:
            triton.JITFunction.run, self._watching = launch, False

    def _watched_compile(self, *args: Any, **options: Any) -> Any:
        if not self._watching or threading.current_thread() is not threading.main_thread():
            return self._compile(*args, **options)
        with self._off_device():
            began = time.perf_counter()
            kernel = self._compile(*args, **options)
            kernel._gpumon_compile_ms = (time.perf_counter() - began) * 1000
        return self._note(kernel)

    def _note(self, kernel: Any) -> Any:
        if hasattr(kernel, "asm") and kernel not in self.kernels:
            self.kernels.append(kernel)
        return kernel
