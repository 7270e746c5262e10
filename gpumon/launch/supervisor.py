"""The parent of a wrapped job: it starts it, passes signals on, and starts it again if told to.

It decides nothing, and needs no backend to see the job to its end.
"""

import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import FrameType

from gpumon import probe
from gpumon.errors import GpumonError, explaining
from gpumon.launch import starting
from gpumon.launch.streams import Streams
from gpumon.protocol.commands import Continue, JobExited, JobStarted
from gpumon.protocol.events import Found, JobEnded, LimitsChanged, Notice, StateChanged
from gpumon.protocol.records import CONTROL_FILE, LIVE_STATES, PROBE_SOCKET, REPLAY_FILE
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import make_scratch
from gpumon.sensors.processes import read_process
from gpumon.units import printable

_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_PASSED_ON = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)
_SAID = ("restart_job", "replay", "dropped", "alert_failed")
_BACKEND_PATIENCE_S = 20.0


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"gpumon: {printable(text)}\n".encode(errors="replace"))


class Supervisor:
    def __init__(self, folder: RunFolder, command: list[str]) -> None:
        self._folder, self._command = folder, command
        self._request = folder.meta.request
        self._workers = self._request.limits.workers
        self._job: subprocess.Popen[bytes] | None = None
        self._unsent: list[int] = []
        self._interrupted_at_s: float | None = None
        self._verdicts: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def run(self) -> int:
        """Returns the job's exit code, as a shell would give it."""
        while (unused := os.open(os.devnull, os.O_RDWR)) <= 2:  # a closed stream's number
            os.set_inheritable(unused, True)
        os.close(unused)
        self._streams, self._scratch = Streams(), make_scratch()
        self._launch_backend()
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:  # under nohup, the job inherits that
                signal.signal(number, self._pass_on)
        listener = threading.Thread(target=self._listen, daemon=True)
        listener.start()
        try:
            while True:
                code = self._run_once()
                self._streams.flush()
                exited_s = time.monotonic()
                interrupted_at_s = exited_s if self._streams.is_unread() else self._interrupted_at_s
                self._launched.pipe.send(JobExited(code, interrupted_at_s))
                if not self._is_to_restart():
                    break
                if (self._interrupted_at_s or 0) > exited_s:  # between two starts
                    self._launched.pipe.send(JobExited(code, time.monotonic()))
                    break
        except GpumonError:
            self._launched.pipe.send(JobExited(127, time.monotonic()))
            raise
        finally:
            self._streams.close()
            listener.join(_BACKEND_PATIENCE_S)
        return code if code >= 0 else 128 - code

    def _launch_backend(self) -> None:
        # The job does not wait for the backend. Meanwhile its workers read these caps, and its
        # probes queue at this socket.
        with contextlib.suppress(OSError):
            (self._scratch / CONTROL_FILE).write_text(json.dumps(self._request.limits.for_probes))
        with socket.socket(socket.AF_UNIX) as probes:
            probes.bind(str(self._scratch / PROBE_SOCKET))
            probes.listen(4096)
            options = [f"--supervisor={os.getpid()}", f"--scratch={self._scratch}"]
            options += [
                f"--probes={probes.fileno()}",
                *(f"--output={n}" for n in self._streams.copies),
            ]
            handed = (probes.fileno(), *self._streams.copies)
            self._launched = starting.start_backend(self._folder, options, handed)
        for descriptor in self._streams.copies:
            os.close(descriptor)

    def _environment(self) -> dict[str, str]:
        paths = filter(None, (str(probe.SITE_FOLDER), os.environ.get("PYTHONPATH")))
        counts = dict.fromkeys(probe.WORKER_VARIABLES, str(self._workers)) if self._workers else {}
        return {
            **os.environ,
            **counts,
            "PYTHONPATH": os.pathsep.join(paths),
            "GPUMON_PROBE": str(self._scratch / PROBE_SOCKET),
            "GPUMON_CONTROL": str(self._scratch / CONTROL_FILE),
            "GPUMON_REPLAY": str(self._scratch / REPLAY_FILE),
            "GPUMON_INTERVAL": str(self._request.interval_s),
        }

    def _run_once(self) -> int:
        sinks = self._streams.sinks
        with explaining(f"run {self._command[0]}"):
            self._job = job = subprocess.Popen(
                self._command,
                stdout=sinks[0],
                stderr=sinks[-1],
                env=self._environment(),
                cwd=self._request.cwd,
                close_fds=False,  # as a shell would pass them on; ours close by themselves
            )
        process = read_process(job.pid)
        self._launched.pipe.send(JobStarted(job.pid, process.start_ticks if process else 0))
        while self._unsent:
            job.send_signal(self._unsent.pop())
        code, self._job = job.wait(), None
        return code

    def _is_to_restart(self) -> bool:
        try:
            return self._verdicts.get(timeout=_BACKEND_PATIENCE_S)
        except queue.Empty:
            return False

    def _pass_on(self, number: int, _: FrameType | None) -> None:
        if number in _ENDING:
            self._interrupted_at_s = time.monotonic()
            self._launched.pipe.send(Continue())  # a paused job could not act on it
        has_it = self._streams.went_to_the_group(number)
        if self._job is None:
            self._unsent.append(number)
        elif not has_it:
            self._job.send_signal(number)

    def _listen(self) -> None:
        advice, has_ended = "", False
        try:
            for event in (each for batch in self._launched.feed.batches() for each in batch.events):
                if isinstance(event, Found):
                    from gpumon.findings.kinds import in_words  # not before the job has started

                    advice = in_words(event).advice
                elif isinstance(event, Notice) and (event.series or event.kind in _SAID):
                    say(f"▲ {event.message} {advice}" if event.series else event.message)
                elif isinstance(event, LimitsChanged):
                    self._workers = event.limits.workers
                elif isinstance(event, JobEnded):
                    self._verdicts.put(event.again)
                elif isinstance(event, StateChanged):
                    has_ended = event.state not in LIVE_STATES
        except GpumonError as error:
            say(str(error))
        finally:
            self._verdicts.put(False)
        if self._job or not has_ended:
            say("The backend has ended. The job goes on, unwatched.")


if __name__ == "__main__":
    try:
        sys.exit(Supervisor(RunFolder.open(Path(sys.argv[1])), sys.argv[2:]).run())
    except GpumonError as error:
        say(str(error))
        sys.exit(error.exit_code)
