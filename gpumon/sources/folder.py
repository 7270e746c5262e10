"""A run folder as a source. Its news comes from its backend while that lives, else from disk."""

import time
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

from gpumon.errors import InputError
from gpumon.protocol.commands import Behind, CaughtUp, Command, Follow, Hello, Reply
from gpumon.protocol.events import Event
from gpumon.runlog.about import origin_of
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.reader import FolderReader
from gpumon.runlog.segments import list_segments
from gpumon.runlog.source import Batch, Source
from gpumon.sources.connection import Connection, check_hello, connect, send_command

if TYPE_CHECKING:
    from gpumon.runlog.closeups import Closeups
    from gpumon.state.curves import Closeup

_POLL_S, _FAR_POLL_S = 0.1, 0.5
"""A backend that has a socket, but does not answer, is across a network file system."""
_QUIET_S = 1.0
_CONNECT_PATIENCE_S = 1.0
_STREAM = -1
"""In place of a journal's first cursor, for damage that is seen in a backend's stream."""


class FolderSource(Source):
    """``pipe`` is the stream to a backend that this process started."""

    def __init__(self, folder: RunFolder, pipe: Connection | None = None) -> None:
        super().__init__(origin_of(folder), folder.meta.request)
        self.folder, self.path = folder.held(), folder.path
        self._pipe = pipe
        self._closeups: Closeups | None = None

    @property
    def own_folder(self) -> RunFolder | None:
        return None if self.is_copy else self.folder

    def batches(self, cursor: int | None = None) -> Iterator[Batch]:
        connection, self._pipe = self._pipe, None
        reader, current = None, False
        try:
            if cursor is None:
                reader = FolderReader(self.folder.anchor, 0, self.damage)
                yield from reader.overview(check=connection is None)
                cursor = reader.cursor
            while True:
                if connection:
                    cursor, current, is_open = yield from self._follow(connection, cursor, current)
                    if not is_open:
                        connection.close()
                        connection = None
                    reader = None
                self._keep_up_with_folder()
                if self.folder.is_deleted():
                    if current:
                        return
                    raise InputError(f"{self.origin.place} has been deleted.")
                live = self.folder.has_backend()  # first, or its last events could be missed
                reader = reader or FolderReader(self.folder.anchor, cursor, self.damage)
                for events in reader.batches():
                    yield Batch(events, current, reader.cursor)
                cursor = reader.cursor
                if not live:
                    reader.note_torn_end()
                    return
                connection = connection or connect(self.folder, _CONNECT_PATIENCE_S)
                if connection is None:  # starting, ending or on another host: the folder will do
                    current = True
                    yield Batch([], current, cursor)
                    time.sleep(_FAR_POLL_S if self.folder.status().socket else _POLL_S)
        finally:
            if connection:
                connection.close()

    def events(self, *, samples: bool = True, trials: bool = True) -> Iterator[Event]:
        return self.events_since(0, samples, trials)

    def events_since(self, start_s: float, samples: bool, trials: bool) -> Iterator[Event]:
        kinds = {"samples": samples, "trials": trials}
        return self._read(
            FolderReader(self.folder.anchor, 0, self.damage, since_s=start_s, **kinds)
        )

    def trial_tables(self, numbers: range | None = None) -> Iterator[Any]:
        from gpumon.runlog.revised import with_final_outcomes

        return with_final_outcomes(self.folder.anchor, self.request, self._recorded_tables(numbers))

    def _recorded_tables(self, numbers: range | None) -> Iterator[Any]:
        from gpumon.runlog.past.overview import read_index
        from gpumon.runlog.past.sealed import read_table
        from gpumon.runlog.past.trial_table import SCHEMA, tables_of

        if numbers is None:  # a line that was damaged before it was sealed may have been a trial
            for sealed in read_index(self.folder.anchor).segments:
                self.damage.count_lines(sealed.first, sealed.damaged_lines)
        cursor = last = 0
        for segment in list_segments(self.folder.anchor):
            if segment.lines.exists():
                break
            if segment.first > cursor:
                self.damage.lose_file(f"the segment of lines {cursor:,} to {segment.first:,}")
            names = SCHEMA.names if numbers is None else ["trial"]
            cursor, table = segment.end, read_table(segment, "trials", self.damage, names)
            if len(table):
                first, last = table["trial"][0].as_py(), table["trial"][-1].as_py()
                if numbers is None:
                    yield table
                elif first >= numbers.stop:
                    return
                elif last >= numbers.start:
                    yield read_table(segment, "trials", self.damage, SCHEMA.names)
        rest = FolderReader(self.folder.anchor, cursor, self.damage, samples=False)
        yield from tables_of(self._read(rest), last + 1)

    def closeup(self, start_s: float, end_s: float, kernels: list[str]) -> "Closeup | None":
        from gpumon.runlog.closeups import Closeups

        self._closeups = self._closeups or Closeups(self.folder.anchor, self.damage)
        return self._closeups.of(start_s, end_s, kernels)

    def send(self, command: Command) -> str:
        return super().send(command) if self.is_copy else send_command(self.folder, command)

    def _read(self, reader: FolderReader) -> Iterator[Event]:
        live = self.folder.has_backend()
        yield from reader.events()
        if not live:
            reader.note_torn_end()

    def _follow(
        self, connection: Connection, cursor: int, current: bool
    ) -> Generator[Batch, None, tuple[int, bool, bool]]:
        """Returns the cursor, whether it is current, and whether the backend is still there."""
        connection.send(Follow(cursor))
        is_behind = False
        while not is_behind:
            try:
                messages = connection.receive(_QUIET_S)
            except EOFError:
                break
            events = []
            for message in messages:
                if isinstance(message, Hello):
                    check_hello(message)
                elif isinstance(message, CaughtUp):
                    current = True
                elif isinstance(message, Behind):
                    is_behind = True
                elif message is None:
                    cursor += 1
                    self.damage.count_lines(_STREAM, self.damage.lines.get(_STREAM, 0) + 1)
                elif not isinstance(message, Reply):
                    cursor += 1
                    events.append(message)
            self._keep_up_with_folder()
            yield Batch(events, current, cursor)
        return cursor, current, is_behind
