"""The commands that tell the user: a desktop notification, --on-alert and --on-end."""

import contextlib
import html
import os
import shutil
import subprocess
import time
from typing import NamedTuple

from gpumon.backend.logs import AlertOutput
from gpumon.errors import InputError
from gpumon.findings.kinds import in_words, level_of
from gpumon.findings.words.endings import describe
from gpumon.protocol.endings import RunEnding
from gpumon.protocol.events import Found
from gpumon.runlog import hooks
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import home
from gpumon.state.findings import Finding
from gpumon.units import printable

_DESKTOP = ("DBUS_SESSION_BUS_ADDRESS", "DISPLAY", "WAYLAND_DISPLAY")


class Alert(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str]


class AlertCommands:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._request = folder, hooks.without_hooks(folder.meta.request)
        self.problem: str | None = None
        """Why the user's commands are off."""
        try:
            self._request = hooks.restored(folder.meta.request, home())
        except InputError as error:
            self.problem = str(error)

    def for_finding(self, found: Found) -> list[Alert]:
        message, advice = in_words(found)
        alerts = []
        if any(map(os.environ.get, _DESKTOP)) and (notifier := shutil.which("notify-send")):
            # The body is read for backslash escapes, and then as markup.
            text = printable(f"{message} {advice}").strip()
            body = html.escape(text, quote=False).replace("\\", "\\\\")
            title = f"{printable(self._folder.name)}: {found.kind.replace('_', ' ')}"
            command = [notifier, "--app-name=gpumon", "--icon=gpumon", "--", title, body]
            alerts.append(Alert("notification", command, {}))
        limit_in_s = Finding(found.time_s, found).limit_in_s
        return alerts + self._own(
            self._request.on_alert,
            KIND=found.kind,
            LEVEL=level_of(found),
            SERIES=found.series,
            MESSAGE=message,
            ADVICE=advice,
            TIME_S=found.time_s,
            BYTES_PER_S=found.bytes_per_s and round(found.bytes_per_s),
            LIMIT_IN_S=limit_in_s and round(limit_in_s),
        )

    def for_ending(self, ending: RunEnding, time_s: float) -> list[Alert]:
        details = {"CAUSE": ending.cause, "MESSAGE": describe(ending), "TIME_S": time_s}
        return self._own(self._request.on_end, **details)

    def start(self, alert: Alert) -> tuple[subprocess.Popen[bytes], AlertOutput | None]:
        folder, cwd = self._folder, self._request.cwd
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
        return process, output

    def run_last(self, alerts: list[Alert], patience_s: float) -> None:
        """For when the run is over. What takes longer is left to finish by itself."""
        deadline_s, started = time.monotonic() + patience_s, []
        while alerts and time.monotonic() < deadline_s:
            try:
                started.append(self.start(alerts[0]))
                alerts = alerts[1:]
            except BlockingIOError:  # processes have run out
                time.sleep(0.1)
        for process, output in started:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline_s - time.monotonic())
            if output:
                output.keep()

    def _own(self, command_line: str | None, **details: object) -> list[Alert]:
        if not command_line:
            return []
        environment = {
            f"GPUMON_{name}": "" if value is None else printable(str(value))
            for name, value in {**details, "RUN": self._folder.meta.id}.items()
        }
        return [Alert("alert", ["/bin/sh", "-c", command_line], environment)]
