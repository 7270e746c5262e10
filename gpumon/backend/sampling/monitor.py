"""Samples the host and every process in a tree, and keeps their names in the journal."""

import itertools
import time
from abc import ABC, abstractmethod

from gpumon.backend.recorder import Recorder
from gpumon.findings.kinds import finding
from gpumon.findings.log import FindingLog
from gpumon.findings.words.host import UnreadMemory
from gpumon.protocol import metrics
from gpumon.protocol.events import Found, ProcessEnded, ProcessStarted, Sample
from gpumon.protocol.records import Role
from gpumon.sensors import gvisor
from gpumon.sensors.memory import HostMemory, Room
from gpumon.sensors.pss import Total
from gpumon.sensors.sandbox_total import SandboxTotal
from gpumon.sensors.tree import Member, Tree
from gpumon.units import printable

_UNREAD = "Process memory"
_UNREAD_AFTER_S = 3.0  # a process has no memory for a moment as it starts and as it ends


class Monitor(ABC):
    def __init__(self, recorder: Recorder, host: HostMemory, processes_so_far: int) -> None:
        self._recorder, self._host = recorder, host
        self._serials = itertools.count(processes_so_far + 1)
        self.tree = Tree()
        self.total = (SandboxTotal if gvisor.IS_HERE else Total)(self.tree.members)
        self.room = Room()
        self.total_bytes = 0
        self.read_at_s = 0.0
        """When ``room`` and ``total_bytes`` were last brought up to date."""
        self._sources: dict[Member, str] = {}
        self._unread_since_s: dict[Member, float] = {}
        self._oom_kills_before = host.oom_kills()

    @abstractmethod
    def orphan_findings(self) -> list[Found]: ...

    @abstractmethod
    def _introduce(self, member: Member) -> str:
        """Record a new member, and return its source."""

    def source_of(self, pid: int) -> str | None:
        member = self.tree.members.get(pid)
        return self._sources.get(member) if member else None

    def read_total(self) -> None:
        self.tree.read()
        self._add_up()

    def sample_host(self) -> None:
        self.tree.read()
        members = self.tree.members
        for member in [each for each in self._sources if self._is_over(each)]:
            self._forget(member, self._sources.pop(member))
        rss: dict[str, int | float | None] = {}
        cpu: dict[str, int | float | None] = {}
        for member in members.values():
            source = self._sources.get(member) or self._source_of(member)
            rss[source], cpu[source] = member.rss_bytes, member.cpu_percent
        self._add_up()
        room, before, kills = self.room, self._oom_kills_before, self._host.oom_kills()
        values: metrics.Readings = {
            metrics.RSS: rss,
            metrics.CPU: cpu,
            metrics.PSS: {metrics.JOB: self.total_bytes or None},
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

    def post_unread(self, findings: FindingLog) -> None:
        """Say which live processes' memory reads as 0."""
        now_s = self.read_at_s
        self._unread_since_s = since_s = {
            member: self._unread_since_s.get(member, now_s)
            for member in self.tree.members.values()
            if member.rss_bytes is None and not member.process.is_ending
        }
        unread = [each.process for each in since_s if now_s - since_s[each] >= _UNREAD_AFTER_S]
        if not unread:
            findings.withdraw("sensor", _UNREAD)
            return
        facts = UnreadMemory(printable(unread[0].name), unread[0].pid, len(unread))
        findings.post(finding(_UNREAD, facts))

    def close(self) -> None:
        while self._sources:
            self._forget(*self._sources.popitem())

    def _source_of(self, member: Member) -> str:
        if member not in self._sources:
            self._sources[member] = self._introduce(member)
        return self._sources[member]

    def _is_over(self, member: Member) -> bool:
        return self.tree.members.get(member.pid) is not member

    def _add_up(self) -> None:
        self.total.refresh()
        self.room, self.total_bytes = self._host.read(), self.total.total_bytes()
        self.read_at_s = time.monotonic()

    def _record_start(self, pid: int, role: Role, name: str, owner: str | None = None) -> str:
        source = f"p{next(self._serials)}"
        self._recorder.record(ProcessStarted(self._recorder.now(), source, pid, role, name, owner))
        return source

    def _forget(self, member: Member, source: str) -> None:
        self._recorder.record(ProcessEnded(self._recorder.now(), source))
