"""The append-only journal. A cursor is a count of its lines."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gpumon.lines import LineSplitter
from gpumon.protocol.events import Began, Event, SegmentBegan, decode_event, encode
from gpumon.runlog.segments import Segment, list_segments

CHUNK_BYTES = 1 << 18
_SYNC_EVERY_S = 2.0
_APPEND = os.O_RDWR | os.O_APPEND | os.O_CREAT


def first_cursor(head: bytes, segments: list[Segment]) -> int:
    """How many lines came before a journal that begins with these bytes."""
    first = decode_event(head.partition(b"\n")[0])
    if isinstance(first, SegmentBegan):
        return max(0, first.cursor)
    return segments[-1].end if segments and not isinstance(first, Began) else 0


class JournalWriter:
    """Hands each event to the kernel at once, and holds what a full disk refuses."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, _APPEND, 0o600)
        segments = list_segments(path.parent)
        self.first_cursor = first_cursor(os.pread(self._descriptor, CHUNK_BYTES, 0), segments)
        if any(each.first == self.first_cursor for each in segments):
            # In a copy taken mid-run, a segment can hold all that the journal does, and more.
            os.ftruncate(self._descriptor, 0)
            self.first_cursor = segments[-1].end
        self._stored_bytes = os.fstat(self._descriptor).st_size
        self._held = bytearray()
        self.problem: str | None = None
        if self._stored_bytes and self.read(self._stored_bytes - 1) != b"\n":
            self._held += b"\n"  # close a line torn by a crash, so that it costs only itself
        self.cursor = self.first_cursor + self._held.count(b"\n")
        for offset in range(0, self._stored_bytes, CHUNK_BYTES):
            self.cursor += self.read(offset).count(b"\n")
        if self.cursor and not self.size_bytes:  # a crash cut set_aside() short
            self.append(SegmentBegan(0, self.cursor))
        self._closed = threading.Event()
        self._syncer: threading.Thread | None = None

    def start_syncing(self) -> None:
        """On a thread, since a network file system can take seconds over it."""
        syncer = threading.Thread(target=self._sync_until_closed, daemon=True)
        syncer.start()
        self._syncer = syncer

    @property
    def size_bytes(self) -> int:
        return self._stored_bytes + len(self._held)

    def append(self, event: Event) -> None:
        self._held += encode(event)
        self.cursor += 1
        self.flush()

    def set_aside(self, time_s: float) -> bool:
        """Make the lines so far a segment, and start afresh. False if the disk will not have it."""
        aside = Segment(self._path.parent, self.first_cursor, self.cursor).lines
        if self._held:
            return False
        try:
            aside.parent.mkdir(mode=0o700, exist_ok=True)
            self._path.rename(aside)
        except OSError:
            return False
        try:
            fresh = os.open(self._path, _APPEND, 0o600)
        except OSError:
            aside.rename(self._path)
            return False
        os.dup2(fresh, self._descriptor, inheritable=False)  # the syncing thread holds its number
        os.close(fresh)
        self._stored_bytes, self.first_cursor = 0, self.cursor
        self.append(SegmentBegan(time_s, self.cursor))
        return True

    def flush(self) -> None:
        try:
            while self._held:
                written = os.write(self._descriptor, self._held)
                self._stored_bytes += written
                del self._held[:written]
        except OSError as error:
            self.problem = error.strerror or str(error)
        else:
            self.problem = None

    def read(self, offset: int) -> bytes:
        """The next chunk from a byte offset, what is still held in memory included."""
        if offset < self._stored_bytes:
            return os.pread(self._descriptor, CHUNK_BYTES, offset)
        start = offset - self._stored_bytes
        return bytes(self._held[start : start + CHUNK_BYTES])

    def close(self) -> None:
        self.flush()
        self._closed.set()
        if self._syncer:
            self._syncer.join(timeout=10)
        else:
            self._sync_until_closed()

    def _sync_until_closed(self) -> None:
        while True:
            closed = self._closed.wait(_SYNC_EVERY_S)
            with contextlib.suppress(OSError):
                os.fsync(self._descriptor)
            if closed:
                os.close(self._descriptor)
                return


class JournalReader:
    """Reads on from where it left off. A last line that is only half written is left alone."""

    def __init__(self, cursor: int = 0) -> None:
        self._offset = 0
        self._lines = LineSplitter()
        self._to_skip = cursor
        self.cursor = cursor
        self.damaged_lines = 0

    def batches_of(self, file: BinaryIO) -> Iterator[list[Event]]:
        file.seek(self._offset)
        while chunk := file.read(CHUNK_BYTES):
            self._offset += len(chunk)
            yield self._decode(self._lines.feed(chunk))
        if not self._to_skip and decode_event(last := self._lines.partial):
            events = self._decode([last])  # whole but for its newline
            self._to_skip = 1
            yield events

    @property
    def ends_mid_line(self) -> bool:
        """That is damage once nothing is writing the journal."""
        return not self._to_skip and bool(self._lines.partial.strip())

    def _decode(self, lines: list[bytes]) -> list[Event]:
        skipped = min(self._to_skip, len(lines))
        self._to_skip -= skipped
        self.cursor += len(lines) - skipped
        events = []
        for line in lines[skipped:]:
            if (event := decode_event(line)) is not None:
                events.append(event)
            elif line.strip():
                self.damaged_lines += 1
        return events
