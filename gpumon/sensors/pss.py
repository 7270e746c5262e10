"""A tree's total by PSS, in which a shared page counts once.

PSS costs about 11 ms a resident GiB to read, so it is read only as often as a budget allows. In
between, each process's last reading is carried forward by its RSS, which is nearly free.
"""

import contextlib
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass

from gpumon.sensors.files import field, read_bytes
from gpumon.sensors.tree import PAGE_BYTES, Member

BUDGET = 0.0005
"""The share of one core."""
_COPYING_BUDGET = 0.02
_COPIED_SHARE = 0.1
_BURST_S = 0.25
_SETTLED_EVERY_S = 5.0


@dataclass(frozen=True)
class _Sharing:
    anonymous_bytes: int = 0
    """How much of its anonymous memory other processes account for."""
    file_bytes: int = 0
    """The same for files and shared memory. What it maps later counts in full."""
    swap_bytes: int | None = None
    faults: int = 0


def _measure(member: Member) -> _Sharing | None:
    faults, rollup = member.faults, read_bytes(f"/proc/{member.pid}/smaps_rollup")
    rss, pss = field(rollup, b"Rss:"), field(rollup, b"Pss:")
    if not rss or pss is None:
        return None
    anonymous, own = field(rollup, b"Anonymous:"), field(rollup, b"Pss_Anon:")
    swap_bytes = field(rollup, b"SwapPss:")
    if anonymous is None or own is None:  # before Linux 5.3
        return _Sharing(rss - pss, 0, swap_bytes, faults)
    return _Sharing(anonymous - own, max(0, rss - anonymous - (pss - own)), swap_bytes, faults)


class Total:
    def __init__(self, members: Mapping[int, Member]) -> None:
        self._members = members
        self._sharing: dict[Member, _Sharing] = {}
        self._guesses: dict[Member, _Sharing] = {}
        self._measured: set[Member] = set()
        self._measured_s = self._credited_s = time.monotonic()
        self._credit_s, self._total_bytes = _BURST_S, 0
        self._reader: threading.Thread | None = None

    def own_bytes(self, member: Member) -> int:
        """One process's part of the total, from its latest RSS."""
        if not member.rss_bytes:
            return 0
        sharing = self._sharing.get(member) or self._guess(member)
        anonymous = max(0, member.rss_bytes - member.file_bytes - sharing.anonymous_bytes)
        return anonymous + max(0, member.file_bytes - sharing.file_bytes)

    def total_bytes(self) -> int:
        members = self._members.values()
        # What a process shared with one that has since ended is its own again.
        largest = max((member.rss_bytes or 0 for member in members), default=0)
        self._total_bytes = max(largest, sum(map(self.own_bytes, members)))
        return self._total_bytes

    def droppable_bytes(self) -> int:
        """The part of the total that is pages of files. Shared memory has no disk to go back to."""
        firm_bytes = 0
        for member in self._members.values():
            if member.rss_bytes:
                sharing = self._sharing.get(member) or self._guess(member)
                shared = field(read_bytes(f"/proc/{member.pid}/status"), b"RssShmem:") or 0
                of_files = max(0, member.file_bytes - sharing.file_bytes)
                firm_bytes += self.own_bytes(member) - max(0, of_files - shared)
        return max(0, self._total_bytes - firm_bytes)

    def swap_bytes(self) -> int | None:
        sizes = [each.swap_bytes for each in self._sharing.values() if each.swap_bytes is not None]
        return sum(sizes) if sizes else None

    def refresh(self) -> None:
        """Start a reading, if one is due. It runs on a thread: a large process takes a second."""
        if self._reader and self._reader.is_alive():
            return
        now_s = time.monotonic()
        is_copying = self._copied_bytes() > _COPIED_SHARE * self._total_bytes
        earned_s = (now_s - self._credited_s) * (_COPYING_BUDGET if is_copying else BUDGET)
        self._credit_s = min(_BURST_S, self._credit_s + earned_s)
        self._credited_s = now_s
        members = set(self._members.values())
        if len(self._guesses) > 2 * len(members):
            self._guesses = {m: guess for m, guess in self._guesses.items() if m in members}
        # Half of the burst is kept for when processes come and go.
        settled = now_s - self._measured_s > _SETTLED_EVERY_S and self._credit_s > _BURST_S / 2
        if settled or (self._credit_s > 0 and (is_copying or members != self._measured)):
            self._reader = threading.Thread(target=self._read, args=(members,), daemon=True)
            with contextlib.suppress(RuntimeError):  # threads have run out, so it stays due
                self._reader.start()
                self._measured, self._measured_s = members, now_s

    def _copied_bytes(self) -> int:
        """The most that forks can have copied by writing to shared pages, which moves no RSS."""
        known = {**self._guesses, **self._sharing}.items()
        return sum(
            min(each.anonymous_bytes, (member.faults - each.faults) * PAGE_BYTES)
            for member, each in known
            if each.anonymous_bytes and member.rss_bytes
        )

    def _read(self, members: set[Member]) -> None:
        began_s = time.thread_time()
        readings = {member: _measure(member) for member in members}
        self._sharing = {member: each for member, each in readings.items() if each}
        self._credit_s -= time.thread_time() - began_s

    def _guess(self, member: Member) -> _Sharing:
        """For a process that has not been read yet, or may not be."""
        if member not in self._guesses:
            parent, name = self._members.get(member.first_parent_pid), member.process.name
            if member.process.forked and parent and parent.rss_bytes:
                inherited = ((each.rss_bytes or 0) - each.file_bytes for each in (member, parent))
                self._guesses[member] = _Sharing(min(inherited), parent.file_bytes)
            else:
                alike = (s.file_bytes for m, s in self._sharing.items() if m.process.name == name)
                self._guesses[member] = _Sharing(0, min(alike, default=0))
        elif self._guesses[member].anonymous_bytes and not member.process.forked:
            del self._guesses[member]  # it has run another program since
            return self._guess(member)
        return self._guesses[member]
