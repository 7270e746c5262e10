"""A job in which nothing happens at all, or next to nothing."""

import heapq

from gpumon.findings.lookups import Lookups
from gpumon.findings.stalls.evidence import (
    LONG_PATIENCE_S,
    PATIENCE_S,
    command_of,
    stacks_of,
    stall,
)
from gpumon.findings.stalls.progress import Progress
from gpumon.findings.words.stalls import JobStall
from gpumon.protocol.events import Found
from gpumon.sensors.roles import FORK_SERVER
from gpumon.sensors.signs import WaitKind
from gpumon.sensors.stacks.listing import Stacks
from gpumon.state.current import CurrentState
from gpumon.state.processes import ProcessState

_STEP_TIMES = 3
_PAUSE_TIMES = 2
_MAY_END: tuple[WaitKind, ...] = ("terminal", "stream", "clients", "network", "timer", "unknown")
"""If several processes wait for these, the first stands for the job."""


def _in_a_socket(alive: list[ProcessState], stacks: Stacks) -> ProcessState | None:
    """A socket with a timeout waits in ``poll``, which /proc does not tell from a pipe's."""
    for process in alive:
        for frame in stacks.by_pid.get(process.pid or 0, [()])[0][:1]:
            if frame.file.endswith(("/socket.py", "/ssl.py")) and frame.function != "accept":
                return process
    return None


class IdleJob:
    def __init__(self, current: CurrentState, lookups: Lookups, progress: Progress) -> None:
        self._current, self._lookups, self._progress = current, lookups, progress
        self._pauses_s = [0.0, 0.0]
        """The two longest that it has come out of by itself."""
        self._idle_s = 0.0
        self._wakes: dict[str, int] = {}
        self._waits: dict[str, WaitKind] = {}
        """As last seen, since a process that polls shows none while it waits for a core."""

    def find(self) -> Found | None:
        progress, alive = self._progress, list(self._current.processes.alive.values())
        before_s, self._idle_s = self._idle_s, progress.now_s - progress.active_s
        if self._idle_s < before_s:
            if progress.excused_s < progress.active_s:
                self._pauses_s = heapq.nlargest(2, [*self._pauses_s, before_s])
            self._wakes, self._waits = {}, {}
        patience_s = max(PATIENCE_S, _STEP_TIMES * progress.usual_gap_s)
        # A logger's heartbeat goes on in a job that hangs.
        unworked_s = progress.now_s - progress.worked_s
        is_trickling = progress.has_steps and unworked_s >= max(LONG_PATIENCE_S, patience_s)
        if self._idle_s < PATIENCE_S / 2 and not is_trickling:
            return None
        wait, process = self._wait_of(alive)
        if wait == "terminal":
            self._idle_s = 0.0
            progress.excuse()
            return None
        if wait == "clients" and not progress.has_steps:
            patience_s = LONG_PATIENCE_S
        # One pause is no reason to be slow about a deadlock, but two are.
        pause_s = self._pauses_s[wait == "blocked"]
        if self._idle_s < max(patience_s, _PAUSE_TIMES * pause_s) and not is_trickling:
            return None
        since_s = progress.worked_s if is_trickling else progress.active_s
        stacks = stacks_of([process, *alive], since_s, self._lookups)
        if wait == "blocked" and (client := _in_a_socket(alive, stacks)):
            wait, process = "network", client
        facts = JobStall(
            pid=process.pid,
            command=command_of(process, self._lookups),
            waited_s=round(progress.now_s - since_s),
            is_busy=False,
            wait=wait,
            has_pool=any(each.pool not in (None, "other", "fork") for each in alive),
        )
        if wait in ("stream", "clients"):
            is_alarm = progress.has_steps and wait == "clients"
        else:
            is_overdue = progress.is_under_way and self._idle_s >= LONG_PATIENCE_S
            is_alarm = wait == "blocked" or progress.has_habit or is_overdue
        return stall("Job", facts, stacks, is_alarm)

    def _wait_of(self, alive: list[ProcessState]) -> tuple[WaitKind, ProcessState]:
        """What the job waits for, and the process that shows it."""
        owners = {each.owner for each in alive if each.role != "helper"}
        waiters: dict[WaitKind, ProcessState] = {}
        for process in alive:
            wait = self._lookups.wait_of(process.pid or 0, alive[0].pid or 0)
            has_woken = self._wakes.setdefault(process.source, wait.wakes) != wait.wakes
            is_watching = process.source in owners and has_woken  # as a launcher does its ranks
            is_serving = process.name == FORK_SERVER  # its poll has no end
            if wait.kind != "unknown":
                self._waits[process.source] = wait.kind
            kind = self._waits.get(process.source, "unknown")
            if not (kind == "timer" and (is_watching or is_serving)):
                waiters.setdefault(kind, process)
        for kind in _MAY_END:
            if kind in waiters:
                return kind, waiters[kind]
        # A shell comes before its Python, and a launcher before its ranks.
        last_main = max((n for n, each in enumerate(alive) if each.role == "main"), default=0)
        blocked = (each for each in alive[last_main:] if self._waits.get(each.source) == "blocked")
        return "blocked", next(blocked, alive[0])
