"""A wrapped job's stdout and stderr: of the kind that it would have had, with a copy for gpumon."""

import contextlib
import errno
import fcntl
import mmap
import os
import resource
import select
import signal
import socket
import stat
import subprocess
import sys
import termios
import time
import tty
from collections.abc import Callable
from dataclasses import dataclass

from gpumon.launch import relay, starting

_ANSWER_PATIENCE_S = 2.0
_RESTART_EVERY_S = 0.5
_NAMES = {1: "standard output", 2: "standard error"}


@dataclass
class _Route:
    """The job writes to ``sink``, or else to ``target`` itself, and the relay reads ``source``."""

    way: str
    target: int
    source: int
    sink: int | None = None
    copy: int = -1


def _reopened(descriptor: int, flags: int) -> int:
    return os.open(f"/proc/self/fd/{descriptor}", flags)


def _terminal_like(target: int) -> _Route:
    source, sink = os.openpty()
    tty.setraw(sink)  # the real terminal does the translating
    fcntl.ioctl(source, termios.TIOCSWINSZ, fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8)))
    return _Route("piped", target, source, sink)


def _in_memory(target: int) -> _Route:
    """Unlike a pipe, it lets the job seek, as /dev/null does."""
    source = os.memfd_create("discarded")
    os.ftruncate(source, mmap.PAGESIZE)
    relay.free_pages(source, 0, mmap.PAGESIZE)  # a sandbox may refuse
    os.ftruncate(source, 0)
    fcntl.flock(sink := _reopened(source, os.O_RDWR | os.O_APPEND), fcntl.LOCK_SH)
    return _Route("discarded", target, source, sink)


def _route_to(target: int, is_log: bool) -> _Route | None:
    """None where the job is given the target, and gpumon can have no copy."""
    status = os.fstat(target)
    if not os.get_inheritable(target):  # it was closed
        return None
    if stat.S_ISREG(status.st_mode) and not is_log:
        with contextlib.suppress(OSError):
            os.lseek(source := _reopened(target, os.O_RDONLY), 0, os.SEEK_END)
            return _Route("file", target, source)
        return None
    with contextlib.suppress(OSError, termios.error):
        if os.isatty(target):
            return _terminal_like(target)
        if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
            if not os.path.samestat(status, os.stat(os.devnull)):  # noqa: PTH116
                return None
            if resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY:
                return _in_memory(target)
    return _Route("piped", target, *os.pipe())


def _pair() -> tuple[int, int]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    return ours.detach(), theirs.detach()


class Streams:
    """It holds both ends of everything, so that the relay can die and be replaced unnoticed."""

    def __init__(self, is_log: bool, say: Callable[[str], None]) -> None:
        self._is_log, self._say = is_log, say
        # One stream where both go to the same place, or their order would be lost.
        is_one = os.path.sameopenfile(1, 2) and os.get_inheritable(1) and os.get_inheritable(2)
        routes = [_route_to(target, is_log) for target in ([1] if is_one else [1, 2])]
        self.stdout, self.stderr = (each.sink if each else None for each in (routes[0], routes[-1]))
        self._routes = [route for route in routes if route]
        self.copies: list[int] = []
        """For the backend."""
        for route in self._routes:
            route.copy, theirs = _pair()
            self.copies.append(theirs)
        self._flags = os.memfd_create("relay")
        self.is_flushed = True
        self.is_unread = False
        """Whether the reader of our output has gone, as `head` does."""
        self.has_lost = False
        self.events: int | None = None
        """When it is readable, call ``tend``."""
        self._start_relay()

    def tend(self) -> None:
        """Take in what the relay has said, and replace it if it has died."""
        with contextlib.suppress(BlockingIOError):
            while self.events is not None:
                self._take(self._read_message(self.events))
        if self.events is None and time.monotonic() - self._started_s >= _RESTART_EVERY_S:
            self._relay.wait()
            if any(os.pread(self._flags, 2, 0)):
                self._lose("gpumon's relay died, so some of the job's output may be missing.")
            with contextlib.suppress(OSError):  # the job's writes wait until processes can be had
                self._start_relay()

    def flush(self) -> None:
        """Ask for all that the job has written to be passed on. ``is_flushed`` says when it is."""
        self.is_flushed = False
        if self.events is not None:
            with contextlib.suppress(OSError):
                os.write(self.events, relay.FLUSH)

    def went_to_the_group(self, number: int) -> bool:
        """Whether a signal that we got was sent to our whole process group, as Ctrl-C is."""
        if self.events is None:
            return False
        with contextlib.suppress(OSError):
            os.write(self._questions, bytes([number]))
            while select.select([self._questions], [], [], _ANSWER_PATIENCE_S)[0]:
                if (answer := os.read(self._questions, 2))[:1] in (b"", bytes([number])):
                    return answer[1:] == b"\1"
        return False

    def _read_message(self, events: int) -> bytes:
        try:
            return os.read(events, 3)
        except ConnectionError:
            return b""

    def _take(self, message: bytes) -> None:
        if message == relay.FLUSHED:
            self.is_flushed = True
        elif message:
            route, error = self._serving[message[1]], message[2]
            self._close(route)
            if error == errno.EPIPE:
                self.is_unread = True
            else:
                name = _NAMES[route.target]
                self._lose(f"The job's {name} could not be written: {os.strerror(error)}.")
        elif self.events is not None:
            os.close(self.events)
            os.close(self._questions)
            self.events = None

    def _close(self, route: _Route) -> None:
        os.close(route.source)
        route.source = -1

    def _lose(self, text: str) -> None:
        self.has_lost = True
        self._say(text)

    def _start_relay(self) -> None:
        self._started_s = time.monotonic()
        os.pwrite(self._flags, bytes(2), 0)
        self._serving = served = [route for route in self._routes if route.source >= 0]
        (questions, their_questions), (events, their_events) = _pair(), _pair()
        links = [their_questions, their_events, self._flags]
        program = ["-m", "gpumon.launch.log_relay"] if self._is_log else ["-IS", relay.__file__]
        streams = [f"{route.way}:{route.source}:{route.target}:{route.copy}" for route in served]
        handed = [*links, *(each for route in served for each in (route.source, route.copy))]
        # It unblocks them once it can bear them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._relay = subprocess.Popen(
                [sys.executable, *program, *map(str, links), *streams],
                stdin=subprocess.DEVNULL,
                pass_fds=handed,
                cwd="/",
                env=starting.environment(),
            )
        except OSError:
            os.close(questions)
            os.close(events)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(their_questions)
            os.close(their_events)
        os.set_blocking(events, False)
        self._questions, self.events = questions, events
        if not self.is_flushed:
            os.write(events, relay.FLUSH)
