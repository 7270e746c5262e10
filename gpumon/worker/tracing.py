"""Running a worker's candidates under the probe's inspector."""

import _thread
import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any


class Tracing:
    def __init__(self) -> None:
        self._window: Any = None

    @contextlib.contextmanager
    def under(self, folder: str | None) -> Iterator[None]:
        """With no folder, the task runs untraced."""
        if self._window and not (folder and self._window.is_open):
            self._window.close(None)
            self._window = None
        if folder and not self._window:
            with contextlib.suppress(OSError):  # the order was withdrawn, or has been carried out
                module = importlib.import_module("gpumon.probe.site._gpumon_probe.inspector.window")
                self._window = module.Window(folder, sys.getprofile() is not None, rests=True)
                self._window.rest()
                _thread.start_new_thread(self._window.watch, ())
        yield
        if self._window:
            self._window.rest()
