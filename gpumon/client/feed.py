"""A run's events in order, each once: from its backend while it lives, else from its folder."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gpumon.client.connection import Connection, check_hello, connect
from gpumon.protocol import CaughtUp, Event, Follow, Hello, Reply
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.journal import JournalReader

if TYPE_CHECKING:
    from gpumon.analysis.state import RunState

_POLL_S = 0.1
_QUIET_S = 1.0
_CONNECT_PATIENCE_S = 1.0
_SNAPSHOT_PATIENCE_S = 3.0


@dataclass(frozen=True)
class Batch:
    events: list[Event] = field(default_factory=list)
    current: bool = False
    """Whether the past has been read, so that later events are news."""


class Feed:
    """``pipe`` is the stream to a backend that this process started."""

    def __init__(self, folder: RunFolder, pipe: Connection | None = None) -> None:
        self.folder = folder
        self.damaged_lines = 0
        self._pipe = pipe
        self._cursor = 0
        self._current = False

    def batches(self) -> Iterator[Batch]:
        """Yields at least every second or so, and ends when the backend has."""
        connection, reader = self._pipe, None
        while True:
            if connection:
                try:
                    yield from self._from_backend(connection)
                finally:
                    connection.close()
                reader = None
            live = self.folder.is_live()  # before reading, or its last events could be missed
            reader = reader or JournalReader(self.folder.journal, self._cursor)
            yield from self._from_folder(reader)
            if not live:
                self.damaged_lines += reader.ends_mid_line
                return
            connection = connect(self.folder, _CONNECT_PATIENCE_S)
            if connection is None:  # starting, ending or on another host: the folder will do
                self._current = True
                yield Batch(current=True)
                time.sleep(_POLL_S)

    def _from_folder(self, reader: JournalReader) -> Iterator[Batch]:
        for events in reader.batches():
            self._cursor = reader.cursor
            self.damaged_lines += reader.damaged_lines
            reader.damaged_lines = 0
            yield Batch(events, self._current)

    def _from_backend(self, connection: Connection) -> Iterator[Batch]:
        connection.send(Follow(self._cursor))
        while True:
            try:
                messages = connection.receive(_QUIET_S)
            except EOFError:
                return
            events = []
            for message in messages:
                if isinstance(message, Hello):
                    check_hello(message)
                elif isinstance(message, CaughtUp):
                    self._current = True
                elif not isinstance(message, Reply):
                    self._cursor += 1
                    if message is None:
                        self.damaged_lines += 1
                    else:
                        events.append(message)
            yield Batch(events, self._current)


def snapshot(folder: RunFolder) -> tuple["RunState", int]:
    """A run as it stands now, and how many damaged lines were skipped."""
    from gpumon.analysis.state import RunState  # a wrapped job must not wait for it

    state, feed = RunState(folder.meta.request), Feed(folder)
    quiet_since_s = time.monotonic()
    for batch in feed.batches():
        for event in batch.events:
            state.apply(event)
            quiet_since_s = time.monotonic()
        if batch.current or time.monotonic() - quiet_since_s > _SNAPSHOT_PATIENCE_S:
            break
    else:
        state.lose_backend()
    return state, feed.damaged_lines
