"""Processes of the job that have outlived their parents."""

import time
from collections.abc import Iterable

from gpumon.protocol.events import Found
from gpumon.protocol.records import Evidence, Remedy
from gpumon.sensors.processes import read_command
from gpumon.sensors.tree import Member
from gpumon.units import format_size

_PATIENCE_S = 5.0
_SERIES = "Processes"


def is_adopted(member: Member) -> bool:
    return member.process.parent_pid != member.first_parent_pid


def _describe(members: list[Member]) -> tuple[str, Evidence]:
    largest = max(members, key=lambda member: member.rss_bytes or 0)
    held_bytes = sum(member.rss_bytes or 0 for member in members)
    more = f" and {len(members) - 1} more" if len(members) > 1 else ""
    evidence: Evidence = {
        "pid": largest.pid,
        "command": read_command(largest.pid)[:200],
        "processes": len(members),
    }
    what = f"{largest.process.name} (PID {largest.pid}){more}"
    if held_bytes:
        evidence["rss_bytes"] = held_bytes
        what += f", with {format_size(held_bytes)}"
    return what, evidence


class Orphans:
    def __init__(self) -> None:
        self._since_s: dict[Member, float] = {}
        self._noted: Found | None = None

    def note_end(self, who: str, left: list[Member], are_ended: bool) -> None:
        if left:
            what, evidence = _describe(left)
            advice = (
                "gpumon has ended what it left." if are_ended else "End it, to free its memory."
            )
            message = f"{who} and left {what}."
            self._noted = Found(0, "orphan", _SERIES, message, advice, not are_ended, evidence)

    def lasting(self, parentless: Iterable[Member]) -> list[Member]:
        now_s = time.monotonic()
        self._since_s = {member: self._since_s.get(member, now_s) for member in parentless}
        return [each for each, since_s in self._since_s.items() if now_s - since_s > _PATIENCE_S]

    def findings(
        self, lasting: list[Member], advice: str, remedy: Remedy | None = None
    ) -> list[Found]:
        noted, self._noted = self._noted, None
        if not lasting:
            return [noted] if noted else []
        what, evidence = _describe(lasting)
        message = f"Still running without its parent: {what}."
        return [Found(0, "orphan", _SERIES, message, advice, evidence=evidence, remedy=remedy)]
