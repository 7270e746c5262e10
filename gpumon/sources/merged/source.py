"""The source that several make together. It gives whole states, never events, as news."""

import dataclasses
import shlex
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from gpumon.protocol.commands import Command
from gpumon.protocol.events import Event
from gpumon.runlog.about import origin_of
from gpumon.runlog.folder import FORMAT, Meta, RunFolder
from gpumon.runlog.parts import part_path, sameness
from gpumon.runlog.source import Batch, Origin, Source
from gpumon.runlog.writing import write_run
from gpumon.sources.merged.events import merged_events
from gpumon.sources.merged.members import Follower, Members
from gpumon.state.curves import BUCKETS, Closeup, Curves
from gpumon.state.merging.merger import Merger
from gpumon.state.placement import PartKind, Placement
from gpumon.state.run import RunState
from gpumon.state.series import bucket_for

_EVERY_S = 1.0
_IDLE_SHARE = 4
"""Between two merges it rests this many times as long as one took."""
_FEW_PARTS = 4
_CLOSEUP_PATIENCE_S = 3.0
"""Parts that it has no time for are shown from their overviews."""
_EventsOf = Callable[[Source, Callable[[float], float]], Iterable[Event]]


class MergedSource(Source):
    def __init__(self, sources: Sequence[Source], parents: Sequence[RunFolder]) -> None:
        parents = [each.held() for each in parents]
        requests = [each.meta.request for each in parents] + [each.request for each in sources]
        origins = [*map(origin_of, parents), *(each.origin for each in sources)]
        request = next((each for each in requests if each.job is None and each.python), requests[0])
        is_one = all(each.parts and sameness(each) == sameness(request) for each in requests)
        is_stored = any(next(each.path.glob("source-*"), None) for each in parents)
        self._kind: PartKind = request.part_kind if is_one and not is_stored else "source"
        parts = request.parts if self._kind != "source" else None
        self._parent = parents[0] if len(origins) == 1 and parents else None
        super().__init__(origins[0], msgspec.structs.replace(request, parts=parts, part=None))
        self.path = self._parent.path if self._parent else None
        self._members = Members(sources, parents, self._kind)
        self._merger = Merger(self.request)
        self._version, self._polling = 0, threading.Lock()
        self._holds: list[Source] = []
        """An archive's temporary folder lasts as long as the source that it was opened as."""

    @classmethod
    def of(cls, opened: Sequence[Source]) -> "MergedSource":
        """The parts of one that is merged already are taken one by one."""
        inner = [each for each in opened if isinstance(each, MergedSource)]
        sources = [each for each in opened if not isinstance(each, MergedSource)]
        sources += [source for each in inner for source in each._members.sources]
        merged = cls(sources, [parent for each in inner for parent in each._members.parents])
        origins = [each.origin for each in opened]
        names = " + ".join(dict.fromkeys(origin.title or origin.name for origin in origins))
        merged.origin, merged._holds = _Together.of(names, origins), list(opened)
        merged.is_copy = all(each.is_copy for each in opened)
        return merged

    @property
    def own_folder(self) -> RunFolder | None:
        return None if self.is_copy else self._parent

    def batches(self, cursor: int | None = None) -> Iterator[Batch]:
        version = -1
        while True:
            began_s, state = time.monotonic(), None
            self._poll()
            with self._members.lock:
                if version != self._version:
                    version, state = self._version, self._merger.merge(self._members.found)
                link = next(filter(None, (each.link for each in self._followers())), None)
            is_live = state is None or state.is_live
            rest_s = _IDLE_SHARE * (time.monotonic() - began_s)
            yield Batch([], True, 0, state, link)
            if not is_live:
                return
            time.sleep(_EVERY_S)
            while (rest_s := min(rest_s, 10) - _EVERY_S) > 0:
                yield Batch([], True, 0, None, link)
                time.sleep(_EVERY_S)

    def events(self, *, samples: bool = True, trials: bool = True) -> Iterator[Event]:
        state = self.snapshot()
        streams = [
            (place, own, source.events(samples=samples, trials=trials))
            for place, own, source in self._placed()
        ]
        yield from merged_events(state, streams)
        self._gather_damage()

    def trial_tables(self, numbers: range | None = None) -> Iterator[Any]:
        from gpumon.sources.merged.trials import Share, merged_tables

        numbering = self._merger.numbering
        if numbers is None or numbers.stop > numbering.count + 1:
            self._poll()
        with self._members.lock:
            shares = [
                Share(place, source, (numbering.at_outset or {}).get(place.key, 0), state.trials)
                for place, state, source in self._placed()
            ]
        yield from merged_tables(shares, numbers)
        self._gather_damage()

    def pieces(self) -> list[Source]:
        self.snapshot()
        return [source for _, _, source in self._placed()]

    def closeup(self, start_s: float, end_s: float, kernels: list[str]) -> Closeup | None:
        bucket_s, parts, placed = bucket_for(end_s - start_s, 2 * BUCKETS), [], self._placed()
        deadline_s = time.monotonic() + _CLOSEUP_PATIENCE_S
        for place, state, source in placed:
            own, curves = (place.clock.back(start_s), place.clock.back(end_s)), state.curves
            finer, is_thinned = None, own[0] < curves.thinned_until_s and own[1] > 0
            keeps_every_sample = curves.bucket_s <= 2 * state.request.interval_s
            is_wanted = is_thinned and (len(placed) <= _FEW_PARTS or not keeps_every_sample)
            if is_wanted and curves.bucket_s > 4 * bucket_s and time.monotonic() < deadline_s:
                finer = source.closeup(*own, list(state.trials.kernels))
            with self._members.lock:
                cut = curves.spliced(finer).cut(*own, margin=1)
                numbers = state.trials.places_in(kernels)
            cut.bucket_s = (finer or curves).bucket_s * is_thinned
            parts.append((dataclasses.replace(place, kernel_numbers=numbers), cut))
        merged = Curves.merge(parts, bucket_s)
        return Closeup(merged.series, merged.dots, merged.bucket_s, start_s=start_s, end_s=end_s)

    def send(self, command: Command) -> str:
        from gpumon.sources.merged.control import broadcast

        if self.is_copy:
            return super().send(command)
        return broadcast(self._members, command, self._kind)

    def close(self) -> None:
        for follower in self._followers():
            follower.close()

    def store(self, path: Path, events_of: _EventsOf = lambda part, _: part.events()) -> RunFolder:
        """Write it into a new or empty folder, from which it reads as it does now.

        ``events_of`` is given a part, and what turns a merged time into that part's own.
        """
        self.snapshot()
        started, name = self._placed(), self.origin.id or "merged"
        request = msgspec.structs.replace(self.request, parts=self.request.parts or len(started))
        parent = RunFolder.create(path, Meta(FORMAT, name, time.time(), "", request))
        stored: Counter[int] = Counter()
        for piece, _, source in started:
            place = part_path(path, self._kind, piece.index, stored[piece.index])
            stored[piece.index] += 1
            meta = Meta(FORMAT, source.origin.id or piece.label, time.time(), "", source.request)
            events = events_of(source, piece.clock.back)
            write_run(RunFolder.create(place, meta), events)
        return parent

    def _poll(self) -> None:
        with self._polling:
            self._keep_up_with_folder()
            surveyed = self._members.survey()
            with self._members.lock:
                self._version += self._members.read_on(surveyed)
                for each in surveyed:
                    each.place = each.follower.place if each.follower and not self.is_copy else None
                self._gather_damage()

    def _followers(self) -> list[Follower]:
        return list(self._members.followers.values())

    def _placed(self) -> list[tuple[Placement, RunState, Source]]:
        with self._members.lock:
            placed, followers = self._merger.place(self._members.found), self._members.followers
            return [(place, state, followers[place.key].source) for place, state in placed]

    def _gather_damage(self) -> None:
        members = self._members.found
        for each in members:
            if each.follower:
                self.damage.add_part(each.label, each.follower.source.damage)
            elif each.standing == "failed":
                self.damage.lose(f"skipped {each.label}. {each.reason}")
        for held in self._holds:  # an archive of shards knows what it lacks
            if isinstance(held, MergedSource):
                self.damage.add(held.damage)
        for index, count in Counter(each.index for each in members).items():
            if count > 1 and self._kind == "shard":
                self.damage.note(
                    f"shard {index} is there twice, so its candidates are counted twice."
                )
        plans = [each.state.plan for each in members if each.state and each.state.plan]
        for plan in plans[1:] if self._kind == "shard" else ():
            first = plans[0].identity
            if names := [  # a file that only one shard's candidates loaded is no difference
                n for n, v in plan.identity.items() if first.get(n, v) != v and n != "the device"
            ]:
                self.damage.note(
                    f"the shards differ in {', '.join(names)}, so their results may not compare."
                )


class _Together(Origin, frozen=True):
    """Of sources that were named one by one. ``place`` holds them all, quoted as for a shell."""

    @classmethod
    def of(cls, name: str, origins: Sequence[Origin]) -> "_Together":
        created = [each.created_unix_s for each in origins if each.created_unix_s]
        place = shlex.join(each.place for each in origins)
        return cls(None, place, name, min(created, default=None), provenance=origins[0].provenance)

    @property
    def handle(self) -> str:
        return self.place
