"""The pool: after every change, it brings its workers back in line with the limits."""

import math
import os
import time
from collections.abc import Callable

import msgspec

from gpumon.backend import policy
from gpumon.backend.caps import Caps, reserved_bytes
from gpumon.backend.gpu_watch import GpuWatch
from gpumon.backend.guard import Orders
from gpumon.backend.messages import (
    ANSWER_TO,
    Allocators,
    Answer,
    ChosenGpu,
    Compared,
    FromWorker,
    Measured,
    Ready,
    Refused,
    Running,
    Want,
)
from gpumon.backend.peaks import Peaks
from gpumon.backend.plan import Plan
from gpumon.backend.policy import Ending, Usage
from gpumon.backend.pool_monitor import PoolMonitor
from gpumon.backend.recorder import Recorder
from gpumon.backend.spawner import Spawner
from gpumon.backend.sweep import Sweep
from gpumon.backend.traffic import Traffic
from gpumon.backend.worker import Worker
from gpumon.errors import GpumonError, InputError
from gpumon.protocol import LimitsChanged, WorkerChanged
from gpumon.records import Limits, Phase
from gpumon.sensors.processes import read_file_bytes
from gpumon.units import format_size

_STARTS_AT_ONCE = 4
_LIKELY_FRESH_BYTES = 1 << 30
_START_TRIES = 3
_START_TRIES_ONCE_PROVEN = 8
_START_BACKOFF_S = 0.1
_BUSY_LOOK_S = 0.05
_KILL_PATIENCE_S = 15.0
_TEARDOWN_PATIENCE_S = 20.0
_QUIET = Ending("quiet", "no longer needed")


def _has_failed(message: FromWorker | None) -> bool:
    is_bad_trial = isinstance(message, Measured) and message.outcome.status != "ok"
    return is_bad_trial or (isinstance(message, Compared) and message.failure is not None)


class Pool:
    def __init__(
        self,
        recorder: Recorder,
        monitor: PoolMonitor,
        gpus: GpuWatch,
        spawner: Spawner,
        plan: Plan,
        sweep: Sweep,
        limits: Limits,
        on_change: Callable[[], None],
    ) -> None:
        self._recorder, self._monitor, self._spawner = recorder, monitor, spawner
        self._plan, self._sweep, self._on_change = plan, sweep, on_change
        self._gpus, self._caps, self._traffic = gpus, Caps(monitor, gpus), Traffic()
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
        self._recorded_size = 0
        self._closed = False
        self._has_lost_workers = False
        self._failed_starts = 0
        self._start_problem = ""
        self._next_start_s = 0.0

    @property
    def size(self) -> int:
        return min(self.wanted, self.allowed or self.wanted)

    @property
    def wanted(self) -> int:
        first = self._plan.first
        return self.limits.workers or policy.default_workers(
            first.device if first else None, len(self._plan.gpus), len(os.sched_getaffinity(0))
        )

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
        if unsettled or self._has_output or self._traffic.needs_time:
            return _BUSY_LOOK_S
        # A worker starts a candidate under its cap, and is killed at half as much again.
        cap_s = policy.next_look_s((limits.max_rss_bytes or math.inf) / 8, _BUSY_LOOK_S)
        return min(cap_s, max(_BUSY_LOOK_S, (limits.timeout_s or math.inf) / 20))

    def limits_problem(self, limits: Limits) -> str | None:
        own = (each for each in self._monitor.tree.members.values() if each.branch == 0)
        return policy.limits_problem(limits, self.fresh, self._monitor.held_bytes(list(own)))

    def reconcile(self, working: bool) -> None:
        """Retire, replace and, if ``working``, hand out tasks."""
        if self.wanted != self._recorded_size:  # the default count follows the device, once known
            self.record_limits()
        self._retire_idle()
        self._fill_seats()
        if working:
            for worker in self.seated.values():
                if worker.ready and worker.job is None and self.orders.tasks >= 1:
                    self._sweep.assign(worker)
                    self.orders.tasks -= worker.job is not None
            if self._make_room_for_retry():
                self.reconcile(working)
        self._traffic.grant()
        self._keep_spares()

    def record_limits(self) -> None:
        self._recorded_size = self.wanted
        limits = msgspec.structs.replace(self.limits, workers=self._recorded_size)
        self._recorder.record(LimitsChanged(self._recorder.now(), limits, self.allowed))

    def restart(self, workers: list[Worker], now: bool) -> None:
        self._failed_starts = 0
        for worker in workers:
            self.retire(worker, Ending("planned", "on request"), now)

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
        for worker in list(self.workers):
            self._sweep.record_output(worker)
            worker.note_held(self._monitor.held_bytes(self._monitor.tree.branch(worker.pid)))
            if worker.killed_at_s is not None:
                if time.monotonic() - worker.killed_at_s > _KILL_PATIENCE_S:
                    self._bury(worker)  # stuck in a driver; the run must go on without it
            elif worker.ending:
                if time.monotonic() - worker.ending_since_s > _TEARDOWN_PATIENCE_S:
                    worker.kill()
            elif ending := self._caps.reason_to_kill(worker, self.limits):
                self._end(worker, ending)

    def reap(self) -> None:
        for worker in list(self.workers):
            if worker.exit_code is not None:
                self._bury(worker)

    def _retire_idle(self) -> None:
        size = self.size
        for number, worker in self.seated.items():
            if worker.job is None:
                if number > size:
                    worker.retire = Ending("planned", "the pool was made smaller")
                ending = worker.retire or policy.reason_to_retire(
                    self.limits, worker.tasks, self._caps.usage(worker, self.limits)
                )
                if ending:
                    self._end(worker, ending)

    def retire(self, worker: Worker, ending: Ending, now: bool = False) -> None:
        if now or worker.job is None:
            self._end(worker, ending)
        elif worker.retire is None:
            worker.retire = ending
            self._announce(worker, "retiring")

    def _make_room_for_retry(self) -> bool:
        seated = self.seated.values()
        if self._sweep.schedule.needs_fresh_worker and all(worker.tasks for worker in seated):
            for worker in seated:
                if worker.job is None:
                    self._end(worker, Ending("planned", "a retry needs a fresh worker"))
                    return True
        return False

    def _end(self, worker: Worker, ending: Ending) -> None:
        worker.ending, worker.ending_since_s = ending, time.monotonic()
        if ending.cause != "quiet":
            self._monitor.sample_host()  # so that the plot shows the height that it fell from
            worker.held_bytes = self._monitor.held_bytes(self._monitor.tree.branch(worker.pid))
            worker.note_held(worker.held_bytes)
        if worker.gpu and worker.ready and worker.job is None:
            self._traffic.ask(worker, exclusive=False)
        else:
            worker.kill(with_stack=ending.cause in ("timeout", "memory"))

    def _gpu_for(self, number: int) -> ChosenGpu | None:
        gpus = self._plan.gpus
        return gpus[(number - 1) % len(gpus)] if gpus else None

    def _fill_seats(self) -> None:
        seated = self.seated
        # A few at a time: each start holds the loop up, and the guard must see what they take.
        starting = sum(not worker.ready for worker in seated.values())
        starts = min(_STARTS_AT_ONCE, max(_STARTS_AT_ONCE, len(os.sched_getaffinity(0))) - starting)
        for number in range(1, self.size + 1):
            if number in seated:
                continue
            gpu = self._gpu_for(number)
            if spare := next((each for each in self.spares if each.gpu == gpu), None):
                spare.number = number
                if not spare.ready:  # workers do not last as long as one takes to load
                    self._spares_wanted = 2
                self._announce(spare, "ready" if spare.ready else "starting")
            elif self.orders.may_start and starts > 0:
                starts -= 1
                self._start(number, gpu)
        if self._has_given_up() and not self.workers:
            raise GpumonError(f"Workers cannot start: {self._start_problem}")

    def _keep_spares(self) -> None:
        """Have a loaded worker waiting for each device, wherever a recycle is to be expected."""
        if self.fresh.rss_bytes is None and not self.limits.max_tasks:
            return
        fresh_bytes = self.fresh.rss_bytes or _LIKELY_FRESH_BYTES
        limits, seats = self.limits, range(1, self.size + 1)
        capped = limits.max_tasks or limits.max_rss_bytes or limits.max_gpu_memory
        expected = (capped or self._has_lost_workers) and self.allowed is None
        devices = [self._gpu_for(number) for number in seats[: len(self._plan.gpus) or 1]]
        spares = self.spares
        for spare in spares:
            if not expected or spare.gpu not in devices:
                self._end(spare, _QUIET)
        if expected and self._sweep.schedule.has_candidates:
            for gpu in devices:
                is_short = sum(spare.gpu == gpu for spare in spares) < self._spares_wanted
                if is_short and policy.room_for_spare(self.room_bytes, fresh_bytes):
                    self.room_bytes -= fresh_bytes
                    self._start(None, gpu)

    def _has_given_up(self) -> bool:
        tries = _START_TRIES_ONCE_PROVEN if self.fresh.rss_bytes else _START_TRIES
        return self._failed_starts >= tries

    def _start(self, number: int | None, gpu: ChosenGpu | None) -> None:
        if self._has_given_up() or time.monotonic() < self._next_start_s:
            return
        try:
            spawned = self._spawner.spawn(gpu.environment if gpu else {})
        except OSError as error:
            self._count_failed_start(error.strerror or str(error))
            return
        assert spawned.process.pid
        source = self._monitor.add_worker(spawned.process.pid, "worker" if number else "spare")
        worker = Worker(spawned, source, number, gpu, self._on_message, self._on_output)
        worker.link.send(self._plan.load(gpu))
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
        if self._closed and _has_failed(message):  # Slurm's SIGTERM reaches its compiler too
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
            if message.access == "none":
                self._traffic.leave(worker)
            else:
                self._traffic.ask(worker, exclusive=message.access == "exclusive")
        elif isinstance(message, Running):
            worker.turn_to(message.finalist)
            self._note_rest(worker)
            if ending := policy.over_cap(self.limits, self._caps.usage(worker, self.limits)):
                self._end(worker, ending)
        elif isinstance(message, Ready) and not worker.ready:
            self._on_ready(worker, message)
        elif isinstance(message, Refused):
            if message.bad_input and (worker.ready or self._plan.first is None):
                raise InputError(message.message)
            self._end(worker, Ending("refused", message.message))
        else:
            self._end(worker, Ending("refused", "wrote something else to its pipe"))
        self._on_change()

    def _note_rest(self, worker: Worker) -> None:
        worker.rest_bytes = self._monitor.held_bytes(self._monitor.read_branch(worker.pid))

    def _on_ready(self, worker: Worker, ready: Ready) -> None:
        self._traffic.leave(worker)
        try:
            self._plan.admit(ready)
        except InputError:
            raise
        except GpumonError as error:
            self._end(worker, Ending("refused", str(error)))
            return
        if ready.gpus and worker.gpu is None:  # these only found the GPUs: start pinned ones
            for scout in self.workers:
                if scout.gpu is None and not scout.ending:
                    self._end(scout, _QUIET)
            return
        worker.ready = True
        self._failed_starts = 0
        self._announce(worker, "ready")
        self._note_rest(worker)
        worker.fresh_file_bytes = read_file_bytes(worker.pid)
        if self.fresh.rss_bytes is None:
            size_bytes = worker.gpu.total_bytes if worker.gpu else None
            self.fresh = Usage(worker.rest_bytes or None, reserved_bytes(worker), size_bytes)
            if problem := self.limits_problem(self.limits):
                raise InputError(problem)

    def _on_answer(self, worker: Worker, answer: Answer) -> None:
        job, worker.job = worker.job, None
        assert job
        self._traffic.leave(worker)
        self._sweep.answered(worker, job, answer)
        if isinstance(answer, Measured | Compared):
            worker.tasks += 1
            self._note_rest(worker)
            worker.warm_bytes = worker.warm_bytes or worker.rest_bytes
            if answer.poisoned:
                worker.retire = Ending("planned", "its GPU context was poisoned")
                self._has_lost_workers = True

    def _bury(self, worker: Worker) -> None:
        worker.read_last_words()
        self.workers.remove(worker)
        self._traffic.leave(worker)
        self._sweep.record_output(worker)
        ending = worker.ending or policy.unplanned_ending(
            worker.exit_code or 0, worker.oom_killer_struck
        )
        self._has_lost_workers |= worker.ready and not ending.is_orderly
        self._announce(worker, "gone")
        if worker.ending is None:
            left = [
                each for each in self._monitor.read_branch(worker.pid) if each.pid != worker.pid
            ]
            self._monitor.orphans.note_end(f"{worker.label} died", left, are_ended=True)
        self._monitor.remove_worker(worker.pid)
        self._spawner.forget(worker.pid)
        if not worker.ready and not ending.is_orderly:
            place = worker.place_in(self._plan.spec)
            self._count_failed_start(": ".join(filter(None, (place, worker.last_words(ending)))))
        elif ending.cause != "quiet":
            self._record_end(worker, ending)
        if worker.job:
            self._sweep.lost(worker, worker.job, ending)
        worker.close()

    def _record_end(self, worker: Worker, ending: Ending) -> None:
        freed_bytes = worker.held_bytes or None
        if not ending.is_orderly:
            kind, verb = ("kill", "was killed") if worker.ending else ("crash", "died")
        elif self._closed or (worker.number or 0) > self.size:
            kind, verb = "retire", "retired"
        else:
            kind, verb = "restart", "restarted"
        freed = f" Freed {format_size(freed_bytes)}." if freed_bytes else ""
        message = f"{worker.label} {verb}: {ending.reason}.{freed}"
        self._recorder.notice(kind, message, ending.reason, worker.number, freed_bytes)
        self._monitor.sample_host()
