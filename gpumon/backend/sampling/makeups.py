"""Follows what the memory of each growing process is made of, to tell which kind grows.

A process that does not grow is never read. One that does is read on a thread, within a budget.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gpumon.findings.regions import shares_of
from gpumon.sensors.heap import Makeup, read_makeup
from gpumon.sensors.memory_files import Opened, Targets, open_each
from gpumon.sensors.tree import Member
from gpumon.units import MIB

_BUDGET = 0.01
"""The share of one core."""
_AT_ONCE, _MAX_POINTS = 4, 64
_PAUSE_S = 0.8
_STEP_SHARE = 0.0002
"""Of its size, for each point that it has: growth that is well known is read less often."""


@dataclass
class _Past:
    first_s: float
    mark_bytes: int = 0
    """It is read again once it has grown from this."""
    asked_s: float = 0.0
    points: list[tuple[float, Makeup]] = field(default_factory=list)


class Makeups:
    def __init__(self, members: Mapping[int, Member], now: Callable[[], float]) -> None:
        self._members, self._now = members, now
        self.open_memory: Callable[[Targets], Opened] = open_each
        self._pasts: dict[Member, _Past] = {}
        self._thread, self._due_s = threading.Thread(), 0.0

    def shares_of(self, pid: int, since_s: float) -> dict[str, float]:
        """Whoever is asked about is read first, and even below an earlier peak."""
        if (member := self._members.get(pid)) is None or (past := self._pasts.get(member)) is None:
            return {}
        past.asked_s, past.mark_bytes = self._now(), min(past.mark_bytes, member.rss_bytes or 0)
        return shares_of([point for point in past.points if point[0] >= since_s])

    def sample(self) -> None:
        if (now_s := self._now()) < self._due_s or self._thread.is_alive():
            return
        members = (each for each in self._members.values() if each.pid != os.getpid())
        self._pasts = pasts = {m: self._pasts.get(m) or _Past(now_s) for m in members}
        due = [member for member, past in pasts.items() if _is_due(member, past, now_s)]
        due.sort(key=lambda m: (pasts[m].asked_s, (m.rss_bytes or 0) - pasts[m].mark_bytes))
        if chosen := {member: pasts[member] for member in due[-_AT_ONCE:]}:
            opened = self.open_memory([(each.pid, each.process.start_ticks) for each in chosen])
            self._thread = threading.Thread(target=self._read, args=(chosen, opened), daemon=True)
            with contextlib.suppress(RuntimeError):  # threads have run out
                self._thread.start()

    def _read(self, chosen: dict[Member, _Past], opened: Opened) -> None:
        began_s, cpu_s, descriptors = self._now(), time.thread_time(), dict[int, int]()
        with contextlib.suppress(OSError):
            descriptors.update(opened)
        for member, past in chosen.items():
            past.mark_bytes = member.rss_bytes or 0
            if makeup := read_makeup(member.pid, descriptors.get(member.pid)):
                points = past.points
                if len(points) >= _MAX_POINTS:  # the older half is thinned
                    points = points[: _MAX_POINTS // 2 : 2] + points[_MAX_POINTS // 2 :]
                past.points = [*points, (self._now(), makeup)]
        for descriptor in descriptors.values():
            os.close(descriptor)
        self._due_s = began_s + (time.thread_time() - cpu_s) / _BUDGET


def _is_due(member: Member, past: _Past, now_s: float) -> bool:
    last_s = past.points[-1][0] if past.points else past.first_s
    step_bytes = MIB + past.mark_bytes * _STEP_SHARE * len(past.points)
    return now_s - last_s >= _PAUSE_S and (member.rss_bytes or 0) > past.mark_bytes + step_bytes
