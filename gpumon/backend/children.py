"""The backend's own children: which are expected, and the end of all others."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from gpumon.sensors.processes import child_pids

_MAX_SOCKET_FOLDER = 70  # a socket's whole path must fit 107 bytes


class Children:
    """Also makes the run's private, node-local folder, which the janitor removes."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self.free_sessions: set[int] = set()
        """Those of alert commands. What they leave running is the user's own business."""
        self.mark = secrets.token_hex(16)
        short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_SOCKET_FOLDER
        self.scratch = Path(tempfile.mkdtemp(prefix="gpumon-", dir=None if short else "/tmp"))
        self._janitor = subprocess.Popen(
            [sys.executable, "-m", "gpumon.backend.janitor"], stdin=subprocess.PIPE, bufsize=0
        )
        self.names[self._janitor.pid] = "janitor"
        assert self._janitor.stdin
        self._to_janitor = self._janitor.stdin.fileno()
        os.write(self._to_janitor, b"%s %s\n" % (self.mark.encode(), os.fsencode(self.scratch)))
        os.set_blocking(self._to_janitor, False)

    def tell_janitor(self, pid: int, start_ticks: int, alive: bool) -> None:
        with contextlib.suppress(OSError):  # it has other ways to find most processes
            os.write(self._to_janitor, b"%s%d %d\n" % (b"+" if alive else b"-", pid, start_ticks))

    def end_strays(self) -> bool:
        """Kill what dead workers left, and return whether there was any.

        The kernel hands those to us, a generation at a time. A child's PID cannot be reused until
        its parent reaps it, so each one here is verified.
        """
        found = False
        for pid in child_pids(os.getpid()):
            if pid not in self.names:
                with contextlib.suppress(OSError):
                    is_free = os.getsid(pid) in self.free_sessions
                    found |= not is_free
                    if os.waitpid(pid, os.WNOHANG)[0] == 0 and not is_free:
                        os.kill(pid, signal.SIGKILL)
        return found
