"""Sockets and pipes that never block the loop."""

import asyncio
import codecs
import os
import socket
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from gpumon.lines import MAX_LINE_BYTES, LineSplitter
from gpumon.protocol.events import encode
from gpumon.protocol.values import Value
from gpumon.redact import Secrets
from gpumon.units import printable

_MAX_DRAIN_READS = 64
_KEPT_BYTES = 4096
_READ_BYTES = 4 * _KEPT_BYTES
_LAST_LINES = 20


def accept_own(listener: socket.socket) -> Iterator[tuple[int, int]]:
    """The descriptor and PID of each waiting connection. Another user's is closed instead."""
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, user, _ = struct.unpack("iII", credentials)
        if user == os.geteuid():
            yield connection.detach(), pid
        else:
            connection.close()


class _Stream(ABC):
    """Owns a descriptor, and reads whatever arrives there."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor, self.closed = descriptor, False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(descriptor, self._read)

    @abstractmethod
    def _take_in(self, data: bytes) -> None:
        """``data`` is empty at the end of the stream."""

    def drain(self) -> None:
        for _ in range(_MAX_DRAIN_READS):  # bounded, since the writer or its child may go on
            if not self._read():
                break

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
            os.close(self._descriptor)

    def _read(self) -> bool:
        if self.closed:
            return False
        try:
            data = os.read(self._descriptor, 1 << 18)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self.close()
        self._take_in(data)
        return bool(data)


class LineSocket(_Stream):
    """Calls ``on_line`` for each line received, and ``on_drained`` when all is sent."""

    def __init__(
        self,
        descriptor: int,
        on_line: Callable[[bytes], None],
        on_drained: Callable[[], None] = lambda: None,
        line_limit_bytes: int = MAX_LINE_BYTES,
    ) -> None:
        super().__init__(descriptor)
        self._on_line, self._on_drained = on_line, on_drained
        self._lines = LineSplitter(line_limit_bytes)
        self.unsent = bytearray()

    def send(self, message: Value) -> None:
        self.send_bytes(encode(message))

    def send_bytes(self, data: bytes) -> None:
        if self.closed:
            return
        was_idle = not self.unsent
        self.unsent += data
        if was_idle:
            self._write()
            if self.unsent:
                self._loop.add_writer(self._descriptor, self._on_writable)

    def close(self) -> None:
        super().close()
        self.unsent.clear()

    def _take_in(self, data: bytes) -> None:
        for line in self._lines.feed(data):
            self._on_line(line)

    def _write(self) -> None:
        try:
            del self.unsent[: os.write(self._descriptor, self.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # the peer is gone, but its last words may still be waiting to be read
            self.unsent.clear()

    def _on_writable(self) -> None:
        self._write()
        if not self.unsent:
            self._loop.remove_writer(self._descriptor)
            self._on_drained()


class OutputBuffer:
    """Output on its way to the journal, of which a flood leaves only the end.

    Secrets are hidden before text is cut, so that no part of one is kept.
    """

    def __init__(self, secrets: Secrets, most_bytes: int = _READ_BYTES) -> None:
        self._hider, self._most_bytes = secrets.stream(), most_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.unreported = b""
        self._dropped_bytes = 0
        self.is_whole = False
        """Nothing follows what has come, so the start of a secret need not be held back."""

    def add(self, data: bytes) -> None:
        unreported = self.unreported + data
        self._dropped_bytes += max(0, len(unreported) - self._most_bytes)
        self.unreported = unreported[-self._most_bytes :]

    def take(self) -> str:
        """What has not been taken yet. The start of a flood is replaced by its size."""
        data, self.unreported = self.unreported, b""
        dropped_bytes, self._dropped_bytes = self._dropped_bytes, 0
        is_whole, self.is_whole = self.is_whole, False
        before, lead = "", 0
        if dropped_bytes:  # a secret that was cut is in the lead, which is read but not kept
            lead = max(len(data) // 2, len(data) - self._most_bytes // 4)
            before = self._hider.close() + f"[{dropped_bytes + lead:,} bytes left out]\n"
            self._hider.feed(self._decoder.decode(data[:lead]))
        text = self._hider.feed(self._decoder.decode(data[lead:], is_whole)) if data else ""
        return printable(before + text + (self._hider.close() if is_whole else ""))

    def _leave_out(self, gap_bytes: int) -> None:
        self._dropped_bytes += len(self.unreported) + gap_bytes
        self.unreported = b""


class PipeReader(_Stream, OutputBuffer):
    """What a process prints. It is always read, so that none blocks, but only so much is kept.

    ``on_news`` is called when there comes to be something to take.
    """

    def __init__(
        self,
        descriptor: int,
        on_news: Callable[[], None],
        keep_start: bool = False,
        secrets: Secrets | None = None,
    ) -> None:
        self._on_news, self._keep_start = on_news, keep_start
        self._secrets = secrets or Secrets()
        self._tail = b""
        _Stream.__init__(self, descriptor)
        OutputBuffer.__init__(self, self._secrets)

    def tail(self, whole: bool = False) -> str:
        """The last lines since ``forget``: enough to show, or the ``whole`` of what is kept."""
        text = self._secrets.hide_in_excerpt(self._tail.decode(errors="replace"))
        return printable(text if whole or self._keep_start else text[-_KEPT_BYTES:]).strip()

    def last_lines(self) -> str | None:
        self.drain()
        return "\n".join(self.tail().splitlines()[-_LAST_LINES:]) or None

    def forget(self) -> None:
        self.drain()
        self._tail = b""

    def take(self) -> str:
        self.is_whole |= self.closed
        return super().take()

    def _take_in(self, data: bytes) -> None:
        if not self.unreported:
            self._on_news()
        tail = self._tail + data
        self._tail = tail[: 2 * _KEPT_BYTES] if self._keep_start else tail[-_READ_BYTES:]
        self.add(data)
