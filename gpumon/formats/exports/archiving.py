"""Writing a ``.gpumon`` archive: the run as it stands, without secrets or ties to this machine."""

import contextlib
import io
import os
import shutil
import time
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO, Protocol, runtime_checkable

import msgspec
from msgspec.structs import replace

from gpumon.errors import InputError
from gpumon.formats.archive import MEDIA_TYPE, TYPE_ENTRY
from gpumon.formats.exports.cleaning import Cleaner
from gpumon.formats.exports.destination import scratch_beside
from gpumon.formats.exports.losses import count_losses
from gpumon.formats.exports.stretch import Excerpt
from gpumon.formats.exports.whole_run import ExportJob, Progress
from gpumon.lines import LineSplitter
from gpumon.protocol.events import Began, Event, StateChanged, encode
from gpumon.protocol.records import LIVE_STATES
from gpumon.runlog import about, contents, damage, labels, provenance
from gpumon.runlog.folder import FORMAT, Meta, RunFolder, Summary
from gpumon.runlog.hooks import has_commands
from gpumon.runlog.journal import CHUNK_BYTES, first_cursor
from gpumon.runlog.packing import pack
from gpumon.runlog.parts import part_folders, summary_of
from gpumon.runlog.past import overview
from gpumon.runlog.segments import FOLDER, TABLES, Segment, list_segments
from gpumon.runlog.source import Source
from gpumon.runlog.writing import write_run
from gpumon.units import format_clock

_WHILE_LIVE = "This copy was taken while the run was still going."
_MAX_TEXT_BYTES = 4 << 20
_PACKED = (".parquet", ".curves", ".bin")
_ATTEMPTS = 3

_PartEvents = Callable[[Source, Callable[[float], float]], Iterable[Event]]


@runtime_checkable
class _OfParts(Protocol):
    def store(self, path: Path, events_of: _PartEvents) -> RunFolder: ...


def write_archive(file: BinaryIO, job: ExportJob) -> None:
    source, progress = job.source, job.progress
    source.snapshot()  # which finds the damage in files that are only copied here
    if source.path and not job.stretch:
        _pack(file, source.path, job, progress)
    else:
        with scratch_beside(file) as scratch:  # the temporary folder may have no room for the run
            _store(job, scratch, progress)
            _pack(file, scratch, job, lambda _: progress(None))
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
    labels.annotate(folder, origin.title, origin.note)
    for spec in source.path.glob("spec-*.py") if source.path else ():
        if not spec.is_symlink():
            shutil.copyfile(spec, into / spec.name)


def _ended(excerpt: Excerpt) -> Iterator[Event]:
    time_s, is_live = 0.0, True
    for event in excerpt.events():
        time_s = max(time_s, event.time_s)
        if isinstance(event, StateChanged | Began):
            is_live = isinstance(event, Began) or event.state in LIVE_STATES
        yield event
    if excerpt.stretch:
        yield from (replace(each, time_s=time_s) for each in excerpt.later_rejections())
        edges = (format_clock(max(0, min(edge_s, time_s))) for edge_s in excerpt.stretch)
        reason = f"This is the stretch from {' to '.join(edges)} of a longer run."
        yield StateChanged(time_s, "stopped", reason)
    elif is_live:
        yield StateChanged(time_s, "interrupted", _WHILE_LIVE)


def _pack(file: BinaryIO, run: Path, job: ExportJob, progress: Progress) -> None:
    source, origin = job.source, job.source.origin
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
        packed = {"": RunFolder(folder.path, meta)}
        for part in part_folders(folder) if meta.request.is_parent else ():
            if part.path.parent == folder.path:
                packed[f"{part.path.name}/"] = part
        for prefix, each in packed.items():
            cleaner = Cleaner(each.meta.request, about.origin_of(each), job.with_output)
            _Packer(archive, each, prefix, advance, cleaner, source.damage).pack()
        count_losses(source)
        if source.damage.losses:
            missing = damage.Damage(
                source.damage.lines, lost=[*map(job.cleaner.secrets.hide, source.damage.lost)]
            )
            archive.writestr(damage.FILE, msgspec.json.encode(missing))


@dataclass
class _Packer:
    """One folder, which a backend may be writing, setting aside and sealing meanwhile."""

    _archive: zipfile.ZipFile
    _folder: RunFolder
    _prefix: str
    _advance: Callable[[int], None]
    _cleaner: Cleaner
    _damage: damage.Damage

    def pack(self) -> None:
        summary, cleaner = summary_of(self._folder), self._cleaner
        is_live = summary.state in LIVE_STATES
        self._pack_small_files(summary)
        past = overview.read_overview(self._folder.path)  # first: it must not cover a later segment
        journal, segments = self._open_journal()
        with journal:
            checksums = {segment.first: self._pack_segment(segment) for segment in segments}
            with self._entry(self._folder.journal.name) as packed:
                self._copy_lines(journal, packed, whole_only=is_live)
                packed.write(b"".join(map(encode, cleaner.held_output())))
                if is_live and cleaner.time_s and cleaner.is_live:
                    packed.write(encode(StateChanged(cleaner.time_s, "interrupted", _WHILE_LIVE)))
        if past:
            for each in past.segments:
                each.checksums = checksums.get(each.first) or each.checksums
            past.state = cleaner.state(past.state)
            self._write(overview.FILE, pack(past))

    def _pack_small_files(self, summary: Summary) -> None:
        meta, cleaner = self._folder.meta, self._cleaner
        state = "interrupted" if summary.state in LIVE_STATES else summary.state
        origin = cleaner.clean(about.origin_of(self._folder))
        rewritten = {
            "meta.json": replace(meta, request=cleaner.request(meta.request)),
            "status.json": cleaner.clean(
                Summary(state, summary.name, summary.done, summary.total, summary.duration_s)
            ),
            "label.json": labels.Label(origin.title, origin.note),
            provenance.FILE: origin.provenance,
        }
        for name, value in rewritten.items():
            self._write(name, msgspec.json.format(msgspec.json.encode(value)) + b"\n")
        for entry in contents.own_files(self._folder.path):
            name = entry.name
            is_text = contents.is_shared("", name) and name.endswith((".py", ".log"))
            if is_text and (content := self._read(Path(entry.path), _MAX_TEXT_BYTES)) is not None:
                hide = (
                    cleaner.secrets.hide_in_code if name.endswith(".py") else cleaner.secrets.hide
                )
                text = hide(content.decode(errors="surrogateescape"))
                self._write(name, text.encode(errors="surrogateescape"))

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

    def _pack_segment(self, segment: Segment) -> tuple[int, int, int] | None:
        """Returns the checksums of its tables, if it is sealed."""
        try:
            lines = segment.lines.open("rb")
        except OSError:
            return self._pack_sealed(segment)
        with lines, self._entry(f"{FOLDER}/{segment.lines.name}") as packed:
            self._copy_lines(lines, packed, whole_only=False)
        return None

    def _pack_sealed(self, segment: Segment) -> tuple[int, int, int]:
        """A table that is damaged cannot be searched for secrets, and so is left out."""
        checksums = []
        for name in TABLES:
            path = segment.table(name)
            content = self._read(path)
            content = content and self._cleaner.sealed(name, content)
            if content:
                self._write(f"{FOLDER}/{path.name}", content)
            elif not self._prefix:  # a part's damage is known already, under the part's name
                self._damage.lose_file(f"{FOLDER}/{path.name}")
            checksums.append(zlib.crc32(content or b""))
        request = self._folder.meta.request  # which the curves repeat. They only save time
        is_clean = not has_commands(request) and self._cleaner.clean(request) is request
        if is_clean and (curves := self._read(segment.curves)):
            self._write(f"{FOLDER}/{segment.curves.name}", curves)
        events, samples, trials = checksums
        return events, samples, trials

    def _read(self, path: Path, most_bytes: int = -1) -> bytes | None:
        with contextlib.suppress(OSError):
            if path.is_file() and not path.is_symlink():
                with path.open("rb") as file:
                    content = file.read(most_bytes)
                self._advance(len(content))
                return content
        return None

    def _write(self, name: str, content: bytes) -> None:
        with self._entry(name) as packed:
            packed.write(content)

    def _copy_lines(self, file: BinaryIO, packed: IO[bytes], whole_only: bool) -> None:
        splitter = LineSplitter()
        while chunk := file.read(CHUNK_BYTES):
            lines = map(self._cleaner.line, splitter.feed(chunk))
            packed.write(b"".join(line + b"\n" for line in lines))
            self._advance(len(chunk))
        if splitter.partial and not whole_only:
            packed.write(self._cleaner.line(splitter.partial) + b"\n")

    def _entry(self, name: str) -> IO[bytes]:
        entry = zipfile.ZipInfo(self._prefix + name, time.localtime()[:6])
        entry.compress_type = zipfile.ZIP_STORED if name.endswith(_PACKED) else zipfile.ZIP_DEFLATED
        entry.external_attr = 0o600 << 16
        return self._archive.open(entry, "w", force_zip64=name.endswith(".jsonl"))
