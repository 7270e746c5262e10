"""The backend's end of the socket to a wrapped job's supervisor, which has the user's terminal."""

import os
from collections.abc import Callable

import msgspec

from gpumon.backend.recorder import Recorder
from gpumon.backend.streams import LineSocket
from gpumon.findings.log import terminal_line
from gpumon.protocol.events import Event, Found, Notice
from gpumon.protocol.supervision import FromSupervisor, Say, ToSupervisor

_SAID = (
    *("restart_job", "no_restart", "replay", "dropped", "limit", "kill"),
    *("alert_failed", "disk", "moved", "shortage", "winners", "tuned"),
)


class SupervisorLink:
    def __init__(
        self, descriptor: int, recorder: Recorder, on_message: Callable[[FromSupervisor], None]
    ) -> None:
        self.pid = os.getppid()
        self._socket = LineSocket(
            descriptor, lambda line: on_message(msgspec.json.decode(line, type=FromSupervisor))
        )
        self._last_found: Found | None = None
        recorder.learn_secrets_of(self.pid)  # it has the job's command, and outlives the job
        recorder.listeners.append(self._say)

    @property
    def is_gone(self) -> bool:
        return self._socket.closed

    def send(self, message: ToSupervisor) -> None:
        self._socket.send_bytes(message.encoded())

    def _say(self, event: Event) -> None:
        """A finding's notice comes just after it."""
        if isinstance(event, Found):
            self._last_found = event
        elif isinstance(event, Notice) and event.series:
            if line := terminal_line(event, self._last_found):
                self.send(Say(line))
        elif isinstance(event, Notice) and event.kind in _SAID:
            self.send(Say(event.message))
