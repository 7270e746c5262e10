"""The launches that a job hands over under ``--tune``. Each in turn is a sweep, on one pool.

A launch whose sweep fails goes back to the job, which tunes it in place. The run never fails.
"""

import contextlib
import dataclasses
import json
import math
import shutil
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gpumon.backend import policy
from gpumon.backend.context import RunContext
from gpumon.backend.sampling.allocators import ChosenGpu
from gpumon.backend.sampling.gpu_watch import GpuWatch
from gpumon.backend.sweep import inbox, messages
from gpumon.backend.sweep.memory_supervisor import MemorySupervisor
from gpumon.backend.sweep.plan import Plan
from gpumon.backend.sweep.pool import Pool
from gpumon.backend.sweep.pool_monitor import PoolMonitor
from gpumon.backend.sweep.schedule import Schedule
from gpumon.backend.sweep.strategies import LongSweepNote, strategy_for
from gpumon.backend.sweep.worker import Worker
from gpumon.errors import GpumonError
from gpumon.protocol.events import CrossChecked, Event, LaunchBegan, Retimed, Trial
from gpumon.protocol.records import Outcome
from gpumon.runlog.files import write_whole
from gpumon.search.strategy import Told
from gpumon.state.header import Header
from gpumon.state.winners import Group, Groups, Winner, group_key
from gpumon.units import format_kernel, format_shape
from gpumon.views.search import partial_search

_WARM_S = 30.0
"""How long workers wait for the next launch. They hold memory that the job may come to need."""
_POLL_S = 0.1
_TEACHERS = 64
"""A model learns from this many of the launches before its own."""


class LaunchAsk(msgspec.Struct, frozen=True):
    key: str
    family: str
    """Asks of one family share ``ids`` ids, and no candidate of theirs is run twice."""
    ids: int
    kernel: str
    shape: dict[str, Any]
    configs: list[dict[str, Any]]
    listed: set[int]
    """The places of those to choose from."""
    python: str
    cwd: str
    environment: dict[str, str]
    gpu: ChosenGpu | None
    """None under Triton's interpreter."""


class LaunchAnswer(msgspec.Struct, frozen=True):
    """Configs go by their places in the ask."""

    problem: str | None = None
    best: int | None = None
    times_ms: list[float | None] = []
    fatal: list[int] = []
    """Those that ended or hung a worker."""


@dataclasses.dataclass
class _Family:
    began: LaunchBegan
    results: list[Event] = dataclasses.field(default_factory=list)

    @property
    def ids(self) -> range:
        return range(self.began.first_id, self.began.first_id + self.began.ids)

    def results_for(self, ask: LaunchAsk) -> list[Event]:
        """After a resume, a kernel's own configs are asked about as if no --space had followed."""
        end = self.ids.start + len(ask.configs)
        return [
            *takewhile(lambda e: not isinstance(e, Trial) or e.candidate.id < end, self.results)
        ]


class _LaunchPlan(Plan):
    """The job's own plan stands, and code comes with each launch."""

    def admit(self, ready: messages.Ready) -> None:
        self.first = self.first or ready

    def set_total(self, total: int, exact: bool, end: str | None = None) -> None:
        pass


@dataclasses.dataclass
class _LaunchSweep:
    folder: Path
    ask: LaunchAsk
    is_wanted: Callable[[], bool]
    schedule: Schedule
    note: LongSweepNote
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
        self._waiting: deque[_LaunchSweep] = deque()
        self._in_hand: _LaunchSweep | None = None
        self.families: dict[str, _Family] = {}
        self._latest: _Family | None = None
        self._cards: dict[str, ChosenGpu] = {}
        """Every GPU that a launch has come from."""
        self._pool_is_for: object = None
        self._idle_since_s = 0.0
        context.recorder.listeners.append(self.note)

    @property
    def workers(self) -> list[Worker]:
        return self.pool.workers if self.pool else []

    @property
    def is_idle(self) -> bool:
        return not (self._in_hand or self._waiting)

    @property
    def _is_tight(self) -> bool:
        """Whether the job may soon need what the workers hold on a GPU."""
        shares = ((self._gpus.used_bytes(e) or 0) / e.total_bytes for e in self._cards.values())
        return max(shares, default=0) >= policy.WARN

    def note(self, event: Event) -> None:
        """Of this backend or an earlier one. Results belong to the launch last announced."""
        if isinstance(event, LaunchBegan):
            self._latest = self.families.setdefault(event.family, _Family(event))
        elif (family := self._latest) and isinstance(event, Trial | Retimed | CrossChecked):
            is_in_place = isinstance(event, Trial) and event.candidate.id not in family.ids
            family.results += [] if is_in_place else [event]

    def add(self, name: str, is_connected: Callable[[], bool]) -> None:
        def is_own(candidate_id: int) -> bool:
            return candidate_id - self.families[ask.family].ids.start in ask.listed

        def is_wanted() -> bool:
            return is_connected() and folder.exists()

        folder, context = self._folder / Path(name).name, self._context
        with contextlib.suppress(OSError):  # the job has stopped waiting
            ask = msgspec.convert(json.loads((folder / "ask.json").read_bytes()), LaunchAsk)
            schedule, note = Schedule(strategy_for(context, is_own)), LongSweepNote(context)
            self._waiting.append(_LaunchSweep(folder, ask, is_wanted, schedule, note))
        self._context.step_soon()

    def step(self) -> float:
        with self.giving_back():
            if (sweep := self._in_hand) and sweep.schedule.finished:
                self._answer(self._result(sweep))
            self._check_wanted()
            if self.is_idle and (time.monotonic() - self._idle_since_s > _WARM_S or self._is_tight):
                self.dismiss()
            if self._waiting and not self._in_hand:
                self._begin(self._waiting[0])
            if self.pool and not self.pool.is_closed:
                self._work(self.pool)
                return min(self.pool.next_poll_s(), self._guard.next_poll_s)
        return _POLL_S if self.workers or self._waiting else math.inf

    def dismiss(self) -> None:
        """End the workers. The next launch gets new ones."""
        if self.pool and not self.pool.is_closed:
            self.pool.close()

    @contextlib.contextmanager
    def giving_back(self) -> Iterator[None]:
        """What would end a sweep ends only the launch in hand, and the workers."""
        try:
            yield
        except GpumonError as error:
            self.dismiss()
            self._answer(LaunchAnswer(str(error)))

    def _work(self, pool: Pool) -> None:
        context, sweep = self._context, self._in_hand
        self._guard.poll()
        if sweep and any(each.ready for each in pool.workers):
            now_s = context.current.clock.worked_s(context.recorder.now())
            sweep.began_s = now_s if sweep.began_s is None else sweep.began_s
            is_spent = now_s - sweep.began_s >= (context.request.budget_s or math.inf)
            if is_spent and sweep.schedule.has_candidates and sweep.schedule.has_ok_trial:
                sweep.schedule.cut_short()
            sweep.note.check(sweep.schedule.done, len(sweep.ask.listed))
        pool.reconcile(working=bool(sweep) and context.current.state == "running")
        if sweep and sweep.schedule.finished:
            context.step_soon()

    def _begin(self, sweep: _LaunchSweep) -> None:
        ask, model = sweep.ask, next((each.name for each in self._cards.values()), None)
        if not sweep.is_wanted() or (ask.gpu and model not in (None, ask.gpu.name)):
            self._in_hand = self._waiting.popleft()
            self._answer(
                LaunchAnswer(f"the workers time on a {model}, and its GPU is another model")
            )
            return
        self._cards |= {ask.gpu.uuid: ask.gpu} if ask.gpu else {}
        if (needed := (ask.python, ask.gpu and list(self._cards))) != self._pool_is_for:
            self.dismiss()
        if self.pool and self.pool.is_closed and self.workers:
            return
        self._in_hand, self._pool_is_for = self._waiting.popleft(), needed
        family = self._announce(ask)
        name = ask.kernel + family.began.suffix
        sweep.schedule.vote_of(Group(name, ask.shape)).is_of_launch = True
        for event in family.results_for(ask):
            sweep.schedule.recall(event)
        for other in [each for each in self.families.values() if each is not family][-_TEACHERS:]:
            for event in other.results if self._context.request.strategy == "model" else ():
                if isinstance(event, Trial) and event.candidate.kernel == name:
                    sweep.schedule.strategy.tell(Told.of(event, event.outcome.output_class))
        with contextlib.suppress(OSError):  # a worker then says that it cannot load it
            current = [sweep.folder.name, family.ids.start, name]
            write_whole(self._folder / "current", msgspec.json.encode(current))
        if not self.pool or self.pool.is_closed:
            self.pool = self._new_pool(sweep)
            self.pool.limits, self._guard = self.limits, MemorySupervisor(self.pool)
        self.pool.results.schedule = sweep.schedule

    def _announce(self, ask: LaunchAsk) -> _Family:
        recorder = self._context.recorder
        if family := self.families.get(ask.family):
            began = replace(family.began, time_s=recorder.now())
        else:
            label = zlib.crc32(group_key(ask.kernel, ask.shape).encode())
            twins = sum(each.began.label == label for each in self.families.values())
            first_id, suffix = self._reserve_ids(ask.ids), f" #{twins + 1}" if twins else ""
            began = LaunchBegan(recorder.now(), ask.family, first_id, ask.ids, label, suffix)
        recorder.record(began)
        who = format_kernel(ask.kernel + began.suffix, ask.shape)
        recorder.notice("launch", f"The job waits for {who}.")
        return self.families[ask.family]

    def _new_pool(self, sweep: _LaunchSweep) -> Pool:
        ask, device = sweep.ask, "auto" if sweep.ask.gpu else "interpreter"
        request = replace(self._context.request, python=ask.python, cwd=ask.cwd, device=device)
        context = dataclasses.replace(self._context, request=request, earlier=Header(request))
        context.children.worker_environment = ask.environment
        plan = _LaunchPlan(context, allow_changes=False)
        plan.spec = str(self._folder)
        if ask.gpu:
            plan.scouted = messages.Scouted(plan.spec, list(self._cards.values()), False)
        self._monitor.add_backend()
        return Pool(context, self._monitor, self._gpus, plan, sweep.schedule, self._on_message)

    def _on_message(self, pool: Pool, worker: Worker, message: messages.FromWorker | None) -> None:
        with self.giving_back():
            self._check_wanted()  # or a candidate would be blamed for the tensors that went with it
            inbox.handle(pool, worker, message)

    def _check_wanted(self) -> None:
        if self._in_hand and not self._in_hand.is_wanted():
            raise GpumonError("the job has stopped waiting")

    def _answer(self, answer: LaunchAnswer) -> None:
        sweep, self._in_hand, self._idle_since_s = self._in_hand, None, time.monotonic()
        if sweep:
            sweep.schedule.strategy.close()
            with contextlib.suppress(OSError):  # the job then sees its folder go
                if sweep.is_wanted():
                    write_whole(self._folder / f"{sweep.ask.key}.json", msgspec.json.encode(answer))
            shutil.rmtree(sweep.folder, ignore_errors=True)
            self._context.step_soon()

    def _result(self, sweep: _LaunchSweep) -> LaunchAnswer:
        family, groups = self.families[sweep.ask.family], Groups()
        for event in (results := family.results_for(sweep.ask)):
            groups.apply(event)
        [group] = groups.values()
        trials = (group.revisions.applied_to(t) for t in results if isinstance(t, Trial))
        outcomes = {each.candidate.id - family.ids.start: each.outcome for each in trials}
        if not (winner := group.winner()):
            error = next((each.error for each in outcomes.values() if each.error), "")
            fatal = [n for n, each in outcomes.items() if each.status in ("crashed", "timeout")]
            return LaunchAnswer(f"no config worked in a worker: {error}", fatal=fatal)
        times_ms = {n: each.time_ms for n, each in outcomes.items() if each.status == "ok"}
        best = winner.trial.candidate.id - family.ids.start
        times_ms[best] = winner.time_ms
        words = _in_words(winner, [*outcomes.values()])
        if (end := sweep.schedule.end) and end != "exhausted":
            seen = sum(place in outcomes for place in sweep.ask.listed)
            words += f" {partial_search(seen, len(sweep.ask.listed), True, end)}"
        self._context.recorder.notice("tuned", words)
        return LaunchAnswer(None, best, [times_ms.get(n) for n in range(len(sweep.ask.configs))])


def _in_words(winner: Winner, outcomes: list[Outcome]) -> str:
    candidate, statuses = winner.trial.candidate, Counter(each.status for each in outcomes)
    worked, wrong = statuses["ok"], statuses["wrong"]
    config = " ".join(f"{name}={value}" for name, value in candidate.config.items())
    gain = f", {winner.speedup:.2f} times as fast as what was shipped" if winner.speedup else ""
    doubt = (
        "" if winner.trial.outcome.checked or worked == 1 else " No majority confirms its output."
    )
    who = f"{candidate.kernel} {format_shape(candidate.shape)}".strip()
    count = f"{worked:,} of {len(outcomes):,} configs worked"
    count += f", and {wrong:,} gave a wrong result" if wrong else ""
    return f"Tuned {who}: {config or 'as launched'}{gain}. {count}.{doubt}"
