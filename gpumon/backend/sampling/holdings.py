"""Samples what RSS does not show: open files, /dev/shm and memfds.

Their cost grows with the number of files, so each is read only as often as a budget allows.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path

from gpumon.protocol import metrics
from gpumon.sensors import descriptors
from gpumon.sensors.files import field, read_bytes
from gpumon.sensors.shared_memory import SharedScanner, SharedUse, mount_of, read_levels
from gpumon.sensors.tree import Member
from gpumon.units import KIB, MIB

_BUDGET, _GROWING_BUDGET = 0.003, 0.03
"""Shares of one core."""
_FEW_FILES = 32
_RECENT = 12
_MOVED_BYTES = 256 * KIB


class HoldingsMeter:
    def __init__(self) -> None:
        self.shared = SharedUse()
        self._scanner, self._thread = SharedScanner(), threading.Thread()
        self._levels: tuple[int, ...] = ()
        self._totals: deque[int] = deque([0] * _RECENT, maxlen=_RECENT)
        self._count_at_s = self._scan_at_s = 0.0
        self._told = self.shared
        self._used: set[str] = set()

    def read(self, sources: Mapping[Member, str]) -> metrics.Readings:
        """Only what is worth judging, and only if it is up to date."""
        readings = self._count_files(sources)
        shared, is_new = self.shared, self.shared is not self._told
        self._told = shared
        if sources and (self._rescan(list(sources)) or is_new):
            for metric, sizes in shared.by_pid.items():
                if sizes.total() >= MIB or metric in self._used:
                    self._used.add(metric)
                    own = {name: sizes[m.pid] for m, name in sources.items() if m.pid in sizes}
                    readings[metric] = {metrics.JOB: sizes.total(), **own}
            if metrics.SHM in readings and shared.mount_bytes:
                readings[metrics.SHM_SIZE] = {metrics.HOST: shared.mount_bytes}
                readings[metrics.SHM_FREE] = {metrics.HOST: shared.free_bytes}
        return readings

    def unseen_bytes(self, members: Collection[Member], with_named: bool = True) -> int:
        """Their shared memory that is in no RSS. A cap acts on it, so it errs on the low side."""
        shared = self.shared
        held_bytes = shared.named_bytes * with_named + sum(shared.unnamed[m.pid] for m in members)
        if held_bytes < MIB:
            return 0
        # Since the scan, pages may have been freed, or touched.
        host_bytes = field(read_bytes("/proc/meminfo"), b"Shmem:") or 0
        held_bytes -= max(0, shared.host_bytes - host_bytes)
        for pid in (each.pid for each in members):
            status = read_bytes(f"/proc/{pid}/status")
            has_ended = not field(status, b"VmRSS:")
            held_bytes -= shared.unnamed[pid] if has_ended else field(status, b"RssShmem:") or 0
        return max(0, held_bytes)

    def pattern_of(self, metric: str, pid: int | None) -> str | None:
        if metric == metrics.OPEN_FILES and pid:
            return descriptors.newest_pattern(pid)
        return self.shared.patterns.get(metric)

    def _count_files(self, sources: Mapping[Member, str]) -> metrics.Readings:
        if time.monotonic() < self._count_at_s:
            return {}
        began_s, readings = time.thread_time(), metrics.Readings()
        for member, source in sources.items():
            if (count := descriptors.count(member.pid)) >= _FEW_FILES:
                readings.setdefault(metrics.OPEN_FILES, {})[source] = count
                readings.setdefault(metrics.FILE_LIMIT, {})[source] = descriptors.limit(member.pid)
        self._count_at_s = time.monotonic() + (time.thread_time() - began_s) / _BUDGET
        return readings

    def _rescan(self, members: list[Member]) -> bool:
        """Start a scan if one is due. Returns whether the last one still holds."""
        mount = mount_of(max(members, key=lambda each: each.rss_bytes or 0).pid)
        levels, pids = read_levels(mount), [each.pid for each in members]
        moves = [abs(now - was) for now, was in zip(levels, self._levels, strict=False)]
        if self._thread.is_alive():
            return False
        if moves and max(moves) < _MOVED_BYTES:
            return True
        if time.monotonic() >= self._scan_at_s:
            self._thread = threading.Thread(target=self._scan, args=(pids, mount), daemon=True)
            with contextlib.suppress(RuntimeError):  # threads have run out, so it stays due
                self._thread.start()
                self._levels = levels
        return False

    def _scan(self, pids: list[int], mount: Path) -> None:
        began_s, cpu_s = time.monotonic(), time.thread_time()
        self.shared = self._scanner.scan(pids, mount)
        total_bytes = sum(sizes.total() for sizes in self.shared.by_pid.values())
        earlier = list(self._totals)[: _RECENT // 2]
        self._totals.append(total_bytes)
        budget = _GROWING_BUDGET if total_bytes > max(earlier) else _BUDGET
        self._scan_at_s = began_s + (time.thread_time() - cpu_s) / budget
