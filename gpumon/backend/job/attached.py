"""A job that gpumon only watches. It is not touched unless the user says so."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from gpumon.backend import control, policy
from gpumon.backend.context import RunContext
from gpumon.backend.job import exits
from gpumon.backend.job.ledger import Author, Ledger
from gpumon.backend.job.logs import JobLogs
from gpumon.backend.job.monitor import JobMonitor
from gpumon.backend.job.signaller import Signaller
from gpumon.backend.recorder import Freed
from gpumon.backend.sampling.allocators import Holder
from gpumon.backend.sampling.gpu_watch import GpuWatch
from gpumon.backend.sampling.stack_reader import StackReader
from gpumon.errors import InputError
from gpumon.findings.words.endings import describe
from gpumon.findings.words.host import AtLimit
from gpumon.formats.tuner_logs.entries import Entry
from gpumon.protocol import commands
from gpumon.protocol.commands import Reply
from gpumon.protocol.endings import RunEnding, Survivor
from gpumon.protocol.events import Event, LimitsChanged, Planned
from gpumon.protocol.limits import limits_of
from gpumon.protocol.records import State
from gpumon.sensors import memory, memory_files, processes
from gpumon.sensors.exits import ExitWatch
from gpumon.sensors.tree import Member
from gpumon.units import format_size, printable
from gpumon.views import wording

_KILL_AFTER_S = 10.0
_STRAGGLERS_S = 2.0
_BUSY_POLL_S = 0.05


class AttachedJob:
    monitor_class = JobMonitor

    def __init__(self, context: RunContext, replay: Path | None = None) -> None:
        assert context.request.job
        self._context, self._job = context, context.request.job
        self._recorder, self._current = context.recorder, context.current
        pid = self._job.pid
        host = memory.HostMemory(pid=pid) if pid else memory.host()
        self.monitor = self.monitor_class(context, host)
        environment = _environment_of(pid) if pid else os.environ
        self.gpus = GpuWatch(context, self.monitor, self.holders, environment)
        self.stacks = StackReader(self.monitor, self._open_memory)
        self.monitor.makeups.open_memory = self._open_memory
        self._signaller = Signaller(self.monitor.tree, context.children)
        self._ledger = Ledger(context.recorder, replay)
        self._root: Member | None = None
        self._exit: ExitWatch | None = None
        self._stopped_for: str | None = None
        self._logger = Author("", 0)
        """Whom the lines of a log are put down to."""
        self._logs = JobLogs(context.recorder, self._add_logged)
        self._root_ended_s: float | None = None
        self._kill_at_s: float | None = None
        self._paused_s = 0.0
        self._is_stopping = self._is_over_limit = False

    def recall(self, event: Event) -> None:
        """A job's run is never resumed."""

    def begin(self) -> None:
        job, pid = self._job, self._job.pid or 0
        if not self._take_root(pid, job.start_ticks or 0):
            raise InputError(f"Process {pid} has ended.")
        self._plan(f"PID {pid}")
        for path in job.logs:
            self._logs.follow(Path(path))
        if not job.logs:
            self._logs.follow_streams([main.pid for main in self.monitor.mains()])

    def step(self) -> float:
        self._check_total()
        if self._kill_at_s is not None and time.monotonic() > self._kill_at_s:
            self._signaller.kill(self._signaller.everyone())
        if self._logs.is_behind:
            return 0
        if self._is_root_gone():
            self._check_end()
        if self._root_ended_s is not None or self._kill_at_s is not None:
            return _BUSY_POLL_S
        return self._next_reading_s()

    def poll(self) -> None:
        self._logs.poll(self._logger.source)

    def reap(self) -> None:
        """The job is not the backend's child."""

    def holders(self) -> Sequence[Holder]:
        return []

    def busy_s(self, source: str) -> float | None:
        now_s = self._paused_s if self._current.state == "paused" else time.monotonic()
        opened = (each for each in self._ledger.open.values() if each.author.source == source)
        return max((now_s - each.began_s for each in opened), default=None)

    def printed_bytes(self) -> int | None:
        return self._logs.read_bytes

    def extend_deadlines(self, seconds: float) -> None:
        for opened in self._ledger.open.values():
            opened.began_s += seconds

    def handle_command(self, command: commands.Command) -> Reply:
        match command:
            case commands.Pause():
                self._pause(None)
                return Reply(True, "Paused: every process of the job is stopped.")
            case commands.Continue():
                self._continue()
                return Reply(True, "Running.")
            case commands.Stop():
                return self._stop(command)
            case commands.SetLimits():
                return self._set_limits(command)
            case commands.RestartWorkers():
                return self._end_worker(command)
        return Reply(False, wording.ONLY_WRAPPED)

    async def close(self) -> None:
        self._signaller.release()

    def _open_memory(self, targets: memory_files.Targets) -> memory_files.Opened:
        return memory_files.open_each(targets)

    def _plan(self, where: str) -> None:
        job, now_s = self._job, self._recorder.now()
        self._recorder.record(
            Planned(now_s, job.name, job.command, "job", where, "measured", [], 0, False, {})
        )
        self._recorder.record(LimitsChanged(now_s, self._current.limits))

    def _take_root(self, pid: int, start_ticks: int) -> bool:
        self._root, self._root_ended_s = self.monitor.tree.add_root(pid, start_ticks), None
        if self._exit:
            self._exit.close()
        self._exit = ExitWatch(pid, start_ticks)
        self._logger = Author(self.monitor.name(pid) if self._root else "", pid)
        return self._root is not None

    def _is_root_gone(self) -> bool:
        return self._root is None or self.monitor.tree.members.get(self._root.pid) is not self._root

    def _add_logged(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._ledger.add_logged(self._logger, entry)

    def _check_end(self) -> None:
        now_s, left = time.monotonic(), self._signaller.everyone()
        self._root_ended_s = self._root_ended_s or now_s
        if not left or (now_s - self._root_ended_s > _STRAGGLERS_S and not self._is_stopping):
            self.monitor.note_left_behind(left, "left")
            if self._is_stopping:
                self._finish("stopped", RunEnding("stopped", self._stopped_for))
            else:
                self._finish_unreported(self._exit.exit_code() if self._exit else None)

    def _finish_unreported(self, exit_code: int | None) -> None:
        """The watching has finished, whatever became of the job."""
        unknown = RunEnding("finished", "The job has ended. Linux does not tell gpumon how.")
        self._finish("finished", unknown if exit_code is None else self._ending_of(exit_code, ""))

    def _ending_of(self, exit_code: int, errors: str) -> RunEnding:
        ending = exits.ending_of(exit_code, errors, self.monitor.has_oom_killer_struck())
        holding = ((each, self.gpus.held_by([each.pid])) for each in self._signaller.everyone())
        left = [Survivor(m.pid, printable(m.process.name), size) for m, size in holding if size]
        in_flight = self._current.processes.in_flight()
        return replace(ending, in_flight=in_flight, survivors=tuple(left))

    def _finish(self, state: State, ending: RunEnding, reason: str | None = None) -> None:
        self._logs.close(self._logger.source)
        self._context.end(state, reason, ending=replace(ending, last_step=self._ledger.last_step))

    def _acting_limit_bytes(self) -> float:
        """The total at which gpumon may do more than tell."""
        is_acting = self._action_at_limit() in ("restart", "pause", "stop")
        return (is_acting and self._current.limits.max_total_bytes) or math.inf

    def _next_reading_s(self) -> float:
        limit_bytes = self._acting_limit_bytes()
        return policy.next_poll_s(
            limit_bytes - self.monitor.counted_bytes(limit_bytes), _BUSY_POLL_S
        )

    def _check_total(self) -> None:
        monitor, limit_bytes = self.monitor, self._current.limits.max_total_bytes
        monitor.read_total(if_older_s=self._next_reading_s())
        was_over = self._is_over_limit
        self._is_over_limit = bool(
            limit_bytes and monitor.counted_bytes(limit_bytes) >= limit_bytes
        )
        monitor.check_pressure(monitor.reachable_bytes, limit_bytes, self._action_at_limit())
        if self._is_over_limit and not was_over and not self._kill_at_s:
            self._at_limit(f"passed its limit of {format_size(limit_bytes)}")

    def _action_at_limit(self) -> AtLimit:
        return self._job.on_limit if self._current.limits.max_total_bytes else "alert"

    def _at_limit(self, why: str) -> None:
        if self._job.on_limit == "pause":
            run = self._context.folder.meta.id
            message = f"Pausing the job: it {why}. To go on: gpumon ctl {run} continue"
            self._recorder.notice("limit", message, why, code="max_total")
            self._pause(f"The job {why}.")
        elif self._job.on_limit == "stop":
            self._recorder.notice("kill", f"Stopping the job: it {why}.", why, code="max_total")
            self._stopped_for = f"gpumon stopped the job, since it {why}."
            self._stop(commands.Stop(end_job=True))

    def _pause(self, reason: str | None) -> None:
        self._signaller.pause()
        if self._current.state != "paused":
            self._paused_s = time.monotonic()
            self._context.set_state("paused", reason)

    def _continue(self) -> None:
        self._signaller.release()
        if self._current.state == "paused":
            self.extend_deadlines(time.monotonic() - self._paused_s)
            self._context.set_state("running", None)

    def _stop(self, command: commands.Stop) -> Reply:
        if not command.end_job:
            ending = RunEnding("detached")
            self._finish("stopped", ending, describe(ending))
            return Reply(True, "Detached. The job goes on.")
        self._is_stopping = True
        self._end_job(_KILL_AFTER_S)
        return Reply(True, "Stopping the job.")

    def _end_job(self, patience_s: float) -> None:
        self._kill_at_s = time.monotonic() + patience_s
        self._signaller.ask_all_to_end()
        self._continue()

    def _set_limits(self, command: commands.SetLimits) -> Reply:
        if not command.changes.keys() <= limits_of(self._context.request.kind).keys():
            return Reply(False, f"Only --max-total applies. {wording.ONLY_WRAPPED}")
        before, limits = self._current.limits, command.applied_to(self._current.limits)
        if problem := policy.limits_problem(limits, policy.Usage()):
            return Reply(False, problem)
        self._is_over_limit = False
        self._recorder.record(LimitsChanged(self._recorder.now(), limits))
        return control.announce_limits(self._recorder, before, limits)

    def _end_worker(self, command: commands.RestartWorkers) -> Reply:
        number, workers = command.worker, self.monitor.workers
        if number is None:
            return Reply(False, f"Killing a pool's workers is no restart. {wording.ONLY_WRAPPED}")
        if number not in workers:
            return control.no_such_worker(number, workers)
        if not command.force:
            warning = wording.end_worker_warning(self.monitor.pool_of(workers[number]))
            return Reply(False, f"{warning} To end it anyway, add --force.")
        freed = Freed(workers[number].rss_bytes, self.gpus.held_by([workers[number].pid]))
        self._signaller.kill([workers[number]])
        message = f"Worker {number} was killed on request."
        self._recorder.notice("kill", message, "on request", number, freed, "on_request")
        return Reply(True, f"Ended worker {number}.")


def _environment_of(pid: int) -> Mapping[str, str]:
    variables = processes.read_variables(pid).items()
    return {name: value for name, value in variables if "VISIBLE" in name or "ORDER" in name}
