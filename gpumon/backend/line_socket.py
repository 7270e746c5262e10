"""A socket that carries lines and never blocks the loop."""

import asyncio
import os
import socket
import struct
from collections.abc import Callable, Iterator

from gpumon.lines import MAX_LINE_BYTES, LineSplitter
from gpumon.protocol.events import encode
from gpumon.protocol.values import Value

_MAX_DRAIN_READS = 64


def accept_own(listener: socket.socket) -> Iterator[tuple[socket.socket, int]]:
    """The waiting connections of this user's processes, each with its PID. Others are closed."""
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, user, _ = struct.unpack("iII", credentials)
        if user == os.geteuid():
            yield connection, pid
        else:
            connection.close()


class LineSocket:
    """Calls ``on_line`` for each line received, and ``on_drained`` when all is sent."""

    def __init__(
        self,
        connection: socket.socket,
        on_line: Callable[[bytes], None],
        on_drained: Callable[[], None] = lambda: None,
        line_limit_bytes: int = MAX_LINE_BYTES,
    ) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._on_line, self._on_drained = on_line, on_drained
        self._lines = LineSplitter(line_limit_bytes)
        self._unsent = bytearray()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(connection.fileno(), self._receive)
        self.closed = False

    @property
    def unsent_bytes(self) -> int:
        return len(self._unsent)

    def send(self, message: Value) -> None:
        self.send_bytes(encode(message))

    def send_bytes(self, data: bytes) -> None:
        if self.closed:
            return
        was_idle = not self._unsent
        self._unsent += data
        if was_idle:
            self._write()
            if self._unsent:
                self._loop.add_writer(self._socket.fileno(), self._on_writable)

    def drain(self) -> None:
        for _ in range(_MAX_DRAIN_READS):  # bounded, since the peer or its child may keep writing
            if not self._receive():
                break

    def _receive(self) -> bool:
        """Handle what has arrived. Returns whether there was anything."""
        if self.closed:
            return False
        try:
            data = self._socket.recv(1 << 18)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self.close()
        for line in self._lines.feed(data):
            self._on_line(line)
        return bool(data)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._unsent.clear()
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # the peer is gone, but its last words may still be waiting to be read
            self._unsent.clear()

    def _on_writable(self) -> None:
        self._write()
        if not self._unsent:
            self._loop.remove_writer(self._socket.fileno())
            self._on_drained()
