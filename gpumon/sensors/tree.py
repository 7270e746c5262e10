"""A process and all that descend from it, read as cheaply as /proc allows."""

import mmap
import os
import time
from collections.abc import Iterable

from gpumon.sensors import gvisor
from gpumon.sensors.files import read_bytes
from gpumon.sensors.processes import (
    Process,
    child_pids,
    listed_pids,
    newest_pid,
    parse_stat,
    read_process,
)

PAGE_BYTES = mmap.PAGESIZE
_MAX_NEW_PIDS = 64
_WALK_EVERY_S = 10.0  # in case a sandbox makes the last PID up
_MIN_CPU_SPAN_S = 0.25  # CPU time moves in ticks of 10 ms


class Member:
    """An open /proc file belongs to one process for good, so a reused PID is never read."""

    def __init__(self, process: Process, branch: int, keep_open: bool) -> None:
        self.process = process
        self.pid = process.pid
        self.branch = branch
        """The PID of the root's child that it descends from. The root has 0."""
        self.first_parent_pid = process.parent_pid
        self.rss_bytes: int | None = None
        self.file_bytes = 0
        """The part of its RSS that is files or shared memory."""
        self.mappings = gvisor.Mappings(self.pid) if gvisor.IS_HERE else None
        self.cpu_percent: float | None = None
        self.faults = 0
        self._cpu: tuple[float, int] | None = None
        self._stat = self._head = b""
        self._files: dict[str, int] = {}
        try:
            for name in ("statm", "stat") if keep_open else ():
                self._files[name] = os.open(f"/proc/{self.pid}/{name}", os.O_RDONLY)
        except OSError:
            self.close()

    def read_memory(self) -> int | None:
        """None if it has ended, or if its memory reads as 0."""
        fields = self._read("statm").split(None, 3)
        rss_bytes = 0
        if fields:
            rss_bytes, self.file_bytes = int(fields[1]) * PAGE_BYTES, int(fields[2]) * PAGE_BYTES
        if self.mappings:
            rss_bytes = self.mappings.without_files(rss_bytes)
        self.rss_bytes = rss_bytes or None
        return self.rss_bytes

    def is_ending(self) -> bool:
        """As it is now, not as it was last read."""
        if self.read_memory():
            return False
        now = parse_stat(self._read("stat"))
        return now is None or now.is_ending

    def read(self, now_s: float, ticks_per_s: int) -> bool:
        """Returns whether it is still alive."""
        stat = self._read("stat")
        is_still = stat == self._stat and self.cpu_percent == 0  # not even a page fault
        if is_still and self._cpu and self.rss_bytes:
            self._cpu = now_s, self._cpu[1]
            return True
        self._stat = stat
        name, _, tail = stat.rpartition(b")")
        fields = tail.split(None, 24)
        if len(fields) < 20 or int(fields[19]) != self.process.start_ticks:
            return False
        head = name + fields[0] + fields[1] + fields[6] + b"".join(fields[23:24])
        if head != self._head or gvisor.IS_HERE:  # there, a new program changes none of these
            self._head, self.process = head, parse_stat(stat, self.process) or self.process
        if self.process.zombie and int(fields[17]) <= 1:  # with threads, only its first has ended
            return False
        self.faults = int(fields[7])
        ticks = int(fields[11]) + int(fields[12])
        if self._cpu is None:
            self._cpu = now_s, ticks
        elif (span_s := now_s - self._cpu[0]) >= _MIN_CPU_SPAN_S:
            self.cpu_percent = round(100 * (ticks - self._cpu[1]) / ticks_per_s / span_s)
            self._cpu = now_s, ticks
        self.read_memory()
        return True

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])

    def _read(self, name: str) -> bytes:
        if not self._files:
            return read_bytes(f"/proc/{self.pid}/{name}")
        try:
            return os.pread(self._files[name], 1024, 0)
        except OSError:
            return b""


class Tree:
    """A member stays one until it ends, whoever becomes its parent."""

    def __init__(self) -> None:
        self.members: dict[int, Member] = {}
        self.ignored: set[int] = set()
        self._branches: dict[int, list[Member]] = {}
        self._ticks_per_s = os.sysconf("SC_CLK_TCK")
        self._max_kept_open = os.sysconf("SC_OPEN_MAX") // 8
        self._last_pid: int | None = None
        self._not_seen_yet: list[int] = []
        self._listed: set[int] = set()
        self._walk_at_s = 0.0

    def add_root(self, pid: int, start_ticks: int | None = None) -> Member | None:
        """None if that very process has ended."""
        root = read_process(pid)
        if root is None or root.zombie or root.is_thread:
            return None
        if start_ticks not in (None, root.start_ticks):
            return None
        if known := self.members.get(pid):
            if not known.branch and known.process.start_ticks == root.start_ticks:
                return known
            self.remove(known)
        self._walk_at_s = 0.0
        return self._add(root, 0)

    def add_stray(self, process: Process) -> None:
        """One that is known to belong, though its parent is no member."""
        if not process.is_thread:
            self._walk_at_s = 0.0
            self._add(process, process.pid)

    def read(self) -> None:
        now_s = time.monotonic()
        # The dead go first, since a new process may have the PID of one of them.
        self._read_each(list(self.members.values()), now_s)
        self._read_each(self.discover(), now_s)

    def branch(self, pid: int) -> list[Member]:
        return self._branches.get(pid, [])

    def remove(self, member: Member) -> None:
        self.members.pop(member.pid).close()
        member.rss_bytes = None
        if member.branch:
            self._branches[member.branch].remove(member)
            if not self._branches[member.branch]:
                del self._branches[member.branch]

    def discover(self) -> list[Member]:
        now_s, new = time.monotonic(), self._new_pids()
        if new is not None and now_s < self._walk_at_s:
            return self._adopt(new)
        self._walk_at_s = now_s + _WALK_EVERY_S
        known = list(self.members.values())
        walked = list(known)
        for member in walked:  # grows as it is walked
            walked += self._adopt(child_pids(member.pid))
        return walked[len(known) :]

    def close(self) -> None:
        for member in list(self.members.values()):
            self.remove(member)

    def _new_pids(self) -> list[int] | None:
        """Those that were handed out since the last look, or None if there are too many."""
        before, self._last_pid = self._last_pid, newest_pid()
        if not self._last_pid:  # gVisor, whose /proc is only the sandbox's, and so is short
            known, self._listed = self._listed, listed_pids()
            return sorted(self._listed - known)
        count = self._last_pid - before if before else -1
        # A PID is taken a moment before /proc shows it, so the newest get a second look.
        late, newest = self._not_seen_yet, self._last_pid + 1
        self._not_seen_yet = list(range(newest - min(count, 4), newest))
        return [*late, *range(newest - count, newest)] if 0 <= count <= _MAX_NEW_PIDS else None

    def _read_each(self, members: list[Member], now_s: float) -> None:
        for member in members:
            if not member.read(now_s, self._ticks_per_s):
                self.remove(member)

    def _adopt(self, pids: Iterable[int]) -> list[Member]:
        found = []
        for pid in pids:
            process = None if pid in self.members or pid in self.ignored else read_process(pid)
            if process is None or process.is_thread or process.zombie:
                continue
            parent = self.members.get(process.parent_pid)
            if parent and _is_same(parent.process):
                found.append(self._add(process, parent.branch or pid))
        return found

    def _add(self, process: Process, branch: int) -> Member:
        member = Member(process, branch, keep_open=len(self.members) < self._max_kept_open)
        self.members[process.pid] = member
        if branch:
            self._branches.setdefault(branch, []).append(member)
        return member


def _is_same(process: Process) -> bool:
    now = read_process(process.pid)
    return now is not None and now.start_ticks == process.start_ticks
