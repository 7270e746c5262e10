"""Telling the user of an alarm: a desktop notification, and their own --on-alert command."""

import asyncio
import contextlib
import html
import os
import shutil
import signal
import subprocess
import time
from typing import NamedTuple

from gpumon.backend.children import Children
from gpumon.backend.logs import AlertOutput
from gpumon.backend.recorder import Recorder
from gpumon.backend.shortage import Shortage
from gpumon.errors import InputError
from gpumon.findings.kinds import in_words, level_of
from gpumon.protocol.events import Found
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import alert_command
from gpumon.state.findings import Finding
from gpumon.units import format_duration, printable

_PATIENCE_S = 60.0
_MAX_AT_ONCE = 4
_LAST_WAIT_S = 2.0


class _Alert(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str]


class Alerts:
    def __init__(
        self, folder: RunFolder, recorder: Recorder, children: Children, shortage: Shortage
    ) -> None:
        self._folder, self._recorder, self._children = folder, recorder, children
        self._shortage = shortage
        self._waiting: list[_Alert] = []
        self._running: dict[subprocess.Popen[bytes], float] = {}
        """When each was started."""
        self._outputs: dict[int, AlertOutput] = {}
        self._command_line: str | None = None

    def begin(self) -> None:
        try:
            self._command_line = alert_command(self._folder.meta.request)
        except InputError as error:
            self._recorder.notice("alert_failed", str(error))

    def send(self, found: Found) -> None:
        message, advice = in_words(found)
        folder, text = self._folder, printable(f"{message} {advice}").strip()
        desktop = ("DBUS_SESSION_BUS_ADDRESS", "DISPLAY", "WAYLAND_DISPLAY")
        if any(map(os.environ.get, desktop)) and (notifier := shutil.which("notify-send")):
            # The body is read for backslash escapes, and then as markup.
            body = html.escape(text, quote=False).replace("\\", "\\\\")
            title = f"{printable(folder.name)}: {found.kind.replace('_', ' ')}"
            command = [notifier, "--app-name=gpumon", "--icon=gpumon", "--", title, body]
            self._waiting.append(_Alert("notification", command, {}))
        if command_line := self._command_line:
            limit_in_s = Finding(found.time_s, found).limit_in_s
            details = {
                "KIND": found.kind,
                "LEVEL": level_of(found),
                "SERIES": found.series,
                "MESSAGE": message,
                "ADVICE": advice,
                "RUN": folder.meta.id,
                "TIME_S": found.time_s,
                "BYTES_PER_S": found.bytes_per_s and round(found.bytes_per_s),
                "LIMIT_IN_S": limit_in_s and round(limit_in_s),
            }
            environment = {
                f"GPUMON_{name}": "" if value is None else printable(str(value))
                for name, value in details.items()
            }
            command = ["/bin/sh", "-c", command_line]
            self._waiting.append(_Alert("alert", command, environment))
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

    def _start(self, alert: _Alert) -> None:
        folder, cwd = self._folder, self._folder.meta.request.cwd
        output = None
        with contextlib.suppress(OSError):  # a full disk must not silence an alert
            output = None if folder.is_deleted() else AlertOutput(folder, alert.command)
        process = subprocess.Popen(
            alert.command,
            stdin=subprocess.DEVNULL,
            stdout=output.file if output else subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            cwd=cwd if os.access(cwd, os.X_OK) else "/",
            env={**os.environ, **alert.environment, "GPUMON_RUN_PATH": str(folder.path)},
            start_new_session=True,
        )
        if output:
            self._outputs[process.pid] = output
        self._running[process] = time.monotonic()
        self._children.names[process.pid] = alert.name
        self._children.free_sessions.add(process.pid)

    def _complain(self, how: str) -> None:
        message = f"The alert command {how}. Its output is in {self._folder.alerts_log}."
        self._recorder.notice("alert_failed", message)
