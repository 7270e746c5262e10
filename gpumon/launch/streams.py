"""A wrapped job's stdout and stderr: a terminal where ours is one, so that colours are kept."""

import contextlib
import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
import termios
import time
import tty
from pathlib import Path

_ECHO_PATIENCE_S = 0.15


def _open_like(target: int) -> tuple[int, int]:
    if os.isatty(target):
        with contextlib.suppress(OSError, termios.error):
            source, sink = os.openpty()
            tty.setraw(sink)  # the real terminal does the translating
            fcntl.ioctl(
                source, termios.TIOCSWINSZ, fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8))
            )
            return source, sink
    return os.pipe()


class Streams:
    def __init__(self) -> None:
        # One stream where both go to the same place, or their order would be lost.
        targets = [1] if os.path.sameopenfile(1, 2) else [1, 2]
        self._asks, their_asks = socket.socketpair()
        self._echoes, their_echoes = os.pipe()
        self.sinks: list[int] = []
        """For the job. The first is its stdout, and the last its stderr."""
        self.copies: list[int] = []
        """For the backend."""
        theirs = [their_asks.detach(), their_echoes]
        arguments = [*map(str, theirs)]
        for target in targets:
            (source, sink), (copy, their_copy) = _open_like(target), os.pipe()
            self.sinks.append(sink)
            self.copies.append(copy)
            theirs += (source, their_copy)
            arguments.append(f"{source}:{target}:{their_copy}")
        # It unblocks them once it can bear them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._relay = subprocess.Popen(
                [sys.executable, "-IS", Path(__file__).with_name("relay.py"), *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=theirs,
                cwd="/",
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for descriptor in theirs:
                os.close(descriptor)

    def flush(self) -> None:
        """Wait until all that the job has written has been passed on."""
        with contextlib.suppress(OSError):
            self._asks.sendall(b".")
            self._asks.recv(1)

    def is_unread(self) -> bool:
        """Whether the reader of our output has gone, as `head` does."""
        poller = select.poll()
        for sink in self.sinks:
            poller.register(sink, 0)
        return bool(poller.poll(0))

    def went_to_the_group(self, number: int) -> bool:
        """Whether a signal that we got was sent to our whole process group, as Ctrl-C is.

        The relay is in that group, and says what it gets. The job then has it already.
        """
        deadline_s = time.monotonic() + _ECHO_PATIENCE_S
        while select.select([self._echoes], [], [], max(0, deadline_s - time.monotonic()))[0]:
            if (echo := os.read(self._echoes, 1)) in (b"", bytes([number])):
                return bool(echo)
        return False

    def close(self) -> None:
        for sink in self.sinks:
            os.close(sink)
        self._asks.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a daemon may still be writing
            self._relay.wait(0.2)
