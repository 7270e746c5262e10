"""Reads the Python stacks of a stall's processes on a thread, since a read can hang with them."""

import contextlib
import linecache
import os
import threading
import time
from collections.abc import Callable, Sequence

from gpumon.backend.sampling.monitor import Monitor
from gpumon.sensors.activity import read_deadline_address
from gpumon.sensors.memory_files import Opened, Targets, open_each
from gpumon.sensors.stacks.frames import read_stacks
from gpumon.sensors.stacks.listing import Stacks, list_stacks
from gpumon.sensors.stacks.runtime import Memory, Unreadable

_MAX_PROCESSES = 32
_MAX_KEPT = 16
_WAIT_S = 0.25
_PATIENCE_S = 6.0


class StackReader:
    def __init__(self, monitor: Monitor, opener: Callable[[Targets], Opened] = open_each) -> None:
        self._monitor, self._open = monitor, opener
        self._kept: dict[tuple[int, float], Stacks] = {}
        self._overdue_s = 0.0
        self._thread: threading.Thread | None = None
        self._reading: tuple[tuple[int, float], Stacks] | None = None

    def stacks_of(self, pids: Sequence[int], since_s: float) -> Stacks:
        """Those that take long to read are there when it is asked again."""
        self._collect()
        stall = (pids[0] if pids else 0, since_s)
        if stall not in self._kept and self._reading is None:
            members = filter(None, map(self._monitor.tree.members.get, pids[:_MAX_PROCESSES]))
            targets = [(each.pid, each.process.start_ticks) for each in members]
            self._reading, self._overdue_s = (stall, Stacks()), time.monotonic() + _PATIENCE_S
            arguments = (self._open(targets), self._reading[1])
            self._thread = threading.Thread(target=_read, args=arguments, daemon=True)
            try:
                self._thread.start()
            except RuntimeError:  # threads have run out
                self._reading = None
            else:
                self._thread.join(_WAIT_S)
                self._collect()
        return self._kept.get(stall, Stacks())

    def _collect(self) -> None:
        if self._reading and self._thread:
            is_done, (stall, read) = not self._thread.is_alive(), self._reading
            by_pid = read.by_pid.copy()
            is_coming = not is_done and time.monotonic() < self._overdue_s
            text = list_stacks(by_pid, self._monitor.secrets.hide)
            self._kept[stall] = Stacks(
                by_pid, text, is_coming, read.code.copy(), read.sleeps_s.copy()
            )
            self._kept = dict(list(self._kept.items())[-_MAX_KEPT:])
            if is_done:
                self._reading = None


def _read(opened: Opened, into: Stacks) -> None:
    with contextlib.suppress(OSError):
        for pid, descriptor in opened:
            try:
                if stacks := read_stacks(pid, descriptor):
                    if address := read_deadline_address(pid):
                        with contextlib.suppress(Unreadable):
                            until_s = Memory(descriptor).number(address)
                            into.sleeps_s[pid] = until_s - time.monotonic()
                    into.by_pid[pid] = stacks
            finally:
                os.close(descriptor)
    for frame in {stack[0] for stacks in into.by_pid.values() for stack in stacks}:
        if frame.file.endswith(".py"):  # and so no pipe
            into.code[frame] = linecache.getline(frame.file, frame.line).partition("#")[0].strip()
    linecache.clearcache()
