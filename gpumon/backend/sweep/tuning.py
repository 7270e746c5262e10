"""A sweep as the workload of a run: its pool and guard, its budget, and a full disk."""

import asyncio
import math
import time

from gpumon.backend.children import Children
from gpumon.backend.context import RunContext
from gpumon.backend.sampling.gpu_watch import GpuWatch
from gpumon.backend.sampling.stack_reader import StackReader
from gpumon.backend.sweep import inbox
from gpumon.backend.sweep.memory_supervisor import MemorySupervisor
from gpumon.backend.sweep.plan import Plan
from gpumon.backend.sweep.pool import Pool
from gpumon.backend.sweep.pool_monitor import PoolMonitor
from gpumon.backend.sweep.schedule import Schedule
from gpumon.backend.sweep.strategies import LongSweepNote, strategy_for
from gpumon.backend.sweep.worker import Worker
from gpumon.protocol import commands
from gpumon.protocol.commands import Reply
from gpumon.protocol.endings import RunEnding
from gpumon.protocol.events import Event, ProcessStarted

_EXIT_PATIENCE_S = 3.0
_BUDGET_POLL_S = 0.1


async def await_exits(workers: list[Worker], children: Children) -> None:
    """``workers`` is a closed pool's own list, which empties as they are reaped."""
    deadline_s = time.monotonic() + _EXIT_PATIENCE_S
    while (workers or children.end_strays()) and time.monotonic() < deadline_s:
        await asyncio.sleep(0.002)


class Tuning:
    def __init__(self, context: RunContext, allow_changes: bool) -> None:
        self._context, self._allow_changes = context, allow_changes
        self._recorder, request = context.recorder, context.request
        self._schedule = Schedule(strategy_for(context), is_shard=bool(request.parts))
        self._workers: list[Worker] = []
        """The pool's, once that has begun."""
        self.monitor = PoolMonitor(context)
        self.gpus = GpuWatch(context, self.monitor, lambda: self._workers)
        self.stacks = StackReader(self.monitor)
        self._paused_for_disk = False
        self._long_note = LongSweepNote(context)

    def recall(self, event: Event) -> None:
        self._schedule.recall(event)
        if isinstance(event, ProcessStarted):
            self.monitor.last_serial = max(self.monitor.last_serial, int(event.source[1:]))

    def begin(self) -> None:
        context = self._context
        self.monitor.add_backend()
        if context.earlier.began:
            message = f"Resumed, with {context.done:,} candidates already done."
            self._recorder.notice("resume", message, "resumed")
        plan = Plan(context, self._allow_changes)
        self._pool = Pool(context, self.monitor, self.gpus, plan, self._schedule, inbox.handle)
        self._workers, self._supervisor = self._pool.workers, MemorySupervisor(self._pool)

    def step(self) -> float:
        self._check_disk()
        self._check_budget()
        self._check_search()
        context = self._context
        if self._schedule.finished and not self._recorder.journal.problem:
            futile = "No candidate worked." if context.done else "This shard has no candidates."
            if self._schedule.is_stopping:
                context.end("stopped", None)
            else:
                context.end("finished", None if self._schedule.has_ok_trial else futile)
            return 0
        self._supervisor.poll()
        self._pool.reconcile(working=context.current.state == "running")
        # A stall is measured only as closely as the polls come.
        budget_poll_s = max(_BUDGET_POLL_S, (context.request.budget_s or math.inf) / 200)
        return min(self._pool.next_poll_s(), self._supervisor.next_poll_s, budget_poll_s)

    def poll(self) -> None:
        self._pool.watch()

    def reap(self) -> None:
        if self._workers:
            self._pool.reap()

    def busy_s(self, source: str) -> float | None:
        return next((each.task_s for each in self._workers if each.source == source), None)

    def printed_bytes(self) -> int | None:
        return self._recorder.printed_bytes

    def extend_deadlines(self, seconds: float) -> None:
        for worker in self._workers:
            worker.extend_deadlines(seconds)

    def handle_command(self, command: commands.Command) -> Reply:
        context = self._context
        match command:
            case commands.RestartWorkers():
                return self._pool.restart(command)
            case commands.SetLimits():
                return self._pool.set_limits(command)
            case commands.Pause():
                self._paused_for_disk = False
                if context.current.state != "paused":
                    context.set_state("paused", None)
                return Reply(True, "Paused. Candidates in flight will finish.")
            case commands.Continue():
                if problem := self._recorder.journal.problem:
                    return Reply(False, f"The run folder still cannot be written: {problem}.")
                if context.current.state != "running":
                    context.set_state("running", None)
                return Reply(True, "Running.")
            case commands.Stop(after_finals=True) if self._schedule.stop_after_finals():
                if not (reply := self.handle_command(commands.Continue())).ok:
                    return reply
                message = "Stopping once the finalists are timed. Stop again to end it now."
                self._recorder.notice("finalists", message, code="stopping")
                return Reply(True, message)
            case commands.Stop(interrupted_by=reason):
                ending = RunEnding("stopped", reason) if command.will_go_on else None
                context.end("interrupted" if reason else "stopped", reason, ending=ending)
                return Reply(True, "Stopped.")
        return Reply(False, "That is for a job under `gpumon run`. A sweep has restart-workers.")

    async def close(self) -> None:
        self._schedule.strategy.close()
        if self._workers:
            self._pool.close()
        await await_exits(self._workers, self._context.children)

    def _check_search(self) -> None:
        schedule, planned = self._schedule, self._pool.plan.planned
        if planned and schedule.has_candidates:
            self._long_note.check(schedule.done, planned.total)
        elif planned and schedule.end != planned.end:  # the model ends between two results
            self._pool.results.settle_total()

    def _check_budget(self) -> None:
        context, planned = self._context, self._pool.plan.planned
        budget_s = context.request.budget_s
        if budget_s is None or planned is None or not self._schedule.has_candidates:
            return
        if not context.done and planned.total and not self._schedule.has_listed_in_vain:
            return  # even the least budget buys one candidate
        earlier_s = context.earlier.clock.worked_s(context.earlier.time_s)
        if earlier_s + context.current.clock.worked_s(self._recorder.now()) >= budget_s:
            self._schedule.cut_short()
            self._pool.results.settle_total()
            self._recorder.notice("budget", "The time budget is spent.", "budget spent")

    def _check_disk(self) -> None:
        context, journal = self._context, self._recorder.journal
        if journal.problem and context.current.state == "running":
            self._paused_for_disk = True
            context.set_state(
                "paused",
                "Cannot write to the run's folder. Free some space, "
                "and the run will continue by itself. No result is lost meanwhile.",
            )
        elif not journal.problem and self._paused_for_disk:
            self._paused_for_disk = False
            dropped, self._recorder.dropped = self._recorder.dropped, 0
            context.set_state("running", f"There is room again. {dropped:,} samples were left out.")
