"""The launches that a job hands over under ``--tune``. Each in turn is a sweep, on one pool.

A launch whose sweep fails goes back to the job, which tunes it in place. The run never fails.
"""

import contextlib
import dataclasses
import math
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gpumon.backend.context import RunContext
from gpumon.backend.policy import QUIET
from gpumon.backend.sampling.allocators import ChosenGpu
from gpumon.backend.sampling.gpu_watch import GpuWatch
from gpumon.backend.sweep import inbox, messages
from gpumon.backend.sweep.memory_supervisor import MemorySupervisor
from gpumon.backend.sweep.plan import Plan
from gpumon.backend.sweep.pool import Pool
from gpumon.backend.sweep.pool_monitor import PoolMonitor
from gpumon.backend.sweep.schedule import Schedule
from gpumon.backend.sweep.worker import Worker
from gpumon.errors import GpumonError
from gpumon.protocol.events import Event, Trial
from gpumon.runlog.files import write_whole
from gpumon.state.winners import Group, Winner
from gpumon.units import format_kernel

_WARM_S = 30.0
"""How long workers wait for the next launch. They hold memory that the job may come to need."""
_POLL_S = 0.1


class Ask(msgspec.Struct, frozen=True):
    key: str
    family: str
    """Asks of one family share ``ids`` ids, and no candidate of theirs is run twice."""
    ids: int
    kernel: str
    shape: dict[str, Any]
    configs: list[dict[str, Any]]
    reference: int | None
    python: str
    cwd: str
    environment: dict[str, str]
    gpu: ChosenGpu | None
    """None under Triton's interpreter."""


class Answer(msgspec.Struct, frozen=True):
    """Configs go by their places in the ask."""

    problem: str | None = None
    best: int | None = None
    times_ms: list[float | None] = []
    fatal: list[int] = []
    """Those that ended or hung a worker."""


class _LaunchSchedule(Schedule):
    def __init__(self, max_trials: int | None, earlier: list[Event]) -> None:
        """What it is told is added to ``earlier``."""
        super().__init__(max_trials)
        self.results: list[Event] = []
        for event in earlier:
            self.recall(event)
        self.results = earlier

    def note(self, event: Event) -> None:
        super().note(event)
        self.results.append(event)

    @property
    def group(self) -> Group:
        return next(iter(self._groups.values()), Group("", {}))


class _LaunchPlan(Plan):
    """The job's own plan stands, and code comes with each launch."""

    def admit(self, ready: messages.Ready) -> None:
        self.first = self.first or ready

    def set_total(self, total: int, exact: bool) -> None:
        pass


@dataclasses.dataclass
class _Sweep:
    folder: Path
    ask: Ask
    is_wanted: Callable[[], bool]
    began_s: float | None = None
    """When a worker was first ready for it."""


class LaunchQueue:
    def __init__(
        self,
        context: RunContext,
        monitor: PoolMonitor,
        gpus: GpuWatch,
        reserve_ids: Callable[[int], int],
    ) -> None:
        self._context, self._monitor, self._gpus = context, monitor, gpus
        self._folder, self._reserve_ids = context.children.scratch / "launches", reserve_ids
        self.limits = context.request.limits
        self.pool: Pool | None = None
        self._waiting: deque[_Sweep] = deque()
        self._in_hand: tuple[_Sweep, _LaunchSchedule] | None = None
        self._families: dict[str, tuple[int, list[Event]]] = {}
        """Each one's first id, and its results."""
        self._cards: dict[str, ChosenGpu] = {}
        """Every GPU that a launch has come from."""
        self._pool_is_for: object = None
        self._idle_since_s = 0.0
        self.asks = 0

    @property
    def workers(self) -> list[Worker]:
        return self.pool.workers if self.pool else []

    @property
    def is_idle(self) -> bool:
        return not (self._in_hand or self._waiting)

    def add(self, name: str, is_connected: Callable[[], bool]) -> None:
        folder = self._folder / Path(name).name
        with contextlib.suppress(OSError):  # the job has stopped waiting
            ask = msgspec.json.decode((folder / "ask.json").read_bytes(), type=Ask)
            self._waiting.append(_Sweep(folder, ask, lambda: is_connected() and folder.exists()))
            self.asks += 1
        self._context.step_soon()

    def step(self) -> float:
        with self._giving_back():
            if self._in_hand and (self._in_hand[1].finished or not self._in_hand[0].is_wanted()):
                self._end(None)
            if self.is_idle and time.monotonic() - self._idle_since_s > _WARM_S:
                self.dismiss()
            while self._waiting and not self._in_hand and self._begin(self._waiting[0]):
                pass
            if self.pool and not self.pool.is_closed:
                self._work(self.pool)
                return min(_POLL_S * 5, self.pool.next_poll_s(), self._guard.next_poll_s)
        return _POLL_S if self.workers or self._waiting else math.inf

    def poll(self) -> None:
        with self._giving_back():
            if self.pool:
                self.pool.watch()

    def reap(self) -> None:
        with self._giving_back():
            if self.pool:
                self.pool.reap()

    def dismiss(self) -> None:
        """End the workers. The next launch gets new ones."""
        if self.pool and not self.pool.is_closed:
            self.pool.close()

    def _work(self, pool: Pool) -> None:
        self._guard.poll()
        is_running = self._context.current.state == "running"
        if self._in_hand and any(each.ready for each in pool.workers):
            sweep, schedule = self._in_hand
            now_s = self._context.current.clock.worked_s(self._context.recorder.now())
            sweep.began_s = now_s if sweep.began_s is None else sweep.began_s
            is_spent = now_s - sweep.began_s >= (self._context.request.budget_s or math.inf)
            if is_spent and schedule.has_candidates and schedule.has_ok_trial:
                schedule.cut_short()
        pool.reconcile(working=is_running and bool(self._in_hand))
        if self._in_hand and self._in_hand[1].finished:
            self._context.step_soon()

    def _begin(self, sweep: _Sweep) -> bool:
        """False if it must wait for workers to end."""
        ask, request = sweep.ask, self._context.request
        model = next((each.name for each in self._cards.values()), None)
        if not sweep.is_wanted() or (ask.gpu and model not in (None, ask.gpu.name)):
            self._answer(self._waiting.popleft(), Answer(f"its GPU is not a {model}"))
            return True
        self._cards |= {ask.gpu.uuid: ask.gpu} if ask.gpu else {}
        needed = (ask.python, ask.gpu and list(self._cards))
        if needed != self._pool_is_for:
            self.dismiss()
        if any(each.job or (self.pool and self.pool.is_closed) for each in self.workers):
            return False
        if ask.family not in self._families:
            self._families[ask.family] = self._reserve_ids(ask.ids), []
        first_id, results = self._families[ask.family]
        schedule = _LaunchSchedule(request.trials, results)
        self._in_hand = self._waiting.popleft(), schedule
        with contextlib.suppress(OSError):  # a worker then says that it cannot load it
            current = {"folder": sweep.folder.name, "first_id": first_id}
            write_whole(self._folder / "current", msgspec.json.encode(current))
        if not self.pool or self.pool.is_closed:
            self._start_pool(ask, schedule)
            self._pool_is_for = needed
        assert self.pool
        self.pool.results.schedule = schedule
        return True

    def _start_pool(self, ask: Ask, schedule: Schedule) -> None:
        device = "auto" if ask.gpu else "interpreter"
        request = replace(self._context.request, python=ask.python, cwd=ask.cwd, device=device)
        context = dataclasses.replace(self._context, request=request)
        context.children.worker_environment = ask.environment
        plan = _LaunchPlan(context, allow_changes=False)
        plan.spec = str(self._folder)
        if ask.gpu:
            plan.scouted = messages.Scouted(plan.spec, list(self._cards.values()), False)
        self._monitor.add_backend()
        self.pool = Pool(context, self._monitor, self._gpus, plan, schedule, self._on_message)
        self.pool.limits, self._guard = self.limits, MemorySupervisor(self.pool)

    def _on_message(self, pool: Pool, worker: Worker, message: messages.FromWorker | None) -> None:
        with self._giving_back():
            if isinstance(message, messages.Refused) and worker.job:
                is_current = self._in_hand and not worker.ending
                pool.end(worker, QUIET)
                if is_current:
                    self._end(message.message)
                self._context.step_soon()
            else:
                inbox.handle(pool, worker, message)

    @contextlib.contextmanager
    def _giving_back(self) -> Iterator[None]:
        """What would end a sweep ends only the launch in hand, and its workers."""
        try:
            yield
        except GpumonError as error:
            self.dismiss()
            self._end(str(error))
            self._context.step_soon()

    def _end(self, problem: str | None) -> None:
        if not self._in_hand:
            return
        (sweep, schedule), self._in_hand = self._in_hand, None
        self._idle_since_s = time.monotonic()
        for worker in self.workers:
            if self.pool and worker.job and not worker.ending:
                self.pool.end(worker, QUIET)
        is_done = schedule.finished and not problem
        self._answer(sweep, self._result(sweep.ask, schedule) if is_done else Answer(problem))

    def _answer(self, sweep: _Sweep, answer: Answer) -> None:
        if sweep.is_wanted():
            with contextlib.suppress(OSError):  # the job sees its folder go
                write_whole(self._folder / f"{sweep.ask.key}.json", msgspec.json.encode(answer))
        shutil.rmtree(sweep.folder, ignore_errors=True)

    def _result(self, ask: Ask, schedule: _LaunchSchedule) -> Answer:
        first_id, group = self._families[ask.family][0], schedule.group
        trials = (each for each in schedule.results if isinstance(each, Trial))
        outcomes = {
            trial.candidate.id - first_id: trial.outcome
            for trial in map(group.revisions.applied_to, trials)
        }
        if not (winner := group.winner()):
            error = next((each.error for each in outcomes.values() if each.error), "")
            fatal = [n for n, each in outcomes.items() if each.status in ("crashed", "timeout")]
            return Answer(f"no config worked in a worker: {error}", fatal=fatal)
        times_ms = {n: each.time_ms for n, each in outcomes.items() if each.status == "ok"}
        best = winner.trial.candidate.id - first_id
        times_ms[best] = winner.time_ms
        self._context.recorder.notice("tuned", _in_words(winner, len(outcomes), len(times_ms)))
        return Answer(None, best, [times_ms.get(n) for n in range(len(ask.configs))])


def _in_words(winner: Winner, tried: int, worked: int) -> str:
    candidate = winner.trial.candidate
    config = " ".join(f"{name}={value}" for name, value in candidate.config.items())
    gain = f", {winner.speedup:.2f} times as fast as what was shipped" if winner.speedup else ""
    doubt = (
        "" if winner.trial.outcome.checked or worked == 1 else " No majority confirms its output."
    )
    who, count = format_kernel(candidate.kernel, candidate.shape), f"{worked:,} of {tried:,}"
    return f"Tuned {who}: {config or 'as launched'}{gain}. {count} configs worked.{doubt}"
