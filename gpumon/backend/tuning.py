"""A sweep as the subject of a run: its pool and guard, its budget, and a full disk."""

import asyncio
import time
from collections.abc import Sequence

from gpumon.backend import control
from gpumon.backend.cards import Cards
from gpumon.backend.gpu_guard import GpuGuard
from gpumon.backend.gpu_watch import GpuWatch, Holder
from gpumon.backend.plan import Plan
from gpumon.backend.pool import Pool
from gpumon.backend.pool_monitor import PoolMonitor
from gpumon.backend.spawner import Spawner
from gpumon.backend.stage import Stage
from gpumon.backend.sweep import Sweep
from gpumon.backend.warden import Warden
from gpumon.protocol import Command, Continue, Pause, Reply, RestartWorkers, SetLimits, Stop

_EXIT_PATIENCE_S = 3.0


class Tuning:
    def __init__(self, stage: Stage, allow_changes: bool) -> None:
        self._stage, self._allow_changes = stage, allow_changes
        self._recorder, self._schedule = stage.recorder, stage.history.schedule
        self.monitor = PoolMonitor(stage.recorder, stage.children, stage.history.processes)
        self.gpus = GpuWatch(
            stage.recorder, stage.children, self.monitor, stage.board, self.holders
        )
        self._pool: Pool | None = None
        self._paused_for_disk = False

    @property
    def done(self) -> int:
        return self._schedule.done

    def begin(self) -> None:
        stage, recorder = self._stage, self._recorder
        history, request = stage.history, stage.folder.meta.request
        if history.is_resume:
            message = f"Resumed, with {self.done:,} candidates already done."
            recorder.notice("resume", message, "resumed")
        self._plan = plan = Plan(stage.folder, recorder, history.planned, self._allow_changes)
        cards = Cards(recorder, stage.board, self.gpus, plan, is_auto=request.device == "auto")
        gpu_guard = GpuGuard(recorder, self.gpus, cards)
        self._sweep = Sweep(recorder, self.gpus, gpu_guard, plan, self._schedule, request.trials)
        spawner = Spawner(request.python, stage.children)
        self._pool = Pool(
            recorder,
            self.monitor,
            self.gpus,
            cards,
            gpu_guard,
            spawner,
            plan,
            self._sweep,
            history.limits,
            stage.step_soon,
        )
        self._warden = Warden(recorder, self.monitor, stage.board, self._pool)

    def step(self) -> float:
        assert self._pool
        self._mind_disk()
        self._mind_budget()
        if self._schedule.finished and not self._recorder.journal.problem:
            futile = "No candidate worked." if self.done else "This shard has no candidates."
            self._stage.end("finished", None if self._schedule.ok else futile)
            return 0
        self._warden.look()
        self._pool.reconcile(working=self._stage.present.state == "running")
        return min(self._pool.next_look_s(), self._warden.next_look_s)

    def look(self) -> None:
        assert self._pool
        self._pool.watch()

    def reap(self) -> None:
        if self._pool:
            self._pool.reap()

    def holders(self) -> Sequence[Holder]:
        return self._pool.workers if self._pool else []

    def busy_s(self, source: str) -> float | None:
        workers = self._pool.workers if self._pool else ()
        return next((each.task_s for each in workers if each.source == source), None)

    def forgive(self, seconds: float) -> None:
        for worker in self._pool.workers if self._pool else ():
            worker.forgive(seconds)

    def obey(self, command: Command) -> Reply:
        assert self._pool
        stage = self._stage
        if isinstance(command, RestartWorkers):
            return control.restart_workers(self._pool, command)
        if isinstance(command, SetLimits):
            return control.set_limits(self._pool, self._recorder, command)
        if isinstance(command, Pause):
            self._paused_for_disk = False
            if stage.present.state != "paused":
                stage.set_state("paused", None)
            return Reply(True, "Paused. Candidates in flight will finish.")
        if isinstance(command, Continue):
            if problem := self._recorder.journal.problem:
                return Reply(False, f"The run folder still cannot be written: {problem}.")
            if stage.present.state != "running":
                stage.set_state("running", None)
            return Reply(True, "Running.")
        if isinstance(command, Stop):
            stage.end(
                "interrupted" if command.interrupted_by else "stopped", command.interrupted_by
            )
            return Reply(True, "Stopped.")
        return Reply(False, "That is for a job under `gpumon run`. A sweep has restart-workers.")

    async def close(self) -> None:
        if self._pool is None:
            return
        self._pool.close()
        children, deadline_s = self._stage.children, time.monotonic() + _EXIT_PATIENCE_S
        while (self._pool.workers or children.end_strays()) and time.monotonic() < deadline_s:
            await asyncio.sleep(0.002)

    def _mind_budget(self) -> None:
        budget_s, schedule = self._stage.folder.meta.request.budget_s, self._schedule
        planned = self._plan.planned
        if budget_s is None or planned is None or not schedule.has_candidates:
            return
        if not schedule.done and planned.total:  # even the least budget buys one candidate
            return
        if self._stage.history.clock.worked_s(self._recorder.now()) >= budget_s:
            schedule.cut_short()
            self._sweep.settle_total()
            self._recorder.notice("budget", "The time budget is spent.", "budget spent")

    def _mind_disk(self) -> None:
        stage, journal = self._stage, self._recorder.journal
        if journal.problem and stage.present.state == "running":
            self._paused_for_disk = True
            stage.set_state(
                "paused",
                f"Cannot write to {stage.folder.path}: {journal.problem}. Free some space, and the "
                "run will continue by itself. No result is lost meanwhile.",
            )
        elif not journal.problem and self._paused_for_disk:
            self._paused_for_disk = False
            dropped, self._recorder.dropped = self._recorder.dropped, 0
            stage.set_state("running", f"There is room again. {dropped:,} samples were left out.")
