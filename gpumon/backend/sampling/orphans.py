"""Processes of the job that have outlived their parents."""

import time
from collections.abc import Iterable

from gpumon.findings.kinds import finding
from gpumon.findings.words.host import Fate, Orphaned
from gpumon.protocol.events import Found
from gpumon.protocol.records import Evidence, Remedy
from gpumon.sensors.processes import read_command
from gpumon.sensors.tree import Member

_PATIENCE_S = 5.0
_SERIES = "Processes"


def is_adopted(member: Member) -> bool:
    return member.process.parent_pid != member.first_parent_pid


def _found(members: list[Member], fate: Fate, worker: int | None = None) -> Found:
    largest = max(members, key=lambda member: member.rss_bytes or 0)
    held_bytes = sum(member.rss_bytes or 0 for member in members) or None
    command = read_command(largest.pid)[:200]
    facts = Orphaned(
        largest.process.name, largest.pid, command, len(members), fate, worker, held_bytes
    )
    evidence: Evidence = {"rss_bytes": held_bytes} if held_bytes else {}
    remedy = Remedy(restart=True) if fate == "with_worker" else None
    return finding(_SERIES, facts, evidence, active=fate != "ended", remedy=remedy)


class Orphans:
    def __init__(self) -> None:
        self._since_s: dict[Member, float] = {}
        self._noted: Found | None = None

    def note_end(self, left: list[Member], fate: Fate, worker: int | None = None) -> None:
        if left:
            self._noted = _found(left, fate, worker)

    def lasting(self, parentless: Iterable[Member]) -> list[Member]:
        now_s = time.monotonic()
        self._since_s = {member: self._since_s.get(member, now_s) for member in parentless}
        return [each for each, since_s in self._since_s.items() if now_s - since_s > _PATIENCE_S]

    def findings(self, lasting: list[Member], fate: Fate) -> list[Found]:
        noted, self._noted = self._noted, None
        return [_found(lasting, fate)] if lasting else [noted] if noted else []
