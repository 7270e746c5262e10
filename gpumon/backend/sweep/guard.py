"""The guard's rules: what to do as the job nears its memory limit. Pure: the clock is passed in.

It acts on what the job will hold once the candidates in hand have reached a usual peak, since a
worker can only be recycled between candidates. Only the last resort acts on what is held now.
"""

import math
from collections import deque
from dataclasses import dataclass, field

from gpumon.backend.policy import GROW, KILL, RELIEVE
from gpumon.protocol.records import Footprint

WORTH_A_RESTART = 0.02
_WORTH_A_KILL = 0.05
_ORDINARY_TIMES = 1.5
_MAX_SQUEEZE_S = 300.0
_FIRST_PATIENCE_S = 10.0
_MAX_PATIENCE_S = 600.0
_REGRETTED_WITHIN_S = 60.0
_RECENT_TRIALS = 16


class _Recent:
    def __init__(self) -> None:
        self._peaks: deque[int] = deque(maxlen=_RECENT_TRIALS)
        self.bytes = 0

    def add(self, peak_bytes: int) -> None:
        """The second highest counts, so that one monster does not hold the pool down."""
        self._peaks.append(peak_bytes)
        self.bytes = sorted(self._peaks)[-2 if len(self._peaks) > 3 else -1]


class Peaks:
    """What a sweep's candidates usually take at their height."""

    def __init__(self) -> None:
        self.usual, self.first = _Recent(), _Recent()

    def add(self, footprint: Footprint) -> None:
        left_bytes = max(0, footprint.left_bytes or 0)
        peak_bytes = max(footprint.peak_bytes or 0, left_bytes)
        if footprint.first:  # what it left may be an import, which no later candidate pays for
            self.first.add(peak_bytes)
        if not footprint.first or peak_bytes - left_bytes > self.usual.bytes:
            self.usual.add(peak_bytes - left_bytes * footprint.first)


@dataclass(frozen=True)
class WorkerMemory:
    """One worker, with its children. ``share_bytes`` is its part of the total; the rest is RSS."""

    number: int
    share_bytes: int
    held_bytes: int
    rest_bytes: int | None = None
    """What it held when it last had no task. None while it starts."""
    warm_bytes: int | None = None
    """The same after its first task, which a successor would soon be back at."""
    busy: bool = False
    leaving: bool = False
    dying: bool = False


@dataclass(frozen=True)
class Situation:
    now_s: float
    total_bytes: int
    ceiling_bytes: int
    workers: list[WorkerMemory]
    wanted: int
    fresh_bytes: int = 0
    peak_bytes: int = 0
    """What a candidate usually takes at its height."""
    first_peak_bytes: int = 0
    """The same for a worker's first, which also loads what the others find ready."""
    reclaimable_bytes: int = 0
    """Pages of files that the candidates have read, which the kernel can simply drop."""
    is_squeezed: bool = False
    """Other programs hold part of what the job could otherwise have."""
    reserved_bytes: int = 0
    """For an inspection that is under way. No task is handed out that would need it."""

    def peak_of(self, worker: WorkerMemory) -> int:
        return self.peak_bytes if worker.warm_bytes else max(self.peak_bytes, self.first_peak_bytes)


@dataclass
class Orders:
    recycle: list[int] = field(default_factory=list)
    dismiss: list[int] = field(default_factory=list)
    """Idle or starting workers to end at once."""
    kill: int | None = None
    is_to_blame: bool = False
    """Whether its candidate, and no other worker or program, is what does not fit."""
    is_overfull: bool = False
    """The candidates in hand will not fit, and no relief is on its way."""
    may_start: bool = True
    tasks: float = math.inf
    """How many more tasks may be handed out now."""
    is_waiting: bool = False
    """None may, until other programs give memory back."""


class Guard:
    def __init__(self) -> None:
        self.allowed: int | None = None
        """How many workers there is room for, if that is fewer than are wanted."""
        self._changed_s = -math.inf
        self._grew_s = -math.inf
        self._patience_s = _FIRST_PATIENCE_S
        self._squeezed_s: float | None = None

    def decide(self, now: Situation) -> Orders:
        orders, ceiling = Orders(), now.ceiling_bytes
        if self.allowed is not None and self.allowed >= now.wanted:
            self.allowed = None
        size = self.allowed or now.wanted
        expected = now.total_bytes + sum(_change_bytes(each, size, now) for each in now.workers)
        if now.total_bytes - now.reclaimable_bytes > KILL * ceiling:
            self._last_resort(now, orders)
        elif expected >= RELIEVE * ceiling:
            self._relieve(now, size, expected, orders)
        elif self.allowed is not None:
            self._grow(now, size, expected)
        busy = [each for each in now.workers if each.busy]
        rising = sum(_rise_bytes(each, now) for each in now.workers if each.busy or _starts(each))
        room = KILL * ceiling - now.total_bytes - rising
        relief = orders.recycle or orders.dismiss or any(each.dying for each in now.workers)
        orders.is_overfull = room < 0 and not relief
        orders.may_start = not now.workers or room > now.fresh_bytes
        idle = (each for each in now.workers if not each.busy and not each.leaving)
        peak_bytes = max(map(now.peak_of, idle), default=now.peak_bytes)
        if not now.is_squeezed or room >= peak_bytes:
            self._squeezed_s = None
        elif not busy:
            self._squeezed_s = now.now_s if self._squeezed_s is None else self._squeezed_s
            orders.is_waiting = bool(peak_bytes) and self._has_patience(now)
        if peak_bytes:  # in the end one candidate may always run, or the run would never end
            least = 0 if busy or relief or orders.is_waiting else 1
            orders.tasks = max((room - now.reserved_bytes) // peak_bytes, least)
        return orders

    def _has_patience(self, now: Situation) -> bool:
        return self._squeezed_s is None or now.now_s - self._squeezed_s < _MAX_SQUEEZE_S

    def _relieve(self, now: Situation, size: int, expected: float, orders: Orders) -> None:
        ceiling = now.ceiling_bytes
        staying = [each for each in now.workers if not each.leaving and each.number <= size]
        after = {each.number: each.share_bytes + _rise_bytes(each, now) for each in staying}
        for each in sorted(staying, key=_swelling_bytes, reverse=True):
            if expected >= RELIEVE * ceiling and _swelling_bytes(each) >= WORTH_A_RESTART * ceiling:
                orders.recycle.append(each.number)
                expected -= _swelling_bytes(each)
                after[each.number] -= _swelling_bytes(each)
        fewer = size
        while expected >= RELIEVE * ceiling and fewer > 1:
            expected -= after.get(fewer, 0)
            fewer -= 1
        if fewer < size:
            self._shrink(now.now_s, fewer)
        elif expected >= KILL * ceiling and not orders.recycle:  # one worker, and no room for more
            least_bytes = now.fresh_bytes + WORTH_A_RESTART * ceiling
            used = (each for each in staying if each.warm_bytes)
            orders.recycle = [each.number for each in used if (each.rest_bytes or 0) >= least_bytes]

    def _last_resort(self, now: Situation, orders: Orders) -> None:
        left = now.total_bytes - now.reclaimable_bytes
        left -= sum(each.share_bytes for each in now.workers if each.dying)
        alive = [each for each in now.workers if not each.dying]
        if left < KILL * now.ceiling_bytes:  # enough is on its way back
            return
        for each in sorted(alive, key=lambda each: each.held_bytes, reverse=True):
            if not each.busy and left >= RELIEVE * now.ceiling_bytes and len(alive) > 1:
                orders.dismiss.append(each.number)
                alive.remove(each)
                left -= each.share_bytes
        victim = max(alive, key=lambda each: each.held_bytes, default=None)
        if victim and left >= KILL * now.ceiling_bytes:
            is_alone, taken_bytes = len(alive) == 1, victim.held_bytes - (victim.rest_bytes or 0)
            is_ordinary = taken_bytes <= _ORDINARY_TIMES * now.peak_of(victim)
            is_excused = now.is_squeezed and is_ordinary and self._has_patience(now)
            orders.is_to_blame = is_alone and not is_excused
            grown = victim.held_bytes - now.fresh_bytes >= _WORTH_A_KILL * now.ceiling_bytes
            if not victim.busy:
                orders.recycle = [victim.number] if grown and victim.warm_bytes else []
            elif grown or not is_alone:
                orders.kill = victim.number
                alive.remove(victim)
        if (orders.dismiss or orders.kill) and max(1, len(alive)) < (self.allowed or now.wanted):
            self._shrink(now.now_s, max(1, len(alive)))

    def _shrink(self, now_s: float, size: int) -> None:
        if now_s - self._grew_s < _REGRETTED_WITHIN_S:
            self._patience_s = min(2 * self._patience_s, _MAX_PATIENCE_S)
            self._grew_s = -math.inf
        self.allowed, self._changed_s = size, now_s

    def _grow(self, now: Situation, size: int, expected: float) -> None:
        if now.now_s - self._changed_s < self._patience_s or len(now.workers) != size:
            return
        warm = max((each.warm_bytes or 0 for each in now.workers), default=0)
        each_bytes = max(1, warm + now.peak_bytes, now.fresh_bytes + now.first_peak_bytes)
        more = min(size, int((GROW * now.ceiling_bytes - expected) // each_bytes))
        if more > 0:
            self.allowed = size + more if size + more < now.wanted else None
            self._changed_s = self._grew_s = now.now_s


def _starts(worker: WorkerMemory) -> bool:
    return worker.rest_bytes is None and not worker.leaving


def _swelling_bytes(worker: WorkerMemory) -> int:
    return worker.rest_bytes - worker.warm_bytes if worker.rest_bytes and worker.warm_bytes else 0


def _rise_bytes(worker: WorkerMemory, now: Situation) -> int:
    """How much more it will hold when it has started, or at its candidate's peak."""
    if worker.rest_bytes is None:
        return max(0, now.fresh_bytes - worker.held_bytes)
    return max(
        0, worker.rest_bytes + now.peak_of(worker) - max(worker.held_bytes, worker.rest_bytes)
    )


def _change_bytes(worker: WorkerMemory, size: int, now: Situation) -> int:
    """What its future adds to the total, or takes from it."""
    if worker.number > size or worker.dying:
        return -worker.share_bytes
    if worker.leaving:
        return (worker.warm_bytes or now.fresh_bytes) + now.peak_bytes - worker.held_bytes
    return _rise_bytes(worker, now)
