"""The parts of a merged run, each with a state that is kept current."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from gpumon.errors import GpumonError
from gpumon.protocol.events import Began
from gpumon.protocol.records import LIVE_STATES
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.parts import Standing, latest, standings
from gpumon.runlog.reader import FolderReader
from gpumon.runlog.source import Source
from gpumon.sources.folder import FolderSource
from gpumon.state.run import RunState

_FIRST_PATIENCE_S = 30.0
_READERS = 4


class Follower:
    """A folder here is polled: a thread and a connection each would be too much for hundreds."""

    def __init__(self, source: Source, lock: threading.RLock) -> None:
        self.source, self.state = source, RunState(source.request)
        self.link: str | None = None
        self.problem: str | None = None
        self._lock, self._has_news, self._is_lost = lock, True, False
        self._reader: FolderReader | None = None
        self._thread: threading.Thread | None = None
        self._is_current, self._closed = threading.Event(), threading.Event()
        if not isinstance(source, FolderSource):
            self._thread = threading.Thread(target=self._follow, daemon=True)
            self._thread.start()

    def wait_for_the_past(self) -> None:
        """Call it without the lock."""
        if self._thread:
            self._is_current.wait(_FIRST_PATIENCE_S)

    def poll(self, is_live: bool | None = None) -> bool:
        """Whether anything is new. ``is_live`` must have been found out before this call."""
        if isinstance(self.source, FolderSource):
            try:
                self._read(self.source.folder, is_live)
            except GpumonError as error:
                self._lose(error)
        has_news, self._has_news = self._has_news, False
        return has_news

    def close(self) -> None:
        self._closed.set()
        self.source.close()

    def _read(self, folder: RunFolder, is_live: bool | None) -> None:
        is_live = folder.has_backend() if is_live is None else is_live
        if self._reader is None:
            self._reader = FolderReader(folder.path, 0, self.source.damage)
            for batch in self._reader.overview():
                batch.apply_to(self.state)
        for event in self._reader.events():
            self._is_lost &= not isinstance(event, Began)
            if self._is_lost:  # it was only silent, so its processes did not end
                self.state, self._reader, self._is_lost = RunState(self.source.request), None, False
                return self._read(folder, None)
            self.state.apply(event)
            self._has_news = True
        if not is_live and self.state.is_live and not folder.has_backend():  # or just resumed
            self._reader.note_torn_end()
            self._has_news = self._is_lost = True
            self.state.lose_backend()
        return None

    def _follow(self) -> None:
        try:
            for batch in self.source.batches():
                with self._lock:
                    batch.apply_to(self.state)
                    self._has_news |= bool(batch.events or batch.state) or batch.link != self.link
                    self.link = batch.link
                if batch.current:
                    self._is_current.set()
                if self._closed.is_set():
                    return
        except GpumonError as error:
            with self._lock:
                self._lose(error)
        with self._lock:
            self.state.lose_backend()
            self._has_news = True
        self._is_current.set()

    def _lose(self, error: GpumonError) -> None:
        self.source.damage.note(f"could not read all of it: {error}")
        self._has_news |= self.problem is None
        self.problem = str(error)
        self.state.lose_backend()


@dataclass
class PartReader:
    key: str
    follower: Follower | None
    standing: Standing | None = None
    """Of a parent folder's part."""
    is_superseded: bool = False


@dataclass
class Members:
    """Named sources, and whatever parts have appeared in the parent folders so far."""

    sources: list[Source]
    parents: list[RunFolder]
    lock: threading.RLock = field(default_factory=threading.RLock)
    """Held while any member's state is read or changed."""
    _found: list[PartReader] = field(default_factory=list)
    _followers: dict[str, Follower] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for source in self.sources:
            self._followers[source.origin.place] = Follower(source, self.lock)

    @property
    def followers(self) -> list[Follower]:
        return list(self._followers.values())

    def read_on(self, found: list[PartReader]) -> bool:
        """Whether anything is new."""

        def poll(member: PartReader) -> bool:
            summary = member.standing.summary if member.standing else None
            is_live = summary.state in LIVE_STATES if summary else None
            return bool(member.follower and member.follower.poll(is_live))

        # Threads wait for a shared file system together, and inflate overviews on every core.
        with self.lock, ThreadPoolExecutor(_READERS) as pool:
            before, self._found = self._digest(), found
            return any(list(pool.map(poll, found))) or before != self._digest()

    def reachable(self) -> tuple[list[PartReader], int]:
        """Those that are live, and how many are in the queue. No journal is read."""

        def is_live(member: PartReader) -> bool:
            if member.standing or member.follower is None:
                return bool(member.standing and member.standing.state in LIVE_STATES)
            source = member.follower.source
            return (
                source.folder.has_backend()
                if isinstance(source, FolderSource)
                else member.follower.state.is_live
            )

        found = self.survey()
        queued = sum(bool(each.standing and each.standing.state == "queued") for each in found)
        return list(filter(is_live, found)), queued

    def survey(self) -> list[PartReader]:
        for follower in self.followers:
            follower.wait_for_the_past()
        surveyed = [standings(parent) for parent in self.parents]  # Slurm may be slow: no lock
        with self.lock:
            places = [source.origin.place for source in self.sources]
            members = [PartReader(place, self._followers[place]) for place in places]
            for parent, found in zip(self.parents, surveyed, strict=True):
                members += self._members_of(parent, found)
        return members

    def _members_of(self, parent: RunFolder, found: list[Standing]) -> Iterator[PartReader]:
        current = {(each.index, each.restart) for each in latest(found)}
        for standing in found:
            key = f"{parent.path}:{standing.index}"
            if standing.folder:
                key = str(standing.folder.path)
                if any(source.origin.place == key for source in self.sources):
                    continue
                if key not in self._followers:
                    self._followers[key] = Follower(FolderSource(standing.folder), self.lock)
            is_superseded = (standing.index, standing.restart) not in current
            yield PartReader(key, self._followers.get(key), standing, is_superseded)

    def _digest(self) -> list[object]:
        return [
            (each.key, each.standing and (each.standing.state, each.standing.reason))
            for each in self._found
        ]
