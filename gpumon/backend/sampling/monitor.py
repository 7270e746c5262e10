"""Samples the host and every process in a tree, names them, and warns of what is amiss there."""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator

from gpumon.backend import policy
from gpumon.backend.context import RunContext
from gpumon.backend.sampling.caps import CapMeter
from gpumon.backend.sampling.holdings import HoldingsMeter
from gpumon.backend.sampling.makeups import Makeups
from gpumon.findings.kinds import finding
from gpumon.findings.words.host import AtLimit, Fate, LimitSetter, NearLimit, Orphaned, UnreadMemory
from gpumon.protocol import metrics
from gpumon.protocol.events import Found, ProcessEnded, ProcessStarted, Sample
from gpumon.protocol.records import Evidence, Remedy, Role
from gpumon.sensors import gvisor
from gpumon.sensors.memory import HostMemory, Room
from gpumon.sensors.processes import read_command
from gpumon.sensors.pss import Total
from gpumon.sensors.sandbox_total import SandboxTotal
from gpumon.sensors.tree import Member, Tree
from gpumon.state.current import ceiling_of
from gpumon.state.processes import TOTAL
from gpumon.units import printable

_UNREAD_AFTER_S = 3.0  # a process has no memory for a moment as it starts and as it ends
_ORPHANED_AFTER_S = 5.0
_LATELY_S = 2.5
_SQUEEZED = 0.85
_ACTIONS: tuple[AtLimit, ...] = ("guard", "restart", "pause", "stop")


class Monitor(ABC):
    def __init__(self, context: RunContext, host: HostMemory) -> None:
        self._recorder, self._findings, self._host = context.recorder, context.findings, host
        self.secrets = context.recorder.secrets
        self.last_serial = 0
        """Of the sources so far, those of earlier backends included."""
        self.tree, self.caps = Tree(), CapMeter(context)
        self.total = (SandboxTotal if gvisor.IS_HERE else Total)(self.tree.members)
        self.room, self.holdings = Room(), HoldingsMeter()
        self.makeups = Makeups(self.tree.members, context.recorder.now)
        self.total_bytes = self._unseen_bytes = 0
        self._droppable_bytes: int | None = None
        self._read_at_s = 0.0
        """When ``room`` and ``total_bytes`` were last brought up to date."""
        self._sources: dict[Member, str] = {}
        self._announced: dict[int, str] = {}
        """The sources, by PID, of processes that may start and end between two samples."""
        self._unread_since_s: dict[Member, float] = {}
        self._orphaned_since_s: dict[Member, float] = {}
        self._left_behind: Found | None = None
        self._is_warned = False
        self._totals: deque[tuple[float, int]] = deque(maxlen=64)
        self.oom_kills, self._oom_killed_s = host.oom_kills(), -math.inf
        self._oom_kills_before = host.oom_kills()

    @property
    def reachable_bytes(self) -> int | None:
        """What the machine, the cgroup and other programs allow the job."""
        return self.reachable_from(self.total_bytes)

    def reachable_from(self, held_bytes: int) -> int | None:
        ceiling_bytes = ceiling_of(held_bytes, self.room.available_bytes, self.room.limit_bytes)
        return ceiling_bytes and int(self._safe_share * ceiling_bytes)

    @property
    def _safe_share(self) -> float:
        return policy.KILLED_WHOLE if self.room.overrun == "kill_all" else 1

    def last_total_bytes(self) -> int | None:
        """Just before the latest reading, which may be of what a dead job has left."""
        since_s = self._totals[-1][0] - _LATELY_S if self._totals else 0
        return max((size for at_s, size in self._totals if at_s >= since_s), default=None)

    def has_oom_killer_struck(self) -> bool:
        """Lately, in the job's cgroup."""
        self._count_oom_kills()
        return time.monotonic() - self._oom_killed_s < 2 * _LATELY_S

    def _count_oom_kills(self) -> int | None:
        before, self.oom_kills = self.oom_kills, self._host.oom_kills()
        if (self.oom_kills or 0) > (before or 0):
            self._oom_killed_s = time.monotonic()
        return self.oom_kills

    def counted_bytes(self, limit_bytes: float | None) -> int:
        """What counts against a limit: the total and any more shared memory, less mapped files.

        The kernel can drop those. They are looked up only where they could matter.
        """
        held_bytes = self.total_bytes + self._unseen_bytes
        if limit_bytes is None or held_bytes < policy.WATCH * limit_bytes:
            return held_bytes
        if self._droppable_bytes is None:
            self._droppable_bytes = self.total.droppable_bytes()
        return max(0, held_bytes - self._droppable_bytes)

    @abstractmethod
    def _introduce(self, member: Member) -> str:
        """Record a new member, and return its source."""

    def source_of(self, pid: int) -> str | None:
        member = self.tree.members.get(pid)
        return self._sources.get(member) if member else None

    def announce(self, pid: int, role: Role, name: str) -> str:
        if pid not in self._announced:
            self._announced[pid] = self._record_start(pid, role, name)
        return self._announced[pid]

    def announce_end(self, pid: int) -> None:
        if source := self._announced.pop(pid, None):
            self._record_end(source)

    def read_total(self, if_older_s: float) -> None:
        if time.monotonic() - self._read_at_s >= if_older_s:
            self.tree.read()
            self._add_up()

    def sample_host(self) -> None:
        self.caps.follow_limits()
        self.tree.read()
        for member in [each for each in self._sources if self._is_over(each)]:
            self._forget(member)
        rss: dict[str, int | float | None] = {}
        cpu: dict[str, int | float | None] = {}
        for member in self.tree.members.values():
            source = self._source_of(member)
            rss[source], cpu[source] = member.rss_bytes, member.cpu_percent
        self._add_up()
        room, before, kills = self.room, self._oom_kills_before, self._count_oom_kills()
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
        self.makeups.sample()
        values |= self.holdings.read(self._sources)
        self._recorder.record(Sample(self._recorder.now(), values))

    def is_squeezed(self, reachable_bytes: int | None, max_total_bytes: int | None) -> bool:
        """Whether other programs hold a good part of what the job's limits would allow it."""
        safe_bytes = self._safe_share * (self.room.limit_bytes or 0)
        allowed_bytes = ceiling_of(0, None, safe_bytes, max_total_bytes) or 0
        return (reachable_bytes or 1 << 62) + self._unseen_bytes < _SQUEEZED * allowed_bytes

    def check_pressure(
        self, reachable_bytes: int | None, max_total_bytes: int | None, at_limit: AtLimit
    ) -> None:
        """Warn while the job is near its memory limit."""
        limit_bytes = ceiling_of(self._unseen_bytes, reachable_bytes, max_total_bytes)
        held_bytes = self.counted_bytes(limit_bytes)
        self.caps.follow_limits()
        self.caps.measure_total(held_bytes, at_limit in _ACTIONS)
        share = held_bytes / limit_bytes if limit_bytes else 0
        self._is_warned = share >= (policy.WATCH if self._is_warned else policy.WARN)
        if not (self._is_warned and limit_bytes):
            self._findings.withdraw("pressure", TOTAL)
            return
        setter: LimitSetter = "cgroup" if self.room.by_cgroup else "machine"
        if limit_bytes == max_total_bytes:
            setter = "max_total"
        elif self.is_squeezed(reachable_bytes, max_total_bytes):
            setter = "others"
        elif self.room.overrun != "kill":
            setter = self.room.overrun
        facts = NearLimit(held_bytes, limit_bytes, setter, at_limit, self._unseen_bytes)
        self._findings.post(finding(TOTAL, facts))

    def note_left_behind(self, left: list[Member], fate: Fate, worker: int | None = None) -> None:
        if left:
            self._left_behind = _orphaned(left, fate, worker)

    def findings(self) -> Iterator[Found]:
        """Caps that do not hold, orphans, and live processes whose memory reads as 0."""
        yield from self.caps.findings()
        left_behind, self._left_behind = self._left_behind, None
        if orphans := self._lasting(self._is_orphan, self._orphaned_since_s, _ORPHANED_AFTER_S):
            yield _orphaned(orphans, self._fate_of(orphans))
        elif left_behind:
            yield left_behind
        if unread := self._lasting(_is_unread, self._unread_since_s, _UNREAD_AFTER_S):
            facts = UnreadMemory(printable(unread[0].process.name), unread[0].pid, len(unread))
            yield finding("Process memory", facts)

    def close(self) -> None:
        for pid in list(self._announced):
            self.announce_end(pid)
        for member in reversed(list(self._sources)):
            self._forget(member)

    def _lasting(
        self, holds: Callable[[Member], bool], since_s: dict[Member, float], least_s: float
    ) -> list[Member]:
        """The members of which something has held for so long. ``since_s`` is kept up to date."""
        now_s, before = self._read_at_s, since_s.copy()
        since_s.clear()
        since_s |= {m: before.get(m, now_s) for m in self.tree.members.values() if holds(m)}
        return [member for member in since_s if now_s - since_s[member] >= least_s]

    def _is_orphan(self, member: Member) -> bool:
        return bool(member.branch) and member.process.parent_pid != member.first_parent_pid

    def _fate_of(self, orphans: list[Member]) -> Fate:
        return "adopted"

    def _source_of(self, member: Member) -> str:
        if member not in self._sources:
            self._sources[member] = self._introduce(member)
        return self._sources[member]

    def _is_over(self, member: Member) -> bool:
        return self.tree.members.get(member.pid) is not member

    def _add_up(self) -> None:
        self.total.refresh()
        self.room, self.total_bytes = self._host.read(), self.total.total_bytes()
        self._unseen_bytes = self.holdings.unseen_bytes(self.tree.members.values())
        self._read_at_s, self._droppable_bytes = time.monotonic(), None
        if self.total_bytes:
            self._totals.append((self._read_at_s, self.total_bytes))

    def _record_start(self, pid: int, role: Role, name: str, owner: str | None = None) -> str:
        self.last_serial += 1
        source = f"p{self.last_serial}"
        self._recorder.record(ProcessStarted(self._recorder.now(), source, pid, role, name, owner))
        return source

    def _record_end(self, source: str) -> None:
        self._recorder.record(ProcessEnded(self._recorder.now(), source))

    def _forget(self, member: Member) -> None:
        self._record_end(self._sources.pop(member))


def _is_unread(member: Member) -> bool:
    return member.rss_bytes is None and not member.process.is_ending


def _orphaned(members: list[Member], fate: Fate, worker: int | None = None) -> Found:
    largest = max(members, key=lambda member: member.rss_bytes or 0)
    held_bytes = sum(member.rss_bytes or 0 for member in members) or None
    name, command = largest.process.name, read_command(largest.pid)[:200]
    facts = Orphaned(name, largest.pid, command, len(members), fate, worker, held_bytes)
    evidence: Evidence = {"rss_bytes": held_bytes} if held_bytes else {}
    remedy = Remedy(restart=True) if fate == "with_worker" else None
    return finding("Processes", facts, evidence, active=fate != "ended", remedy=remedy)
