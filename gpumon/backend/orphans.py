"""Processes of the job that have outlived their parents."""

import time
from collections.abc import Callable, Container

from gpumon.protocol import Found
from gpumon.records import Evidence, Remedy
from gpumon.sensors.processes import read_command
from gpumon.sensors.tree import Member, Tree
from gpumon.units import format_size

_PATIENCE_S = 5.0
_SERIES = "Processes"


def _describe(members: list[Member]) -> tuple[str, Evidence]:
    largest = max(members, key=lambda member: member.rss_bytes or 0)
    held_bytes = sum(member.rss_bytes or 0 for member in members)
    more = f" and {len(members) - 1} more" if len(members) > 1 else ""
    evidence: Evidence = {
        "pid": largest.pid,
        "command": read_command(largest.pid).strip()[:200],
        "processes": len(members),
        "rss_bytes": held_bytes,
    }
    return (
        f"{largest.process.name} (PID {largest.pid}){more}, with {format_size(held_bytes)}",
        evidence,
    )


class Orphans:
    """``is_job`` tells the job's processes from gpumon's helpers."""

    def __init__(
        self, tree: Tree, is_job: Callable[[Member], bool], worker_pids: Container[int]
    ) -> None:
        self._tree, self._is_job, self._worker_pids = tree, is_job, worker_pids
        self._since_s: dict[Member, float] = {}
        self._passed: Found | None = None

    def note_death(self, who: str, left: list[Member]) -> None:
        if left:
            what, evidence = _describe(left)
            message = f"{who} died and left {what}."
            advice = "gpumon has ended what it left, so nothing needs doing."
            self._passed = Found(0, "orphan", _SERIES, message, advice, False, evidence)

    def findings(self) -> list[Found]:
        now_s, passed, self._passed = time.monotonic(), self._passed, None
        self._since_s = {
            member: self._since_s.get(member, now_s)
            for member in self._tree.members.values()
            if member.branch
            and (
                member.process.parent_pid != member.first_parent_pid
                or member.branch not in self._worker_pids
            )
            and self._is_job(member)
        }
        lasting = [
            member for member, since_s in self._since_s.items() if now_s - since_s > _PATIENCE_S
        ]
        if not lasting:
            return [passed] if passed else []
        what, evidence = _describe(lasting)
        message = f"Still running without its parent: {what}."
        if all(member.branch in self._worker_pids for member in lasting):
            advice, remedy = "It ends when its worker is restarted.", Remedy(restart=True)
        else:
            advice, remedy = "It has survived SIGKILL, so it may be stuck in a driver.", None
        return [Found(0, "orphan", _SERIES, message, advice, evidence=evidence, remedy=remedy)]
