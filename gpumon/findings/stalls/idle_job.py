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
from gpumon.findings.stalls.places import is_locked, leaves_work_to_threads, timed_wait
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


class IdleJob:
    def __init__(self, current: CurrentState, lookups: Lookups, progress: Progress) -> None:
        self._current, self._lookups, self._progress = current, lookups, progress
        self._pauses_s = [0.0, 0.0]
        """The two longest that it has come out of by itself."""
        self._silent_s = 0.0
        self._wakes: dict[str, int] = {}
        self._waits: dict[str, WaitKind] = {}
        """As last seen, since a process that polls shows none while it waits for a core."""

    def find(self) -> Found | None:
        progress, alive = self._progress, list(self._current.processes.alive.values())
        heard_s = max(progress.active_s, progress.heartbeat_s)
        before_s, self._silent_s = self._silent_s, progress.now_s - heard_s
        if self._silent_s < before_s and progress.excused_s < heard_s:
            self._pauses_s = heapq.nlargest(2, [*self._pauses_s, before_s])
        patience_s = max(PATIENCE_S, _STEP_TIMES * progress.usual_gap_s)
        idle_s, unworked_s = progress.now_s - progress.active_s, progress.now_s - progress.worked_s
        is_trickling = progress.has_steps and unworked_s >= max(LONG_PATIENCE_S, patience_s)
        if idle_s < PATIENCE_S / 2 and not is_trickling:
            self._wakes, self._waits = {}, {}
            return None
        wait, process = self._wait_of(alive)
        if wait == "terminal":
            self._silent_s = 0.0
            progress.excuse()
            return None
        if wait == "clients" and not progress.has_steps:
            patience_s = LONG_PATIENCE_S
        # One pause is no reason to be slow about a deadlock, but two are.
        patience_s = max(patience_s, _PAUSE_TIMES * self._pauses_s[wait == "blocked"])
        if idle_s < patience_s and not is_trickling:
            return None
        since_s = progress.worked_s if is_trickling else progress.active_s
        stacks = stacks_of([process, *alive], since_s, self._lookups)
        # A helper's timer ends no lock of the main process.
        suspects = (each for each in alive if wait == "blocked" or each.role == "main")
        if locked := next((each for each in suspects if is_locked(each.pid, stacks)), None):
            wait, process = "blocked", locked
        elif wait in ("blocked", "unknown"):
            for each in alive:
                kind = timed_wait(each.pid, stacks)
                if kind == "network" or (kind and each is process):
                    wait, process = kind, each
        has_pool = any(each.pool not in (None, "other", "fork") for each in alive)
        is_overdue = is_trickling or idle_s + self._sure_s(alive, stacks) >= LONG_PATIENCE_S
        has_heartbeat = self._silent_s < patience_s and idle_s >= patience_s
        if has_heartbeat and not (locked or is_trickling):  # it may be the job's work instead
            is_waiting = has_pool or not leaves_work_to_threads(process.pid, stacks)
            if not (wait == "blocked" and is_waiting and is_overdue and progress.is_under_way):
                return None
        facts = JobStall(
            pid=process.pid,
            command=command_of(process, self._lookups),
            waited_s=round(progress.now_s - since_s),
            is_busy=False,
            wait=wait,
            has_pool=has_pool,
            has_heartbeat=has_heartbeat,
        )
        if wait in ("stream", "clients"):
            is_alarm = progress.has_steps and wait == "clients"
        else:
            is_alarm = wait == "blocked" or (wait == "unknown" and progress.has_habit)
            is_alarm |= is_overdue and (progress.has_habit or progress.is_under_way)
        return stall("Job", facts, stacks, is_alarm)

    def _sure_s(self, alive: list[ProcessState], stacks: Stacks) -> float:
        """How much longer it is sure to stand still, if all of it waits for one thread's sleep."""
        pids = [each.pid or 0 for each in alive if self._waits.get(each.source) != "blocked"]
        is_alone = len(pids) == 1 and len(stacks.by_pid.get(pids[0], ())) == 1
        left_s = stacks.sleeps_s.get(pids[0], 0) if is_alone else 0
        return left_s if left_s >= LONG_PATIENCE_S else 0  # it was read once, a while ago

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
