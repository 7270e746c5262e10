"""What a worker had before its first task, which its successor therefore has too."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import sys
from typing import Any

from .. import channel

finalizers: dict[Any, Any] = vars(multiprocessing.util)["_finalizer_registry"]


def descriptors(pid: int | str = "self") -> dict[int, str]:
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):  # the listing's own
                found[int(name)] = os.readlink(f"/proc/{pid}/fd/{name}")
    return found


class WorkerOrigin:
    def __init__(self, *, has_c_output: bool = False) -> None:
        self.modules, self.finalizers = set(sys.modules), set(finalizers)
        self.descriptors, self.began_s = descriptors(), channel.began_s()
        self.has_c_output, self.exit_handlers = has_c_output, atexit._ncallbacks()
