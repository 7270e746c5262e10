"""Signalling a process that is not our child, and so may have given its PID to another."""

import contextlib
import os
import signal

from gpumon.sensors.processes import read_process


def send(pid: int, start_ticks: int, number: int) -> bool:
    """Returns whether that very process got it."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        try:
            handle = os.pidfd_open(pid)  # pins the identity that is checked next
            stack.callback(os.close, handle)
        except (AttributeError, OSError):  # before Linux 5.3, and under gVisor
            handle = None
        now = read_process(pid)
        if now is None or now.is_thread or now.start_ticks != start_ticks:
            return False
        if handle is None:
            os.kill(pid, number)
        else:
            signal.pidfd_send_signal(handle, number)
        return True
    return False
