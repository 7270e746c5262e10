"""Watching Triton compile and launch."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from gpumon.probe.site._gpumon_probe.wrapping import find
from gpumon.worker import triton_fit
from gpumon.worker.channel import Json
from gpumon.worker.rehearsal import rehearse

_hook = triton_fit.hook("triton_watch")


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
        launch = triton and _hook.guard(self._place)(triton)
        try:
            yield
        finally:
            if launch:
                triton.JITFunction.run, self._watching = launch, False

    def _place(self, triton: Any) -> Any:
        """Returns the launch to put back."""
        launch = find(triton.JITFunction, "run", "self")
        if self._compile is None:
            self._compile = find(triton.compiler, "compile")
            triton.compile = triton.compiler.compile = self._watched_compile
        _hook.wrap(triton.JITFunction, "run", self._watched_launch)
        self._watching = True
        return launch

    def _watched_launch(self, launch: Any, /, *args: Any, **options: Any) -> Any:
        return self._note(launch(*args, **options))

    def _watched_compile(self, *args: Any, **options: Any) -> Any:
        if not self._watching or threading.current_thread() is not threading.main_thread():
            return self._compile(*args, **options)
        with self._off_device():
            rehearse(lambda: self._compile(*args, **options), self.crash)
            began = time.perf_counter()
            kernel = self._compile(*args, **options)
            with _hook.guarding():
                kernel._gpumon_compile_ms = (time.perf_counter() - began) * 1000
                self._note(kernel)
        return kernel

    def _note(self, kernel: Any) -> Any:
        if kernel is not None and kernel not in self.kernels:
            self.kernels.append(kernel)
        return kernel
