"""The files that an attached job prints to. They are read whole for timings, and kept in part."""

import os
import stat
from collections.abc import Callable
from pathlib import Path

from gpumon.backend.recorder import Recorder
from gpumon.backend.streams import OutputBuffer
from gpumon.errors import InputError
from gpumon.formats.tuner_logs.entries import Entry
from gpumon.formats.tuner_logs.follow import LogFollower

_MAX_LAST_READS = 1024
_BUFFER_BYTES = 128 << 10
_STREAMS = {1: "stdout", 2: "stderr"}
_REMEDY = "To see its output and timings, attach with --log FILE, or start it with `gpumon run`."


class JobLogs:
    """A notice's code is ``reading`` or ``unread``, by which ``views.output`` explains a blank."""

    def __init__(self, recorder: Recorder, on_entries: Callable[[list[Entry]], None]) -> None:
        self._recorder, self._on_entries = recorder, on_entries
        self._followed: dict[LogFollower, OutputBuffer] = {}

    @property
    def is_behind(self) -> bool:
        return any(follower.is_behind for follower in self._followed)

    @property
    def read_bytes(self) -> int | None:
        return sum(each.read_bytes for each in self._followed) if self._followed else None

    def follow(self, path: Path) -> None:
        buffer = OutputBuffer(self._recorder.secrets, _BUFFER_BYTES)
        follower = LogFollower(path, lambda data: buffer.add(b"\n".join(_lines(data))))
        if follower.identity is None:
            self._recorder.notice("log", f"{path} has been deleted or moved.", code="unread")
        elif any(follower.identity == each.identity for each in self._followed):
            follower.close()
            return
        else:
            self._recorder.notice("log", f"Reading {path}.", code="reading")
        self._followed[follower] = buffer
        self._on_entries(follower.read())

    def follow_streams(self, pids: list[int]) -> None:
        """A shell's stream may go to a terminal, while its Python's goes to a file."""
        unread: dict[str, set[str]] = {}
        for number, stream in _STREAMS.items():
            places = [self._follow_link(Path(f"/proc/{pid}/fd/{number}")) for pid in pids]
            if places and all(places):
                unread.setdefault(places[-1], set()).add(stream)
        said = [
            f"The job's {min(streams) if len(streams) == 1 else 'output'} goes {where}."
            for where, streams in unread.items()
        ]
        if said := said + [_REMEDY] * (not self._followed):
            self._recorder.notice("log", " ".join(said), code="unread")

    def poll(self, source: str) -> None:
        for follower, buffer in self._followed.items():
            before = follower.problem
            self._on_entries(follower.read())
            if follower.problem and follower.problem != before:
                self._recorder.notice("log", follower.problem, code="unread")
            if not follower.is_behind:  # of a long log, it is the end that matters
                self._recorder.output(source, buffer.take())

    def close(self, source: str) -> None:
        for follower, buffer in self._followed.items():
            for _ in range(_MAX_LAST_READS):
                self._on_entries(follower.read())
                if not follower.is_behind:
                    break
            self._on_entries(follower.close())
            buffer.is_whole = True
            self._recorder.output(source, buffer.take())
            self._recorder.last_output(source)
        self._followed.clear()

    def _follow_link(self, link: Path) -> str:
        """Returns where the stream goes, if it cannot be followed."""
        try:
            self.follow(_file_behind(link))
        except InputError as where:
            return str(where)
        return ""


def _lines(data: bytes) -> list[bytes]:
    """Each state of a progress bar is one."""
    return data.replace(b"\r\n", b"\n").split(b"\r")


def _file_behind(link: Path) -> Path:
    """By its own name, which outlives the job and follows a rotation, where we can see that.

    The error says where the stream goes instead.
    """
    try:
        named, mode = link.readlink(), link.stat().st_mode
    except PermissionError:
        raise InputError("where gpumon has no permission to look") from None
    except OSError:
        raise InputError("nowhere: it has been closed") from None
    if str(named) == os.devnull:
        raise InputError(f"to {named}, which keeps nothing")
    if not stat.S_ISREG(mode):
        kind = "pipe" if stat.S_ISFIFO(mode) else "socket" if stat.S_ISSOCK(mode) else "device"
        kind = "terminal" if str(named).startswith(("/dev/pts/", "/dev/tty")) else kind
        raise InputError(f"to a {kind}, which gpumon cannot read")
    if not os.access(link, os.R_OK):
        raise InputError(f"to {named}, which gpumon has no permission to read")
    try:
        return named if named.samefile(link) else link
    except OSError:  # deleted, or in another mount namespace
        return link
