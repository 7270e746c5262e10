"""Trying in a fork what has crashed a worker on another shape, so that no worker is lost again.

Only the same crash proves anything. After any other end, the candidate is run as usual.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable

from gpumon.worker.channel import Json


class CrashedAgain(BaseException):
    """No Exception, which a spec or a library might catch."""


def rehearse(action: Callable[[], object], crash: Json | None) -> None:
    if crash is None:
        return

    def in_fork() -> None:
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP would wait for threads that a fork does not have
        with contextlib.suppress(BaseException):
            action()
        os._exit(0)

    fork = multiprocessing.get_context("fork").Process(target=in_fork)
    with contextlib.suppress(OSError):  # no room for a process
        fork.start()
        fork.join(crash["patience_s"])
        code = fork.exitcode or 0
        fork.kill()
        fork.join()
        name = signal.Signals(-code).name if code < 0 else None
        if code and name == crash["signal"]:
            raise CrashedAgain(f"killed by {name}" if name else f"exited with code {code}")
