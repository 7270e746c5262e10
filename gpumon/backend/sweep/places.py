"""Where the folders that workers need are now. A project is often moved with its run inside."""

import contextlib
import math
import os
import time
from pathlib import Path

from gpumon.runlog.hold import Hold


class Places:
    """A folder is followed from the first time that it is asked about."""

    def __init__(self) -> None:
        self._holds: dict[str, tuple[Hold, str]] = {}
        """Each with the real path that it had then."""
        self._moved: dict[str, str] = {}
        self._moved_s = -math.inf

    def folder(self, name: str) -> str:
        if name not in self._holds:
            with contextlib.suppress(OSError):  # a search path has archives, and missing folders
                self._holds[name] = Hold(name), os.path.realpath(name)
            return name
        hold, first = self._holds[name]
        now = os.path.realpath(hold.anchor)
        if now != self._moved.get(name, first) and Path(now).is_dir():  # else it was deleted
            self._moved[name], self._moved_s = now, time.monotonic()
        return self._moved.get(name, name)

    def file(self, name: str) -> str:
        path = Path(name)
        return str(Path(self.folder(str(path.parent)), path.name)) if path.is_absolute() else name

    def last_move_s(self) -> float:
        """When any was last found to have moved, on the monotonic clock."""
        for name in self._holds:
            self.folder(name)
        return self._moved_s
