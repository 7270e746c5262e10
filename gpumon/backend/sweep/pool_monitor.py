"""The monitor of a sweep, whose tree is the backend's own."""

import os

from gpumon.backend.context import RunContext
from gpumon.backend.sampling.monitor import Monitor
from gpumon.findings.words.host import Fate
from gpumon.protocol.records import Role
from gpumon.sensors import memory
from gpumon.sensors.tree import Member


class PoolMonitor(Monitor):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context, memory.host())
        self._children = context.children
        self._workers: dict[int, str] = {}

    def add_backend(self) -> None:
        if backend := self.tree.add_root(os.getpid()):
            self._source_of(backend)

    def add_worker(self, pid: int, role: Role) -> str:
        """The pool says when a worker starts and ends, which may both be between two samples."""
        self._workers[pid] = self._record_start(pid, role, role)
        return self._workers[pid]

    def remove_worker(self, pid: int) -> None:
        if member := self.tree.members.get(pid):
            self.tree.remove(member)
        for known in [each for each in self._sources if each.pid == pid]:
            self._forget(known)
        self._record_end(self._workers.pop(pid))
        self._children.names.pop(pid, None)

    def source_of(self, pid: int) -> str | None:
        return self._workers.get(pid) or super().source_of(pid)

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

    def close(self) -> None:
        for pid in list(self._workers):
            self.remove_worker(pid)
        super().close()

    def _is_orphan(self, member: Member) -> bool:
        has_no_worker = bool(member.branch) and member.branch not in self._workers
        return (has_no_worker or super()._is_orphan(member)) and not self._helper_name(member)

    def _fate_of(self, orphans: list[Member]) -> Fate:
        have_workers = all(member.branch in self._workers for member in orphans)
        return "with_worker" if have_workers else "unkillable"

    def _introduce(self, member: Member) -> str:
        if not member.branch:
            return self._record_start(member.pid, "backend", "backend")
        if helper := self._helper_name(member):
            return self._record_start(member.pid, "helper", helper)
        self._children.tell_janitor(b"+", member.process)
        owner = self._workers.get(member.branch)
        return self._workers.get(member.pid) or self._record_start(
            member.pid, "compiler", member.process.name, owner
        )

    def _helper_name(self, member: Member) -> str | None:
        if member.process.session in self._children.free_sessions:
            return "alert"
        return None if member.branch in self._workers else self._children.names.get(member.branch)

    def _forget(self, member: Member) -> None:
        self._children.tell_janitor(b"-", member.process)
        if (source := self._sources.pop(member)) != self._workers.get(member.pid):
            self._record_end(source)
