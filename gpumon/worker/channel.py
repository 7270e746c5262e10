"""The worker's end of its pipe, and its turns on the device."""

import json
import os
import socket
import threading
from typing import Any, Literal

from gpumon import redact
from gpumon.errors import InputError
from gpumon.lines import MAX_LINE_BYTES

Json = dict[str, Any]
Access = Literal["none", "shared", "exclusive", "context"]
"""A turn on the device. "context" is a shared one, once there is room for another process."""


MAX_CANDIDATE_BYTES = 1 << 20
"""Of its kernel's name, its shape and its config together, as JSON. No other text is longer."""


def _sendable(value: Any) -> Any:
    """With valid Unicode, and with any text cut that would make too long a line."""
    if isinstance(value, str):
        if len(value) > MAX_CANDIDATE_BYTES:
            value = f"{value[:4000]} [cut: {len(value):,} characters is over the limit of 1 MiB]"
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_sendable(key): _sendable(item) for key, item in value.items()}
    return [_sendable(item) for item in value] if isinstance(value, list) else value


class Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._lines = self._socket.makefile("rb")
        self._pid = os.getpid()
        self._sending = threading.Lock()
        self.access: Access = "none"

    def send(self, kind: str, **fields: Any) -> None:
        if os.getpid() != self._pid:  # a candidate forked, and its child came back here
            os._exit(0)
        line = json.dumps({"type": kind, **_sendable(fields)}, allow_nan=False)
        if len(line) > MAX_LINE_BYTES:
            raise InputError(
                f"A worker's {kind!r} message takes {len(line):,} bytes, and the limit is "
                f"{MAX_LINE_BYTES >> 20} MiB. It begins: {line[:200]}"
            )
        with self._sending:
            self._socket.sendall(line.encode() + b"\n")

    def receive(self) -> Json:
        line = self._lines.readline()
        if not line:
            os._exit(0)
        message: Json = json.loads(line)
        return message

    def tell_of_secrets(self) -> None:
        """From now on, the backend hears of a secret in a variable before it can be printed."""
        put, told = os.putenv, set()

        def tell_and_put(name: Any, value: Any, /) -> None:
            put(name, value)
            pair = os.fsdecode(name), os.fsdecode(value)
            if pair not in told and os.getpid() == self._pid and redact.may_reveal(*pair):
                told.add(pair)
                waits = threading.current_thread() is threading.main_thread()  # the one reader
                self.send("variable", name=pair[0], value=pair[1], waits=waits)
                if waits:
                    self.receive()

        os.putenv = tell_and_put  # which os.environ calls

    def request(self, access: Access) -> None:
        """Give up the turn that this worker holds, and wait for the one asked for."""
        self.send("want", access=access)
        if access != "none":
            self.receive()
        self.access = access

    def rest(self, **figures: Any) -> None:
        """Give up the turn, and hold still while the driver is read."""
        self.send("resting", **figures)
        self.receive()
        self.access = "none"
