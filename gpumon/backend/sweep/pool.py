"""The pool: after every change, it brings its workers back in line with the limits."""

import functools
import math
import os
import time
from collections.abc import Callable

import msgspec

from gpumon.backend import control, policy
from gpumon.backend.context import RunContext
from gpumon.backend.policy import QUIET, Ending, Usage
from gpumon.backend.recorder import Freed
from gpumon.backend.sampling.gpu_watch import GpuWatch
from gpumon.backend.sweep import rules
from gpumon.backend.sweep.card import Card
from gpumon.backend.sweep.cards import Cards, Quotas, surplus
from gpumon.backend.sweep.excuses import Excuses
from gpumon.backend.sweep.gpu_guard import GpuGuard
from gpumon.backend.sweep.guard import Orders
from gpumon.backend.sweep.messages import FromWorker
from gpumon.backend.sweep.places import Places
from gpumon.backend.sweep.plan import Plan
from gpumon.backend.sweep.pool_monitor import PoolMonitor
from gpumon.backend.sweep.results import SweepResults
from gpumon.backend.sweep.schedule import Schedule
from gpumon.backend.sweep.spawner import Spawner
from gpumon.backend.sweep.traced import TracedTasks
from gpumon.backend.sweep.turns import DeviceQueue
from gpumon.backend.sweep.worker import Worker
from gpumon.errors import GpumonError, InputError
from gpumon.protocol.commands import Reply, RestartWorkers, SetLimits
from gpumon.protocol.events import LimitsChanged, TaskDropped, WorkerChanged
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import Phase
from gpumon.sensors.processes import read_file_bytes

_STARTS_AT_ONCE = 4
_LIKELY_FRESH_BYTES = 1 << 30
_START_TRIES = 3
_START_TRIES_ONCE_PROVEN = 8
_START_BACKOFF_S = 0.1
_BUSY_POLL_S = 0.05
_KILL_PATIENCE_S = 15.0
_TEARDOWN_PATIENCE_S = 20.0
_SURPLUS = Ending("planned", "the pool was made smaller")


class Pool:
    def __init__(
        self,
        context: RunContext,
        monitor: PoolMonitor,
        gpus: GpuWatch,
        plan: Plan,
        schedule: Schedule,
        on_message: Callable[["Pool", Worker, FromWorker | None], None],
    ) -> None:
        self.recorder, self.monitor, self.gpus, self.plan = context.recorder, monitor, gpus, plan
        self._on_message, self.step_soon = functools.partial(on_message, self), context.step_soon
        self._current = context.current
        self.findings, self.cards = context.findings, Cards(context, gpus, plan)
        self.gpu_guard = GpuGuard(self.recorder, gpus, self.cards)
        self.results = SweepResults(self.recorder, gpus, self.gpu_guard, plan, schedule)
        self.traced = TracedTasks(context.orders, self.results)
        self.device_queue = DeviceQueue()
        self._places, self._shortage = Places(), context.shortage
        self.excuses = Excuses(context, self._places)
        self._spawner = Spawner(context.request.python, context.children, self._places)
        self._shortage.attempt(self._spawner.prepare)
        self.limits = context.earlier.limits
        self.workers: list[Worker] = []
        self.fresh = Usage()
        """What a worker takes once it has loaded the spec."""
        self.allowed: int | None = None
        self.orders = Orders()
        self.room_bytes = 0
        """These three are the guard's."""
        self._spares_wanted = 1
        self._recorded = (0, 0)
        self.is_closed = False
        self.has_lost_workers = False
        self._failed_starts = 0
        self._start_problem = ""
        self._next_start_s = 0.0

    def note_idle(self, worker: Worker) -> None:
        if (process := self._current.processes.alive.get(worker.source)) and process.doing:
            self.recorder.record(TaskDropped(self.recorder.now(), worker.source))

    @property
    def size(self) -> int:
        return sum(self._quotas().values())

    @property
    def wanted(self) -> int:
        return self.limits.workers or self.cards.default_workers()

    @property
    def active(self) -> dict[int, Worker]:
        """By number: those that are neither spares nor ending."""
        return {each.number: each for each in self.workers if each.number and not each.ending}

    @property
    def spares(self) -> list[Worker]:
        return [worker for worker in self.workers if not worker.number and not worker.ending]

    @property
    def vacancies(self) -> int:
        return max(0, self.wanted - sum(worker.ready for worker in self.active.values()))

    def next_poll_s(self) -> float:
        """How long the pool can be left alone, if no worker says anything."""
        limits = self.limits
        unsettled = len(self.active) < self.size or any(each.ending for each in self.workers)
        has_output = any(each.stdout.unreported or each.stderr.unreported for each in self.workers)
        if unsettled or has_output or self.gpu_guard.near_full():
            return _BUSY_POLL_S
        # A worker starts a candidate under its cap, and is killed at half as much again.
        cap_s = policy.next_poll_s((limits.max_rss_bytes or math.inf) / 8, _BUSY_POLL_S)
        return min(cap_s, max(_BUSY_POLL_S, (limits.timeout_s or math.inf) / 20))

    def _limits_problem(self, limits: Limits) -> str | None:
        own = (each for each in self.monitor.tree.members.values() if each.branch == 0)
        return policy.limits_problem(limits, self.fresh, self.monitor.held_bytes(list(own)))

    def reconcile(self, working: bool) -> None:
        """Retire, replace and, if ``working``, hand out tasks."""
        self.cards.choose()
        self.gpu_guard.is_on = self.limits.guard
        if (self.wanted, self.size) != self._recorded:  # both follow the devices, once known
            self.record_limits()
        self._retire_idle()
        self._fill_vacancies()
        for worker in self.gpu_guard.admit_next(self.workers):
            self.device_queue.ask(worker, exclusive=False)
        self.traced.give_back_when_over()
        if working:
            for worker in self.active.values():
                if worker.ready and worker.job is None and self.orders.tasks >= 1:
                    self.traced.assign(worker, self.workers)
                    self.orders.tasks -= worker.job is not None
            if self._make_room_for_retry():
                self.reconcile(working)
            if not any(worker.job for worker in self.workers):
                self.excuses.check_patience()
        self.device_queue.grant()
        self._keep_spares()

    def record_limits(self) -> None:
        wanted, size = self._recorded = self.wanted, self.size
        limits = msgspec.structs.replace(self.limits, workers=wanted)
        allowed = size if size < wanted else None
        self.recorder.record(LimitsChanged(self.recorder.now(), limits, allowed))

    def set_limits(self, command: SetLimits) -> Reply:
        before, limits = self.limits, command.applied_to(self.limits)
        if problem := self._limits_problem(limits):
            return Reply(False, problem)
        self.limits = limits
        if limits != before:
            self.record_limits()
        return control.announce_limits(self.recorder, before, limits)

    def restart(self, command: RestartWorkers) -> Reply:
        active, number = self.active, command.worker
        if number is not None and number not in active:
            return control.no_such_worker(number, active)
        self._failed_starts = 0
        for worker in [active[number]] if number else active.values():
            self.retire(worker, policy.ON_REQUEST, command.now)
        who = f"worker {number}" if number else "every worker"
        return Reply(True, f"Restarting {who} {'now' if command.now else 'after its candidate'}.")

    def drop_spares(self) -> None:
        for spare in self.spares:
            self.end(spare, QUIET)

    def close(self) -> None:
        self.is_closed = True
        for worker in self.workers:
            worker.ending = worker.ending or QUIET
            worker.kill()

    def watch(self) -> None:
        """Enforce the timeout and the cap on busy workers, and collect their output."""
        for card in self.gpu_guard.near_full():
            self.gpus.refresh(card.gpu)
        for worker in list(self.workers):
            self.results.record_output(worker)
            worker.note_held()
            if worker.killed_at_s is not None:
                if time.monotonic() - worker.killed_at_s > _KILL_PATIENCE_S:
                    self._remove(worker)  # stuck in a driver; the run must go on without it
            elif worker.ending:
                if time.monotonic() - worker.ending_since_s > _TEARDOWN_PATIENCE_S:
                    worker.kill()
            elif why := worker.reason_to_kill(self.limits) or self.gpu_guard.reason_to_kill(worker):
                self.end(worker, why)

    def reap(self) -> None:
        for worker in list(self.workers):
            if worker.exit_code is not None:
                self._remove(worker)

    def _quotas(self) -> Quotas:
        return self.cards.divide(self.wanted, self.allowed)

    def _retire_idle(self) -> None:
        active, limits = self.active, self.limits
        unwanted = surplus(active, self._quotas())
        for worker in active.values():
            if worker.job is None:
                if worker in unwanted:
                    worker.retire = _SURPLUS if worker.tenant or not worker.card else QUIET
                if ending := (
                    worker.retire
                    or rules.reason_to_retire(limits, worker.tasks, worker.usage(limits))
                    or self.gpu_guard.reason_to_retire(worker)
                ):
                    self.end(worker, ending)

    def retire(self, worker: Worker, ending: Ending, now: bool = False) -> None:
        if now or worker.job is None:
            self.end(worker, ending)
        elif worker.retire is None:
            worker.retire = ending
            self.announce(worker, "retiring")

    def _make_room_for_retry(self) -> bool:
        for job in self.results.schedule.need_fresh_workers:
            able = [each for each in self.active.values() if self.gpu_guard.may_take(each, job)]
            idle = next((worker for worker in able if worker.job is None), None)
            if idle and all(worker.tasks for worker in able):
                self.end(idle, Ending("planned", "a retry needs a fresh worker"))
                return True
        return False

    def end(self, worker: Worker, ending: Ending) -> None:
        worker.ending, worker.ending_since_s = ending, time.monotonic()
        staying = sum(each.card is worker.card for each in self.active.values())
        worker.is_replaced = staying < self._quotas().get(worker.card, 0)
        if ending.cause != "quiet":
            self.monitor.sample_host()  # so that the plot shows the height that it fell from
            worker.note_held()
            gpu = self.cards.label(worker.card) if worker.card else "the GPU"
            worker.freed = Freed(worker.held_bytes, worker.gpu_bytes, gpu)
        if worker.gpu and worker.ready and worker.job is None:
            self.device_queue.ask(worker, exclusive=False)
        else:
            worker.kill(with_stack=ending.cause in ("timeout", "memory"))

    def _fill_vacancies(self) -> None:
        active = self.active
        # A few at a time: each start holds the loop up, and the guard must see what they take.
        starting = sum(not (worker.ready or worker.is_loaded) for worker in active.values())
        starts = min(_STARTS_AT_ONCE, max(_STARTS_AT_ONCE, len(os.sched_getaffinity(0))) - starting)
        for number, card in self.cards.vacancies(active, self._quotas()):
            if spare := next((each for each in self.spares if each.card is card), None):
                spare.number = number
                if not (spare.ready or spare.is_loaded):  # workers last less than one takes to load
                    self._spares_wanted = 2
                self.announce(spare, "ready" if spare.ready else "starting")
            elif self.orders.may_start and starts > 0:
                starts -= 1
                self._start(number, card)
        if self._has_given_up() and not self.workers:
            raise GpumonError(f"Workers cannot start: {self._start_problem}")

    def _keep_spares(self) -> None:
        """Have a loaded worker waiting for each device, wherever a recycle is to be expected.

        A spare also tries out a GPU that has refused workers, so that no other worker waits on it.
        """
        limits, spares = self.limits, self.spares
        fresh_bytes = self.fresh.rss_bytes or _LIKELY_FRESH_BYTES
        capped = limits.max_rss_bytes or limits.max_gpu_memory or self.has_lost_workers
        expected = (limits.max_tasks or (capped and self.fresh.rss_bytes)) and self.allowed is None
        wanted = {card: self._spares_wanted for card, n in self._quotas().items() if n and expected}
        for spare in spares:
            if spare.card not in (*wanted, *self.cards.due_for_a_try()):
                self.end(spare, QUIET)
        if not self.results.schedule.has_candidates:
            wanted = {}
        for card, count in (wanted | dict.fromkeys(self.cards.due_for_a_try(), 1)).items():
            has_room = rules.room_for_spare(self.room_bytes, fresh_bytes) or not self.workers
            if sum(spare.card is card for spare in spares) < count and has_room:
                self.room_bytes -= fresh_bytes
                self._start(None, card)

    def _has_given_up(self) -> bool:
        tries = _START_TRIES_ONCE_PROVEN if self.fresh.rss_bytes else _START_TRIES
        return self._failed_starts >= tries

    def _start(self, number: int | None, card: Card | None) -> None:
        if self._has_given_up() or time.monotonic() < self._next_start_s:
            return
        if self.device_queue.is_timing_on_cpu:
            return
        try:
            self._shortage.attempt(lambda: self._spawn(number, card))
        except OSError as error:
            self._count_failed_start(error.strerror or str(error))

    def _spawn(self, number: int | None, card: Card | None) -> None:
        spawned = self._spawner.spawn(card.gpu.environment if card else {})
        worker = Worker(
            spawned, number, card, self.monitor, self.gpus, self._on_message, self.step_soon
        )
        worker.began_s = self.recorder.now()
        load = self.plan.load(pinned=card is not None)
        spec, cwd = load.spec and self._places.file(load.spec), self._places.folder(load.cwd)
        worker.link.send(msgspec.structs.replace(load, spec=spec, cwd=cwd))
        self.workers.append(worker)
        self.device_queue.note_started(worker)
        self.announce(worker, "starting")

    def _count_failed_start(self, problem: str) -> None:
        self._failed_starts += 1
        self._start_problem = problem
        self._next_start_s = time.monotonic() + _START_BACKOFF_S * self._failed_starts
        self.recorder.notice("start_failed", f"A worker could not start: {problem}")

    def announce(self, worker: Worker, phase: Phase) -> None:
        gpu = self.gpus.uuid_of(worker.gpu)
        now_s = self.recorder.now()
        changed = WorkerChanged(now_s, worker.source, phase, worker.number, gpu, cooperative=True)
        self.recorder.record(changed)

    def note_ready(self, worker: Worker) -> None:
        worker.ready, self._failed_starts = True, 0
        self.excuses.note_progress(None)
        self.announce(worker, "ready")
        worker.note_rest()
        worker.fresh_file_bytes = read_file_bytes(worker.pid)
        if self.fresh.rss_bytes is None:
            size_bytes = worker.gpu.total_bytes if worker.gpu else None
            self.fresh = Usage(worker.rest_bytes or None, worker.gpu_bytes, size_bytes)
            if problem := self._limits_problem(self.limits):
                raise InputError(problem)

    def _remove(self, worker: Worker) -> None:
        worker.read_to_end()
        self.workers.remove(worker)
        self.device_queue.leave(worker)
        self.results.record_output(worker)
        ending = worker.ending or policy.unplanned_ending(
            worker.exit_code or 0, worker.oom_killer_struck
        )
        has_failed = ending.cause in ("crash", "outside", "timeout") and not self.is_closed
        is_working = worker.job or not worker.ready
        if has_failed and is_working and self.excuses.grant(worker, worker.job, ending.reason):
            ending = QUIET
        self.has_lost_workers |= worker.ready and ending.cause not in ("planned", "quiet")
        self.announce(worker, "gone")
        if worker.ending is None:
            left = [each for each in self.monitor.read_branch(worker.pid) if each.pid != worker.pid]
            self.monitor.note_left_behind(left, "ended", worker.number)
        self.monitor.announce_end(worker.pid)
        if worker.card and worker.is_opening and ending.cause in ("crash", "timeout"):
            self.cards.note_refused(worker.card, worker.pid, worker.describe_end(ending), False)
        elif not worker.ready and not ending.is_orderly:
            place = worker.place_in(self.plan.spec)
            self._count_failed_start(": ".join(filter(None, (place, worker.describe_end(ending)))))
        elif ending.cause != "quiet":
            self._record_end(worker, ending)
        if worker.job and worker.is_traced:
            self.traced.set_aside(worker.job)
        elif worker.job:
            self.results.lost(worker, worker.job, ending)
        if worker.card and worker.card.tenants.pop(worker.pid, None) and worker.ready:
            worker.card.vacated_s = self.recorder.now()
        worker.close()

    def _record_end(self, worker: Worker, ending: Ending) -> None:
        if not ending.is_orderly:
            kind, verb = ("kill", "was killed") if worker.ending else ("crash", "died")
        elif self.is_closed or not worker.is_replaced:
            kind, verb = "retire", "retired"
        else:
            kind, verb = "restart", "restarted"
        message = f"{worker.label} {verb}: {ending.reason}."
        self.recorder.notice(kind, message, ending.reason, worker.number, worker.freed, ending.code)
        self.monitor.sample_host()
