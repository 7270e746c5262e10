"""On the far side: the answer to each question, from this machine's own sources."""

import itertools
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from gpumon.errors import GpumonError, InputError
from gpumon.launch.machine import Machine
from gpumon.launch.serve import digest
from gpumon.runlog.damage import Damage
from gpumon.runlog.packing import pack
from gpumon.runlog.source import Source
from gpumon.sources.remote import is_remote, wire

_STRETCH_BYTES = 1 << 20
_NO_END = 1 << 62
_CHANGED = "The run changed while the link was down. Try again."


@dataclass
class _Held:
    source: Source
    detail: digest.Detail


class Answers:
    def __init__(self) -> None:
        self._machine = Machine()
        self._held: dict[int, _Held] = {}
        self._opening: dict[int, threading.Lock] = {}

    def to(self, question: wire.Question) -> Iterator[object]:
        """Items: bytes, or anything that has a JSON form. None is a moment with nothing to say."""
        match question:
            case wire.ListRuns():
                yield self._machine.runs()
            case wire.Describe():
                yield self._machine.facts()
            case wire.Surveys():
                yield from self._machine.surveys()
            case wire.Complete():
                yield self._machine.paths_like(question.path)
            case wire.Open() | wire.Resume() | wire.Start() | wire.Attach():
                source = self._hold(question.run.key, self._open(question)).source
                is_resumable = source.own_folder is not None and source.request.job is None
                yield wire.Opened(source.origin, source.request, is_resumable)
            case _:
                yield from _read(self._find(question.run), question)

    def damage_of(self, question: wire.Question) -> Damage:
        """A bounded copy of what reading the question's run has skipped."""
        held = self._held.get(question.run.key) if isinstance(question, wire.OfRun) else None
        damage = Damage()
        if held:
            damage.add(held.source.damage)
        return damage

    def release(self, key: int) -> None:
        self._opening.pop(key, None)
        if held := self._held.pop(key, None):
            held.source.close()

    def close(self) -> None:
        for key in list(self._held):
            self.release(key)

    def _hold(self, key: int, source: Source) -> _Held:
        self._held[key] = held = _Held(source, digest.Detail(source))
        return held

    def _open(self, question: wire.Opening) -> Source:
        if is_remote(name := question.run.name):
            raise InputError(f"There is no {name}. To go through a host, use ssh's ProxyJump.")
        match question:
            case wire.Open():
                return self._machine.open(name, question.run.limit_bytes)
            case wire.Resume():
                return self._machine.resume(name, question.allow_changes)
            case wire.Start():
                return self._machine.start(question.request, question.command)
            case wire.Attach():
                return self._machine.attach(question.attachment)

    def _find(self, run: wire.Named) -> _Held:
        with self._opening.setdefault(run.key, threading.Lock()):
            if held := self._held.get(run.key):
                return held
            source = self._open(wire.Open(run))
            if source.origin.id != run.id:
                source.close()
                raise InputError(f"{run.name} now holds another run. Open it again.")
            return self._hold(run.key, source)


def _read(held: _Held, question: wire.Reading) -> Iterator[object]:
    source = held.source
    match question:
        case wire.Batches():
            yield from digest.news_of(source, question.cursor)
        case wire.Events():
            yield from _stretches(source, question)
        case wire.Tables():
            yield from _tables(source, question)
        case wire.Zoom():
            yield pack(held.detail.closeup(question.start_s, question.end_s, question.kernels))
        case wire.Order():
            yield source.send(question.command)


def _stretches(source: Source, question: wire.Events) -> Iterator[wire.Stretch]:
    events = source.events(samples=question.samples, trials=question.trials)
    lines, checksum = map(msgspec.json.encode, events), 0
    for line in itertools.islice(lines, question.had.count):
        checksum = zlib.crc32(line, checksum)
    if checksum != question.had.checksum:
        raise GpumonError(_CHANGED)
    stretch, size_bytes = [], 0
    for line in lines:
        checksum, size_bytes = zlib.crc32(line, checksum), size_bytes + len(line)
        stretch.append(msgspec.Raw(line))
        if size_bytes > _STRETCH_BYTES:
            yield wire.Stretch(stretch, checksum)
            stretch, size_bytes = [], 0
    yield wire.Stretch(stretch, checksum)


def _tables(source: Source, question: wire.Tables) -> Iterator[bytes]:
    from gpumon.runlog.past.arrow_tables import rows_between
    from gpumon.sources.remote.tables import MAX_ROWS, checksum_of, pack_table

    numbers = range(question.first, _NO_END if question.stop is None else question.stop)
    unskipped, checksum = question.had.count, 0
    for whole in source.trial_tables(numbers):
        table = rows_between(whole, "trial", numbers.start, numbers.stop - 1)
        skipped = table.slice(0, unskipped)
        unskipped, checksum = unskipped - len(skipped), checksum_of(skipped, checksum)
        if not unskipped and checksum != question.had.checksum:
            break
        for offset in range(len(skipped), len(table), MAX_ROWS):
            yield pack_table(table.slice(offset, MAX_ROWS))
    if checksum != question.had.checksum:
        raise GpumonError(_CHANGED)
