"""The parts of a merged run, each with a state that is kept current."""

import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gpumon.errors import GpumonError
from gpumon.protocol.events import Began
from gpumon.protocol.records import LIVE_STATES
from gpumon.runlog.folder import RunFolder, Summary
from gpumon.runlog.parts import Standing, latest, standings
from gpumon.runlog.reader import FolderReader
from gpumon.runlog.source import Source
from gpumon.sources.folder import FolderSource
from gpumon.state.merging.merger import Piece
from gpumon.state.placement import PartKind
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

    @property
    def place(self) -> str:
        """What opens it now."""
        folder = self.source.own_folder
        return str(folder.path) if folder else self.source.origin.place

    def wait_for_the_past(self) -> None:
        """Call it without the lock."""
        if self._thread and not self._is_current.wait(_FIRST_PATIENCE_S):
            self.source.damage.lose(f"part of it had not arrived after {_FIRST_PATIENCE_S:.0f} s.")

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
            self._reader = FolderReader(folder.anchor, 0, self.source.damage)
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
        self.source.damage.lose(f"could not read all of it: {error}")
        self._has_news |= self.problem is None
        self.problem = str(error)
        self.state.lose_backend()


@dataclass
class MergedPart(Piece):
    follower: Follower | None = None
    status: Summary | None = None
    """Its folder's own, if it was found in a parent."""

    def is_live(self) -> bool:
        """No journal is read."""
        if self.status or self.follower is None:
            return (self.standing or (self.status and self.status.state)) in LIVE_STATES
        source = self.follower.source
        if isinstance(source, FolderSource):
            return source.folder.has_backend()
        return self.follower.state.is_live


class Members:
    """Named sources, and whatever parts have appeared in the parent folders so far."""

    def __init__(self, sources: Sequence[Source], parents: Sequence[RunFolder], kind: PartKind):
        self.sources, self.parents, self._kind = sources, parents, kind
        self.lock = threading.RLock()
        """Held while any member's state is read or changed."""
        self.found: list[MergedPart] = []
        self.followers = {each.origin.place: Follower(each, self.lock) for each in sources}
        self._named = list(self.followers)
        """The keys of ``sources``, which stay as they are when one is moved."""

    def read_on(self, found: list[MergedPart]) -> bool:
        """Whether anything is new."""

        def poll(member: MergedPart) -> bool:
            if (follower := member.follower) is None:
                return False
            has_news = follower.poll(member.status.state in LIVE_STATES if member.status else None)
            member.state, member.reason = follower.state, member.reason or follower.problem
            return has_news

        # Threads wait for a shared file system together, and inflate overviews on every core.
        with self.lock:
            try:
                with ThreadPoolExecutor(_READERS) as pool:
                    has_news = any(list(pool.map(poll, found)))
            except RuntimeError:  # threads have run out, perhaps after some parts were read
                has_news = any([*map(poll, found), True])
            before, self.found = self.found, found
        return has_news or list(map(_digest, before)) != list(map(_digest, found))

    def survey(self) -> list[MergedPart]:
        """In order, and each with a label of its own."""
        for follower in list(self.followers.values()):
            follower.wait_for_the_past()
        surveyed = [standings(parent) for parent in self.parents]  # Slurm may be slow: no lock
        with self.lock:
            members = [self._member(key, n) for n, key in enumerate(self._named)]
            for parent, found in zip(self.parents, surveyed, strict=True):
                members += self._members_of(parent, found, len(members))
        present = [each for each in members if each.standing != "absent"]
        if self._kind != "source":  # several parents each lack the others' shards
            known = {each.index for each in present}
            absent = {each.index: each for each in members if each.index not in known}
            present = sorted([*present, *absent.values()], key=lambda each: each.index)
        seen: Counter[str] = Counter()
        for each in present:
            seen[label := each.label] += 1
            each.label += f" ({seen[label]})" if seen[label] > 1 else ""
        return present

    def _member(self, key: str, position: int, index: int | None = None) -> MergedPart:
        follower = self.followers.get(key)
        own = follower.source.request.part if follower else None
        index = next(each for each in (index, own, position) if each is not None)
        member = MergedPart(key, self._kind, index, f"{self._kind} {index}", follower=follower)
        if follower and self._kind == "source":
            origin, request = follower.source.origin, follower.source.request
            member.index, member.label = position, origin.title or origin.name
            member.label += "" if own is None else f" {request.part_kind} {own}"
        return member

    def _members_of(self, parent: RunFolder, found: list[Standing], first: int) -> list[MergedPart]:
        members: list[MergedPart] = []
        named = {self.followers[key].place for key in self._named}
        current = {(each.index, each.restart) for each in latest(found)}
        for each in found:
            key = str(each.folder.anchor) if each.folder else f"{parent.anchor}:{each.index}"
            if named and each.folder and str(each.folder.path) in named:
                continue
            if each.folder and key not in self.followers:
                self.followers[key] = Follower(FolderSource(each.folder), self.lock)
            members.append(member := self._member(key, first + len(members), each.index))
            member.status, member.host, member.reason = each.summary, each.host, each.reason
            member.is_superseded = (each.index, each.restart) not in current
            is_starting = each.state in LIVE_STATES and each.summary and not each.summary.pid
            if is_starting or each.summary is None or each.state != each.summary.state:
                member.standing = each.state
        return members


def _digest(member: MergedPart) -> object:
    return member.key, member.standing, member.status and member.status.state, member.reason
