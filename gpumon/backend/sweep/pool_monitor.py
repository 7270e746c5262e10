"""The monitor of a sweep, whose tree is the backend's own. Its workers are those announced."""

import os

from gpumon.backend.context import RunContext
from gpumon.backend.sampling.monitor import Monitor
from gpumon.findings.words.host import Fate
from gpumon.sensors import memory
from gpumon.sensors.tree import Member


class PoolMonitor(Monitor):
    def __init__(self, context: RunContext, host: memory.HostMemory | None = None) -> None:
        super().__init__(context, host or memory.host())
        self._children = context.children

    def add_backend(self) -> None:
        if backend := self.tree.add_root(os.getpid()):
            self._source_of(backend)

    def announce_end(self, pid: int) -> None:
        if member := self.tree.members.get(pid):
            self.tree.remove(member)
        for known in [each for each in self._sources if each.pid == pid]:
            self._forget(known)
        super().announce_end(pid)
        self._children.names.pop(pid, None)

    def source_of(self, pid: int) -> str | None:
        return self._announced.get(pid) or super().source_of(pid)

    def read_branch(self, pid: int) -> list[Member]:
        """A worker and all that it has started, with their memory as it is now."""
        self.tree.discover()
        return [member for member in self.tree.branch(pid) if member.read_memory()]

    def held_bytes(self, branch: list[Member]) -> int:
        """The worker's RSS, and its children's part of the total."""
        return sum(
            (each.rss_bytes or 0) if each.branch in (0, each.pid) else self.total.own_bytes(each)
            for each in branch
        )

    def _is_orphan(self, member: Member) -> bool:
        has_no_worker = bool(member.branch) and member.branch not in self._announced
        return (has_no_worker or super()._is_orphan(member)) and not self._helper_name(member)

    def _fate_of(self, orphans: list[Member]) -> Fate:
        have_workers = all(member.branch in self._announced for member in orphans)
        return "with_worker" if have_workers else "unkillable"

    def _introduce(self, member: Member) -> str:
        if not member.branch:
            return self._record_start(member.pid, "backend", "backend")
        if helper := self._helper_name(member):
            return self._record_start(member.pid, "helper", helper)
        self._children.tell_janitor(b"+", member.process)
        owner = self._announced.get(member.branch)
        known = self._announced.get(member.pid)
        return known or self._record_start(member.pid, "compiler", member.process.name, owner)

    def _helper_name(self, member: Member) -> str | None:
        if member.process.session in self._children.free_sessions:
            return "alert"
        return None if member.branch in self._announced else self._children.names.get(member.branch)

    def _forget(self, member: Member) -> None:
        self._children.tell_janitor(b"-", member.process)
        if (source := self._sources.pop(member)) != self._announced.get(member.pid):
            self._record_end(source)
