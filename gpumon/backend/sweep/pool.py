"""The pool: after every change, it brings its workers back in line with the limits."""

import math
import os
import time
from collections.abc import Callable

import msgspec

from gpumon.backend import policy
from gpumon.backend.guard import Orders
from gpumon.backend.messages import (
    ANSWER_TO,
    Allocators,
    Answer,
    Compared,
    FromWorker,
    Granted,
    Measured,
    NoContext,
    Ready,
    Refused,
    Resting,
    Running,
    Scouted,
    Want,
    has_failed,
)
from gpumon.backend.policy import Ending, Usage
from gpumon.backend.recorder import Freed, Recorder
from gpumon.backend.sampling.gpu_watch import GpuWatch
from gpumon.backend.sweep.caps import Caps
from gpumon.backend.sweep.card import Card
from gpumon.backend.sweep.cards import Cards
from gpumon.backend.sweep.device_queue import DeviceQueue
from gpumon.backend.sweep.gpu_guard import GpuGuard
from gpumon.backend.sweep.peaks import Peaks
from gpumon.backend.sweep.plan import Plan
from gpumon.backend.sweep.pool_monitor import PoolMonitor
from gpumon.backend.sweep.results import Sweep
from gpumon.backend.sweep.seating import Quotas, Seating, surplus
from gpumon.backend.sweep.spawner import Spawner
from gpumon.backend.sweep.worker import Worker
from gpumon.errors import GpumonError, InputError
from gpumon.protocol.events import LimitsChanged, WorkerChanged
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import Phase
from gpumon.sensors.processes import read_file_bytes

_STARTS_AT_ONCE = 4
_LIKELY_FRESH_BYTES = 1 << 30
_START_TRIES = 3
_START_TRIES_ONCE_PROVEN = 8
_START_BACKOFF_S = 0.1
_BUSY_LOOK_S = 0.05
_KILL_PATIENCE_S = 15.0
_TEARDOWN_PATIENCE_S = 20.0
_READING_PATIENCE_S = 0.5
_FIRST_READING_PATIENCE_S = 5.0
_QUIET = Ending("quiet", "no longer needed")
_SURPLUS = Ending("planned", "the pool was made smaller")
_POISONED = Ending("planned", "its GPU context was poisoned")
_SPOILED = Ending("planned", "a graph capture failed")


class Pool:
    def __init__(
        self,
        recorder: Recorder,
        monitor: PoolMonitor,
        gpus: GpuWatch,
        cards: Cards,
        gpu_guard: GpuGuard,
        spawner: Spawner,
        plan: Plan,
        sweep: Sweep,
        limits: Limits,
        on_change: Callable[[], None],
    ) -> None:
        self._recorder, self._monitor, self._spawner = recorder, monitor, spawner
        self._plan, self._sweep, self._on_change = plan, sweep, on_change
        self._gpus, self._caps, self._device_queue = gpus, Caps(monitor, gpus), DeviceQueue()
        self._cards, self._gpu_guard, self._seating = cards, gpu_guard, Seating(cards, plan)
        self.limits = limits
        self.workers: list[Worker] = []
        self.fresh = Usage()
        """What a worker takes once it has loaded the spec."""
        self.allowed: int | None = None
        self.orders = Orders()
        self.room_bytes = 0
        """These three are the guard's."""
        self._has_output = False
        self._spares_wanted = 1
        self._recorded = (0, 0)
        self._closed = False
        self._has_lost_workers = False
        self._failed_starts = 0
        self._start_problem = ""
        self._next_start_s = 0.0

    @property
    def size(self) -> int:
        return sum(self._quotas().values())

    @property
    def wanted(self) -> int:
        return self.limits.workers or self._seating.default_count()

    @property
    def seated(self) -> dict[int, Worker]:
        return {each.number: each for each in self.workers if each.number and not each.ending}

    @property
    def spares(self) -> list[Worker]:
        return [worker for worker in self.workers if not worker.number and not worker.ending]

    @property
    def vacancies(self) -> int:
        return max(0, self.wanted - sum(worker.ready for worker in self.seated.values()))

    @property
    def peaks(self) -> Peaks:
        return self._sweep.peaks

    def next_look_s(self) -> float:
        """How long the pool can be left alone, if no worker says anything."""
        limits = self.limits
        unsettled = len(self.seated) < self.size or any(each.ending for each in self.workers)
        if (
            unsettled
            or self._has_output
            or self._device_queue.needs_time
            or self._gpu_guard.near_full()
        ):
            return _BUSY_LOOK_S
        # A worker starts a candidate under its cap, and is killed at half as much again.
        cap_s = policy.next_look_s((limits.max_rss_bytes or math.inf) / 8, _BUSY_LOOK_S)
        return min(cap_s, max(_BUSY_LOOK_S, (limits.timeout_s or math.inf) / 20))

    def limits_problem(self, limits: Limits) -> str | None:
        own = (each for each in self._monitor.tree.members.values() if each.branch == 0)
        return policy.limits_problem(limits, self.fresh, self._monitor.held_bytes(list(own)))

    def reconcile(self, working: bool) -> None:
        """Retire, replace and, if ``working``, hand out tasks."""
        self._cards.choose()
        self._gpu_guard.is_on = self.limits.guard
        if (self.wanted, self.size) != self._recorded:  # both follow the devices, once known
            self.record_limits()
        self._retire_idle()
        self._fill_seats()
        for worker in self._gpu_guard.let_in(self.workers):
            self._device_queue.ask(worker, exclusive=False)
        if working:
            for worker in self.seated.values():
                if worker.ready and worker.job is None and self.orders.tasks >= 1:
                    self._sweep.assign(worker)
                    self.orders.tasks -= worker.job is not None
            if self._make_room_for_retry():
                self.reconcile(working)
        self._device_queue.grant()
        self._keep_spares()

    def record_limits(self) -> None:
        wanted, size = self._recorded = self.wanted, self.size
        limits = msgspec.structs.replace(self.limits, workers=wanted)
        allowed = size if size < wanted else None
        self._recorder.record(LimitsChanged(self._recorder.now(), limits, allowed))

    def restart(self, workers: list[Worker], now: bool) -> None:
        self._failed_starts = 0
        for worker in workers:
            self.retire(worker, policy.ON_REQUEST, now)

    def drop_spares(self) -> None:
        for spare in self.spares:
            self._end(spare, _QUIET)

    def close(self) -> None:
        self._closed = True
        for worker in self.workers:
            worker.ending = worker.ending or _QUIET
            worker.kill()

    def watch(self) -> None:
        """Enforce the timeout and the cap on busy workers, and collect their output."""
        self._has_output = False
        for card in self._gpu_guard.near_full():
            self._gpus.refresh(card.gpu)
        for worker in list(self.workers):
            self._sweep.record_output(worker)
            worker.note_held(self._monitor.held_bytes(self._monitor.tree.branch(worker.pid)))
            if worker.killed_at_s is not None:
                if time.monotonic() - worker.killed_at_s > _KILL_PATIENCE_S:
                    self._bury(worker)  # stuck in a driver; the run must go on without it
            elif worker.ending:
                if time.monotonic() - worker.ending_since_s > _TEARDOWN_PATIENCE_S:
                    worker.kill()
            elif ending := (
                self._caps.reason_to_kill(worker, self.limits)
                or self._gpu_guard.reason_to_kill(worker)
            ):
                self._end(worker, ending)

    def reap(self) -> None:
        for worker in list(self.workers):
            if worker.exit_code is not None:
                self._bury(worker)

    def _quotas(self) -> Quotas:
        return self._seating.quotas(self.wanted, self.allowed)

    def _retire_idle(self) -> None:
        seated, limits = self.seated, self.limits
        unwanted = surplus(seated, self._quotas())
        for worker in seated.values():
            if worker.job is None:
                if worker in unwanted:
                    worker.retire = _SURPLUS if worker.tenant or not worker.card else _QUIET
                if ending := (
                    worker.retire
                    or policy.reason_to_retire(
                        limits, worker.tasks, self._caps.usage(worker, limits)
                    )
                    or self._gpu_guard.reason_to_retire(worker)
                ):
                    self._end(worker, ending)

    def retire(self, worker: Worker, ending: Ending, now: bool = False) -> None:
        if now or worker.job is None:
            self._end(worker, ending)
        elif worker.retire is None:
            worker.retire = ending
            self._announce(worker, "retiring")

    def _make_room_for_retry(self) -> bool:
        for job in self._sweep.schedule.need_fresh_workers:
            able = [each for each in self.seated.values() if self._gpu_guard.may_take(each, job)]
            idle = next((worker for worker in able if worker.job is None), None)
            if idle and all(worker.tasks for worker in able):
                self._end(idle, Ending("planned", "a retry needs a fresh worker"))
                return True
        return False

    def _end(self, worker: Worker, ending: Ending) -> None:
        worker.ending, worker.ending_since_s = ending, time.monotonic()
        staying = sum(each.card is worker.card for each in self.seated.values())
        worker.is_replaced = staying < self._quotas().get(worker.card, 0)
        if ending.cause != "quiet":
            self._monitor.sample_host()  # so that the plot shows the height that it fell from
            held_bytes = self._monitor.held_bytes(self._monitor.tree.branch(worker.pid))
            worker.note_held(held_bytes)
            gpu = self._cards.label(worker.card) if worker.card else "the GPU"
            worker.freed = Freed(held_bytes, self._caps.gpu_bytes(worker), gpu)
        if worker.gpu and worker.ready and worker.job is None:
            self._device_queue.ask(worker, exclusive=False)
        else:
            worker.kill(with_stack=ending.cause in ("timeout", "memory"))

    def _fill_seats(self) -> None:
        seated = self.seated
        # A few at a time: each start holds the loop up, and the guard must see what they take.
        starting = sum(not (worker.ready or worker.is_loaded) for worker in seated.values())
        starts = min(_STARTS_AT_ONCE, max(_STARTS_AT_ONCE, len(os.sched_getaffinity(0))) - starting)
        for number, card in self._seating.vacancies(seated, self._quotas()):
            if spare := next((each for each in self.spares if each.card is card), None):
                spare.number = number
                if not (spare.ready or spare.is_loaded):  # workers last less than one takes to load
                    self._spares_wanted = 2
                self._announce(spare, "ready" if spare.ready else "starting")
            elif self.orders.may_start and starts > 0:
                starts -= 1
                self._start(number, card)
        if self._has_given_up() and not self.workers:
            raise GpumonError(f"Workers cannot start: {self._start_problem}")

    def _keep_spares(self) -> None:
        """Have a loaded worker waiting for each device, wherever a recycle is to be expected.

        A spare also tries out a GPU that has refused workers, so that no seat waits on it.
        """
        limits, spares = self.limits, self.spares
        fresh_bytes = self.fresh.rss_bytes or _LIKELY_FRESH_BYTES
        capped = limits.max_rss_bytes or limits.max_gpu_memory or self._has_lost_workers
        expected = (limits.max_tasks or (capped and self.fresh.rss_bytes)) and self.allowed is None
        wanted = {card: self._spares_wanted for card, n in self._quotas().items() if n and expected}
        for spare in spares:
            if spare.card not in (*wanted, *self._cards.due_for_a_try()):
                self._end(spare, _QUIET)
        if not self._sweep.schedule.has_candidates:
            wanted = {}
        for card, count in (wanted | dict.fromkeys(self._cards.due_for_a_try(), 1)).items():
            has_room = policy.room_for_spare(self.room_bytes, fresh_bytes) or not self.workers
            if sum(spare.card is card for spare in spares) < count and has_room:
                self.room_bytes -= fresh_bytes
                self._start(None, card)

    def _has_given_up(self) -> bool:
        tries = _START_TRIES_ONCE_PROVEN if self.fresh.rss_bytes else _START_TRIES
        return self._failed_starts >= tries

    def _start(self, number: int | None, card: Card | None) -> None:
        if self._has_given_up() or time.monotonic() < self._next_start_s:
            return
        try:
            spawned = self._spawner.spawn(card.gpu.environment if card else {})
        except OSError as error:
            self._count_failed_start(error.strerror or str(error))
            return
        assert spawned.process.pid
        source = self._monitor.add_worker(spawned.process.pid, "worker" if number else "spare")
        worker = Worker(spawned, source, number, card, self._on_message, self._on_output)
        worker.link.send(self._plan.load(pinned=card is not None))
        self.workers.append(worker)
        self._announce(worker, "starting")

    def _count_failed_start(self, problem: str) -> None:
        self._failed_starts += 1
        self._start_problem = problem
        self._next_start_s = time.monotonic() + _START_BACKOFF_S * self._failed_starts
        self._recorder.notice("start_failed", f"A worker could not start: {problem}")

    def _announce(self, worker: Worker, phase: Phase) -> None:
        gpu = self._gpus.uuid_of(worker.gpu)
        now_s = self._recorder.now()
        self._recorder.record(WorkerChanged(now_s, worker.source, phase, worker.number, gpu))

    def _on_output(self, _: bytes) -> None:
        if not self._has_output:
            self._has_output = True
            self._on_change()

    def _on_message(self, worker: Worker, message: FromWorker | None) -> None:
        job = worker.job
        if self._closed and has_failed(message):  # Slurm's SIGTERM reaches its compiler too
            return
        if isinstance(message, Allocators):
            worker.allocators = message.devices
            return
        if job and type(message) is ANSWER_TO[type(job.task)]:
            assert isinstance(message, Answer)
            self._on_answer(worker, message)
        elif worker.ending:
            return
        elif isinstance(message, Want):
            self._on_want(worker, message)
        elif isinstance(message, Resting) and worker.tenant:
            self._on_rest(worker, message)
        elif isinstance(message, Running):
            self._on_running(worker, message)
        elif isinstance(message, Scouted) and not worker.card:
            self._plan.scouted = message
            for scout in self.workers:
                if scout.card is None and not scout.ending:
                    self._end(scout, _QUIET)
        elif isinstance(message, Ready) and not worker.ready:
            self._on_ready(worker, message)
        elif isinstance(message, NoContext) and worker.card:
            self._cards.note_refused(worker.card, worker.pid, message.message, message.lacks_memory)
            self._end(worker, _QUIET)
        elif isinstance(message, Refused):
            if message.bad_input and (worker.ready or self._plan.first is None):
                raise InputError(message.message)
            self._end(worker, Ending("refused", message.message))
        else:
            self._end(worker, Ending("refused", "wrote something else to its pipe"))
        self._on_change()

    def _on_want(self, worker: Worker, want: Want) -> None:
        if want.access == "none":
            self._device_queue.leave(worker)
        elif want.access == "context":
            worker.is_loaded = True
            worker.stop_clock()
            if not worker.number:
                self._announce(worker, "ready")
        else:
            self._device_queue.ask(worker, exclusive=want.access == "exclusive")
            worker.timed_s = self._recorder.now()

    def _on_rest(self, worker: Worker, rest: Resting) -> None:
        """The driver is read while it holds still, so that its caps act on a true figure."""

        def go_on() -> None:
            if worker in self.workers and not worker.ending:
                self._gpu_guard.note_driver(worker, self._caps.driver_bytes(worker))
                worker.start_clock()
                worker.link.send(Granted())

        assert worker.gpu
        self._gpu_guard.note_rest(worker, rest, self.workers)
        self._device_queue.leave(worker)
        worker.stop_clock()
        patience_s = _READING_PATIENCE_S if self._plan.first else _FIRST_READING_PATIENCE_S
        self._gpus.after_reading(worker.gpu, go_on, patience_s)

    def _on_running(self, worker: Worker, running: Running) -> None:
        worker.turn_to(running.finalist)
        self._sweep.note_turns(worker, running)
        self._note_rest(worker)
        ending = policy.over_cap(self.limits, self._caps.usage(worker, self.limits))
        if running.finalist is not None:
            ending = ending or self._gpu_guard.reason_to_retire(worker)
        if ending:
            self._end(worker, ending)

    def _note_rest(self, worker: Worker) -> None:
        worker.rest_bytes = self._monitor.held_bytes(self._monitor.read_branch(worker.pid))

    def _on_ready(self, worker: Worker, ready: Ready) -> None:
        self._device_queue.leave(worker)
        try:
            self._plan.admit(ready)
        except InputError:
            raise
        except GpumonError as error:
            self._end(worker, Ending("refused", str(error)))
            return
        if worker.card:
            self._cards.note_opened(worker.card)
        worker.ready = True
        self._failed_starts = 0
        self._announce(worker, "ready")
        self._note_rest(worker)
        worker.fresh_file_bytes = read_file_bytes(worker.pid)
        if self.fresh.rss_bytes is None:
            size_bytes = worker.gpu.total_bytes if worker.gpu else None
            self.fresh = Usage(worker.rest_bytes or None, self._caps.gpu_bytes(worker), size_bytes)
            if problem := self.limits_problem(self.limits):
                raise InputError(problem)

    def _on_answer(self, worker: Worker, answer: Answer) -> None:
        job, worker.job = worker.job, None
        assert job
        self._device_queue.leave(worker)
        self._sweep.answered(worker, job, answer)
        if worker.tenant:
            worker.tenant.sharers = None
        if isinstance(answer, Measured | Compared):
            worker.tasks += 1
            self._note_rest(worker)
            worker.warm_bytes = worker.warm_bytes or worker.rest_bytes
            if answer.poisoned or answer.spoiled:
                worker.retire = _POISONED if answer.poisoned else _SPOILED
                self._has_lost_workers = True

    def _bury(self, worker: Worker) -> None:
        worker.read_last_words()
        self.workers.remove(worker)
        self._device_queue.leave(worker)
        self._sweep.record_output(worker)
        ending = worker.ending or policy.unplanned_ending(
            worker.exit_code or 0, worker.oom_killer_struck
        )
        self._has_lost_workers |= worker.ready and ending.cause not in ("planned", "quiet")
        self._announce(worker, "gone")
        if worker.ending is None:
            left = [
                each for each in self._monitor.read_branch(worker.pid) if each.pid != worker.pid
            ]
            self._monitor.orphans.note_end(left, "ended", worker.number)
        self._monitor.remove_worker(worker.pid)
        self._spawner.forget(worker.pid)
        if worker.card and worker.is_opening and ending.cause in ("crash", "timeout"):
            self._cards.note_refused(worker.card, worker.pid, worker.last_words(ending), False)
        elif not worker.ready and not ending.is_orderly:
            place = worker.place_in(self._plan.spec)
            self._count_failed_start(": ".join(filter(None, (place, worker.last_words(ending)))))
        elif ending.cause != "quiet":
            self._record_end(worker, ending)
        if worker.job:
            self._sweep.lost(worker, worker.job, ending)
        if worker.card and worker.card.tenants.pop(worker.pid, None) and worker.ready:
            worker.card.vacated_s = self._recorder.now()
        worker.close()

    def _record_end(self, worker: Worker, ending: Ending) -> None:
        if not ending.is_orderly:
            kind, verb = ("kill", "was killed") if worker.ending else ("crash", "died")
        elif self._closed or not worker.is_replaced:
            kind, verb = "retire", "retired"
        else:
            kind, verb = "restart", "restarted"
        message = f"{worker.label} {verb}: {ending.reason}."
        self._recorder.notice(
            kind, message, ending.reason, worker.number, worker.freed, ending.code
        )
        self._monitor.sample_host()
