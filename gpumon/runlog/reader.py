"""The one reader of a run folder: its overview or its segments, and then its journal."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gpumon.errors import InputError
from gpumon.protocol.events import Event, Sample, Trial, TrialStarted
from gpumon.runlog.damage import Damage
from gpumon.runlog.journal import JournalReader, first_cursor
from gpumon.runlog.segments import Segment, list_segments
from gpumon.runlog.source import Batch

_HEAD_BYTES = 4096
_BATCH_EVENTS = 500


class FolderReader:
    """Reads on from where it left off, while a backend may be writing, moving and sealing.

    Samples and trials can be left out, or only those of segments that end before ``since_s``.
    """

    def __init__(
        self,
        run: Path,
        cursor: int = 0,
        damage: Damage | None = None,
        *,
        samples: bool = True,
        trials: bool = True,
        since_s: float = 0,
    ) -> None:
        self._run, self.cursor = run, cursor
        self.damage = damage or Damage()
        self._samples, self._trials = samples, trials
        self._whole_from = 0
        if since_s > 0:
            from gpumon.runlog.past.overview import read_index

            earlier = (each.end for each in read_index(run).segments if each.end_s < since_s)
            self._whole_from = max(earlier, default=0)
        self._journal: tuple[int, JournalReader] | None = None

    def overview(self, check: bool = True) -> Iterator[Batch]:
        """Call it first, to have a stored state in place of the sealed past, where there is one."""
        if list_segments(self._run):
            from gpumon.runlog.past.overview import read_overview  # a short run needs no codec

            if found := read_overview(self._run):
                self.cursor = found.cursor
                yield Batch([], False, self.cursor, found.state)
                if check:
                    found.check(self._run, self.damage)

    def events(self) -> Iterator[Event]:
        for batch in self.batches():
            yield from batch

    def batches(self) -> Iterator[list[Event]]:
        path = self._run / "journal.jsonl"
        try:
            with self._open_journal(path) as file:  # first: what leaves it later is in a segment
                segments = list_segments(self._run)
                head = file.read(_HEAD_BYTES)
                for segment in segments:
                    if segment.end > self.cursor:
                        yield from self.batches_of(segment)
                first = first_cursor(head, segments)
                if head and not any(segment.first == first for segment in segments):
                    self._skip_to(first)
                    if self._journal is None or self._journal[0] != first:
                        self._journal = first, JournalReader(self.cursor - first)
                    yield from self._from_lines(*self._journal, file)
        except OSError as error:
            name = os.path.realpath(error.filename or path)
            raise InputError(f"Cannot read {name}: {error.strerror}.") from None

    def batches_of(self, segment: Segment) -> Iterator[list[Event]]:
        self._skip_to(segment.first)
        try:
            file = segment.lines.open("rb")
        except OSError:  # sealed, or else unreadable, which costs only this segment
            from gpumon.runlog.past.sealed import read_sealed  # a short run never waits for pyarrow

            lines, events = read_sealed(segment, self.cursor, self.damage, *self._wanted())
            for start in range(0, len(events), _BATCH_EVENTS):
                batch = events[start : start + _BATCH_EVENTS]
                self.cursor = lines[start + len(batch) - 1] + 1
                yield batch
        else:
            with file:
                reader = JournalReader(self.cursor - segment.first)
                yield from self._from_lines(segment.first, reader, file)
                if self.cursor < segment.end:
                    self.damage.count_lines(
                        segment.first, reader.damaged_lines + segment.end - self.cursor
                    )
        self.cursor = segment.end

    def note_torn_end(self) -> None:
        """Nothing is writing the journal, so half a line at its end is damage, as is no end."""
        self.damage.check_ending(self._run)
        if self._journal and self._journal[1].ends_mid_line:
            self.damage.count_lines(self._journal[0], self._journal[1].damaged_lines + 1)

    def _wanted(self) -> tuple[bool, bool]:
        is_whole = self.cursor >= self._whole_from
        return self._samples and is_whole, self._trials and is_whole

    def _open_journal(self, path: Path) -> BinaryIO:
        with contextlib.suppress(FileNotFoundError):
            return path.open("rb")
        return io.BytesIO() if list_segments(self._run) else path.open("rb")  # between two

    def _skip_to(self, cursor: int) -> None:
        if cursor > self.cursor:
            self.damage.lose_file(f"the segment of lines {self.cursor:,} to {cursor:,}")
            self.cursor = cursor

    def _from_lines(
        self, first: int, reader: JournalReader, file: BinaryIO
    ) -> Iterator[list[Event]]:
        samples, trials = self._wanted()
        unwanted = (Sample,) * (not samples) + (Trial, TrialStarted) * (not trials)
        for events in reader.batches_of(file):
            self.cursor = first + reader.cursor
            self.damage.count_lines(first, reader.damaged_lines)
            if unwanted:
                events = [event for event in events if not isinstance(event, unwanted)]
            yield events
