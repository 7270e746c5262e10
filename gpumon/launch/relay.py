"""Passes a wrapped job's output on, and a copy of it to the backend.

It is a process of its own, which lives as long as anything can write to it, so that the job keeps
its output whatever becomes of the rest of gpumon. It is run by path, and imports none of that.

Arguments: a socket on which a byte asks for all to be passed on, and is answered when it has been;
a pipe that is told of each signal; then ``SOURCE:TARGET:COPY`` descriptors for each stream.
"""

import contextlib
import fcntl
import os
import select
import signal
import sys
import termios
import time

_MAX_HELD_BYTES = 32 << 20
_PATIENCE_S = 5.0
_MAX_DRAIN_READS = 64
_SIGNALS = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")


class _Relayed:
    def __init__(self, argument: str) -> None:
        self.source, self._target, self.copy = map(int, argument.split(":"))
        self.is_open = self._has_backend = True
        self.held = bytearray()
        os.set_blocking(self.source, False)
        os.set_blocking(self.copy, False)

    def match_size(self) -> None:
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(self._target, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self.source, termios.TIOCSWINSZ, size)

    def pass_on(self) -> bool:
        """Returns whether there may be more."""
        try:
            data = os.read(self.source, 1 << 16) if self.is_open else b""
        except BlockingIOError:
            return False
        except OSError:  # a terminal's way to say that nobody holds its other end
            data = b""
        if self._has_backend and len(self.held) < _MAX_HELD_BYTES:
            self.held += data
        if self.is_open and not (data and self._write(data)):
            self.is_open = False
            os.close(self.source)
        return self.is_open

    def send_copy(self) -> None:
        try:
            del self.held[: os.write(self.copy, self.held[: 1 << 18])]
        except BlockingIOError:
            pass
        except OSError:
            self._has_backend = False
            self.held.clear()

    def _write(self, data: bytes) -> bool:
        while data:
            try:
                data = data[os.write(self._target, data) :]
            except BlockingIOError:
                select.select([], [self._target], [])
            except BrokenPipeError:  # as with `| head`: the job is to find that out as usual
                return False
            except OSError:  # a terminal that has closed, or a full disk
                break
        return True


def _flush(streams: list[_Relayed]) -> None:
    for stream in streams:
        for _ in range(_MAX_DRAIN_READS):
            if not stream.pass_on():
                break
    deadline_s = time.monotonic() + _PATIENCE_S
    while (behind := [each for each in streams if each.held]) and time.monotonic() < deadline_s:
        select.select([], [each.copy for each in behind], [], 0.1)
        for stream in behind:
            stream.send_copy()


def main(asks: int, echoes: int, streams: list[_Relayed]) -> None:
    os.set_blocking(echoes, False)
    signal.set_wakeup_fd(echoes, warn_on_full_buffer=False)
    for name in _SIGNALS:
        signal.signal(signal.Signals[name], lambda *_: None)

    def resize(*_: object) -> None:
        for stream in streams:
            stream.match_size()

    signal.signal(signal.SIGWINCH, resize)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    asking = [asks]
    while sources := [stream.source for stream in streams if stream.is_open]:
        copies = [stream.copy for stream in streams if stream.held]
        readable, writable, _ = select.select([*sources, *asking], copies, [])
        for stream in streams:
            if stream.source in readable:
                stream.pass_on()
            if stream.copy in writable:
                stream.send_copy()
        if asks in readable:
            try:
                _flush(streams)
                os.write(asks, os.read(asks, 1) or b".")
            except OSError:
                asking = []
    _flush(streams)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), [_Relayed(each) for each in sys.argv[3:]])
