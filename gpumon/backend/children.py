"""The backend's own children: which are expected, and the end of all others."""

import contextlib
import math
import os
import secrets
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import make_scratch
from gpumon.sensors.processes import Process, child_pids
from gpumon.sensors.tree import Member


class Children:
    """Also holds the run's private, node-local folder, which the janitor removes."""

    def __init__(self, scratch: Path | None, folder: RunFolder) -> None:
        self._folder = folder
        self.names: dict[int, str] = {}
        self.free_sessions: set[int] = set()
        """Those of alert commands. What they leave running is the user's own business."""
        self.worker_environment: dict[str, str] = {}
        """What workers are given besides the backend's own: under --tune, the job's."""
        self.mark = secrets.token_hex(16)
        self.scratch = scratch or make_scratch()
        self.has_scratch = True
        """False while that cannot be put back, or something that is not ours has its name."""
        self.scratch_lost_s = -math.inf
        """When the temp folder was last found emptied, on the monotonic clock."""
        self._for_janitor, self._to_janitor = os.pipe()
        os.write(self._to_janitor, b"%s %s\n" % (self.mark.encode(), os.fsencode(self.scratch)))
        os.set_blocking(self._to_janitor, False)

    def start_janitor(self) -> None:
        """What it was told before is waiting in its pipe."""
        self._janitor = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "gpumon.backend.janitor",
                str(os.getpid()),
                str(self._folder.anchor),
            ],
            stdin=self._for_janitor,
            pass_fds=self._folder.descriptors,
        )
        os.close(self._for_janitor)
        self.names[self._janitor.pid] = "janitor"

    def owns(self, member: Member) -> bool:
        """Whether it is the backend or descends from it, and so is no part of a watched job."""
        return member.process.session == os.getpid() or member.branch in self.names

    def restore_scratch(self) -> None:
        """Put the folder back if a cleaner took it. Its name is known by now, so it is checked."""
        try:
            if not os.path.lexists(self.scratch):
                self.scratch_lost_s = time.monotonic()
                self.scratch.mkdir(mode=0o700, parents=True)
            found = self.scratch.lstat()
        except OSError:
            self.has_scratch = False
        else:
            is_private = found.st_uid == os.geteuid() and not found.st_mode & 0o077
            self.has_scratch = stat.S_ISDIR(found.st_mode) and is_private

    def tell_janitor(self, sign: bytes, process: Process) -> None:
        with contextlib.suppress(OSError):  # it has other ways to find most processes
            os.write(self._to_janitor, b"%s%d %d\n" % (sign, process.pid, process.start_ticks))

    def tell_janitor_all_is_said(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._to_janitor, b".\n")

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
