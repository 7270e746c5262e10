"""A run's life in its backend, whatever its workload: begin, sample, judge, take commands, end."""

import asyncio
import os
import signal
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from gpumon.backend.alerts import Alerts
from gpumon.backend.children import Children
from gpumon.backend.context import RunContext
from gpumon.backend.folder_watch import FolderWatch
from gpumon.backend.heartbeat_thread import HeartbeatThread
from gpumon.backend.inspector import Inspector
from gpumon.backend.recorder import Recorder
from gpumon.backend.sampling.gpu_watch import GpuWatch
from gpumon.backend.sampling.monitor import Monitor
from gpumon.backend.sampling.stack_reader import StackReader
from gpumon.backend.sealer import Sealer
from gpumon.backend.server import ViewerServer
from gpumon.backend.shortage import Shortage
from gpumon.backend.stalls import Stalls
from gpumon.errors import GpumonError, InputError
from gpumon.findings.health import health_of
from gpumon.findings.judge import Judge
from gpumon.findings.kinds import left_on_gpu
from gpumon.findings.log import FindingLog
from gpumon.findings.lookups import Lookups
from gpumon.protocol.commands import VERSION, Command, Hello, Inspect, Reply
from gpumon.protocol.endings import ABNORMAL, RunEnding
from gpumon.protocol.events import Began, Event, StateChanged
from gpumon.protocol.records import State
from gpumon.runlog import mailbox
from gpumon.runlog.folder import RunFolder, Summary
from gpumon.runlog.journal import JournalWriter
from gpumon.runlog.reader import FolderReader
from gpumon.runlog.segments import SEGMENT_BYTES
from gpumon.sensors import activity, memory, processes
from gpumon.state.findings import Findings, died
from gpumon.state.header import Header

_IDLE_POLL_S = 1.0
_MIN_JUDGE_S = 0.4
_SUMMARY_EVERY_S = 1.0
_IDLE_SUMMARY_EVERY_S = 5.0
_END_COMMAND_WAIT_S = 10.0


class Workload(Protocol):
    """A sweep, or another program's job. It records nothing before ``begin``."""

    gpus: GpuWatch
    stacks: StackReader

    @property
    def monitor(self) -> Monitor: ...

    def recall(self, event: Event) -> None:
        """Take in what earlier backends recorded, and then this backend's ``Began``."""

    def begin(self) -> None:
        """It may raise, which ends the run."""

    def step(self) -> float:
        """Act on what has changed. Returns the seconds for which it may now be left alone."""

    def poll(self) -> None:
        """Check on what no message would announce. A step follows."""

    def reap(self) -> None: ...

    def busy_s(self, source: str) -> float | None: ...

    def printed_bytes(self) -> int | None: ...

    def handle_command(self, command: Command) -> Reply: ...

    def extend_deadlines(self, seconds: float) -> None:
        """Everything stood still for this long."""

    async def close(self) -> None: ...


class Run:
    def __init__(
        self,
        folder: RunFolder,
        scratch: Path | None,
        heartbeat: HeartbeatThread,
        make_workload: Callable[[RunContext], Workload],
    ) -> None:
        self._folder, self._request, self._heartbeat = folder, folder.meta.request, heartbeat
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[StateChanged] = self._loop.create_future()
        lookups = Lookups(
            processes.read_command,
            lambda source: self._workload.busy_s(source),
            lambda uuid: self._workload.gpus.holders_of(uuid),
            lambda pid: activity.ActivityMeter(pid).read,
            activity.read_wait,
            lambda: self._workload.printed_bytes(),
            lambda pids, since_s: self._workload.stacks.stacks_of(pids, since_s),
            droppable_bytes=lambda: self._workload.monitor.total.droppable_bytes(),
            pattern_of=lambda metric, pid: self._workload.monitor.holdings.pattern_of(metric, pid),
            shares_of=lambda pid, since_s: self._workload.monitor.makeups.shares_of(pid, since_s),
        )
        self._judge = Judge(self._request, lookups)
        journal = JournalWriter(folder.anchor / folder.journal.name)
        self._recorder = recorder = Recorder(journal, self._judge.apply)
        self._findings, children = Findings(), Children(scratch, folder)
        shortage = Shortage(recorder, may_probe=self._request.job is None)
        self._alerts = Alerts(folder, recorder, children, shortage)
        self._context = RunContext(
            folder=folder,
            request=self._request,
            earlier=Header(self._request),
            current=self._judge.current,
            recorder=recorder,
            children=children,
            shortage=shortage,
            findings=FindingLog(
                recorder.now,
                recorder.record,
                self._findings,
                self._alerts.send,
                self._judge.current,
            ),
            step_soon=self._step_soon,
            set_state=self._set_state,
            end=self._end,
        )
        self._socket_path = children.scratch / "socket"
        self._workload: Workload = make_workload(self._context)
        self._inspector = Inspector(self._context, self._findings)
        self._has_begun = self._step_scheduled = self._is_refused = False
        self._next_poll: asyncio.TimerHandle | None = None
        self._stalls, self._folder_watch = Stalls(recorder), FolderWatch(self._context)
        self._judged_s = self._mail_read_s = 0.0

    async def serve(self, viewer: int | None) -> None:
        context, recorder, journal = self._context, self._recorder, self._recorder.journal
        for event in FolderReader(self._folder.anchor, samples=False).events():
            context.earlier.apply(event)
            self._recall(event)
        recorder.start_clock(context.earlier.time_s)
        self._loop.set_exception_handler(lambda _, failure: self._fail(failure))
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
        self._loop.add_signal_handler(signal.SIGINT, self._end, "stopped", None)
        for number in (signal.SIGTERM, signal.SIGHUP):
            reason = f"The backend received {number.name}."
            self._loop.add_signal_handler(number, self._end, "interrupted", reason)
        hello = Hello(VERSION, self._folder.meta.id, os.getpid())
        server = ViewerServer(self._socket_path, hello, journal, self._handle_command)
        self._server = server
        self._keep_socket()
        if viewer is not None:
            server.add(viewer)
        self._sealer = Sealer(context, server.journal_was_set_aside)
        recorder.on_recorded = server.wake
        limit_bytes = memory.host().read().limit_bytes
        began = Began(recorder.now(), time.time(), os.getpid(), os.uname()[1], limit_bytes)
        recorder.record(began)
        self._recall(began)
        for start in (self._heartbeat.start, journal.start_syncing, context.children.start_janitor):
            context.shortage.start_when_possible(start)
        self._alerts.begin()
        mailbox.open_box(self._folder.anchor)
        self._write_summary()
        self._loop.call_soon(self._begin)

        ending = await self._ended
        self._folder_watch.make_room()
        if self._has_begun:
            self._check_clocks()
            self._workload.monitor.sample_host()
            self._diagnose(is_last=True)
        if ending.ending and ending.ending.cause in ABNORMAL and not self._is_refused:
            context.findings.post(died(ending.ending))
        if ending.ending and ending.ending.survivors:
            context.findings.post(left_on_gpu(ending.ending.survivors))
        await self._workload.close()
        self._workload.gpus.close()
        await self._inspector.finish(is_hurried=ending.state in ("interrupted", "stopped"))
        await self._alerts.finish()
        self._workload.monitor.close()
        is_pressed = ending.state == "interrupted"  # SIGKILL may follow, and sealing takes seconds
        if not is_pressed:
            await self._sealer.finish()
        self._record_status(ending)
        if is_pressed:
            await self._sealer.finish()
        if not self._folder.is_deleted():
            mailbox.close_box(self._folder.anchor)
        await server.flush(patience_s=1.0)
        journal.close()

    def run_end_command(self) -> None:
        """Once the run's lock is free, so that the command can export or resume it."""
        status, commands = self._context.current.status, self._alerts.commands
        self._context.children.tell_janitor_all_is_said()
        if status.ending and not self._is_refused:
            commands.run_last(
                commands.for_ending(status.ending, status.time_s), _END_COMMAND_WAIT_S
            )

    def _recall(self, event: Event) -> None:
        self._findings.apply(event)
        self._workload.recall(event)

    def _begin(self) -> None:
        self._folder_watch.begin()
        self._workload.begin()
        self._has_begun, self._stalls = True, Stalls(self._recorder)
        self._step()
        self._repeat_sample(self._loop.time())

    def _repeat_sample(self, due_s: float) -> None:
        if self._ended.done():
            return
        interval_s, workload = self._request.interval_s, self._workload
        next_s = max(due_s + interval_s, self._loop.time() + interval_s / 2)
        self._loop.call_at(next_s, self._repeat_sample, next_s)
        self._check_clocks()
        workload.monitor.sample_host()
        workload.gpus.sample()
        if time.monotonic() - self._judged_s >= _MIN_JUDGE_S:
            self._diagnose()
        if self._next_poll and interval_s >= _IDLE_POLL_S / 2:
            self._next_poll.cancel()  # waking once costs less than waking twice
            self._poll()

    def _diagnose(self, is_last: bool = False) -> None:
        self._judged_s = time.monotonic()
        if news := self._judge.news():
            self._recorder.record(news)
        findings = [*self._judge.findings(), *self._workload.monitor.findings()]
        self._context.findings.update(self._inspector.explain(findings, not is_last), is_last)

    def _step_soon(self) -> None:
        if not self._step_scheduled:
            self._step_scheduled = True
            self._loop.call_soon(self._step)

    def _step(self) -> None:
        self._step_scheduled = False
        if self._ended.done() or not self._has_begun:
            return
        self._check_clocks()  # after a freeze, a signal or a message can come before the poll
        self._folder_watch.check_disk()
        if self._ended.done():
            return
        due_s = self._loop.time() + min(1.1 * _IDLE_POLL_S, self._workload.step())
        if self._next_poll is None or due_s < self._next_poll.when():
            if self._next_poll:
                self._next_poll.cancel()
            self._next_poll, self._stalls.due_s = self._loop.call_at(due_s, self._poll), due_s

    def _poll(self) -> None:
        """What no message would bring about. It comes as seldom as is safe."""
        self._next_poll = None
        if self._ended.done():
            return
        self._check_clocks()
        self._context.shortage.poll()
        self._keep_socket()
        self._workload.poll()
        self._alerts.poll()
        # A viewer of many parts replays the unsealed end of each.
        self._sealer.poll(SEGMENT_BYTES // 8 if self._request.parts else SEGMENT_BYTES)
        if time.monotonic() - self._mail_read_s >= _IDLE_POLL_S / 2:
            self._mail_read_s = time.monotonic()
            self._folder_watch.check_place()
            if not self._folder_watch.is_deleted:
                mailbox.answer(self._folder.anchor, self._handle_command)
        self._step()
        is_idle = self._summary.done == self._context.done and self._summary.name
        age_s = self._recorder.now() - self._summary.duration_s
        if age_s >= (_IDLE_SUMMARY_EVERY_S if is_idle else _SUMMARY_EVERY_S):
            self._write_summary()

    def _check_clocks(self) -> None:
        if stalled_s := self._stalls.check():
            for each in (self._workload, self._workload.gpus, self._alerts):
                each.extend_deadlines(stalled_s)
        if stalled_s or self._stalls.has_slept:
            self._heartbeat.beat()

    def _keep_socket(self) -> None:
        self._context.children.restore_scratch()
        if self._context.children.has_scratch:
            self._server.listen()

    def _reap(self) -> None:
        self._workload.reap()
        self._alerts.poll()
        self._sealer.poll()
        self._context.children.end_strays()
        self._step_soon()

    def _handle_command(self, command: Command) -> Reply:
        if self._ended.done() or not self._has_begun:
            return Reply(False, "The run is ending.")
        self._check_clocks()
        self._step_soon()
        if isinstance(command, Inspect):
            return self._inspector.request(command)
        return self._workload.handle_command(command)

    def _set_state(self, state: State, reason: str | None) -> None:
        self._record_status(StateChanged(0, state, reason))

    def _record_status(self, status: StateChanged) -> None:
        self._recorder.record(replace(status, time_s=self._recorder.now()))
        self._write_summary()

    def _write_summary(self) -> None:
        context, request = self._context, self._request
        planned = context.current.plan or context.earlier.plan
        part = f" ({request.part_kind} {request.part}/{request.parts})" if request.parts else ""
        health = health_of(context.current, self._findings)
        self._summary = Summary(
            state=context.current.state,
            name=planned.name + part if planned else None,
            done=context.done,
            total=planned.total if planned and planned.total else None,
            duration_s=self._recorder.now(),
            pid=os.getpid(),
            socket=None if self._ended.done() else str(self._socket_path),
            cause=ending.cause if (ending := context.current.status.ending) else None,
            step=context.current.last_step,
            left_s=None if context.earlier.done else context.current.left_s(),
            health=health.word,
            level=health.level,
            message=health.message and self._recorder.secrets.hide(health.message),
        )
        if not self._folder.is_deleted():
            self._folder.write_summary(self._summary)

    def _end(
        self,
        state: State,
        reason: str | None,
        bad_input: bool = False,
        code: str | None = None,
        *,
        ending: RunEnding | None = None,
    ) -> None:
        if state == "finished":
            self._folder_watch.check_place()  # which may end it otherwise
        if self._ended.done():
            return
        current = self._context.current
        ending = ending or RunEnding("signal" if state == "interrupted" else state, reason)
        ending = replace(
            ending,
            in_flight=ending.in_flight or current.processes.in_flight(),
            total_bytes=ending.total_bytes or self._workload.monitor.last_total_bytes(),
            limit_bytes=current.limit_bytes,
        )
        self._ended.set_result(StateChanged(0, state, reason, bad_input, code, ending))

    def _fail(self, failure: dict[str, Any]) -> None:
        """Any callback may end the run by raising."""
        error = failure.get("exception")
        if isinstance(error, GpumonError):
            reason, code = str(error), error.code
        else:
            traceback.print_exception(error or RuntimeError(failure["message"]))
            reason, code = f"The backend failed: {error!r}. See {self._folder.backend_log}.", None
        bad_input, earlier = isinstance(error, InputError), self._context.earlier
        if not (bad_input and earlier.plan):
            self._end("failed", reason, bad_input, code)
        elif not self._ended.done():  # a resume that is refused leaves the run as it was
            self._is_refused = True
            state = "interrupted" if earlier.is_live else earlier.state
            ending = RunEnding("lost") if earlier.is_live else earlier.status.ending
            self._ended.set_result(StateChanged(0, state, reason, bad_input, code, ending))
