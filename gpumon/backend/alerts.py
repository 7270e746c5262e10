"""Runs the commands that tell the user of an alarm, a few at a time, without blocking the loop."""

import asyncio
import contextlib
import os
import signal
import subprocess
import time

from gpumon.backend.alert_commands import Alert, AlertCommands
from gpumon.backend.children import Children
from gpumon.backend.logs import AlertOutput
from gpumon.backend.recorder import Recorder
from gpumon.backend.shortage import Shortage
from gpumon.protocol.events import Found
from gpumon.runlog.folder import RunFolder
from gpumon.units import format_duration

_PATIENCE_S = 60.0
_MAX_AT_ONCE = 4
_LAST_WAIT_S = 2.0


class Alerts:
    def __init__(
        self, folder: RunFolder, recorder: Recorder, children: Children, shortage: Shortage
    ) -> None:
        self._folder, self._recorder, self._children = folder, recorder, children
        self._shortage = shortage
        self._waiting: list[Alert] = []
        self._running: dict[subprocess.Popen[bytes], float] = {}
        """When each was started."""
        self._outputs: dict[int, AlertOutput] = {}
        self.commands = AlertCommands(folder)

    def begin(self) -> None:
        if self.commands.problem:
            self._recorder.notice("alert_failed", self.commands.problem)

    def send(self, found: Found) -> None:
        self._waiting += self.commands.for_finding(found)
        self.poll()

    def poll(self) -> None:
        """Reap, end what has overstayed, and start what waits."""
        for process, began_s in list(self._running.items()):
            overdue = time.monotonic() - began_s > _PATIENCE_S
            if process.poll() is not None:
                del self._running[process]
                if output := self._outputs.pop(process.pid, None):
                    output.keep()
                if self._children.names.pop(process.pid) == "alert" and process.returncode:
                    how = f"ended with code {process.returncode}"
                    self._complain(f"took over {format_duration(_PATIENCE_S)}" if overdue else how)
            elif overdue:  # still our unreaped child, so its group is no other process's
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
        # A shell that is refused a process gives up halfway, and cannot safely be run again.
        while self._waiting and len(self._running) < _MAX_AT_ONCE:
            if self._shortage.is_holding or self._shortage.is_tight() or not self._start_next():
                break

    def extend_deadlines(self, seconds: float) -> None:
        self._running = {process: began_s + seconds for process, began_s in self._running.items()}

    async def finish(self) -> None:
        """A command that is still going at the run's end is left to finish by itself."""
        deadline_s = time.monotonic() + _LAST_WAIT_S
        while (self._waiting or self._running) and time.monotonic() < deadline_s:
            self._shortage.poll()
            while self._waiting and self._start_next():
                pass
            await asyncio.sleep(0.01)
            self.poll()
        for output in self._outputs.values():
            output.keep()
        self._outputs.clear()
        if self._waiting:
            self._complain("could not start, for lack of room for a process")

    def _start_next(self) -> bool:
        """False if it must go on waiting."""
        try:
            if not self._shortage.attempt(lambda: self._start(self._waiting[0])):
                return False
        except (OSError, ValueError) as error:
            self._complain(f"could not start ({error})")
        del self._waiting[0]
        return True

    def _start(self, alert: Alert) -> None:
        process, output = self.commands.start(alert)
        if output:
            self._outputs[process.pid] = output
        self._running[process] = time.monotonic()
        self._children.names[process.pid] = alert.name
        self._children.free_sessions.add(process.pid)

    def _complain(self, how: str) -> None:
        message = f"The alert command {how}. Its output is in {self._folder.alerts_log}."
        self._recorder.notice("alert_failed", message)
