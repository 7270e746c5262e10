"""A tree's total under gVisor, which has no PSS: each process claims all of a page that it shares.

The sandbox does count its own anonymous memory exactly. Whatever its processes claim beyond that is
what forks still share with their parents.
"""

from collections import Counter
from collections.abc import Mapping

from gpumon.sensors import gvisor
from gpumon.sensors.processes import listed_pids, read_process
from gpumon.sensors.tree import Member


def _shared(member: Member) -> dict[bytes, int]:
    return member.mappings.shared_bytes if member.mappings and member.rss_bytes else {}


def _anonymous_bytes(member: Member) -> int:
    return max(0, (member.rss_bytes or 0) - sum(_shared(member).values()))


class SandboxTotal:
    def __init__(self, members: Mapping[int, Member]) -> None:
        self._members = members
        self._outsiders: dict[int, Member] = {}
        self._mappers: Counter[bytes] = Counter()
        self._inherited_share = 0.0
        """Of the forks' anonymous memory."""

    def own_bytes(self, member: Member) -> int:
        """One process's part of the total, from its latest RSS."""
        own_share = 1 - self._inherited_share * member.process.forked
        shared = (size // (self._mappers[key] or 1) for key, size in _shared(member).items())
        return int(own_share * _anonymous_bytes(member)) + sum(shared)

    def total_bytes(self) -> int:
        members = self._members.values()
        largest = max((member.rss_bytes or 0 for member in members), default=0)
        return max(largest, sum(map(self.own_bytes, members)))

    def droppable_bytes(self) -> int:
        """Files are not in this total."""
        return 0

    def swap_bytes(self) -> int | None:
        return None

    def refresh(self) -> None:
        members = self._members.values()
        self._mappers = Counter(key for member in members for key in _shared(member))
        if forks_bytes := sum(_anonymous_bytes(each) for each in members if each.process.forked):
            held_bytes = gvisor.read_anonymous_bytes()
            claimed_bytes = sum(map(_anonymous_bytes, members)) + self._outsiders_bytes()
            self._inherited_share = min(1, max(0, claimed_bytes - held_bytes) / forks_bytes)

    def _outsiders_bytes(self) -> int:
        """Their own forks are left out, so that any error makes the job's total too high."""
        known, self._outsiders = self._outsiders, {}
        for process in filter(None, map(read_process, listed_pids() - self._members.keys())):
            if process.forked or process.is_thread:
                continue
            outsider = known.get(process.pid)
            if outsider is None or outsider.process.start_ticks != process.start_ticks:
                outsider = Member(process, 0, keep_open=False)
            outsider.read_memory()
            self._outsiders[process.pid] = outsider
        return sum(map(_anonymous_bytes, self._outsiders.values()))
