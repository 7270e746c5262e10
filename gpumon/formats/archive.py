"""A ``.gpumon`` archive: a run folder's files in a ZIP, after a first entry that names the type."""

import contextlib
import os
import re
import shutil
import stat
import struct
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from gpumon.errors import InputError
from gpumon.runlog import segments
from gpumon.runlog.contents import is_shared
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.past import overview
from gpumon.units import GIB, MIB, format_size

TYPE_ENTRY, MEDIA_TYPE = "mimetype", b"application/x-gpumon"
MAX_FILES = 100_000
MAX_UNPACKED_BYTES = 16 * GIB
_MAX_RATIO = 200
_ANY_RATIO_BELOW = 64 * MIB
_MAX_INDEX_BYTES = 32 * MIB
_ZIP = b"PK\x03\x04"
_NAME_OFFSET = 30
_FOLDER = re.compile(r"\w[\w.-]{0,99}(?<!\.)", re.ASCII)
_MAX_DEPTH = 3
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, struct.error)


def is_archive(path: Path) -> bool:
    """By its content. A run folder that someone has zipped is one too."""
    with contextlib.suppress(OSError, InputError, *_DAMAGE):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(100)
            if head.startswith(_ZIP):
                if head[_NAME_OFFSET:].startswith(TYPE_ENTRY.encode() + MEDIA_TYPE):
                    return True
                with _opened(path) as archive:
                    return _root_of(archive.namelist()) is not None
    return False


def unpack(path: Path, into: Path) -> None:
    """Fill an empty folder. A damaged segment is left out, for the run's reader to report."""
    try:
        with _opened(path) as archive:
            for entry, name in _checked(path, archive.infolist(), shutil.disk_usage(into).free):
                _extract(archive, entry, into / name)
    except _DAMAGE as error:
        raise InputError(
            f"{path} is a damaged or cut-off archive ({error}). Copy it again."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot unpack {path}: {error.strerror or error}.") from None
    try:
        RunFolder.open(into)
    except InputError as error:  # the user knows nothing of that folder
        raise InputError(str(error).replace(str(into), str(path))) from None


def _opened(path: Path) -> zipfile.ZipFile:
    """The size of its index is looked at first, since zipfile reads all of that into objects."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - (1 << 16) - 100))
        tail = file.read()
    for mark, layout in ((b"PK\x06\x06", "<40xQ"), (b"PK\x05\x06", "<12xI")):
        if (at := tail.rfind(mark)) >= 0:
            if struct.unpack_from(layout, tail, at)[0] > _MAX_INDEX_BYTES:
                raise InputError(f"{path} is over the limit of {MAX_FILES:,} files for an archive.")
            break
    return zipfile.ZipFile(path)


def _root_of(names: list[str]) -> str | None:
    roots = [n.removesuffix("meta.json") for n in names if n.rpartition("/")[2] == "meta.json"]
    root = min(roots, key=len, default=None)
    return root if root is not None and any(n.endswith("journal.jsonl") for n in names) else None


def _checked(
    path: Path, entries: list[zipfile.ZipInfo], free_bytes: int
) -> list[tuple[zipfile.ZipInfo, PurePosixPath]]:
    """The run's files and their places. All that can be refused is, before a byte is written."""
    if len(entries) > MAX_FILES:
        raise InputError(f"{path} is over the limit of {MAX_FILES:,} files for an archive.")
    root, chosen = _root_of([entry.filename for entry in entries]), {}
    if root is None:
        raise InputError(f"{path} holds no run: it has no meta.json, or no journal.")
    for entry in entries:
        name = entry.filename
        is_plain = stat.S_IFMT(entry.external_attr >> 16) in (0, stat.S_IFREG, stat.S_IFDIR)
        if re.match(r"[/\\]|[A-Za-z]:", name) or ".." in re.split(r"[/\\]", name) or not is_plain:
            raise InputError(f"{path} is refused: {name[:100]!r} is a link, or leads outside it.")
        place = PurePosixPath(name.removeprefix(root))
        folders = place.parts[:-1]
        is_inside = name.startswith(root) and all(map(_FOLDER.fullmatch, folders))
        if is_inside and len(folders) <= _MAX_DEPTH and is_shared(place.parent.name, place.name):
            if entry.flag_bits & 1 or entry.compress_type not in (0, zipfile.ZIP_DEFLATED):
                raise InputError(
                    f"{path} is encrypted or oddly compressed. Unzip it, and open that."
                )
            chosen[place] = entry
    size_bytes = sum(entry.file_size for entry in chosen.values())
    most_bytes = min(MAX_UNPACKED_BYTES, max(_ANY_RATIO_BELOW, _MAX_RATIO * path.stat().st_size))
    if size_bytes > min(most_bytes, free_bytes):
        limit = f"over the limit of {format_size(most_bytes)} for an archive of its size"
        lack = f"and the temporary folder has {format_size(free_bytes)} free. Set TMPDIR to another"
        why = limit if size_bytes > most_bytes else lack
        raise InputError(f"{path} would unpack to {format_size(size_bytes)}, {why}.")
    return [(entry, place) for place, entry in chosen.items()]


def _extract(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, target: Path) -> None:
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        # zipfile stops at the size that the entry declares, which has been checked.
        with (
            archive.open(entry) as packed,
            open(target, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
        ):
            shutil.copyfileobj(packed, file)
    except _DAMAGE:
        if target.parent.name != segments.FOLDER and target.name != overview.FILE:
            raise
        target.unlink(missing_ok=True)
