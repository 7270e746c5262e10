"""Samples the host and every process in the run's tree, and keeps their names in the journal."""

import itertools
import os
import time

from gpumon import metrics
from gpumon.backend.children import Children
from gpumon.backend.orphans import Orphans
from gpumon.backend.recorder import Recorder
from gpumon.protocol import ProcessEnded, ProcessStarted, Sample
from gpumon.records import Role
from gpumon.sensors import memory
from gpumon.sensors.pss import Total
from gpumon.sensors.tree import Member, Tree


class Monitor:
    def __init__(self, recorder: Recorder, children: Children, processes_so_far: int) -> None:
        self._recorder, self._children = recorder, children
        self._serials = itertools.count(processes_so_far + 1)
        self.tree = Tree(os.getpid())
        self.total = Total(self.tree.members)
        self.room = memory.Room()
        self.total_bytes = 0
        self.read_at_s = 0.0
        """When ``room`` and ``total_bytes`` were last brought up to date."""
        self._workers: dict[int, str] = {}
        self._sources: dict[Member, str] = {}
        self._oom_kills_before = memory.host().oom_kills()
        self.orphans = Orphans(
            self.tree, lambda member: not self._helper_name(member), self._workers
        )
        self._name(self.tree.members[os.getpid()], "backend", "backend")

    def add_worker(self, pid: int, role: Role) -> str:
        """The pool says when a worker starts and ends, which may both be between two samples."""
        source = self._workers[pid] = f"p{next(self._serials)}"
        self._recorder.record(ProcessStarted(self._recorder.now(), source, pid, role, role))
        return source

    def remove_worker(self, pid: int) -> None:
        self._recorder.record(ProcessEnded(self._recorder.now(), self._workers.pop(pid)))
        if member := self.tree.members.get(pid):
            self.tree.remove(member)
            if self._sources.pop(member, None):
                self._children.tell_janitor(pid, member.process.start_ticks, alive=False)

    def source_of(self, pid: int) -> str | None:
        member = self.tree.members.get(pid)
        return self._workers.get(pid) or (self._sources.get(member) if member else None)

    def read_branch(self, pid: int) -> list[Member]:
        """A worker and all that it has started, with their memory as it is now."""
        self.tree.discover()
        return [member for member in self.tree.branch(pid) if member.read_memory()]

    def held_bytes(self, branch: list[Member]) -> int:
        """The worker's RSS, and its children's part of the total."""
        return sum(
            (member.rss_bytes or 0)
            if member.branch in (0, member.pid)
            else self.total.own_bytes(member)
            for member in branch
        )

    def read_total(self) -> None:
        self.tree.discover()
        for member in self.tree.members.values():
            member.read_memory()
        self._add_up()

    def sample_host(self) -> None:
        self.tree.read()
        members = self.tree.members
        for member in [each for each in self._sources if members.get(each.pid) is not each]:
            self._forget(member)
        rss: dict[str, int | float | None] = {}
        cpu: dict[str, int | float | None] = {}
        for member in members.values():
            source = self._sources.get(member) or self._introduce(member)
            rss[source], cpu[source] = member.rss_bytes, member.cpu_percent
        self.total.refresh()
        self._add_up()
        room, before, kills = self.room, self._oom_kills_before, memory.host().oom_kills()
        values: metrics.Readings = {
            metrics.RSS: rss,
            metrics.CPU: cpu,
            metrics.PSS: {metrics.JOB: self.total_bytes},
            metrics.AVAILABLE: {metrics.HOST: room.available_bytes},
            metrics.LIMIT: {metrics.HOST: room.limit_bytes},
            metrics.OOM_KILLS: {
                metrics.HOST: None if kills is None or before is None else kills - before
            },
            metrics.SWAP: {
                metrics.JOB: self.total.swap_bytes(),
                metrics.HOST: room.swap_used_bytes,
            },
        }
        self._recorder.record(Sample(self._recorder.now(), values))

    def close(self) -> None:
        for pid in list(self._workers):
            self.remove_worker(pid)
        for member in list(self._sources):
            self._forget(member)

    def _add_up(self) -> None:
        self.room, self.total_bytes = memory.host().read(), self.total.total_bytes()
        self.read_at_s = time.monotonic()

    def _introduce(self, member: Member) -> str:
        if source := self._workers.get(member.pid):
            self._sources[member] = source
            self._children.tell_janitor(member.pid, member.process.start_ticks, alive=True)
            return source
        if helper := self._helper_name(member):
            return self._name(member, "helper", helper)
        self._children.tell_janitor(member.pid, member.process.start_ticks, alive=True)
        return self._name(member, "compiler", member.process.name)

    def _helper_name(self, member: Member) -> str | None:
        if member.process.session in self._children.free_sessions:
            return "alert"
        return None if member.branch in self._workers else self._children.names.get(member.branch)

    def _name(self, member: Member, role: Role, name: str) -> str:
        source = self._sources[member] = f"p{next(self._serials)}"
        owner = self._workers.get(member.branch)
        now_s = self._recorder.now()
        self._recorder.record(ProcessStarted(now_s, source, member.pid, role, name, owner))
        return source

    def _forget(self, member: Member) -> None:
        source = self._sources.pop(member)
        self._children.tell_janitor(member.pid, member.process.start_ticks, alive=False)
        if self._workers.get(member.pid) != source:
            self._recorder.record(ProcessEnded(self._recorder.now(), source))
