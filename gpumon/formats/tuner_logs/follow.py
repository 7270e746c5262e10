"""Following a log by name, through rotation, truncation and deletion."""

import contextlib
import os
import stat
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from gpumon.errors import InputError
from gpumon.formats.tuner_logs.entries import Entry
from gpumon.formats.tuner_logs.reader import TunerLogParser
from gpumon.units import MIB

MAX_READ_BYTES = MIB
MAX_FILES = 8  # the one at the path, and rotated ones that the job may still write to
DELETED_IDLE_S = 600  # holding a deleted file open keeps its disk space in use
_MARK_BYTES = 1024
_GZIP = b"\x1f\x8b"
_GZIP_WINDOW = 31


class _File:
    """One open file. Its size cannot show a truncation once it has grown back, but its text can."""

    def __init__(self, path: Path, on_text: Callable[[bytes], None]) -> None:
        self._on_text = on_text
        # Not blocking, in case a pipe has taken the name since it was checked.
        flags = os.O_NONBLOCK | os.O_NOCTTY
        self._file = open(path, "rb", 0, opener=lambda name, mode: os.open(name, mode | flags))  # noqa: SIM115
        status = self.status()
        self.identity = (status.st_dev, status.st_ino)
        self.reader: TunerLogParser | None = None
        self._offset = 0
        self._first = self._last = b""  # of the bytes that were read
        self._was_emptied = False
        self._unpacker: zlib._Decompress | None = None

    def status(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def read(self, reader: TunerLogParser, limit: int) -> tuple[list[Entry], int]:
        """New entries, and how many bytes they cost: ``limit`` if more may be waiting."""
        if not self.status().st_size:
            self._was_emptied = self._offset > 0
            return [], 0
        entries = []
        data = self._read_at(self._offset, limit)
        # Checked after reading, so that a truncation in between cannot go unseen.
        if self._was_emptied or not self._is_intact():
            if not self._resumes_after_hole():
                entries = reader.close()
                self._offset = self._start_of_data()
            self._first = self._last = b""
            self._was_emptied, self._unpacker = False, None
            data = self._read_at(self._offset, limit)
        if not self._offset and _GZIP.startswith(data[:2]):
            if len(data) < len(_GZIP):
                return entries, 0
            self._unpacker = zlib.decompressobj(_GZIP_WINDOW)
        text, used = self._unpack(data, limit)
        cost = limit if used < len(data) else max(used, len(text))
        if len(self._first) == self._offset:
            self._first = (self._first + data[:used])[:_MARK_BYTES]
        self._last = (self._last + data[:used])[-_MARK_BYTES:]
        self._offset += used
        self._on_text(text)
        return entries + reader.feed(text), cost

    def close(self) -> list[Entry]:
        self._file.close()
        return self.reader.close() if self.reader else []

    def _read_at(self, offset: int, count: int) -> bytes:
        return os.pread(self._file.fileno(), count, offset)

    def _before_offset(self) -> bytes:
        return self._read_at(self._offset - len(self._last), len(self._last))

    def _is_intact(self) -> bool:
        first = self._read_at(0, len(self._first))
        return first == self._first and self._before_offset() == self._last

    def _resumes_after_hole(self) -> bool:
        """Whether a writer without O_APPEND went on exactly where the reading stopped."""
        is_hole = self._before_offset() == bytes(len(self._last))
        return is_hole and any(self._read_at(self._offset, 1)) and not any(self._read_at(0, 2))

    def _start_of_data(self) -> int:
        try:
            return os.lseek(self._file.fileno(), 0, os.SEEK_DATA)
        except OSError:
            return 0

    def _unpack(self, data: bytes, limit: int) -> tuple[bytes, int]:
        """The text in ``data``, and how much of ``data`` it took."""
        if self._unpacker is None:
            return data, len(data)
        if self._unpacker.eof:
            self._unpacker = zlib.decompressobj(_GZIP_WINDOW)
        try:
            text = self._unpacker.decompress(data, limit)
        except zlib.error:
            return b"", len(data)
        left = self._unpacker.unused_data if self._unpacker.eof else self._unpacker.unconsumed_tail
        return text, len(data) - len(left)


class LogFollower:
    """Reads the file at ``path`` from its start, and then whatever is added or takes its name."""

    def __init__(self, path: Path, on_text: Callable[[bytes], None] = lambda _: None) -> None:
        self.is_behind = False  # more is waiting
        self.identity: tuple[int, int] | None = None  # st_dev and st_ino of the newest file
        self.problem: str | None = None  # why the last read() could not read what is at the path
        self.read_bytes = 0
        self._path, self._on_text = path, on_text
        self._files: list[_File] = []  # oldest first
        self._is_closed = False
        self._open_newest()
        self.is_behind = any(file.status().st_size for file in self._files)

    def read(self) -> list[Entry]:
        """What is new, from at most ``MAX_READ_BYTES`` of the log."""
        if self._is_closed:
            return []
        self.problem = None
        try:
            self._open_newest()
        except InputError as error:
            self.problem = str(error)
        entries: list[Entry] = []
        budget = MAX_READ_BYTES
        previous = TunerLogParser()
        for file in list(self._files):
            try:
                status = file.status()
                # Not before it has text: until then the job may be writing to the old file.
                if file.reader is None and status.st_size:
                    file.reader = previous.fork()
                if file.reader:
                    previous = file.reader
                    found, cost = file.read(file.reader, budget)
                    entries += found
                    budget -= cost
            except OSError as error:
                self.problem = self._cannot_read(error)
                is_spent = True
            else:
                if not budget:
                    break
                is_spent = not status.st_nlink and time.time() - status.st_mtime > DELETED_IDLE_S
            if file is not self._files[-1] and (is_spent or len(self._files) >= MAX_FILES):
                self._files.remove(file)
                entries += file.close()
        self.is_behind = not budget
        self.read_bytes += MAX_READ_BYTES - budget
        return entries

    def close(self) -> list[Entry]:
        """One more read, and then the last line, if it has no end and is plainly whole."""
        entries = self.read()
        for file in self._files:
            with contextlib.suppress(OSError):
                entries += file.close()
        self._files, self._is_closed, self.is_behind = [], True, False
        return entries

    def _open_newest(self) -> None:
        try:
            status = self._path.stat()
            if stat.S_ISDIR(status.st_mode):
                raise InputError(f"{self._path} is a folder. Name a file in it.")
            if not stat.S_ISREG(status.st_mode):
                raise InputError(
                    f"{self._path} is a pipe, a terminal or another device, so it cannot be "
                    "followed. Send the job's output to a file."
                )
            known = [file.identity for file in self._files]
            identity = (status.st_dev, status.st_ino)
            if identity not in known:
                if len(known) >= MAX_FILES:
                    return
                file = _File(self._path, self._on_text)
                if file.identity != identity:  # replaced again just now: look next time
                    file.close()
                    return
                self._files.append(file)
            self.identity = identity
        except (FileNotFoundError, ProcessLookupError):
            return
        except OSError as error:
            raise InputError(self._cannot_read(error)) from None

    def _cannot_read(self, error: OSError) -> str:
        return f"Cannot read {self._path}: {error.strerror or error}."
