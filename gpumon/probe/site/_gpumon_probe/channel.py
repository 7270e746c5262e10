"""This process's connection to gpumon. Nothing here raises, and only ``send_patiently`` waits.

What the kernel has no room for waits in a bounded backlog, and beyond that is counted as dropped.
gpumon blames a death on the candidate that started and did not end, so part of the kernel's
buffer is kept for starts, and a further part for the ends of the starts that got through.
"""

from __future__ import annotations

import _socket
import _thread
import atexit
import os
import sys
import time

TYPE_CHECKING = False  # importing typing would slow every Python's start
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    Encoder = Callable[[Any, int], Iterable[str]]

# The share of the kernel's buffer that each kind of line may fill.
_ORDINARY, _START, _END, _LAST_WORD = 0.5, 0.7, 0.9, 1.0
_BUFFER_BYTES = 1 << 20
_BACKLOG_BYTES = 1 << 20
_RETRY_S = 0.25
_PATIENCE_S = 10.0
_BATCH_BYTES = 8192  # Linux takes a write this small whole, or not at all
_FLAGS = _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL
_PEEK = _socket.MSG_DONTWAIT | _socket.MSG_PEEK
_HELLO = b'{"type":"hello","python":"%d.%d.%d","pid":%%d}\n' % sys.version_info[:3]


class _Socket(_socket.socket):
    def __del__(self) -> None:
        """Leave the descriptor open: by now its number may be one of the job's files."""


class _Connection:
    def __init__(self, path: str) -> None:
        self.path = path
        self.began_s = time.monotonic()
        self._retry_s = self.wait_until_s = 0.0
        self.warned: set[str] = set()
        self._lock = _thread.RLock()
        self._is_writing = self._is_over = False
        self._socket: _Socket | None = None
        self._peer: object = None
        self._buffer_bytes = 0
        self._unfinished = b""  # goes before anything else
        self._backlog: list[bytes] = []
        self._backlog_bytes = self.dropped = 0

    def write(self, lines: bytes, share: float, *, or_never: bool = False) -> bool:
        """Whether the kernel has ``lines``. If not they wait, unless ``or_never``."""
        with self._lock:
            if self._is_over:
                return False
            if not self._is_writing:  # else a signal handler or a finaliser interrupted a write
                self._is_writing = True
                try:
                    if self._deliver(lines, share):
                        return True
                except ConnectionError:  # gpumon has gone
                    self.abandon()
                except OSError:
                    pass  # short of descriptors or memory, which may pass
                finally:
                    self._is_writing = False
            if lines and not or_never:
                self._keep(lines)
            return False

    def finish(self) -> None:
        with self._lock:
            self._retry_s = 0.0
            if (self._backlog or self._unfinished or self.dropped) and not self.write(b"", _END):
                self.dropped += sum(lines.count(b"\n") for lines in self._backlog)
                self._backlog, self._backlog_bytes = [], 0
                self.write(b"", _LAST_WORD)

    def is_heard(self) -> bool:
        self.write(b"", _END)
        with self._lock:
            try:
                return not self._is_over and bool(self._socket and self._socket.recv(1, _PEEK))
            except OSError as error:
                return isinstance(error, BlockingIOError)

    def abandon(self) -> None:
        self._is_over = True
        if self._socket and self._is_still_ours(self._socket):
            self._socket.close()

    def _keep(self, lines: bytes) -> None:
        if self._backlog_bytes >= _BACKLOG_BYTES:
            self.dropped += lines.count(b"\n")
            return
        self._backlog_bytes += len(lines)
        if self._backlog and len(self._backlog[-1]) + len(lines) <= _BATCH_BYTES:
            self._backlog[-1] += lines  # the kernel charges for each write, more than for a line
        else:
            self._backlog.append(lines)

    def _deliver(self, lines: bytes, share: float) -> bool:
        link = self._socket
        if link is None or not self._is_still_ours(link):
            if self._retry_s > time.monotonic():
                return False
            link = self._connect()
        is_behind = self._unfinished or self._backlog or self.dropped
        if (not is_behind or self._catch_up(link)) and self._put(link, lines):
            return True
        if share == _ORDINARY:
            return False
        self._allow(link, share)
        try:
            return self._catch_up(link) and self._put(link, lines)
        finally:
            self._allow(link, _ORDINARY)

    def _catch_up(self, link: _Socket) -> bool:
        while self._unfinished or self._backlog or self.dropped:
            if self._unfinished:
                try:
                    self._unfinished = self._unfinished[link.send(self._unfinished, _FLAGS) :]
                except BlockingIOError:
                    return False
            elif self._backlog:
                lines = self._backlog.pop(0)
                if not self._put(link, lines):
                    self._backlog.insert(0, lines)
                    return False
                self._backlog_bytes -= len(lines)
            elif self._put(link, b'{"type":"dropped","count":%d}\n' % self.dropped):
                self.dropped = 0
            else:
                return False
        return True

    def _put(self, link: _Socket, lines: bytes) -> bool:
        try:
            if lines:
                self._unfinished = lines[link.send(lines, _FLAGS) :]
        except BlockingIOError:
            return False
        return True

    def _is_still_ours(self, link: _Socket) -> bool:
        try:
            return bool(link.getpeername() == self._peer)  # cheaper than an fstat
        except OSError:
            return False

    def _connect(self) -> _Socket:
        self._socket = None
        link = _Socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        try:
            too_low = []  # a job that has no stdout would print into this socket
            while link.fileno() <= 2:
                too_low.append(link)
                link = _Socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
            for each in too_low:
                each.close()
            link.setblocking(False)
            link.connect(self.path)
            link.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, _BUFFER_BYTES)
            self._buffer_bytes = link.getsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF)
            self._allow(link, _ORDINARY)
            self._peer = link.getpeername()
        except OSError as error:
            link.close()
            if isinstance(error, FileNotFoundError):  # gpumon puts back what a cleaner removed
                self._retry_s = time.monotonic() + _RETRY_S
            else:
                self._is_over = not isinstance(error, BlockingIOError)  # gpumon's queue is full
            raise
        self._socket, self._unfinished = link, _HELLO % os.getpid()
        return link

    def _allow(self, link: _Socket, share: float) -> None:
        size = int(self._buffer_bytes * share / 2)  # Linux doubles it
        link.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, size)


_connection = _Connection("")
_encode: Encoder | None = None


def begin() -> bool:
    """Say hello. False if that was done before, by another copy of the probe."""
    if _connection.path:
        return False
    _connection.path = os.environ["GPUMON_PROBE"]
    os.register_at_fork(after_in_child=begin_in_child)
    atexit.register(finish)
    _connection.write(b"", _ORDINARY)
    return True


def begin_in_child() -> None:
    global _connection
    inherited, _connection = _connection, _Connection(_connection.path)
    inherited.abandon()


def is_heard() -> bool:
    """Whether gpumon still holds the other end."""
    return _connection.is_heard()


def is_own_users() -> bool:
    """Whether the socket is this user's. Once gpumon has gone, anyone could make one there."""
    try:
        return os.stat(_connection.path).st_uid == os.geteuid()
    except OSError:
        return False


def began_s() -> float:
    """When this process began, by ``time.monotonic``."""
    return _connection.began_s


def _make_encoder() -> Encoder:
    import json

    options: Any = {"allow_nan": False, "separators": (",", ":")}
    encoder = json.JSONEncoder(**options)
    try:  # JSONEncoder makes one of these for each message, which takes as long as using it
        make: Callable[..., Encoder] = vars(json.encoder)["c_make_encoder"]
        quote = json.encoder.encode_basestring_ascii
        return make(None, encoder.default, quote, None, ":", ",", False, False, False)
    except (KeyError, TypeError):
        return lambda message, _: [encoder.encode(message)]


def spell(value: Any) -> str:
    """As JSON."""
    global _encode
    if _encode is None:
        _encode = _make_encoder()
    return "".join(_encode(value, 0))


def encode(message: dict[str, Any]) -> bytes:
    """One line, or nothing for what JSON cannot hold."""
    try:
        return spell(message).encode() + b"\n"
    except Exception:
        count_dropped()
        return b""


def send(kind: str, /, **fields: Any) -> None:
    send_lines(encode({"type": kind, **fields}))


def send_lines(lines: bytes) -> None:
    _connection.write(lines, _ORDINARY)


def send_start(line: bytes) -> bool:
    """Whether the kernel has it. If not it is not kept, as it would be stale evidence."""
    return _connection.write(line, _START, or_never=True)


def send_patiently(lines: bytes) -> None:
    """For what the job itself records, however fast. It gives up on a gpumon that stands still."""
    link = _connection
    link.wait_until_s = link.wait_until_s or time.monotonic() + _PATIENCE_S
    while not link.write(lines, _ORDINARY, or_never=True):
        if link._is_over or time.monotonic() > link.wait_until_s:
            send_lines(lines)
            return
        time.sleep(0.002)
    link.wait_until_s = 0.0


def send_end(line: bytes) -> None:
    _connection.write(line, _END)


def count_dropped() -> None:
    _connection.dropped += 1


def warn(kind: str, message: str) -> None:
    if kind not in _connection.warned:
        _connection.warned.add(kind)
        send("warning", kind=kind, message=message)


def finish() -> None:
    _connection.finish()
