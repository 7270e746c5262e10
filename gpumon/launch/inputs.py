"""What a wrapped job inherits to read from, and whether a second start would find it as it was."""

import contextlib
import fcntl
import os
import stat
import struct
import termios

_IN_ACCESS, _IN_ONESHOT = 0x1, 0x80000000
_EVENT = struct.Struct("iIII")


def inherited() -> list[int]:
    """The descriptors that a child could read from."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with contextlib.suppress(OSError):  # the listing's own has been closed
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if os.get_inheritable(descriptor) and mode != os.O_WRONLY and descriptor not in (1, 2):
                found.append(descriptor)
    return sorted(found)


def _waiting_bytes(descriptor: int) -> int:
    with contextlib.suppress(OSError):
        return int(struct.unpack("i", fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))[0])
    return 0


class Inputs:
    """Files are wound back. A pipe or a socket cannot be, so it is watched for a first read.

    gpumon never reads one itself: what the job leaves there belongs to whoever reads next.
    """

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}
        self._waiting: dict[int, int] = {}
        for descriptor in inherited():
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
                self._waiting[descriptor] = _waiting_bytes(descriptor)
            elif stat.S_ISREG(mode) or stat.S_ISBLK(mode):
                with contextlib.suppress(OSError):
                    self._offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
        self.events: int | None = None
        """It becomes readable when the job reads."""
        self._watches: dict[int, int] = {}
        self._used = self._watch() if self._waiting else None

    def used(self) -> str | None:
        """The name of an input that the job has taken from, or may have."""
        with contextlib.suppress(BlockingIOError):
            while self.events is not None and (event := os.read(self.events, _EVENT.size)):
                self._used = self._watches.get(_EVENT.unpack(event)[0], self._used)
        for descriptor, before in self._waiting.items():  # recv() and splice() raise no event
            self._waiting[descriptor] = now = _waiting_bytes(descriptor)
            self._used = descriptor if now < before else self._used
        if self._used is None:
            return None
        return f"input on descriptor {self._used}" if self._used else "standard input"

    def rewind(self) -> None:
        for descriptor, offset in self._offsets.items():
            os.lseek(descriptor, offset, os.SEEK_SET)

    def _watch(self) -> int | None:
        """Returns a descriptor that cannot be watched, and so must count as used."""
        import ctypes

        libc = ctypes.CDLL(None)
        if (events := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) >= 0:
            self.events = events
        for descriptor in self._waiting:
            path, mask = b"/proc/self/fd/%d" % descriptor, ctypes.c_uint32(_IN_ACCESS | _IN_ONESHOT)
            if (watch := libc.inotify_add_watch(events, path, mask)) < 0:
                return descriptor
            self._watches[watch] = descriptor
        return None
