"""Passes a wrapped job's output on, and a copy of it to the backend.

It is a process of its own, which lives as long as anything can write to it, so that the job keeps
its output whatever becomes of the rest of gpumon. It is run by path, and imports none of that.

Arguments: the descriptors of two sockets and of a file of flags, then ``WAY:SOURCE:TARGET:COPY``
for each stream. On the first socket it is asked whether it has had a signal. On the second it is
asked to pass everything on, and it reports a target that failed. Each message on a ``COPY`` socket
begins with 8 bytes, which count the output that was left out before it.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import select
import signal
import sys
import termios
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

FLUSH, FLUSHED, BROKEN = b"f", b"d", b"b"
"""``BROKEN`` is followed by the stream's index and an errno, a byte each."""
PASSED_ON = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGALRM, signal.SIGXCPU, signal.SIGPWR),
)
_CHUNK_BYTES = 1 << 16
_MAX_HELD_BYTES = 16 << 20
_MAX_DISCARDED_BYTES = 256 << 20
_TAIL_BYTES = 1 << 18
_MAX_DRAIN_READS = 64
_STUCK_S = 5.0
_MAX_DELAY_S = 30.0
_DELAY_SHARE = 0.02
_FILE_POLL_S = 0.1
_SIGNAL_KEPT_S = 5.0


def _start(work: Callable[..., None], *arguments: object) -> None:
    def run() -> None:
        try:
            work(*arguments)
        except BaseException:
            os._exit(1)  # the supervisor says so, and starts another relay

    threading.Thread(target=run, daemon=True).start()


def _let_go(target: int) -> None:
    """Whoever reads it waits for its last writer."""
    os.dup2(0, target)


class _Link:
    """To the supervisor. ``in_hand`` tells it, after a kill, whether any output was lost."""

    def __init__(self, descriptor: int, flags: int) -> None:
        self.descriptor, self.in_hand = descriptor, mmap.mmap(flags, 0)

    def tell(self, message: bytes) -> None:
        with contextlib.suppress(OSError):
            os.write(self.descriptor, message)


class _Feed:
    """The backend's copy of one stream. When it must lose some, that is the oldest."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self.has_backend = descriptor, True
        self._held: deque[bytes] = deque()
        self._held_bytes = self._left_out_bytes = 0
        self._is_sending = False
        self._changed = threading.Condition()
        self._moved_s = self._credited_s = time.monotonic()
        self._credit_s = _MAX_DELAY_S
        _start(self._send_all)

    def add(self, data: bytes, left_out_bytes: int = 0) -> None:
        with self._changed:
            if not (self._held or self._is_sending):
                self._moved_s = time.monotonic()
            while self._held and (left_out_bytes or self._held_bytes >= _MAX_HELD_BYTES):
                self._left_out_bytes += len(self._take())
            self._left_out_bytes += left_out_bytes
            if self.has_backend:
                self._held.append(data)
                self._held_bytes += len(data)
                self._changed.notify_all()

    def is_read(self) -> bool:
        poller = select.poll()
        poller.register(self._descriptor, 0)
        return not poller.poll(0)

    def has_room(self, within_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._held_bytes < _MAX_HELD_BYTES, within_s)

    def wait_for_room(self) -> bool:
        return self._wait(lambda: self._held_bytes < _MAX_HELD_BYTES, is_charged=True)

    def flush(self) -> None:
        """If the backend is not reading, the last lines are what it will get first."""
        with self._changed:
            self._moved_s = time.monotonic()
            if not self._wait(lambda: not (self._held or self._is_sending), is_charged=False):
                while self._held_bytes > _TAIL_BYTES:
                    self._left_out_bytes += len(self._take())

    def _wait(self, is_done: Callable[[], bool], is_charged: bool) -> bool:
        """Only for a backend that is reading, and for little of the job's time in all."""
        with self._changed:
            while not is_done():
                now_s = time.monotonic()
                earned_s, self._credited_s = (now_s - self._credited_s) * _DELAY_SHARE, now_s
                self._credit_s = min(_MAX_DELAY_S, self._credit_s + earned_s)
                left_s = self._moved_s + _STUCK_S - now_s
                if (left_s := min(left_s, self._credit_s) if is_charged else left_s) <= 0:
                    return False
                self._changed.wait(left_s)
                self._credit_s -= min(left_s, time.monotonic() - now_s)
            return True

    def _take(self) -> bytes:
        data = self._held.popleft()
        self._held_bytes -= len(data)
        return data

    def _send_all(self) -> None:
        while self.has_backend:
            with self._changed:
                self._changed.wait_for(lambda: self._held)
                message = bytearray(self._left_out_bytes.to_bytes(8, "big"))
                while self._held and len(message) + len(self._held[0]) <= 8 + _CHUNK_BYTES:
                    message += self._take()
                self._left_out_bytes, self._is_sending = 0, True
            try:
                os.write(self._descriptor, message)
            except OSError:
                self.has_backend = False
            with self._changed:
                while self._held and not self.has_backend:
                    self._take()
                self._moved_s, self._is_sending = time.monotonic(), False
                self._changed.notify_all()


class Piped:
    """The job writes to a pipe or a terminal of ours, and the target gets what it writes."""

    def __init__(self, index: int, source: int, target: int, copy: _Feed, link: _Link) -> None:
        self._index, self._source, self._target = index, source, target
        self._copy, self._link = copy, link
        self._lock, self._is_open = threading.Lock(), True
        os.set_blocking(source, False)

    def serve(self) -> None:
        poller = select.poll()
        poller.register(self._source, select.POLLIN)
        poller.register(self._target, 0)
        while self._is_open:
            is_unread = self._target in dict(poller.poll())
            if not self._pass_on() and is_unread:  # as after `| head`: the next write is to fail
                with self._lock:
                    self._close(errno.EPIPE)
        _let_go(self._target)
        self._copy.flush()

    def flush(self) -> None:
        for _ in range(_MAX_DRAIN_READS):  # bounded, since a child of the job may go on
            if not self._pass_on():
                break
        self._copy.flush()

    def match_size(self) -> None:
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(self._target, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self._source, termios.TIOCSWINSZ, size)

    def _pass_on(self) -> bool:
        """Returns whether there may be more."""
        with self._lock:
            self._link.in_hand[self._index] = True
            data = self._read()
            try:
                if data is not None:
                    self._write(data)
            except OSError as error:
                self._close(error.errno or errno.EIO)
            self._link.in_hand[self._index] = False
            if data:
                self._copy.wait_for_room()
                self._copy.add(data)
            elif data is not None:
                self._close(0)
            return bool(data)

    def _read(self) -> bytes | None:
        try:
            return os.read(self._source, _CHUNK_BYTES) if self._is_open else None
        except BlockingIOError:
            return None
        except OSError:  # a terminal's way to say that nobody holds its other end
            return b""

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._target, data) :]
            except BlockingIOError:
                select.select([], [self._target], [])

    def _close(self, error: int) -> None:
        """The job's next write then fails, as it would have at the target."""
        if self._is_open:
            self._is_open = False
            os.close(self._source)
            if error:
                self._link.tell(BROKEN + bytes([self._index, error]))


class _Tailed:
    """The job writes to a file itself, which is only read here, from the source's offset."""

    def __init__(self, source: int, copy: _Feed) -> None:
        self._source, self._copy, self._lock = source, copy, threading.Lock()

    def serve(self) -> None:
        while self._is_needed():
            has_room = self._copy.has_room(_FILE_POLL_S / 10)
            with self._lock:
                is_busy = not has_room or self._read_on()
                self._tidy(is_busy)
            if not is_busy:
                time.sleep(_FILE_POLL_S)

    def flush(self) -> None:
        with self._lock:
            end = os.fstat(self._source).st_size
            while self._offset() < end and self._copy.wait_for_room() and self._read_on():
                pass
            self._skip_to(end - _TAIL_BYTES)
            while self._offset() < end and self._read_on():
                pass
        self._copy.flush()

    def _is_needed(self) -> bool:
        return self._copy.is_read()

    def _tidy(self, is_busy: bool) -> None:
        """The user's file stays as it is."""

    def _offset(self) -> int:
        return os.lseek(self._source, 0, os.SEEK_CUR)

    def _read_on(self) -> bool:
        with contextlib.suppress(OSError):  # a network file system may recover
            size = os.fstat(self._source).st_size
            if size < self._offset():  # truncated, as by logrotate
                os.lseek(self._source, 0, os.SEEK_SET)
            if not self._copy.has_backend:
                os.lseek(self._source, size, os.SEEK_SET)
            elif data := os.read(self._source, _CHUNK_BYTES):
                self._copy.add(data)
                return True
        return False

    def _skip_to(self, offset: int) -> None:
        if (left_out_bytes := offset - self._offset()) > 0:
            os.lseek(self._source, offset, os.SEEK_SET)
            self._copy.add(b"", left_out_bytes)


class _Discarded(_Tailed):
    """In place of /dev/null: a file in memory, whose pages are freed once they have been read."""

    _freed_bytes = 0

    def _is_needed(self) -> bool:
        try:  # the writers share one open file, which is locked until the last has closed it
            fcntl.flock(self._source, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        self.flush()
        return False

    def _tidy(self, is_busy: bool) -> None:
        self._skip_to(os.fstat(self._source).st_size - _MAX_DISCARDED_BYTES)
        end = self._offset() // mmap.PAGESIZE * mmap.PAGESIZE
        start = self._freed_bytes = min(self._freed_bytes, end)
        if end - start > (_MAX_HELD_BYTES if is_busy else 0):
            with contextlib.suppress(ValueError):  # the job has just truncated it
                free_pages(self._source, start, end)
            self._freed_bytes = end


def free_pages(file: int, start: int, end: int) -> None:
    with mmap.mmap(file, end - start, offset=start) as pages:
        pages.madvise(mmap.MADV_REMOVE)


def _answer_flushes(link: _Link, streams: Sequence[Piped | _Tailed]) -> None:
    with contextlib.suppress(OSError):
        while os.read(link.descriptor, 1):
            for stream in streams:
                stream.flush()
            link.tell(FLUSHED)


def _witness_signals(questions: int, ended: int, streams: Sequence[Piped | _Tailed]) -> None:
    """This process is in the job's group, so a signal that it has had, the job has had too."""
    signals, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (*PASSED_ON, signal.SIGWINCH):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the other threads keep them blocked
    had_at_s: dict[int, float] = {}
    asked, serving = [questions], len(streams)
    while serving or asked:
        readable = select.select([signals, ended, *asked], [], [])[0]
        with contextlib.suppress(BlockingIOError):
            had_at_s |= dict.fromkeys(os.read(signals, 4096), time.monotonic())
        if had_at_s.pop(signal.SIGWINCH, None):
            for stream in streams:
                if isinstance(stream, Piped):
                    stream.match_size()
        if ended in readable:
            serving -= len(os.read(ended, serving))
        if questions in readable:
            try:
                at_s = had_at_s.pop(which := os.read(questions, 1)[0], -_SIGNAL_KEPT_S)
                os.write(questions, bytes([which, time.monotonic() - at_s < _SIGNAL_KEPT_S]))
            except (IndexError, OSError):  # the supervisor has gone
                asked = []


def main(arguments: list[str], piped: type[Piped] = Piped) -> None:
    questions, *of_link = map(int, arguments[:3])
    routes = [argument.split(":") for argument in arguments[3:]]
    for unused in {1, 2} - {int(target) for way, _, target, _ in routes if way == "piped"}:
        _let_go(unused)
    link, streams = _Link(*of_link), list[Piped | _Tailed]()
    for index, (way, source, target, copy) in enumerate(routes):
        if way == "piped":
            streams.append(piped(index, int(source), int(target), _Feed(int(copy)), link))
        else:
            streams.append(
                (_Tailed if way == "file" else _Discarded)(int(source), _Feed(int(copy)))
            )
    ended, end = os.pipe()

    def serve(stream: Piped | _Tailed) -> None:
        stream.serve()
        os.write(end, b".")

    for stream in streams:
        _start(serve, stream)
    _start(_answer_flushes, link, streams)
    _witness_signals(questions, ended, streams)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1:])
