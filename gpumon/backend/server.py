"""Viewers: the parent on its pipe, and any that connect to the run's socket."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

from gpumon.backend.streams import LineSocket, accept_own
from gpumon.protocol import commands
from gpumon.runlog.journal import JournalWriter

_MAX_VIEWERS = 64
_MAX_COMMAND_BYTES = 1 << 16
_MAX_UNSENT_BYTES = 32 << 20

_Handler = Callable[[commands.Command], commands.Reply]


class _Viewer:
    """Holds a place in the journal, not a queue, so a slow viewer costs the run nothing."""

    def __init__(self, descriptor: int, journal: JournalWriter, handle_command: _Handler) -> None:
        self._journal, self._handle_command = journal, handle_command
        self._offset: int | None = None
        self._lines_to_skip = 0
        self._partial = b""
        self._caught_up_at: int | None = None
        self._scheduled = False
        self.link = LineSocket(descriptor, self._on_line, self.wake, _MAX_COMMAND_BYTES)

    @property
    def behind(self) -> bool:
        unread = self._offset is not None and self._offset < self._journal.size_bytes
        return not self.link.closed and (unread or bool(self.link.unsent))

    def wake(self) -> None:
        if not self._scheduled and self._offset is not None:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._send_chunk)

    def lose_place(self) -> None:
        if self._offset is not None:
            self._offset = None
            self.link.send(commands.Behind())

    def _on_line(self, line: bytes) -> None:
        message = commands.decode_from_viewer(line)
        if len(self.link.unsent) > _MAX_UNSENT_BYTES:  # it sends commands and reads nothing
            self.link.close()
        elif message is None:
            self.link.send(commands.Reply(False, "The run's backend does not know this command."))
        elif isinstance(message, commands.Follow):
            self._offset, self._partial = 0, b""
            self._lines_to_skip = max(0, message.cursor) - self._journal.first_cursor
            self._caught_up_at = self._journal.size_bytes
            if self._lines_to_skip < 0:
                self.lose_place()
            self.wake()
        else:
            self.link.send(self._handle_command(message))

    def _send_chunk(self) -> None:
        self._scheduled = False
        if self._offset is None or self.link.closed or self.link.unsent:
            return
        chunk = self._journal.read(self._offset)
        self._offset += len(chunk)
        data = self._partial + chunk
        if self._lines_to_skip:
            skipped = min(self._lines_to_skip, data.count(b"\n"))
            self._lines_to_skip -= skipped
            data = data.split(b"\n", skipped)[-1]
        end = data.rfind(b"\n") + 1  # whole lines only, since replies go between them
        self._partial = data[end:]
        self.link.send_bytes(data[:end])
        if self._caught_up_at is not None and self._offset >= self._caught_up_at:
            self._caught_up_at = None
            self.link.send(commands.CaughtUp())
        if chunk and self._offset < self._journal.size_bytes:
            self.wake()


class ViewerServer:
    def __init__(
        self, path: Path, hello: commands.Hello, journal: JournalWriter, handle_command: _Handler
    ) -> None:
        self._hello, self._journal, self._handle_command = hello, journal, handle_command
        self._viewers: list[_Viewer] = []
        self._path = path
        self._listener: socket.socket | None = None

    def listen(self) -> None:
        """Make the socket, unless it is still there. Without it, viewers have the run's folder."""
        if os.path.lexists(self._path):
            return
        loop = asyncio.get_running_loop()
        if self._listener:
            self._accept(self._listener)
            loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None
        with contextlib.suppress(OSError), contextlib.ExitStack() as failed:
            listener = failed.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(self._path))
            listener.listen()
            listener.setblocking(False)
            loop.add_reader(listener, self._accept, listener)
            self._listener = listener
            failed.pop_all()

    def add(self, descriptor: int) -> None:
        self._viewers = [viewer for viewer in self._viewers if not viewer.link.closed]
        if len(self._viewers) >= _MAX_VIEWERS:
            os.close(descriptor)
            return
        viewer = _Viewer(descriptor, self._journal, self._handle_command)
        viewer.link.send(self._hello)
        self._viewers.append(viewer)

    def wake(self) -> None:
        for viewer in self._viewers:
            viewer.wake()

    def journal_was_set_aside(self) -> None:
        for viewer in self._viewers:
            viewer.lose_place()

    async def flush(self, patience_s: float) -> None:
        """Give viewers a moment to get the last events. The slow ones have the folder."""
        deadline = time.monotonic() + patience_s
        while any(viewer.behind for viewer in self._viewers) and time.monotonic() < deadline:
            await asyncio.sleep(0.005)

    def _accept(self, listener: socket.socket) -> None:
        for descriptor, _ in accept_own(listener):
            self.add(descriptor)
