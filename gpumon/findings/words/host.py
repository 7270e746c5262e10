"""Trouble with the host's memory and processes, other than a leak."""

from typing import Literal

from gpumon.findings.words.facts import FindingFacts, Tense, Wording
from gpumon.protocol.events import Found
from gpumon.protocol.values import Whole
from gpumon.units import format_size

LimitSetter = Literal["machine", "cgroup", "max_total", "others", "kill_all", "throttle"]
AtLimit = Literal["guard", "no_guard", "restart", "no_restart", "pause", "stop", "alert"]
"""What gpumon will do when the job reaches its limit."""
Fate = Literal["ended", "left", "with_worker", "unkillable", "adopted"]
"""What has become of an orphan, or will."""

_SETTERS: dict[LimitSetter, str] = {
    "machine": "the machine has",
    "cgroup": "its cgroup allows",
    "max_total": "--max-total allows",
    "others": "other programs leave it",
    "kill_all": "is safe, where an OOM kill would end its whole container",
    "throttle": "its cgroup allows before Linux slows it to a crawl (memory.high)",
}
_FATES: dict[Fate, str] = {
    "ended": "gpumon has ended what it left.",
    "left": "End it, to free its memory.",
    "with_worker": "It ends when its worker is restarted.",
    "unkillable": "It survived SIGKILL: it may be stuck in a driver.",
    "adopted": "If the job does not need it, end it.",
}


def _worker(number: int | None) -> str:
    return f"worker {number}" if number else "the spare worker"


def _several(name: str, pid: int, count: int) -> str:
    return f"{name} (PID {pid})" + (f" and {count - 1} more" if count > 1 else "")


class OomKill(FindingFacts, frozen=True, tag="oom_kill"):
    EVIDENCE = ("kills", "limit_bytes")
    kills: Whole
    limit_bytes: Whole | None
    worker: Whole | None
    """The last worker that is known to be among the killed. 0 is the spare."""
    is_guard_off: bool

    def words(self, found: Found, tense: Tense) -> Wording:
        what = "a process" if self.kills == 1 else f"{self.kills:,} processes"
        who = f"{what} in this cgroup or machine"  # perhaps a worker that is not yet reaped
        if self.worker is not None:
            who = f"{what}, among them " * (self.kills > 1) + _worker(self.worker)
        guard = f" The guard {tense('is', 'was')} off." if self.is_guard_off else ""
        cap = found.setup.lacking("--max-rss")
        advice = f"Use fewer workers{f', or set {cap}' if cap else ''}."
        if not found.setup.has_workers:
            advice = "Give the job more memory, or make it hold less."
        return Wording(
            f"The kernel's OOM killer {tense('has ended', 'ended')} {who}.",
            f"{advice}{guard}",
        )


class NearLimit(FindingFacts, frozen=True, tag="near_limit"):
    EVIDENCE = ("total_bytes", "limit_bytes")
    total_bytes: Whole
    limit_bytes: Whole
    set_by: LimitSetter
    at_limit: AtLimit
    unseen_bytes: Whole = 0
    """The part of the total that no RSS shows."""

    def words(self, found: Found, tense: Tense) -> Wording:
        setup = found.setup
        replays = ", and replays its finished candidates"
        if not setup.has_candidates:
            replays = ", which runs the script from its start"
        by_hand = "Restart the job, or give it more memory."
        if setup.has_workers:
            by_hand = f"Restart {'or cap ' * bool(setup.lacking('--max-rss'))}its workers."
        rescue = "With --restarts N, gpumon would restart it at the limit."
        if not setup.lacking("--restarts"):
            rescue = "gpumon cannot restart it at the limit."
        advice: dict[AtLimit, str] = {
            "guard": "The guard recycles workers and shrinks the pool as needed. "
            "Fewer workers would help.",
            "no_guard": f"The guard {tense('is', 'was')} off. "
            f"Restart {'or cap ' * bool(setup.lacking('--max-rss'))}the workers, or use fewer.",
            "restart": f"At the limit gpumon restarts the job{replays}.",
            "no_restart": f"{by_hand} {rescue}",
            "pause": "gpumon pauses the job at the limit.",
            "stop": "gpumon stops the job at the limit.",
            "alert": "gpumon only watches this job. "
            "Under `gpumon run --restarts N` it could rescue it.",
        }
        held = f"{format_size(self.total_bytes)} of the {format_size(self.limit_bytes)}"
        holds = tense("holds", "held") if found.level else "holds"  # an old run keeps its wording
        message = f"The job {holds} {held} that {_SETTERS[self.set_by]}"
        if self.unseen_bytes > self.total_bytes / 10:
            message += f", {format_size(self.unseen_bytes)} of it in /dev/shm or memfds"
        return Wording(f"{message}.", advice[self.at_limit])


class Orphaned(FindingFacts, frozen=True, tag="orphaned"):
    """The largest of the processes is described, and ``rss_bytes`` is what they all hold."""

    EVIDENCE = ("pid", "command", "processes")
    name: str
    pid: Whole
    command: str
    processes: Whole
    fate: Fate
    worker: Whole | None = None
    """The worker whose death left them, where gpumon has ended them."""
    rss_bytes: Whole | None = None

    def words(self, found: Found, tense: Tense) -> Wording:
        what = _several(self.name, self.pid, self.processes)
        what += f", with {format_size(self.rss_bytes)}" if self.rss_bytes else ""
        how = {
            "ended": f"{_worker(self.worker).capitalize()} died and left",
            "left": "The job ended and left",
        }.get(self.fate, "Still running without its parent:")
        return Wording(f"{how} {what}.", _FATES[self.fate])


class UnreadMemory(FindingFacts, frozen=True, tag="unread_memory"):
    name: str
    pid: Whole
    processes: Whole

    def words(self, found: Found, tense: Tense) -> Wording:
        who = _several(self.name, self.pid, self.processes)
        return Wording(
            f"The memory of {who} reads as 0, so totals, caps and the guard cannot see it.",
            "Some sandboxes hide the memory of PID 1. Start the job from a shell there.",
        )
