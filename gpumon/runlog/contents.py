"""Which files are a run's own. Only these are counted, archived, unpacked and deleted."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator
from pathlib import Path

from gpumon.runlog import files, mailbox, segments

_SHARED = re.compile(
    r"(?:meta|status|label|provenance|damage)\.json|journal\.jsonl|overview\.bin|backend\.log"
    r"|spec-[0-9a-f]{1,64}\.py"
)
_LOCAL = re.compile(
    r"lock|heartbeat|(?:output|alerts|slurm-\d+)\.log|(?:slurm|winners)\.json|job\.sh"
)
_PART = re.compile(r"(?:shard|rank|source)-\d{1,6}(?:\.\d{1,6})?")
SUBFOLDERS = (segments.FOLDER, mailbox.FOLDER)
_OF_SEGMENT = re.compile(r"\d{12}-\d{12}\.(?:jsonl|curves|(?:events|samples|trials)\.parquet)")


def is_shared(folder: str, name: str) -> bool:
    """Whether a file, in a folder of that name, is one that an archive holds."""
    return bool(
        _SHARED.fullmatch(name) or (folder == segments.FOLDER and _OF_SEGMENT.fullmatch(name))
    )


def _is_own(folder: str, name: str) -> bool:
    name = name.removesuffix(".new")  # earlier releases' drafts
    if fnmatch.fnmatch(name, files.DRAFT):
        return True
    if folder == mailbox.FOLDER and name.endswith((".command", ".reply")):
        return True
    return is_shared(folder, name) or bool(_LOCAL.fullmatch(name))


def is_own(path: Path) -> bool:
    run = path.parent.parent if path.parent.name == segments.FOLDER else path.parent
    return _is_own(path.parent.name, path.name) and (run / "meta.json").exists()


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError:
        return []


def parts_of(run: Path) -> list[Path]:
    """The run's folder, and then those of its shards or ranks."""
    entries = (each for each in _entries(run) if _PART.fullmatch(each.name))
    return [run, *(Path(each.path) for each in entries if each.is_dir(follow_symlinks=False))]


def own_files(part: Path) -> Iterator[os.DirEntry[str]]:
    """Those of one folder and its segments. Links are never followed."""
    for folder in (*(part / name for name in SUBFOLDERS), part):
        for entry in [] if folder != part and folder.is_symlink() else _entries(folder):
            if _is_own(folder.name, entry.name) and not entry.is_dir(follow_symlinks=False):
                yield entry


def size_on_disk(run: Path) -> int:
    size_bytes = 0
    for part in parts_of(run):
        for entry in own_files(part):
            with contextlib.suppress(OSError):  # sealed meanwhile
                size_bytes += entry.stat(follow_symlinks=False).st_size
    return size_bytes
