"""Watches the job's total against its limit, and carries out the guard's orders on the pool."""

import math
import time

from gpumon.backend import policy
from gpumon.backend.policy import Ending
from gpumon.backend.sweep.guard import Guard, Orders, Situation, WorkerMemory
from gpumon.backend.sweep.pool import Pool
from gpumon.backend.sweep.worker import Worker
from gpumon.findings.words.host import AtLimit
from gpumon.protocol.events import Event, Found, Inspected, InspectionStarted
from gpumon.protocol.metrics import SHM
from gpumon.sensors import descriptors
from gpumon.sensors.processes import read_file_bytes
from gpumon.units import MIB, format_size

_MIN_POLL_S = 0.01
_INSPECTION_BYTES = 32 * MIB
"""About what the tracer adds to a worker, and what the process that reads its trace takes."""


class MemorySupervisor:
    def __init__(self, pool: Pool) -> None:
        self._recorder, self._monitor, self._pool = pool.recorder, pool.monitor, pool
        self._guard = Guard()
        self._is_near = False
        self._reachable_bytes = 0
        """The ceiling, but for --max-total."""
        self._reachable_at_first: dict[Worker, int] = {}
        self.next_poll_s = 0.0
        """How long the job needs, at the least, to fill what is left."""
        self._files_at_first: dict[Worker, int] = {}
        self._fills_shm: int | None = None
        """The PID of the process that does."""
        self._reserved_bytes = 0
        pool.recorder.listeners.append(self._note)

    def poll(self) -> None:
        """Call before any task is handed out."""
        monitor, pool = self._monitor, self._pool
        monitor.read_total(if_older_s=0 if self._is_near else self.next_poll_s)
        room, limits, reachable_bytes = monitor.room, pool.limits, monitor.reachable_bytes
        if reachable_bytes is None:
            return
        if any(worker.killed_at_s for worker in pool.workers):  # its RSS goes before its pages do
            reachable_bytes = max(reachable_bytes, self._reachable_bytes)
        self._reachable_bytes = reachable_bytes
        unseen = self._unseen(room.by_cgroup)
        unseen_bytes = sum(unseen.values())
        total_bytes = monitor.total_bytes + unseen_bytes
        ceiling_bytes = min(reachable_bytes + unseen_bytes, limits.max_total_bytes or 1 << 62)
        at_limit: AtLimit = "guard" if limits.guard else "no_guard"
        monitor.check_pressure(reachable_bytes, limits.max_total_bytes, at_limit)
        pool.room_bytes = int(policy.GROW * ceiling_bytes) - total_bytes
        peaks = pool.results.peaks
        fresh_bytes, usual, first = pool.fresh.rss_bytes or 0, peaks.usual, peaks.first
        to_come = pool.wanted * max(usual.bytes, first.bytes) + pool.vacancies * fresh_bytes
        self._is_near = limits.guard and total_bytes + to_come >= policy.WATCH * ceiling_bytes
        self.next_poll_s = policy.next_poll_s(
            policy.KILL * ceiling_bytes - total_bytes, _MIN_POLL_S
        )
        if not limits.guard:
            self._guard, self.next_poll_s = Guard(), 1.0
        else:
            self._relieve()
        if not self._is_near and not self._guard.allowed:
            pool.orders = Orders()
            self._resize(total_bytes, ceiling_bytes)
            return
        ranked = sorted(pool.active.values(), key=lambda each: each.number or 0)
        ranks = {worker: rank for rank, worker in enumerate(ranked, 1)}
        active = (each for each in pool.workers if each.number or each.ending)
        is_full = total_bytes >= policy.KILL * ceiling_bytes
        now = Situation(
            now_s=time.monotonic(),
            total_bytes=total_bytes,
            ceiling_bytes=ceiling_bytes,
            workers=[self._memory_of(w, ranks.get(w, 0), unseen.get(w, 0)) for w in active],
            wanted=pool.wanted,
            fresh_bytes=fresh_bytes,
            peak_bytes=usual.bytes,
            first_peak_bytes=first.bytes,
            reclaimable_bytes=self._reclaimable_bytes() if is_full else 0,
            is_squeezed=monitor.is_squeezed(reachable_bytes, limits.max_total_bytes),
            reserved_bytes=self._reserved_bytes,
        )
        self._carry_out(self._guard.decide(now), now, dict(enumerate(ranked, 1)))

    def _note(self, event: Event) -> None:
        if isinstance(event, InspectionStarted | Inspected):
            self._reserved_bytes = _INSPECTION_BYTES * isinstance(event, InspectionStarted)
        elif isinstance(event, Found) and (forecast := event.forecast) and forecast.metric == SHM:
            is_near = event.active and forecast.level_bytes >= policy.WARN * forecast.limit_bytes
            self._fills_shm = event.pid if is_near else None

    def _relieve(self) -> None:
        """Or a worker's next candidates would fail through no fault of their own."""
        pool, firsts = self._pool, self._files_at_first
        self._files_at_first = firsts = {w: firsts[w] for w in pool.workers if w in firsts}
        for worker in [each for each in pool.active.values() if each.tasks and not each.job]:
            count = descriptors.count(worker.pid)
            has_grown = count > firsts.setdefault(worker, count)
            if has_grown and count >= policy.WARN * (descriptors.limit(worker.pid) or math.inf):
                pool.retire(worker, Ending("planned", "it neared its limit of open files"))
            elif (
                worker.pid == self._fills_shm and self._monitor.holdings.shared.unnamed[worker.pid]
            ):
                pool.retire(worker, Ending("planned", "/dev/shm was nearly full"))

    def _unseen(self, by_cgroup: bool) -> dict[Worker, int]:
        """What no RSS shows, but a restart frees: each worker's memfds and deleted shared files.

        Whatever else a cgroup has lost since a worker's first task is put down to that worker. If
        its restart brings nothing back, the count starts anew.
        """
        holdings, tree, workers = self._monitor.holdings, self._monitor.tree, self._pool.workers
        unseen = {w: holdings.unseen_bytes(tree.branch(w.pid), with_named=False) for w in workers}
        self._reachable_at_first = firsts = {
            worker: self._reachable_at_first.get(worker, self._reachable_bytes)
            for worker in workers
            if worker.warm_bytes and by_cgroup
        }
        if suspect := max(firsts, key=firsts.__getitem__, default=None):
            lost_bytes = firsts[suspect] - self._reachable_bytes
            unseen[suspect] += max(0, lost_bytes - sum(unseen.values()))
        return unseen

    def _reclaimable_bytes(self) -> int:
        busy = (worker for worker in self._pool.workers if worker.job)
        return sum(max(0, read_file_bytes(each.pid) - each.fresh_file_bytes) for each in busy)

    def _memory_of(self, worker: Worker, rank: int, unseen_bytes: int) -> WorkerMemory:
        branch = self._monitor.tree.branch(worker.pid)
        return WorkerMemory(
            number=rank,
            share_bytes=sum(map(self._monitor.total.own_bytes, branch)) + unseen_bytes,
            held_bytes=worker.held_bytes + unseen_bytes,
            rest_bytes=worker.rest_bytes and worker.rest_bytes + unseen_bytes,
            warm_bytes=worker.warm_bytes,
            busy=worker.job is not None and not worker.ending,
            leaving=bool(worker.retire or worker.ending),
            dying=worker.ending is not None,
        )

    def _carry_out(self, orders: Orders, now: Situation, workers: dict[int, Worker]) -> None:
        pool = self._pool
        if orders.is_waiting and not pool.orders.is_waiting:
            message = "Other programs leave no room for a candidate. Waiting up to 5 min for some."
            self._recorder.notice("waiting", message, "waiting for memory")
        pool.orders = orders
        why = f"the job neared its limit of {format_size(now.ceiling_bytes)}"
        cap = "max_total" if now.ceiling_bytes == pool.limits.max_total_bytes else None
        if now.total_bytes >= policy.WARN * now.ceiling_bytes or self._guard.allowed:
            pool.drop_spares()
        self._resize(now.total_bytes, now.ceiling_bytes)
        if orders.kill is not None:
            cause = Ending("memory" if orders.is_to_blame else "guard", why, cap)
            pool.retire(workers[orders.kill], cause, now=True)
        elif orders.is_overfull:  # finalists are set up one after another, and it can end between
            comparing = (w for w in workers.values() if w.job and w.finalist is not None)
            if largest := max(comparing, key=lambda each: each.rest_bytes or 0, default=None):
                pool.retire(largest, Ending("cap", why, cap), now=True)
        for number in (*orders.dismiss, *orders.recycle):
            pool.retire(workers[number], Ending("planned", why, cap))

    def _resize(self, total_bytes: int, ceiling_bytes: int) -> None:
        pool, before = self._pool, self._pool.size
        if pool.allowed != self._guard.allowed:
            pool.allowed = self._guard.allowed
            pool.record_limits()
        if pool.size != before:
            kind, verb = ("shrink", "shrank") if pool.size < before else ("grow", "grew")
            reason = f"the pool {verb} to {pool.size}"
            held = f"{format_size(total_bytes)} of {format_size(ceiling_bytes)}"
            message = f"The guard {verb} the pool to {pool.size} of {pool.wanted}, at {held}."
            self._recorder.notice(kind, message, reason)
