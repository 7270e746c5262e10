"""Telling a process that takes long from one that only gets no CPU."""

import os
import threading
import time

from gpumon.sensors.files import read_stat
from gpumon.sensors.processes import thread_folders

_STOPPED_SHARE = 0.1  # cpulimit stops a process for a while, but nobody may continue it
_MIN_STEP_S = 0.2
_MAX_STEP_S = 2.0  # in a longer gap between two checks, whoever checks may have stood still too


class OwnTime:
    """For how long a process has slept or run, as opposed to waiting for a core or for pages."""

    def __init__(self, pid: int) -> None:
        self.seconds = 0.0
        self._pid, self._checked_s = pid, time.monotonic()
        self._used: tuple[float, int] | None = None

    def check(self) -> float:
        now_s = time.monotonic()
        if now_s - self._checked_s < _MIN_STEP_S:
            return self.seconds
        step_s, self._checked_s = min(_MAX_STEP_S, now_s - self._checked_s), now_s
        own = f"/{threading.get_native_id()}"
        stats = [read_stat(each) for each in thread_folders(self._pid) if not each.endswith(own)]
        stats = [stat for stat in stats if len(stat) > 12]
        cpu_s = sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")
        page_ins = sum(int(stat[9]) for stat in stats)
        cpu_before_s, page_ins_before = self._used or (cpu_s, page_ins)
        self._used = cpu_s, page_ins
        if page_ins > page_ins_before or any(stat[0] == b"R" for stat in stats):
            step_s = min(step_s, max(0.0, cpu_s - cpu_before_s))  # a driver may hang by spinning
        elif stats and stats[0][0] == b"T":
            step_s *= _STOPPED_SHARE
        self.seconds += step_s
        return self.seconds
