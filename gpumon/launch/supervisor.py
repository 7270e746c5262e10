"""The parent of a wrapped job: it starts it, passes signals on, and starts it again if told to.

It decides nothing, and needs no backend to see the job to its end. It has one loop, and does
nothing in a signal's handler.
"""

import contextlib
import errno
import math
import os
import resource
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import msgspec

from gpumon import probe
from gpumon.errors import GpumonError, InputError, explaining
from gpumon.launch import jobs, starting
from gpumon.launch.inputs import Inputs
from gpumon.launch.relay import PASSED_ON
from gpumon.launch.streams import Streams
from gpumon.lines import LineSplitter
from gpumon.protocol import supervision
from gpumon.protocol.records import CONTROL_FILE, PROBE_SOCKET, REPLAY_FILE, WINNERS_FILE
from gpumon.protocol.supervision import Decision, InputUsed, Interrupted, JobExited, JobStarted
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import lasting_path, make_scratch
from gpumon.sensors import memory
from gpumon.sensors.files import field, read_bytes
from gpumon.sensors.memory_files import hand_over
from gpumon.sensors.processes import read_process
from gpumon.units import printable

_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_TICK_S = 1.0
_BACKEND_PATIENCE_S = 20.0
_HURRIED_S = 3.0


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"gpumon: {printable(text)}\n".encode(errors="replace"))


def end_as(code: int) -> NoReturn:
    """Exit with a code or, if it is negative, die of that signal: a shell tells the two apart."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core would replace the job's
        with contextlib.suppress(OSError):  # SIGKILL has no handler to take away
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    os._exit(code if code >= 0 else 128 - code)  # PID 1 survives its own signals


def hold_closed_streams() -> None:
    """Nothing of gpumon's may take a closed stream's number. The job still finds it closed."""
    while (unused := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(unused)


def run_unwatched(command: list[str], why: str) -> NoReturn:
    """The job matters more than its record."""
    say(f"{why} The job runs unwatched, with no caps and no restarts.")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    with explaining(f"run {command[0]}"):
        os.execvpe(command[0], command, starting.callers_environment())


class Supervisor:
    def __init__(self, folder: RunFolder, command: list[str], is_log: bool = False) -> None:
        """With ``is_log``, our own output is the run's ``output.log``."""
        self._folder, self._command, self._is_log = folder, command, is_log
        self._request = folder.meta.request
        self._workers = self._request.limits.workers
        self._job: subprocess.Popen[bytes] | None = None
        self._peak_rss_bytes: int | None = None
        self._lines, self._unsent = LineSplitter(), bytearray()
        self._backend: socket.socket | None = None
        self._decision: Decision | None = None
        self._ending_signals: set[int] = set()
        """Those that the job has had since it last started."""
        self._late_signals: set[int] = set()
        """Those that came when there was no job to have them."""
        self._has_told_input = self._has_told_unread = False

    def run(self) -> int:
        """Returns the job's exit code, which is negative for a signal."""
        self._inputs = Inputs()
        try:
            with explaining("start gpumon's helpers", GpumonError):
                self._streams, self._scratch = Streams(self._is_log, say), make_scratch()
                self._probes = self._open_to_probes()
                self._backend, self._backends_end = socket.socketpair()
        except GpumonError as error:
            if self._is_log:
                raise
            run_unwatched(self._command, str(error))
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (*PASSED_ON, signal.SIGCHLD):
            if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGCHLD:  # nohup
                signal.signal(number, lambda *_: None)
        try:
            code = self._run_until_done()
        finally:
            self._wait(lambda: self._backend is None, _BACKEND_PATIENCE_S)
        # Without gpumon, this Ctrl-C would have ended whatever the caller ran next.
        is_interrupted = signal.SIGINT in self._late_signals - self._ending_signals
        return -signal.SIGINT if is_interrupted else code

    def _run_until_done(self) -> int:
        while True:
            try:
                code = self._run_once()
            except GpumonError as error:
                self._launch_backend()
                self._tell(JobExited(127, problem=printable(str(error))))
                raise
            self._streams.flush()
            self._wait(lambda: self._streams.is_flushed, math.inf, hurried_s=_HURRIED_S)
            decision = self._ask(code)
            if decision.again and self._late_signals:  # one crossed with the decision
                decision = self._ask(code)
            if not decision.again:
                return code or int(self._streams.has_lost or decision.is_cut_short)
            self._workers = decision.workers
            self._inputs.rewind()

    def _ask(self, code: int) -> Decision:
        self._decision = None
        self._tell_news()
        self._tell(JobExited(code, self._peak_rss_bytes))
        self._wait(lambda: bool(self._decision or not self._backend), _BACKEND_PATIENCE_S)
        if self._backend and not self._decision:
            say("The backend does not answer, so the run's record may be incomplete.")
            self._backend.close()
            self._backend = None
        return self._decision or Decision(again=False)

    def _open_to_probes(self) -> socket.socket:
        """The job does not wait for the backend. Its workers read these caps, and queue here."""
        with contextlib.suppress(OSError):
            wishes = msgspec.json.encode(self._request.limits.for_probes)
            (self._scratch / CONTROL_FILE).write_bytes(wishes)
        probes = socket.socket(socket.AF_UNIX)
        probes.bind(str(self._scratch / PROBE_SOCKET))
        probes.listen(4096)
        return probes

    def _launch_backend(self) -> None:
        """Once, and only after the job has had the processor to start on."""
        probes, copies = self._probes, self._streams.copies
        if probes.fileno() < 0:
            return
        options = [f"--supervisor={self._backends_end.fileno()}", f"--scratch={self._scratch}"]
        options += [f"--probes={probes.fileno()}", *(f"--output={n}" for n in copies)]
        handed = (self._backends_end.fileno(), probes.fileno(), *copies)
        with probes, self._backends_end:
            try:
                starting.spawn_backend(self._folder, options, handed)
            except GpumonError as error:
                say(f"{error} The job runs unwatched, with no caps and no restarts.")
                shutil.rmtree(self._scratch, ignore_errors=True)
                self._backend = None
        for descriptor in copies:
            os.close(descriptor)

    def _environment(self) -> dict[str, str]:
        callers, job = starting.callers_environment(), self._request.job
        paths = filter(None, (str(probe.SITE_FOLDER), callers.get("PYTHONPATH")))
        for name in ("GPUMON_TUNE", "GPUMON_WINNERS"):  # of an outer run
            callers.pop(name, None)
        if job and job.winners:
            callers["GPUMON_WINNERS"] = str(lasting_path(self._folder) / WINNERS_FILE)
        if job and job.tune:  # --workers then counts gpumon's own
            callers["GPUMON_TUNE"] = jobs.tuning_for_probes(job)
        elif self._workers:
            callers |= dict.fromkeys(probe.WORKER_VARIABLES, str(self._workers))
        return {
            **callers,
            "PYTHONPATH": os.pathsep.join(paths),
            "GPUMON_PROBE": str(self._scratch / PROBE_SOCKET),
            "GPUMON_CONTROL": str(self._scratch / CONTROL_FILE),
            "GPUMON_REPLAY": str(self._scratch / REPLAY_FILE),
            "GPUMON_INTERVAL": str(self._request.interval_s),
        }

    def _start(self, command: list[str]) -> subprocess.Popen[bytes]:
        has_said = False
        while True:
            try:
                return subprocess.Popen(
                    command,
                    stdout=self._streams.stdout,
                    stderr=self._streams.stderr,
                    env=self._environment(),
                    cwd=".",  # rules out posix_spawn, which leaves glibc's two signals ignored
                    close_fds=False,  # as a shell would pass them on; ours close by themselves
                )
            except OSError as error:
                if error.errno == errno.ENOEXEC and command is self._command:  # as a shell would
                    return self._start(["/bin/sh", "-c", 'exec "$0" "$@"', *command])
                if error.errno not in (errno.EAGAIN, errno.ENOMEM) or self._late_signals:
                    raise
                if not has_said:
                    say(f"The job cannot start yet: {error.strerror}. Waiting.")
                has_said = True
                self._wait(lambda: bool(self._late_signals), _TICK_S)

    def _run_once(self) -> int:
        self._ending_signals.clear()
        oom_kills = memory.host().oom_kills()
        with explaining(f"run {self._command[0]}"):
            self._job = job = self._start(self._command)
        process = read_process(job.pid)
        self._tell(JobStarted(job.pid, process.start_ticks if process else 0, oom_kills))
        self._take_signals(may_have_it=False)
        self._launch_backend()
        self._wait(lambda: self._job is None, math.inf)
        return job.returncode

    def _wait(
        self, is_done: Callable[[], bool], left_s: float, hurried_s: float = math.inf
    ) -> None:
        """Time in which the machine stands still does not count.

        ``hurried_s`` is the patience once the user has asked for the end.
        """
        while not is_done() and min(left_s, hurried_s) > 0:
            backend = self._backend.fileno() if self._backend else None
            sources = (self._signals, backend, self._streams.events, self._inputs.events)
            poller, began_s = select.poll(), time.monotonic()
            for source in filter(None, sources):
                poller.register(source, select.POLLIN)
            poller.poll(1000 * _TICK_S)
            spent_s = min(_TICK_S, time.monotonic() - began_s)
            left_s -= spent_s
            hurried_s -= spent_s if self._ending_signals or self._late_signals else 0
            self._take_signals(may_have_it=True)
            self._reap()
            self._streams.tend()
            self._tell_news()
            self._hear_backend()

    def _reap(self) -> None:
        if self._job and (ended := os.wait4(self._job.pid, os.WNOHANG))[0]:
            self._job.returncode, self._job = os.waitstatus_to_exitcode(ended[1]), None
            # Linux counts our own memory as the job's, up to its exec.
            own_bytes = field(read_bytes("/proc/self/status"), b"VmHWM:") or math.inf
            peak_bytes = ended[2].ru_maxrss << 10
            self._peak_rss_bytes = peak_bytes if peak_bytes > own_bytes else None

    def _take_signals(self, may_have_it: bool) -> None:
        try:
            numbers = os.read(self._signals, 4096)
        except BlockingIOError:
            return
        for number in (each for each in dict.fromkeys(numbers) if each != signal.SIGCHLD):
            if number in _ENDING:
                (self._ending_signals if self._job else self._late_signals).add(number)
                self._tell(Interrupted(number))
            is_for_all = self._streams.went_to_the_group(number)
            if self._job is None:
                continue
            pid = self._job.pid  # not yet reaped, so it is still the job's
            with contextlib.suppress(OSError):
                if is_for_all and os.getpgid(pid) == pid:  # it would have led our group
                    os.killpg(pid, number)
                elif not (is_for_all and may_have_it and os.getpgid(pid) == os.getpgrp()):
                    os.kill(pid, number)

    def _tell_news(self) -> None:
        if (name := self._inputs.used()) and not self._has_told_input:
            self._has_told_input = True
            self._tell(InputUsed(name))
        if self._streams.is_unread and self._job is None and not self._has_told_unread:
            self._has_told_unread = True
            self._tell(Interrupted())
        self._tell()

    def _tell(self, *messages: supervision.FromSupervisor) -> None:
        self._unsent += b"".join(message.encoded() for message in messages)
        if self._backend and self._unsent:
            with contextlib.suppress(OSError):  # a backend that is gone shows when it is read
                del self._unsent[: self._backend.send(self._unsent, socket.MSG_DONTWAIT)]

    def _hear_backend(self) -> None:
        while self._backend:
            try:
                data = self._backend.recv(1 << 16, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            for line in self._lines.feed(data):
                match msgspec.json.decode(line, type=supervision.ToSupervisor):
                    case supervision.Say(text):
                        say(text)
                    case supervision.OpenMemory(targets, address):
                        hand_over(targets, address)
                    case decision:
                        self._decision = decision
            if not data:
                self._backend.close()
                self._backend = None
                if not self._decision or self._decision.again:
                    say("The backend has ended. The job goes on, unwatched.")


def resume_tuning(folder: RunFolder) -> NoReturn:
    """Run a job under ``--tune`` again from its start. Its backend recalls what has been tuned."""
    request, state = folder.meta.request, folder.status().state
    assert request.job
    if folder.has_backend() or state == "finished":
        raise InputError(f"Run {folder.meta.id} is {state}, so there is nothing to resume.")
    if request.parts or not request.job.is_whole:
        why = "is one rank of several" if request.parts else "was not kept whole"
        raise InputError(f"The job's command {why}. Run it again, with --winners {folder.path}")
    hold_closed_streams()
    say(f"Running it again: {request.job.command}")
    end_as(_main(str(folder.path), *shlex.split(request.job.command), is_log=False))


def _main(folder: str, *command: str, is_log: bool = True) -> int:
    """By default, for a job with no terminal."""
    run = RunFolder.open(Path(folder))
    with explaining(f"enter {run.meta.request.cwd}"):
        os.chdir(run.meta.request.cwd)
    return Supervisor(run, list(command), is_log).run()


if __name__ == "__main__":
    try:
        end_as(_main(*sys.argv[1:]))
    except GpumonError as error:
        say(str(error))
        sys.exit(error.exit_code)
