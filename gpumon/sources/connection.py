"""A viewer's end of the stream to a backend."""

import contextlib
import os
import socket
import time
from collections import deque
from pathlib import Path

from gpumon.errors import GpumonError, InputError
from gpumon.lines import LineSplitter
from gpumon.protocol import commands
from gpumon.protocol.commands import VERSION, Command, FromBackend, Hello
from gpumon.protocol.events import encode
from gpumon.protocol.records import LIVE_STATES
from gpumon.runlog import heartbeat, mailbox
from gpumon.runlog.folder import RunFolder

PATIENCE_S = 10.0


class Connection:
    def __init__(self, stream: socket.socket) -> None:
        self._socket = stream
        self._lines = LineSplitter()
        self._pending: deque[FromBackend | None] = deque()

    def send(self, message: Command | commands.Follow) -> None:
        with contextlib.suppress(OSError):  # a backend that is gone shows in receive()
            self._socket.sendall(encode(message))

    def receive(self, timeout_s: float) -> list[FromBackend | None]:
        """What arrives within the time. None is a damaged line. Raises EOFError at the end."""
        if self._pending:
            return [self._pending.popleft() for _ in range(len(self._pending))]
        try:
            self._socket.settimeout(timeout_s)
            data = self._socket.recv(1 << 18)
        except (TimeoutError, BlockingIOError):
            return []
        except OSError:
            data = b""
        if not data:
            raise EOFError
        return [commands.decode_from_backend(line) for line in self._lines.feed(data)]

    def next_message(self, timeout_s: float) -> FromBackend | None:
        deadline_s = time.monotonic() + timeout_s
        while not self._pending and (left_s := deadline_s - time.monotonic()) > 0:
            self._pending.extend(self.receive(left_s))
        return self._pending.popleft() if self._pending else None

    def close(self) -> None:
        self._socket.close()


def check_hello(hello: Hello) -> None:
    if hello.protocol != VERSION:
        raise GpumonError(
            f"The backend speaks protocol {hello.protocol}, and this gpumon speaks {VERSION}. "
            "Use the gpumon that started the run."
        )


def connect(folder: RunFolder, timeout_s: float) -> Connection | None:
    """Reach a run's backend. None if it is gone, on another host, another user's, or silent."""
    path = folder.status().socket
    if path is None or _is_out_of_reach(folder, path):
        return None
    stream = socket.socket(socket.AF_UNIX)
    connection = Connection(stream)
    with contextlib.ExitStack() as failed, contextlib.suppress(OSError, EOFError):
        failed.callback(connection.close)
        if Path(path).parent.stat().st_uid != os.geteuid():
            return None
        stream.settimeout(timeout_s)
        stream.connect(path)
        hello = connection.next_message(timeout_s)
        if isinstance(hello, Hello) and hello.run_id == folder.meta.id:
            check_hello(hello)
            failed.pop_all()
            return connection
    return None


def _is_out_of_reach(folder: RunFolder, socket_path: str) -> bool:
    """It is on another host, in a job that has a /tmp of its own, or /tmp has been emptied."""
    beat = heartbeat.read(folder.anchor)
    return (beat is not None and not beat.is_here) or not os.path.exists(socket_path)  # noqa: PTH110


def send_command(folder: RunFolder, command: Command) -> str:
    """Have a live run carry out a command, and return its answer. A stop now is waited for."""
    reply = _ask(folder, command)
    if not reply.ok:
        raise InputError(reply.message)
    if isinstance(command, commands.Stop) and not command.after_finals:
        wait_until_ended(folder)
    return reply.message


def _ask(folder: RunFolder, command: Command) -> commands.Reply:
    deadline_s = time.monotonic() + PATIENCE_S
    while (summary := folder.status()).state in LIVE_STATES and time.monotonic() < deadline_s:
        if summary.socket and _is_out_of_reach(folder, summary.socket):
            if reply := mailbox.ask(folder.anchor, command, 2 * PATIENCE_S):
                return reply
            summary = folder.status()
            break
        connection = connect(folder, PATIENCE_S)
        if connection is None:  # it may be starting, or ending
            time.sleep(0.05)
            continue
        with contextlib.closing(connection), contextlib.suppress(EOFError):
            connection.send(command)
            if isinstance(message := connection.next_message(PATIENCE_S), commands.Reply):
                return message
        break
    if summary.state not in LIVE_STATES:
        raise InputError(f"Run {folder.meta.id} is not live: its state is {summary.state}.")
    raise GpumonError(
        f"The backend of run {folder.meta.id} does not answer. "
        "It may be suspended, or another user's."
    )


def wait_until_ended(folder: RunFolder) -> None:
    deadline_s = time.monotonic() + 2 * PATIENCE_S  # a job is given a while to end by itself
    while folder.has_backend() and time.monotonic() < deadline_s:
        time.sleep(0.02)
