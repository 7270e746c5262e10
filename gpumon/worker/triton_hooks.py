"""Watching Triton compile and launch."""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from gpumon.worker.channel import Json
from gpumon.worker.rehearsal import rehearse


class TritonWatch:
    """Notes which kernels a candidate uses, and lets go of the device while they compile."""

    def __init__(self, off_device: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._off_device = off_device
        self._compile: Any = None
        self._watching = False
        self.kernels: list[Any] = []
        self.crash: Json | None = None
        """While this is set, each compile is tried in a fork first."""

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
            rehearse(lambda: self._compile(*args, **options), self.crash)
            began = time.perf_counter()
            kernel = self._compile(*args, **options)
            kernel._gpumon_compile_ms = (time.perf_counter() - began) * 1000
        return self._note(kernel)

    def _note(self, kernel: Any) -> Any:
        if hasattr(kernel, "asm") and kernel not in self.kernels:
            self.kernels.append(kernel)
        return kernel
