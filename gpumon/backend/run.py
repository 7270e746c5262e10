"""One run's life in its backend: begin, obey commands, pause for a full disk, and end."""

import asyncio
import os
import signal
import socket
import time
import traceback
from collections.abc import Callable
from typing import Any

import msgspec

from gpumon import metrics
from gpumon.analysis.diagnosis.judge import KINDS, Judge
from gpumon.backend import control
from gpumon.backend.alerts import Alerts
from gpumon.backend.board import Board
from gpumon.backend.children import Children
from gpumon.backend.gpu_watch import GpuWatch
from gpumon.backend.history import read_history
from gpumon.backend.monitor import Monitor
from gpumon.backend.plan import Plan
from gpumon.backend.pool import Pool
from gpumon.backend.recorder import Recorder
from gpumon.backend.server import Server
from gpumon.backend.spawner import Spawner
from gpumon.backend.sweep import Sweep
from gpumon.backend.warden import Warden
from gpumon.errors import GpumonError, InputError
from gpumon.protocol import (
    VERSION,
    Began,
    Command,
    Continue,
    Hello,
    Pause,
    Reply,
    RestartWorkers,
    Sample,
    SetLimits,
    StateChanged,
)
from gpumon.records import State
from gpumon.runlog.folder import RunFolder, Summary
from gpumon.runlog.journal import JournalWriter
from gpumon.sensors import clocks, memory, processes
from gpumon.units import format_duration

_IDLE_LOOK_S = 1.0
_MIN_JUDGE_S = 0.4
_SUMMARY_EVERY_S = 1.0
_IDLE_SUMMARY_EVERY_S = 5.0
_EXIT_PATIENCE_S = 3.0


class Run:
    def __init__(self, folder: RunFolder, allow_changes: bool) -> None:
        self._folder, self._request = folder, folder.meta.request
        self._allow_changes = allow_changes
        self._history = read_history(folder)
        self._schedule, self._clock = self._history.schedule, self._history.clock
        self._recorder = Recorder(JournalWriter(folder.journal), self._history.last_s)
        self._children = Children()
        self._socket_path = self._children.scratch / "socket"
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[StateChanged] = self._loop.create_future()
        self._state: State = "running"
        self._paused_for_disk = False
        self._step_scheduled = False
        self._next_look: asyncio.TimerHandle | None = None
        self._clocks = clocks.Clocks.read()
        self._summary = Summary("running")
        self._judge = Judge(self._request, processes.read_command)
        self._judged_s = 0.0

    async def serve(self, parent: socket.socket) -> None:
        recorder, journal = self._recorder, self._recorder.journal
        self._loop.set_exception_handler(lambda _, context: self._fail(context))
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
        self._loop.add_signal_handler(signal.SIGINT, self._end, "stopped", None)
        for number in (signal.SIGTERM, signal.SIGHUP):
            reason = f"The backend received {number.name}."
            self._loop.add_signal_handler(number, self._end, "interrupted", reason)
        hello = Hello(VERSION, self._folder.meta.id, os.getpid())
        server = Server(self._socket_path, hello, journal, self._obey)
        server.add(parent)
        recorder.on_recorded, recorder.on_event = server.wake, self._judge.apply
        self._alerts = Alerts(self._folder, recorder, self._children)
        self._board = Board(recorder, self._history.findings, self._alerts.send)
        limit_bytes = memory.host().read().limit_bytes
        began = Began(recorder.now(), time.time(), os.getpid(), os.uname()[1], limit_bytes)
        recorder.record(began)
        self._clock.apply(began)
        self._schedule.recall(began)
        self._history.findings.apply(began)
        self._monitor = Monitor(recorder, self._children, self._history.processes)
        self._gpus = GpuWatch(recorder, self._children, self._monitor, self._board)
        self._pool: Pool | None = None
        self._plan: Plan | None = None
        self._write_summary()
        self._loop.call_soon(self._begin)

        ending = await self._ended
        await self._close_pool()
        self._gpus.close()
        await self._alerts.finish()
        self._monitor.close()
        self._set_state(ending.state, ending.reason, ending.bad_input)
        await server.flush(patience_s=1.0)
        journal.close()

    def _begin(self) -> None:
        history, recorder = self._history, self._recorder
        if history.is_resume:
            message = f"Resumed, with {self._schedule.done:,} candidates already done."
            recorder.notice("resume", message, "resumed")
        self._plan = plan = Plan(self._folder, recorder, history.planned, self._allow_changes)
        self._sweep = Sweep(recorder, self._gpus, plan, self._schedule, self._request.trials)
        spawner = Spawner(self._request.python, self._children)
        self._pool = pool = Pool(
            recorder,
            self._monitor,
            self._gpus,
            spawner,
            plan,
            self._sweep,
            history.limits,
            self._step_soon,
        )
        self._warden = Warden(recorder, self._monitor, self._board, pool)
        self._clocks = clocks.Clocks.read()
        self._step()
        self._every(self._request.interval_s, lambda: self._sample(pool))

    def _sample(self, pool: Pool) -> None:
        self._mind_clocks(pool)
        self._monitor.sample_host()
        self._gpus.sample(pool.workers)
        if time.monotonic() - self._judged_s >= _MIN_JUDGE_S:
            self._diagnose()
        if self._next_look and self._request.interval_s >= _IDLE_LOOK_S / 2:
            self._next_look.cancel()  # waking once costs less than waking twice
            self._look()

    def _diagnose(self) -> None:
        self._judged_s = time.monotonic()
        if news := self._judge.news():
            self._recorder.record(news)
        findings = [*self._judge.findings(), *self._monitor.orphans.findings()]
        self._board.replace((*KINDS, "orphan"), findings)

    def _every(self, interval_s: float, action: Callable[[], None]) -> None:
        def repeat(due_s: float) -> None:
            if not self._ended.done():
                next_s = max(due_s + interval_s, self._loop.time() + interval_s / 2)
                self._loop.call_at(next_s, repeat, next_s)
                action()

        repeat(self._loop.time())

    def _step_soon(self) -> None:
        if not self._step_scheduled:
            self._step_scheduled = True
            self._loop.call_soon(self._step)

    def _step(self) -> None:
        self._step_scheduled = False
        pool, schedule = self._pool, self._schedule
        if self._ended.done() or pool is None:
            return
        self._mind_disk()
        self._mind_budget()
        if schedule.finished and not self._recorder.journal.problem:
            self._end("finished", None if schedule.ok else "No candidate worked.")
            return
        self._warden.look()
        pool.reconcile(working=self._state == "running")
        self._look_within(min(1.1 * _IDLE_LOOK_S, pool.next_look_s(), self._warden.next_look_s))

    def _look_within(self, delay_s: float) -> None:
        due_s = self._loop.time() + delay_s
        if self._next_look is None or due_s < self._next_look.when():
            if self._next_look:
                self._next_look.cancel()
            self._next_look = self._loop.call_at(due_s, self._look)

    def _look(self) -> None:
        """What no worker's message would bring about. It comes as seldom as is safe."""
        self._next_look = None
        if self._pool and not self._ended.done():
            self._mind_clocks(self._pool)
            self._pool.watch()
            self._alerts.tend()
            self._step()
            is_idle = self._summary.done == self._schedule.done and self._summary.total
            age_s = self._recorder.now() - self._summary.duration_s
            if age_s >= (_IDLE_SUMMARY_EVERY_S if is_idle else _SUMMARY_EVERY_S):
                self._write_summary()

    def _mind_clocks(self, pool: Pool) -> None:
        before, self._clocks = self._clocks, clocks.Clocks.read()
        lapse, recorder = clocks.lapse(before, self._clocks, _IDLE_LOOK_S), self._recorder
        if lapse.frozen_s:
            for worker in pool.workers:
                worker.forgive(lapse.frozen_s + _IDLE_LOOK_S)
            recorder.record(Sample(recorder.now(), {metrics.RSS: {}}))
            message = (
                f"The backend was held still for {format_duration(lapse.frozen_s + _IDLE_LOOK_S)}."
            )
            recorder.notice("frozen", f"{message} That counts towards no timeout.", "held still")
        if lapse.suspended_s:
            message = f"The machine slept for {format_duration(lapse.suspended_s)}."
            recorder.notice("suspend", f"{message} The run's clock stood still.", "machine slept")
        if lapse.clock_set_s:
            way = "forward" if lapse.clock_set_s > 0 else "back"
            message = (
                f"The system clock was set {way} by {format_duration(abs(lapse.clock_set_s))}."
            )
            recorder.notice("clock", f"{message} The run's clock is not affected.")

    def _reap(self) -> None:
        if self._pool:
            self._pool.reap()
        self._alerts.tend()
        self._children.end_strays()
        self._step_soon()

    def _mind_budget(self) -> None:
        budget_s, schedule = self._request.budget_s, self._schedule
        planned = self._plan.planned if self._plan else None
        if budget_s is None or planned is None or not schedule.has_candidates:
            return
        if not schedule.done and planned.total:  # even the least budget buys one candidate
            return
        if self._clock.worked_s(self._recorder.now()) >= budget_s:
            schedule.cut_short()
            self._sweep.settle_total()
            self._recorder.notice("budget", "The time budget is spent.", "budget spent")

    def _mind_disk(self) -> None:
        journal = self._recorder.journal
        if journal.problem:
            journal.flush()
        if journal.problem and self._state == "running":
            self._paused_for_disk = True
            self._set_state(
                "paused",
                f"Cannot write to {self._folder.path}: {journal.problem}. Free some space, and the "
                "run will continue by itself. No result is lost meanwhile.",
            )
        elif not journal.problem and self._paused_for_disk:
            self._paused_for_disk = False
            dropped, self._recorder.dropped = self._recorder.dropped, 0
            self._set_state("running", f"There is room again. {dropped:,} samples were left out.")

    def _obey(self, command: Command) -> Reply:
        if self._ended.done() or self._pool is None:
            return Reply(False, "The run is ending.")
        self._step_soon()
        if isinstance(command, RestartWorkers):
            return control.restart_workers(self._pool, command)
        if isinstance(command, SetLimits):
            return control.set_limits(self._pool, self._recorder, command)
        if isinstance(command, Pause):
            self._paused_for_disk = False
            if self._state != "paused":
                self._set_state("paused")
            return Reply(True, "Paused. Candidates in flight will finish.")
        if isinstance(command, Continue):
            if problem := self._recorder.journal.problem:
                return Reply(False, f"The run folder still cannot be written: {problem}.")
            if self._state != "running":
                self._set_state("running")
            return Reply(True, "Running.")
        self._end("interrupted" if command.interrupted_by else "stopped", command.interrupted_by)
        return Reply(True, "Stopped.")

    def _set_state(self, state: State, reason: str | None = None, bad_input: bool = False) -> None:
        self._state = state
        event = StateChanged(self._recorder.now(), state, reason, bad_input)
        self._recorder.record(event)
        self._clock.apply(event)
        self._write_summary()

    def _write_summary(self) -> None:
        planned = (self._plan and self._plan.planned) or self._history.planned
        summary = Summary(
            self._state, None, self._schedule.done, None, self._recorder.now(), os.getpid()
        )
        if planned:
            summary = msgspec.structs.replace(summary, name=planned.name, total=planned.total)
        if not self._ended.done():
            summary = msgspec.structs.replace(summary, socket=str(self._socket_path))
        self._summary = summary
        self._folder.write_summary(summary)

    def _end(self, state: State, reason: str | None, bad_input: bool = False) -> None:
        if not self._ended.done():
            self._ended.set_result(StateChanged(0, state, reason, bad_input))

    def _fail(self, context: dict[str, Any]) -> None:
        """Any callback may end the run by raising."""
        error = context.get("exception")
        if isinstance(error, GpumonError):
            reason = str(error)
        else:
            traceback.print_exception(error or RuntimeError(context["message"]))
            reason = f"The backend failed: {error!r}. See {self._folder.backend_log}."
        bad_input = isinstance(error, InputError)
        refused_resume = bad_input and self._history.planned is not None
        self._end(self._history.state if refused_resume else "failed", reason, bad_input)

    async def _close_pool(self) -> None:
        if self._pool is None:
            return
        self._monitor.sample_host()
        self._diagnose()
        self._pool.close()
        deadline_s = time.monotonic() + _EXIT_PATIENCE_S
        while (self._pool.workers or self._children.end_strays()) and time.monotonic() < deadline_s:
            await asyncio.sleep(0.002)
