"""A job under `gpumon run`: probes report from inside it, and it can be started again.

The job is the supervisor's child, not the backend's, so it goes on if the backend dies. The
supervisor says when it starts and ends, and starts it again if a ``JobEnded`` event says so.
"""

import math
import os
import signal
import time
from collections.abc import Callable, Sequence

from gpumon.backend import policy
from gpumon.backend.context import RunContext
from gpumon.backend.job import messages
from gpumon.backend.job.attached import AttachedJob
from gpumon.backend.job.ledger import Author
from gpumon.backend.job.probes import Probe, Probes
from gpumon.backend.job.retirer import Retirer
from gpumon.backend.recorder import Freed
from gpumon.backend.sampling.allocators import Allocators, Holder
from gpumon.backend.streams import PipeReader
from gpumon.findings.kinds import finding
from gpumon.findings.words.host import AtLimit
from gpumon.findings.words.jobs import FailedHook, NoProbe, ProbeWarning
from gpumon.formats.tuner_logs.entries import Entry, LoggedTrial
from gpumon.formats.tuner_logs.reader import TunerLogParser
from gpumon.protocol import commands
from gpumon.protocol.commands import Reply
from gpumon.protocol.events import JobEnded
from gpumon.protocol.records import PROBE_SOCKET, REPLAY_FILE, State
from gpumon.sensors import processes
from gpumon.units import format_duration

_HELLO_PATIENCE_S = 10.0
_VERDICT_PATIENCE_S = 1.0
_TERM_PATIENCE_S = 3.0
_PROBE = "Probe"
_DIED = "its process died"
_MEANT = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)
_OUTLIVED_S = 300.0


class _JobStream(PipeReader):
    """A copy of what the job prints, which is also read for tuners' lines."""

    def __init__(
        self, descriptor: int, context: RunContext, on_entries: Callable[[list[Entry]], None]
    ) -> None:
        super().__init__(descriptor, context.step_soon)
        self._parser, self._on_entries = TunerLogParser(), on_entries

    def finish(self) -> None:
        """For when the job has ended. The pipe stays open, for the job's next start."""
        self.drain()
        self._on_entries(self._parser.close())

    def _take_in(self, data: bytes) -> None:
        self._on_entries(self._parser.feed(data) if data else self._parser.close())
        super()._take_in(data)


class WrappedJob(AttachedJob):
    def __init__(
        self, context: RunContext, supervisor_pid: int, probe_socket: int, outputs: list[int]
    ) -> None:
        super().__init__(context, context.children.scratch / REPLAY_FILE)
        self._supervisor_pid = supervisor_pid
        self._probes = Probes(probe_socket, self._on_message)
        self._streams = [_JobStream(each, context, self._add_logged) for each in outputs]
        self._retirer = Retirer(context, self.monitor, self.gpus, self._probes)
        self._restarts_left = self._job.restarts
        self._restart: tuple[str, float | None] | None = None
        """Why the job is being ended to start again, and when the user asked for that, if so."""
        self._started_s: float | None = None
        self._has_hello = False
        self._hooked: set[str] = set()
        self._gone_s: dict[int, float] = {}
        self._polled_s = time.monotonic()
        self._exited: commands.JobExited | None = None
        self._wanted_s = 0.0
        """When a restart was last asked for, which outweighs any signal before it."""
        self._replayed = self._dropped = 0
        self._freed: Freed | None = None
        self._warned: set[str] = set()

    def begin(self) -> None:
        self._plan("wrapped")
        self._retirer.publish()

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
        self._record_output()
        self._check_candidates(now_s)
        self._retirer.check()
        if self._started_s is not None and now_s - self._started_s > _HELLO_PATIENCE_S:
            self._check_hello()
        self._report_counts(now=False)

    def holders(self) -> Sequence[Holder]:
        return [probe for probe in self._probes.connected if probe.allocators]

    def handle_command(self, command: commands.Command) -> Reply:
        match command:
            case commands.JobStarted(pid=pid):
                self._started_s, self._is_over_limit = time.monotonic(), False
                self._take_root(pid, command.start_ticks)
                self._logger = Author(self.monitor.name(pid), pid)
                return Reply(True, "")
            case commands.JobExited():
                self._exited = command
                return Reply(True, "")
            case commands.RestartJob() if not self._has_supervisor():
                return Reply(False, "The `gpumon run` that started this job is gone.")
            case commands.RestartJob():
                self._end_for_restart("on request", asked=True)
                return Reply(True, "Restarting the job. Finished candidates will not be run again.")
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

    def _has_supervisor(self) -> bool:
        return os.getppid() == self._supervisor_pid

    def _record_output(self) -> None:
        self._recorder.output(self._logger.source, "".join(each.take() for each in self._streams))

    def _hear_out(self) -> None:
        self._probes.drain()
        for stream in self._streams:
            stream.finish()

    def _add_logged(self, entries: list[Entry]) -> None:
        if entries:
            self._probes.drain()  # a tuner is hooked before it prints, but we may hear of it later
        super()._add_logged([entry for entry in entries if not self._is_probed(entry)])

    def _is_probed(self, entry: Entry) -> bool:
        return isinstance(entry, LoggedTrial) and entry.tuner in self._hooked and entry.is_candidate

    def _author(self, probe: Probe) -> Author:
        member = self.monitor.tree.members.get(probe.pid)
        probe.source = self.monitor.name(probe.pid, probe.is_worker)
        gpus = self.gpus.gpus_of(probe)
        gpus = gpus if len(gpus) == 1 else self.gpus.gpus_of(probe, probe.device)
        gpu = gpus[0] if len(gpus) == 1 else None
        return Author(
            probe.source,
            probe.pid,
            self.monitor.number_of(probe.pid),
            member.read_memory() if member else None,
            gpu.uuid if gpu else None,
            self.gpus.throttled(gpu),
            self.gpus.contended(gpu),
            probe.is_worker,
        )

    def _on_message(self, probe: Probe, message: messages.FromProbe) -> None:
        match message:
            case messages.CandidateStarted():
                probe.device = message.device
                self._ledger.start(self._author(probe), message)
            case messages.CandidateEnded() if message.status == "ok" or not self._kill_at_s:
                self._ledger.end(self._author(probe), message)
            case messages.ProbeHello():
                self._has_hello = True
                self._context.findings.withdraw("sensor", _PROBE)
                self._adopt(probe.pid)
            case messages.Hooked(problem=str(problem)):
                facts = FailedHook(message.tuner, message.version, problem)
                self._context.findings.post(finding(f"{_PROBE} in {facts.name}", facts))
            case messages.Hooked():
                self._hooked.add(message.tuner)
            case Allocators():
                probe.allocators, probe.source = message.devices, self.monitor.name(probe.pid)
                probe.gpus |= message.gpus
            case messages.PoolWorker():
                probe.is_worker = True
                self._adopt(probe.pid)
                self.monitor.add_pool_worker(probe.pid, message.pool)
            case messages.Keeper():
                probe.is_worker = False
                self._adopt(probe.pid)
                self.monitor.add_keeper(probe.pid)
            case messages.Kept() if "worker_kept" not in self._warned:
                self._warned.add("worker_kept")
                warning = ProbeWarning(f"A worker was not replaced, because {message.why}.")
                self._context.findings.post(finding("worker_kept", warning))
            case messages.PoolTask():
                author = Author(self.monitor.name(probe.pid, True), probe.pid, in_pool=True)
                self._ledger.compile(author, message.compiling)
            case messages.Retired():
                self._retirer.note_retired(message)
            case messages.Warned() if message.kind not in self._warned:
                self._warned.add(message.kind)
                self._context.findings.post(finding(message.kind, ProbeWarning(message.message)))
            case messages.Replayed():
                self._replayed += 1
            case messages.MessagesDropped():
                self._dropped += message.count

    def _adopt(self, pid: int) -> None:
        """One whose parent ended before it was seen is still the job's, if it bears our mark."""
        tree = self.monitor.tree
        if pid not in tree.members and self._is_root_gone():  # it can speak before its supervisor
            root = processes.read_process(pid)
            while root and root.parent_pid != self._supervisor_pid:
                root = processes.read_process(root.parent_pid)
            if root:
                self._take_root(root.pid, root.start_ticks)
        if pid not in tree.members:
            tree.discover()
        process = None if pid in tree.members else processes.read_process(pid)
        mark = b"GPUMON_PROBE=" + os.fsencode(self._context.children.scratch / PROBE_SOCKET)
        if process and mark in processes.read_environment(pid):
            tree.add_stray(process)

    def _check_hello(self) -> None:
        if not self._has_hello:
            self._context.findings.post(finding(_PROBE, NoProbe()))

    def _report_counts(self, now: bool) -> None:
        if self._replayed and (now or self._ledger.open):
            message = f"{self._replayed:,} candidate(s) were answered from this run's log."
            self._recorder.notice("replay", message)
            self._replayed = 0
        if self._dropped:
            message = f"The probe dropped {self._dropped:,} event(s), so as not to hold the job up."
            self._recorder.notice("dropped", message)
            self._dropped = 0

    def _can_restart(self) -> bool:
        return self._restarts_left > 0 and self._has_supervisor() and not self._kill_at_s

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
                    if opened.author.in_pool and self._can_restart():  # its pool waits for good
                        self._end_for_restart("a candidate killed a pool's worker", asked=False)
            elif process.state in "Tt":  # Ctrl-Z, or a debugger
                opened.began_s = min(now_s, opened.began_s + elapsed_s)
            elif now_s - opened.began_s > timeout_s and self._can_restart():
                why = f"no result after {format_duration(timeout_s)}"
                self._ledger.blame(place, "timeout", why)
                self._end_for_restart(f"a candidate gave {why}", asked=False)

    def _acting_limit_bytes(self) -> float | None:
        if not (self._restarts_left and self._current.limits.guard and self._has_supervisor()):
            return None
        ceiling_bytes = policy.KILL * (self.monitor.reachable_bytes or math.inf)
        return min(ceiling_bytes, self._current.limits.max_total_bytes or math.inf)

    def _action_at_limit(self) -> AtLimit:
        return "restart" if self._acting_limit_bytes() else "no_restart"

    def _at_limit(self, why: str) -> None:
        if not self._kill_at_s:
            self._probes.drain()
            for place in list(self._ledger.open):
                self._ledger.suspect(place, "out_of_memory", f"the job {why} twice while it ran")
            self._end_for_restart(f"it {why}", asked=False)

    def _end_for_restart(self, why: str, asked: bool) -> None:
        self._restart = why, time.monotonic() if asked else None
        self.monitor.sample_host()
        gpu_bytes = self.gpus.held_or_reserved(list(self.monitor.tree.members), self.holders())
        self._freed = Freed(self.monitor.total_bytes, gpu_bytes)
        self._end_job(_TERM_PATIENCE_S)

    def _check_end(self) -> None:
        if not self._has_supervisor():  # then nobody will say how it ended
            self._hear_out()
            super()._check_end()

    def _on_exit(self, exited: commands.JobExited) -> None:
        self._hear_out()
        self._record_output()
        code, (why, asked_s) = exited.exit_code, self._restart or ("", None)
        self._wanted_s = asked_s or self._wanted_s
        self._is_stopping |= self._was_meant(exited, is_ours=bool(why))
        left, is_own_end = self._signaller.everyone(), not why and not self._is_stopping
        lost_main = is_own_end and self._blame_the_dead(code, {each.pid for each in left})
        self._ledger.settle(has_crashed=is_own_end and code != 0)
        self._report_counts(now=True)
        is_wanted = bool(code or why or lost_main) and not self._is_stopping
        again = is_wanted and (asked_s is not None or self._restarts_left > 0)
        if again or self._kill_at_s:
            self._signaller.kill(left)
        self._restart = self._kill_at_s = None
        self._continue()
        if again:
            own = f"it {_in_words(code)}" if code else "a candidate killed its Python"
            self._begin_again(why or own, asked_s is not None, self._freed if why else None)
        self._recorder.record(JobEnded(self._recorder.now(), code, again))
        if not again:
            self._check_hello()
            state: State = "stopped" if self._is_stopping else "failed" if code else "finished"
            self._finish(state, f"The job {_in_words(code)}." if state == "failed" else None)

    def _was_meant(self, exited: commands.JobExited, is_ours: bool) -> bool:
        """Whether somebody wanted the job to end, so that it must not be started again."""
        if (exited.interrupted_at_s or 0) > max(self._wanted_s, time.monotonic() - _OUTLIVED_S):
            return True
        return not is_ours and -_behind_shell(exited.exit_code) in _MEANT

    def _blame_the_dead(self, code: int, alive: set[int]) -> bool:
        """Returns whether a candidate died with a main process, whatever a shell made of that."""
        lost_main = False
        for place, opened in list(self._ledger.open.items()):
            if place[0] in alive or self._ledger.is_compile(place):
                continue
            its_code = code if place[0] == self._logger.pid else _behind_shell(code)
            ending = policy.unplanned_ending(its_code, oom_killer_struck=False)
            judge = self._ledger.suspect if ending.cause == "outside" else self._ledger.blame
            details = {
                "signal": policy.signal_name(its_code),
                "stderr": self._streams[-1].last_lines(),
            }
            judge(place, "crashed", ending.reason if code else _DIED, **details)
            lost_main |= not opened.author.worker
        return lost_main

    def _begin_again(self, why: str, asked: bool, freed: Freed | None) -> None:
        self._restarts_left -= not asked
        self._ledger.write_replay()
        count = f" ({self._job.restarts - self._restarts_left} of {self._job.restarts})"
        message = f"Starting the job again{'' if asked else count}: {why}."
        self._recorder.notice("restart_job", message, f"job restarted: {why}", None, freed)


def _behind_shell(code: int) -> int:
    """A shell reports a death by signal N as 128 + N."""
    return 128 - code if 128 < code < 128 + signal.NSIG else code


def _in_words(code: int) -> str:
    return f"was killed by {policy.signal_name(code)}" if code < 0 else f"exited with code {code}"
