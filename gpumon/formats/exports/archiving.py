"""Writing a ``.gpumon`` archive: the run as it stands, without secrets or ties to this machine."""

import io
import os
import shutil
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, BinaryIO, Protocol, runtime_checkable

import msgspec
from msgspec.structs import replace

from gpumon import redact
from gpumon.errors import InputError
from gpumon.formats.archive import MEDIA_TYPE, TYPE_ENTRY
from gpumon.formats.exports.stretch import Excerpt
from gpumon.formats.exports.whole_run import ExportJob, Progress
from gpumon.lines import LineSplitter
from gpumon.protocol.events import Began, Event, StateChanged, decode_event, encode
from gpumon.protocol.records import LIVE_STATES
from gpumon.runlog import about, contents, provenance
from gpumon.runlog.folder import FORMAT, Meta, RunFolder, Summary
from gpumon.runlog.journal import CHUNK_BYTES, first_cursor
from gpumon.runlog.parts import part_folders, summary_of
from gpumon.runlog.privacy import holds_alert, without_secrets
from gpumon.runlog.segments import FOLDER, TABLES, Segment, list_segments
from gpumon.runlog.source import Origin, Source
from gpumon.runlog.writing import write_run
from gpumon.units import format_clock

_WHILE_LIVE = "This copy was taken while the run was still going."
_MAX_TEXT_BYTES = 4 << 20
_PACKED = (".parquet", ".curves", ".bin")
_WITH_REQUEST = (".curves", ".bin")
"""These only save time, and repeat what was asked for."""
_ATTEMPTS = 3

_PartEvents = Callable[[Source, Callable[[float], float]], Iterable[Event]]


@runtime_checkable
class _OfParts(Protocol):
    def store(self, path: Path, events_of: _PartEvents) -> RunFolder: ...


def write_archive(file: BinaryIO, excerpt: ExportJob) -> None:
    source, progress = excerpt.source, excerpt.progress
    beside = Path(file.name).parent  # it has room for the run, as the temporary folder may not
    if source.path and not excerpt.stretch:
        _pack(file, source.path, source.origin, progress)
    else:
        with tempfile.TemporaryDirectory(prefix=".gpumon-", suffix=".part", dir=beside) as scratch:
            _store(excerpt, Path(scratch), progress)
            _pack(file, Path(scratch), source.origin, lambda _: progress(None))
    file.flush()
    os.fsync(file.fileno())  # the run may well be deleted next


def _store(excerpt: Excerpt, into: Path, progress: Progress) -> None:
    source, origin, stretch = excerpt.source, excerpt.source.origin, excerpt.stretch

    def events_of(part: Source, own_time_s: Callable[[float], float]) -> Iterator[Event]:
        own_stretch = stretch and (own_time_s(stretch[0]), own_time_s(stretch[1]))
        return _ended(Excerpt(part, own_stretch, lambda _: progress(None)))

    if isinstance(source, _OfParts):
        folder = source.store(into, events_of)
    elif source.path is None and source.snapshot().parts:  # its events do not tell them apart
        raise InputError(f"{origin.place} has several parts. Make its archive on that host.")
    else:
        version = origin.provenance.get("gpumon", "")
        folder = RunFolder.create(into, Meta(FORMAT, "", time.time(), version, source.request))
        write_run(folder, _ended(excerpt))
    provenance.store(into, origin.provenance)
    about.annotate(folder, origin.title, origin.note)
    for spec in source.path.glob("spec-*.py") if source.path else ():
        if not spec.is_symlink():
            shutil.copyfile(spec, into / spec.name)


class _Cleaner:
    """Hides the secrets in a run's events, and notes whether the run has ended, and when."""

    def __init__(self) -> None:
        self.hide = redact.Secrets().hide
        self.time_s, self.is_live = 0.0, True

    def clean(self, event: Event) -> Event:
        self.time_s = max(self.time_s, event.time_s)
        if isinstance(event, StateChanged | Began):
            self.is_live = isinstance(event, Began) or event.state in LIVE_STATES
        return without_secrets(event, self.hide)


def _ended(excerpt: Excerpt) -> Iterator[Event]:
    cleaner = _Cleaner()
    yield from map(cleaner.clean, excerpt.events())
    if excerpt.stretch:
        edges = (format_clock(max(0, min(edge_s, cleaner.time_s))) for edge_s in excerpt.stretch)
        reason = f"This is the stretch from {' to '.join(edges)} of a longer run."
        yield StateChanged(cleaner.time_s, "stopped", reason)
    elif cleaner.is_live:
        yield StateChanged(cleaner.time_s, "interrupted", _WHILE_LIVE)


def _pack(file: BinaryIO, run: Path, origin: Origin, progress: Progress) -> None:
    total_bytes, done_bytes = max(1, contents.size_on_disk(run)), 0

    def advance(size_bytes: int) -> None:
        nonlocal done_bytes
        done_bytes += size_bytes
        progress(min(1, done_bytes / total_bytes))

    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(TYPE_ENTRY), MEDIA_TYPE)
        folder = RunFolder.open(run)
        created_unix_s = origin.created_unix_s or folder.meta.created_unix_s
        meta = replace(folder.meta, id=origin.id or "", created_unix_s=created_unix_s)
        _Packer(archive, RunFolder(folder.path, meta), "", advance).pack()
        for part in part_folders(folder) if meta.request.is_parent else ():
            if part.path.parent == folder.path:
                _Packer(archive, part, f"{part.path.name}/", advance).pack()


@dataclass
class _Packer:
    """One folder, which a backend may be writing, setting aside and sealing meanwhile."""

    _archive: zipfile.ZipFile
    _folder: RunFolder
    _prefix: str
    _advance: Callable[[int], None]
    _cleaner: _Cleaner = field(default_factory=_Cleaner)

    def pack(self) -> None:
        summary, cleaner = summary_of(self._folder), self._cleaner
        self._pack_small_files(summary)  # first: the overview must not cover a later segment
        journal, segments = self._open_journal()
        with journal:
            for segment in segments:
                self._pack_segment(segment)
            with self._entry(self._folder.journal.name) as packed:
                self._copy_lines(journal, packed, whole_only=summary.state in LIVE_STATES)
                if summary.state in LIVE_STATES and cleaner.time_s and cleaner.is_live:
                    packed.write(encode(StateChanged(cleaner.time_s, "interrupted", _WHILE_LIVE)))

    def _pack_small_files(self, summary: Summary) -> None:
        meta = self._folder.meta
        state = "interrupted" if summary.state in LIVE_STATES else summary.state
        rewritten = {
            "meta.json": replace(meta, request=replace(meta.request, on_alert=None)),
            "status.json": Summary(
                state, summary.name, summary.done, summary.total, summary.duration_s
            ),
        }
        for name, value in rewritten.items():
            with self._entry(name) as packed:
                packed.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
        for entry in contents.own_files(self._folder.path):
            name, path = entry.name, Path(entry.path)
            is_wanted = contents.is_shared("", name) and name not in (*rewritten, "journal.jsonl")
            if not is_wanted or not entry.is_file(follow_symlinks=False):
                continue
            if name.endswith((".py", ".log")):
                with path.open("rb") as file, self._entry(name) as packed:
                    text = file.read(_MAX_TEXT_BYTES).decode(errors="surrogateescape")
                    hide = redact.in_code if name.endswith(".py") else self._cleaner.hide
                    packed.write(hide(text).encode(errors="surrogateescape"))
            else:
                self._copy(path, name)

    def _open_journal(self) -> tuple[BinaryIO, list[Segment]]:
        """With the segments that came before it."""
        path = self._folder.journal
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                journal = path.open("rb")
            except FileNotFoundError:  # for an instant, while it is set aside
                if not attempts_left:
                    return io.BytesIO(), list_segments(path.parent)
                time.sleep(0.05)
                continue
            segments = list_segments(path.parent)
            first = first_cursor(journal.read(CHUNK_BYTES), segments)
            journal.seek(0)
            if not attempts_left or all(segment.first != first for segment in segments):
                break
            journal.close()
        return journal, segments

    def _pack_segment(self, segment: Segment) -> None:
        try:
            lines = segment.lines.open("rb")
        except FileNotFoundError:
            for path in (*map(segment.table, TABLES), segment.curves):
                if path.is_file() and not path.is_symlink():
                    self._copy(path, f"{FOLDER}/{path.name}")
        else:
            with lines, self._entry(f"{FOLDER}/{segment.lines.name}") as packed:
                self._copy_lines(lines, packed, whole_only=False)

    def _copy(self, path: Path, name: str) -> None:
        if name.endswith(_WITH_REQUEST) and holds_alert(self._folder.meta.request):
            return
        with path.open("rb") as file, self._entry(name) as packed:
            while chunk := file.read(CHUNK_BYTES):
                packed.write(chunk)
                self._advance(len(chunk))

    def _copy_lines(self, file: BinaryIO, packed: IO[bytes], whole_only: bool) -> None:
        """Secrets are hidden again, since an older release stored output as it came."""
        splitter = LineSplitter()
        while chunk := file.read(CHUNK_BYTES):
            packed.write(b"".join(map(self._cleaned, splitter.feed(chunk))))
            self._advance(len(chunk))
        if splitter.partial and not whole_only:
            packed.write(self._cleaned(splitter.partial))

    def _cleaned(self, line: bytes) -> bytes:
        event = decode_event(line)
        if event is None:
            return b"damaged\n" if line.strip() else b"\n"
        cleaned = self._cleaner.clean(event)
        return line + b"\n" if cleaned is event else encode(cleaned)

    def _entry(self, name: str) -> IO[bytes]:
        entry = zipfile.ZipInfo(self._prefix + name, time.localtime()[:6])
        entry.compress_type = zipfile.ZIP_STORED if name.endswith(_PACKED) else zipfile.ZIP_DEFLATED
        entry.external_attr = 0o600 << 16
        return self._archive.open(entry, "w", force_zip64=name.endswith(".jsonl"))
