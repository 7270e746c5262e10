"""Two pipes between a worker and its successor. Whoever starts that opens them through /proc."""

from __future__ import annotations

import os
import pickle
import signal
from multiprocessing.connection import Connection
from typing import Any

from . import Obstacle

Address = tuple[int, int, int, int]
"""The worker's PID, its descriptors of the successor's two ends, and the first one's inode."""

_ANSWER_S = 600.0  # a successor may have large libraries to import


class HandoverLink:
    def __init__(self, reader: int, writer: int) -> None:
        self._reader = Connection(reader, writable=False)
        self._writer = Connection(writer, readable=False)

    @classmethod
    def offer(cls) -> tuple[HandoverLink, HandoverLink, Address]:
        """The worker's end, the successor's, and where that can be found until it is closed."""
        (their_reader, writer), (reader, their_writer) = os.pipe(), os.pipe()
        address = os.getpid(), their_reader, their_writer, os.fstat(their_reader).st_ino
        return cls(reader, writer), cls(their_reader, their_writer), address

    @classmethod
    def accept(cls, address: Address) -> HandoverLink:
        pid, reader, writer, inode = address
        ends = [os.open(f"/proc/{pid}/fd/{each}", os.O_PATH) for each in (writer, reader)]
        try:
            if os.readlink(f"/proc/self/fd/{ends[1]}") != f"pipe:[{inode}]":
                raise BrokenPipeError  # it stopped waiting, and the numbers are of other files now
            reader = os.open(f"/proc/self/fd/{ends[1]}", os.O_RDONLY)
            link = cls(reader, os.open(f"/proc/self/fd/{ends[0]}", os.O_WRONLY))
            link.send(None)  # the worker can close its copies now
            return link
        finally:
            for end in ends:
                os.close(end)

    @property
    def descriptors(self) -> tuple[int, int]:
        return self._reader.fileno(), self._writer.fileno()

    def send(self, message: Any) -> None:
        """The job may have made SIGPIPE fatal, and must outlive the other side."""
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        try:
            self._writer.send_bytes(pickle.dumps(message))
        finally:
            signal.sigtimedwait([signal.SIGPIPE], 0)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def receive(self, timeout_s: float = _ANSWER_S) -> Any:
        """The other side's message. If that is an obstacle, it is raised."""
        if not self._reader.poll(timeout_s):
            raise TimeoutError
        message = pickle.loads(self._reader.recv_bytes())
        if isinstance(message, Obstacle):
            raise message
        return message

    def wait_for_end(self) -> None:
        self._reader.poll(None)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
