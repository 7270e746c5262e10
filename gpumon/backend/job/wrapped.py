"""A job under `gpumon run`: how it ends, and whether it is started again.

The job is the supervisor's child, not the backend's, so it goes on if the backend dies. The
supervisor says when it starts and ends, and starts it again if the backend's ``Decision`` says so.
"""

import math
import signal
import time
from dataclasses import dataclass

from msgspec.structs import replace

from gpumon.backend import policy
from gpumon.backend.context import RunContext
from gpumon.backend.job import exits, restarts
from gpumon.backend.job.ledger import Author
from gpumon.backend.job.probed import ProbedJob
from gpumon.backend.recorder import Freed
from gpumon.findings.words.host import AtLimit
from gpumon.protocol import commands, supervision
from gpumon.protocol.commands import Reply
from gpumon.protocol.endings import RunEnding
from gpumon.protocol.events import JobEnded
from gpumon.sensors import processes
from gpumon.units import format_duration, format_size

_HELLO_PATIENCE_S = 10.0
_VERDICT_PATIENCE_S = 1.0
_TERM_PATIENCE_S = 3.0
_DIED = "its process died"
_MEANT = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)
_IMPOSED = (signal.SIGHUP, signal.SIGTERM)
"""By a scheduler or a lost login, as often as by the user."""
_OUTLIVED_S = 300.0


@dataclass(frozen=True)
class _Restart:
    """gpumon is ending the job, to start it again."""

    why: str
    freed: Freed
    failure: restarts.Failure | None
    """None if the user asked for it."""
    code: str | None


class WrappedJob(ProbedJob):
    def __init__(
        self, context: RunContext, supervisor: int, probe_socket: int, outputs: list[int]
    ) -> None:
        super().__init__(context, supervisor, probe_socket, outputs)
        self._restarts, self._squeeze = restarts.Restarts(self._job.restarts), restarts.Squeeze()
        self._restart: _Restart | None = None
        self._exited: supervision.JobExited | None = None
        self._started_s: float | None = None
        self._done_at_start = 0
        self._interrupted_s = -math.inf
        """When the user last signalled the job to end, unless a restart was asked for since."""
        self._signal: int | None = None
        self._has_declined = False
        self._gone_s: dict[int, float] = {}
        self._polled_s = time.monotonic()

    def step(self) -> float:
        # A shell dies at once of a signal that its children may need a while for.
        if self._exited and not self._is_lingering():
            exited, self._exited = self._exited, None
            self._on_exit(exited)
        delay_s = super().step()
        timeout_s = self._current.limits.timeout_s if self._job.restarts else None
        busy = self._gone_s or any(stream.unreported for stream in self._streams)
        return min(delay_s, 0.1 if busy else max(0.05, (timeout_s or math.inf) / 20))

    def poll(self) -> None:
        now_s = time.monotonic()
        self._restore_files()
        self._record_output()
        self._check_candidates(now_s)
        self._retirer.check()
        if self._started_s is not None and now_s - self._started_s > _HELLO_PATIENCE_S:
            self._inbox.check_hello()
        self._inbox.report_counts(now=False)

    def handle_command(self, command: commands.Command) -> Reply:
        match command:
            case commands.RestartJob():
                if self._supervisor.is_gone:
                    return Reply(False, "The `gpumon run` that started this job is gone.")
                if obstacle := self._restarts.obstacle():
                    return Reply(False, f"The job cannot be started again: {obstacle}.")
                self._interrupted_s = -math.inf
                self._end_for_restart("on request", None)
                kept = " Finished candidates will not be run again." * bool(self._current.done)
                return Reply(True, f"Restarting the job from its beginning.{kept}")
            case commands.RestartWorkers():
                return self._retirer.restart(command) or self._end_worker(command)
        reply = super().handle_command(command)
        if isinstance(command, commands.SetLimits) and reply.ok:
            self._retirer.publish()
            if isinstance(command.workers, int):
                return Reply(True, f"{reply.message} The count applies from the next restart-job.")
        return reply

    def _is_lingering(self) -> bool:
        return time.monotonic() < (self._kill_at_s or 0) and bool(self._signaller.everyone())

    def _on_supervisor(self, message: supervision.FromSupervisor) -> None:
        match message:
            case supervision.JobStarted(pid, start_ticks, oom_kills):
                self.monitor.oom_kills = oom_kills
                self._started_s, self._done_at_start = time.monotonic(), self._current.done
                self._is_over_limit = self._has_declined = False
                self._take_root(pid, start_ticks)
                self._logger = Author(self.monitor.name(pid), pid)
            case supervision.Interrupted(number):
                self._interrupted_s, self._signal = time.monotonic(), number or self._signal
                self._continue()  # a paused job could not act on a signal
            case supervision.InputUsed(name):
                self._restarts.used_input = name
            case supervision.JobExited():
                self._exited = message
        self._context.step_soon()

    def _failure(self, why: str) -> restarts.Failure:
        pid = self._logger.pid
        pids = range(pid, max(pid, processes.newest_pid() or pid) + 1)
        likeness = restarts.likeness(why, "".join(each.tail() for each in self._streams), pids)
        has_advanced = self._current.done > self._done_at_start or bool(self._ledger.open)
        return restarts.Failure(likeness, time.monotonic() - (self._started_s or 0), has_advanced)

    def _may_restart(self, why: str, failure: restarts.Failure) -> bool:
        """If a restart is left but cannot help, that is said."""
        if not self._restarts.are_left or self._supervisor.is_gone:
            return False
        if (obstacle := self._restarts.obstacle(failure)) and not self._has_declined:
            self._has_declined = True
            message = f"The job is not started again, though {why}: {obstacle}."
            self._recorder.notice("no_restart", message, "job not restarted")
        return not obstacle

    def _check_candidates(self, now_s: float) -> None:
        """One whose process died or hangs. If the job dies with it, that says more."""
        for probe in self._probes.take_gone():
            self.monitor.announce_end(probe.pid)
        elapsed_s, self._polled_s = now_s - self._polled_s, now_s
        if self._kill_at_s or self._current.state != "running":
            return
        self._probes.drain()
        timeout_s = self._current.limits.timeout_s or math.inf
        gone_s, self._gone_s = self._gone_s, {}
        for place, opened in list(self._ledger.open.items()):
            process = processes.read_process(pid := place[0])
            if process is None or process.zombie:
                self._gone_s[pid] = gone_s.get(pid, now_s)
                if now_s - self._gone_s[pid] > _VERDICT_PATIENCE_S and not self._is_root_gone():
                    self._ledger.blame(place, "crashed", _DIED)
                    if opened.author.in_pool:  # its pool waits for good
                        self._try_restart("a candidate killed a pool's worker")
            elif process.state in "Tt":  # Ctrl-Z, or a debugger
                opened.began_s = min(now_s, opened.began_s + elapsed_s)
            elif now_s - opened.began_s > timeout_s:
                why = f"no result after {format_duration(timeout_s)}"
                if self._try_restart(f"a candidate gave {why}"):
                    self._ledger.blame(place, "timeout", why)

    def _can_rescue(self) -> bool:
        has_obstacle = self._supervisor.is_gone or self._has_declined
        return self._restarts.are_left and self._current.limits.guard and not has_obstacle

    def _ceiling_bytes(self) -> int | None:
        """The job's mapped files are among what the machine has available."""
        monitor = self.monitor
        return monitor.reachable_from(monitor.counted_bytes(monitor.reachable_bytes))

    def _acting_limit_bytes(self) -> float:
        ceiling_bytes = self._ceiling_bytes() if self._can_rescue() else None
        return min(policy.KILL * (ceiling_bytes or math.inf), super()._acting_limit_bytes())

    def _check_total(self) -> None:
        super()._check_total()
        if self._can_rescue() and (ceiling_bytes := self._ceiling_bytes()):
            monitor = self.monitor
            sizes = (
                monitor.counted_bytes(ceiling_bytes),
                ceiling_bytes,
                monitor.room.limit_bytes or 0,
            )
            if self._squeeze.is_its_own_doing(*sizes):
                limit = format_size(policy.KILL * ceiling_bytes)
                self._rescue(f"passed its limit of {limit}", None)

    def _action_at_limit(self) -> AtLimit:
        if self._can_rescue() or self._restart:
            return "restart"
        action = super()._action_at_limit()
        return "no_restart" if action == "alert" else action

    def _at_limit(self, why: str) -> None:
        if not (self._can_rescue() and self._rescue(why, "max_total")):
            super()._at_limit(why)

    def _rescue(self, why: str, code: str | None) -> bool:
        self._probes.drain()
        if is_restarting := self._try_restart(f"it {why}", code):
            for place in list(self._ledger.open):
                self._ledger.suspect(place, "out_of_memory", f"the job {why} twice while it ran")
        return is_restarting

    def _try_restart(self, why: str, code: str | None = None) -> bool:
        if self._kill_at_s or not self._may_restart(why, failure := self._failure(why)):
            return False
        self._end_for_restart(why, failure, code)
        return True

    def _end_for_restart(
        self, why: str, failure: restarts.Failure | None, code: str | None = None
    ) -> None:
        monitor = self.monitor
        monitor.sample_host()
        gpu_bytes = self.gpus.held_or_reserved(list(monitor.tree.members), self.holders())
        unseen_bytes = monitor.holdings.unseen_bytes(monitor.tree.members.values(), False)
        freed = Freed(monitor.total_bytes + unseen_bytes, gpu_bytes)
        self._restart = _Restart(why, freed, failure, code)
        self._end_job(_TERM_PATIENCE_S)

    def _end_job(self, patience_s: float) -> None:
        self._inbox.is_job_ending = True
        super()._end_job(patience_s)

    def _check_end(self) -> None:
        if self._supervisor.is_gone and not self._exited:  # nobody will say how it ended
            self._hear_out()
            super()._check_end()

    def _finish_unreported(self, exit_code: int | None) -> None:
        if exit_code is None:
            reason = "The job ended after `gpumon run` had, so its exit code is unknown."
            self._finish("interrupted", RunEnding("lost", reason), reason)
        else:
            self._on_exit(supervision.JobExited(exit_code))

    def _on_exit(self, exited: supervision.JobExited) -> None:
        self._hear_out()
        if exited.problem:
            self._recorder.record(JobEnded(self._recorder.now(), exited.exit_code, False))
            self._supervisor.send(supervision.Decision(again=False))
            self._finish("failed", RunEnding("failed", exited.problem), exited.problem)
            return
        code, ours, self._restart = exited.exit_code, self._restart, None
        self.monitor.caps.measure_tasks(is_over=True)
        if exited.peak_rss_bytes:
            self.monitor.caps.note_peak(exited.peak_rss_bytes)
        seen = self._seen_ending(exited, ours)
        self._is_stopping |= self._was_meant(code, is_ours=bool(ours))
        left, is_own_end = self._signaller.everyone(), not ours and not self._is_stopping
        why = f"it {exits.in_words(code)}" if code else "a candidate killed its Python"
        ending = ours or _Restart(why, Freed(None), self._failure(why), None)
        lost_main = is_own_end and self._blame_the_dead(code, {each.pid for each in left})
        self._ledger.settle(has_crashed=is_own_end and code != 0)
        self._inbox.report_counts(now=True)
        again = bool(code or ours or lost_main) and not self._is_stopping and self._allows(ending)
        if again or self._kill_at_s:
            self._signaller.kill(left)
        self._kill_at_s, self._inbox.is_job_ending = None, False
        self._continue()
        if again:
            self._begin_again(ending)
            self.monitor.read_total(if_older_s=0)  # or the next start is judged by this one's
        self._recorder.record(JobEnded(self._recorder.now(), code, again))
        is_cut_short = bool(self._stopped_for or (ours and not again and not self._is_stopping))
        decision = supervision.Decision(again, self._current.limits.workers, is_cut_short)
        self._supervisor.send(decision)
        if not again:
            self._inbox.check_hello()
            if (code or is_cut_short) and not self._is_stopping:
                self._finish("failed", seen, f"The job {exits.in_words(code)}.")
            else:
                self._finish("stopped" if self._is_stopping else "finished", seen)

    def _seen_ending(self, exited: supervision.JobExited, ours: _Restart | None) -> RunEnding:
        """Before anything is blamed or killed."""
        errors = self._streams[-1].tail(whole=True) if self._streams else ""
        ending = self._ending_of(exited.exit_code, errors)
        total_bytes = self.monitor.last_total_bytes()
        if ending.cause == "oom_kill" or not total_bytes:  # it can grow much between two samples
            ending = replace(ending, total_bytes=max(total_bytes or 0, exited.peak_rss_bytes or 0))
        if self._is_stopping or (self._was_interrupted() and self._signal not in _IMPOSED):
            return RunEnding("stopped", self._stopped_for, in_flight=ending.in_flight)
        if self._was_interrupted() and exited.exit_code:
            name = policy.signal_name(-(self._signal or 0))
            reason = (
                f"`gpumon run` received {name}, and the job {exits.in_words(exited.exit_code)}."
            )
            return replace(ending, cause="signal", reason=reason, signal=name)
        if ours:
            reason = f"gpumon ended the job, since {ours.why}, and could not start it again."
            return replace(ending, cause="failed", reason=reason)
        return ending

    def _allows(self, ending: _Restart) -> bool:
        self._has_declined = False
        if ending.failure:
            return self._may_restart(ending.why, ending.failure)
        return not (self._supervisor.is_gone or self._restarts.obstacle())

    def _was_meant(self, exit_code: int, is_ours: bool) -> bool:
        """Whether somebody wanted the job to end, so that it must not be started again."""
        return self._was_interrupted() or (not is_ours and -exits.behind_shell(exit_code) in _MEANT)

    def _was_interrupted(self) -> bool:
        return time.monotonic() - self._interrupted_s < _OUTLIVED_S

    def _blame_the_dead(self, code: int, alive: set[int]) -> bool:
        """Returns whether a candidate died with a main process, whatever a shell made of that."""
        lost_main = False
        for place, opened in list(self._ledger.open.items()):
            if place[0] in alive or self._ledger.is_compile(place):
                continue
            its_code = code if place[0] == self._logger.pid else exits.behind_shell(code)
            ending = policy.unplanned_ending(its_code, oom_killer_struck=False)
            judge = self._ledger.suspect if ending.cause == "outside" else self._ledger.blame
            details = {
                "signal": policy.signal_name(its_code),
                "stderr": self._streams[-1].last_lines() if self._streams else None,
            }
            judge(place, "crashed", ending.reason if code else _DIED, **details)
            lost_main |= not opened.author.worker
        return lost_main

    def _begin_again(self, ending: _Restart) -> None:
        count, why = "", ending.why
        if ending.failure:
            self._restarts.spend(ending.failure)
            count = f" ({self._restarts.spent} of {self._restarts.allowed})"
        self._context.children.restore_scratch()
        self._ledger.write_replay(is_new_start=True)
        self._ledger.last_step = None
        self._restore_files()
        for stream in self._streams:
            stream.forget()
        message, reason = f"Starting the job again{count}: {why}.", f"job restarted: {why}"
        self._recorder.notice("restart_job", message, reason, None, ending.freed, ending.code)
