"""A sweep as the workload of a run: its pool and guard, its budget, and a full disk."""

import asyncio
import time
from collections.abc import Sequence

from gpumon.backend import control
from gpumon.backend.context import RunContext
from gpumon.backend.sampling.gpu_watch import GpuWatch, Holder
from gpumon.backend.sweep import inbox
from gpumon.backend.sweep.memory_supervisor import MemorySupervisor
from gpumon.backend.sweep.plan import Plan
from gpumon.backend.sweep.pool import Pool
from gpumon.backend.sweep.pool_monitor import PoolMonitor
from gpumon.protocol.commands import (
    Command,
    Continue,
    Pause,
    Reply,
    RestartWorkers,
    SetLimits,
    Stop,
)

_EXIT_PATIENCE_S = 3.0


class Tuning:
    def __init__(self, context: RunContext, allow_changes: bool) -> None:
        self._context, self._allow_changes = context, allow_changes
        self._recorder, self._schedule = context.recorder, context.history.schedule
        self.monitor = PoolMonitor(context.recorder, context.children, context.history.processes)
        self.gpus = GpuWatch(
            context.recorder, context.children, self.monitor, context.findings, self.holders
        )
        self._pool: Pool | None = None
        self._paused_for_disk = False

    @property
    def done(self) -> int:
        return self._schedule.done

    def begin(self) -> None:
        context, recorder = self._context, self._recorder
        history = context.history
        if history.is_resume:
            message = f"Resumed, with {self.done:,} candidates already done."
            recorder.notice("resume", message, "resumed")
        plan = Plan(context.folder, recorder, history.planned, self._allow_changes)
        self._pool = Pool(context, self.monitor, self.gpus, plan, inbox.handle)
        self._supervisor = MemorySupervisor(recorder, self.monitor, context.findings, self._pool)

    def step(self) -> float:
        assert self._pool
        self._check_disk()
        self._check_budget(self._pool)
        if self._schedule.finished and not self._recorder.journal.problem:
            futile = "No candidate worked." if self.done else "This shard has no candidates."
            self._context.end("finished", None if self._schedule.ok else futile)
            return 0
        self._supervisor.poll()
        self._pool.reconcile(working=self._context.present.state == "running")
        return min(self._pool.next_poll_s(), self._supervisor.next_poll_s)

    def poll(self) -> None:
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

    def extend_deadlines(self, seconds: float) -> None:
        for worker in self._pool.workers if self._pool else ():
            worker.extend_deadlines(seconds)

    def handle_command(self, command: Command) -> Reply:
        assert self._pool
        context = self._context
        if isinstance(command, RestartWorkers):
            return control.restart_workers(self._pool, command)
        if isinstance(command, SetLimits):
            return control.set_limits(self._pool, self._recorder, command)
        if isinstance(command, Pause):
            self._paused_for_disk = False
            if context.present.state != "paused":
                context.set_state("paused", None)
            return Reply(True, "Paused. Candidates in flight will finish.")
        if isinstance(command, Continue):
            if problem := self._recorder.journal.problem:
                return Reply(False, f"The run folder still cannot be written: {problem}.")
            if context.present.state != "running":
                context.set_state("running", None)
            return Reply(True, "Running.")
        if isinstance(command, Stop):
            context.end(
                "interrupted" if command.interrupted_by else "stopped", command.interrupted_by
            )
            return Reply(True, "Stopped.")
        return Reply(False, "That is for a job under `gpumon run`. A sweep has restart-workers.")

    async def close(self) -> None:
        if self._pool is None:
            return
        self._pool.close()
        children, deadline_s = self._context.children, time.monotonic() + _EXIT_PATIENCE_S
        while (self._pool.workers or children.end_strays()) and time.monotonic() < deadline_s:
            await asyncio.sleep(0.002)

    def _check_budget(self, pool: Pool) -> None:
        budget_s, schedule = self._context.folder.meta.request.budget_s, self._schedule
        planned = pool.plan.planned
        if budget_s is None or planned is None or not schedule.has_candidates:
            return
        if not schedule.done and planned.total:  # even the least budget buys one candidate
            return
        if self._context.history.clock.worked_s(self._recorder.now()) >= budget_s:
            schedule.cut_short()
            pool.results.settle_total()
            self._recorder.notice("budget", "The time budget is spent.", "budget spent")

    def _check_disk(self) -> None:
        context, journal = self._context, self._recorder.journal
        if journal.problem and context.present.state == "running":
            self._paused_for_disk = True
            context.set_state(
                "paused",
                f"Cannot write to {context.folder.path}: {journal.problem}. Free some space, "
                "and the run will continue by itself. No result is lost meanwhile.",
            )
        elif not journal.problem and self._paused_for_disk:
            self._paused_for_disk = False
            dropped, self._recorder.dropped = self._recorder.dropped, 0
            context.set_state("running", f"There is room again. {dropped:,} samples were left out.")
