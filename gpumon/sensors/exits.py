"""The exit status of a process that is not our child."""

import contextlib
import fcntl
import os
import struct

from gpumon.sensors import gvisor
from gpumon.sensors.files import read_bytes
from gpumon.sensors.processes import read_process

_PIDFD_GET_INFO, _INFO_EXIT = 0xC040FF0B, 1 << 3
_INFO = struct.Struct("Q52xi")
_STAT_START, _STAT_EXIT = 19, 49


class ExitWatch:
    """A zombie shows its status in /proc. Once it is reaped, only Linux 6.15 and newer tell."""

    def __init__(self, pid: int, start_ticks: int) -> None:
        self._pid, self._start_ticks = pid, start_ticks
        self._handle: int | None = None
        with contextlib.suppress(OSError):
            self._handle = os.pidfd_open(pid)
        if (process := read_process(pid)) is None or process.start_ticks != start_ticks:
            self.close()

    def exit_code(self) -> int | None:
        """Negative for a signal, and None if it has not ended or that cannot be told."""
        fields = read_bytes(f"/proc/{self._pid}/stat").rpartition(b")")[2].split()
        is_zombie = len(fields) > _STAT_EXIT and fields[0] == b"Z"
        # gVisor always gives 0.
        if is_zombie and int(fields[_STAT_START]) == self._start_ticks and not gvisor.IS_HERE:
            return os.waitstatus_to_exitcode(int(fields[_STAT_EXIT]))
        if self._handle is not None:
            with contextlib.suppress(OSError):
                told = fcntl.ioctl(self._handle, _PIDFD_GET_INFO, _INFO.pack(_INFO_EXIT, 0))
                mask, status = _INFO.unpack(told)
                return os.waitstatus_to_exitcode(status) if mask & _INFO_EXIT else None
        return None

    def close(self) -> None:
        if self._handle is not None:
            os.close(self._handle)
        self._handle = None
