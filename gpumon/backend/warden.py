"""Watches the job's total against its limit, and carries out the guard's orders on the pool."""

import time

from gpumon.analysis.present import TOTAL, ceiling_of
from gpumon.backend import guard
from gpumon.backend.board import Board
from gpumon.backend.guard import Guard, Orders, Seat, Situation
from gpumon.backend.pool_monitor import PoolMonitor
from gpumon.backend.policy import Ending, next_look_s
from gpumon.backend.pool import Pool
from gpumon.backend.pressure import Pressure
from gpumon.backend.recorder import Recorder
from gpumon.backend.worker import Worker
from gpumon.protocol import Found
from gpumon.units import format_size

_MIN_LOOK_S = 0.01
_ADVICE = {
    True: "The guard recycles workers and shrinks the pool as needed. Fewer workers would help.",
    False: "The guard is off. Restart or cap the workers, or use fewer.",
}


class Warden:
    def __init__(self, recorder: Recorder, monitor: PoolMonitor, board: Board, pool: Pool) -> None:
        self._recorder, self._monitor, self._pool = recorder, monitor, pool
        self._pressure = Pressure(board)
        self._guard = Guard()
        self._is_near = False
        self.next_look_s = 0.0
        """How long the job needs, at the least, to fill what is left."""

    def look(self) -> None:
        """Call before any task is handed out."""
        monitor, pool = self._monitor, self._pool
        if self._is_near or time.monotonic() - monitor.read_at_s >= self.next_look_s:
            monitor.read_total()
        room, total_bytes = monitor.room, monitor.total_bytes
        limits = (room.limit_bytes, pool.limits.max_total_bytes)
        ceiling_bytes = ceiling_of(total_bytes, room.available_bytes, *limits)
        if ceiling_bytes is None:
            return
        self._pressure.mind(monitor, pool.limits.max_total_bytes, _ADVICE[pool.limits.guard])
        pool.room_bytes = int(guard.GROW * ceiling_bytes) - total_bytes
        fresh_bytes, peak_bytes = pool.fresh.rss_bytes or 0, pool.usual_peak_bytes
        at_most = total_bytes + pool.wanted * peak_bytes + pool.vacancies * fresh_bytes
        self._is_near = pool.limits.guard and at_most >= guard.WATCH * ceiling_bytes
        self.next_look_s = next_look_s(guard.KILL * ceiling_bytes - total_bytes, _MIN_LOOK_S)
        if not pool.limits.guard:
            self._guard, self.next_look_s = Guard(), 1.0
        if self._is_near or self._guard.allowed:
            workers = {
                each.number: each for each in pool.workers if each.number and not each.ending
            }
            seats = [self._seat(each) for each in pool.workers if each.number or each.ending]
            now = Situation(
                time.monotonic(),
                total_bytes,
                ceiling_bytes,
                seats,
                pool.wanted,
                fresh_bytes,
                peak_bytes,
            )
            self._obey(self._guard.decide(now), workers, now)
        else:
            pool.orders = Orders()
            self._resize(total_bytes, ceiling_bytes)

    def _seat(self, worker: Worker) -> Seat:
        branch = self._monitor.tree.branch(worker.pid)
        return Seat(
            number=worker.number or 0,
            share_bytes=sum(map(self._monitor.total.own_bytes, branch)),
            held_bytes=self._monitor.held_bytes(branch),
            rest_bytes=worker.rest_bytes,
            warm_bytes=worker.warm_bytes,
            busy=worker.job is not None and not worker.ending,
            leaving=bool(worker.retire or worker.ending),
            dying=worker.ending is not None,
        )

    def _obey(self, orders: Orders, workers: dict[int, Worker], now: Situation) -> None:
        pool = self._pool
        pool.orders = orders
        why = f"the job neared its limit of {format_size(now.ceiling_bytes)}"
        if pool.spares and (
            now.total_bytes >= guard.WARN * now.ceiling_bytes or self._guard.allowed
        ):
            pool.drop_spares()
        self._resize(now.total_bytes, now.ceiling_bytes)
        if orders.kill is not None:
            cause = Ending("memory" if orders.victim_is_alone else "guard", why)
            pool.retire(workers[orders.kill], cause, now=True)
        elif orders.is_overfull:  # finalists are set up one after another, and it can end between
            comparing = [
                each for each in workers.values() if each.job and each.finalist is not None
            ]
            if comparing:
                largest = max(comparing, key=lambda each: each.rest_bytes or 0)
                pool.retire(largest, Ending("cap", why), now=True)
        for number in (*orders.dismiss, *orders.recycle):
            pool.retire(workers[number], Ending("planned", why))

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
