"""The file that an export goes to: what it may replace, who may read it, and its draft."""

import contextlib
import os
import platform
import re
import shlex
import shutil
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gpumon.errors import InputError, explaining
from gpumon.runlog.contents import is_own
from gpumon.runlog.files import DRAFT
from gpumon.runlog.source import Source

_HERE = f"{zlib.crc32(platform.node().encode()):08x}-"
"""In a draft's name, since a lock may not show on another host that shares the folder."""
_ABANDONED_S = 24 * 3600
_SCRATCH = ".run"
_ACL = "system.posix_acl_access"


def check_is_no_input(path: Path, source: Source) -> None:
    """By any name or link. Another host's file may be this one, on a shared file system."""
    origin, request = source.origin, source.request
    places = [origin.place] if origin.is_listed else shlex.split(origin.handle)
    places += [re.sub(r"^[^/]+:(?=/)", "", place) for place in places]
    places += [re.sub(r"\.csv(\.gz)?$", ".meta.jsonl", place) for place in places]  # Helion's
    inputs = dict.fromkeys(places, "a file that is being read")
    inputs |= dict.fromkeys(request.job.logs if request.job else (), "the job's log")
    inputs |= {request.spec: "the run's spec"} if request.spec else {}
    for place, what in inputs.items():
        with contextlib.suppress(OSError, ValueError):
            if path.samefile(place):
                raise InputError(f"{path} is {what}. Choose another name.")


def check_is_no_recording(path: Path) -> None:
    """In ``export a.csv -o b.csv``, b.csv may be another tool's log, which cannot be made again."""
    if os.path.isfile(path):  # noqa: PTH113 - it never raises
        from gpumon.formats.imports import tool_of

        if tool := tool_of(path):
            raise InputError(f"{path} is no export: it reads as {tool}. Choose another name.")


def check_is_no_other_script(path: Path, mark: bytes, what: str) -> None:
    """A script that gpumon writes has ``mark`` in it, and replaces only its own kind."""
    with explaining(f"read {path}"):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(1 << 16)
            if head.strip() and mark not in head:
                raise InputError(f"{path} exists, and is no {what}. Choose another name.")


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` once it is complete. ``mode`` is for a new one."""
    target = Path(os.path.realpath(path))
    with explaining(f"write {path}"):
        if is_own(target):
            what = "journal" if target.name == "journal.jsonl" else "file"
            raise InputError(f"{path} is a run's own {what}. Choose another name.")
        if target.exists() and not target.is_file():
            raise InputError(f"Cannot write {path}: it is not an ordinary file.")
        _remove_abandoned_drafts(target.parent)
        with _draft(target.parent, 0o600 if target.exists() else mode) as file:
            yield file
            file.flush()
            _take_permissions(target, Path(file.name))
            if sys.platform == "win32":  # which renames no open file
                file.close()
            Path(file.name).replace(target)


@contextlib.contextmanager
def scratch_beside(draft: BinaryIO) -> Iterator[Path]:
    """A private folder, which goes when the draft does."""
    (scratch := Path(draft.name + _SCRATCH)).mkdir(0o700)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _draft(folder: Path, mode: int) -> Iterator[BinaryIO]:
    """It is locked for as long as its export lives."""
    while True:
        draft = folder / DRAFT.replace("*", _HERE + os.urandom(4).hex())
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                if _lock(file) is not False and draft.exists():  # or another export is removing it
                    yield file
                    return
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()


def _lock(file: BinaryIO) -> bool | None:
    """None where there are no locks."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):
        return None
    return True


def _remove_abandoned_drafts(folder: Path) -> None:
    """Those of exports that were killed. Where no lock can tell, only age does."""
    for draft in folder.glob(DRAFT):
        with contextlib.suppress(OSError):
            if not stat.S_ISREG((facts := draft.lstat()).st_mode):
                continue
            is_old = time.time() - facts.st_mtime > _ABANDONED_S
            with draft.open("r+b") as file:
                is_free = _lock(file)
                if (is_free and _HERE in draft.name) or (is_old and is_free is not False):
                    shutil.rmtree(f"{draft}{_SCRATCH}", ignore_errors=True)
                    if sys.platform == "win32":
                        file.close()
                    draft.unlink()


def _take_permissions(old: Path, new: Path) -> None:
    """So that nobody may read the new file who could not read the old."""
    try:
        facts = old.stat()
    except FileNotFoundError:
        return
    mode = facts.st_mode & 0o777
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.removexattr(new, _ACL)  # that which the folder gives its new files
        with contextlib.suppress(OSError):
            os.setxattr(new, _ACL, os.getxattr(old, _ACL))
    if new.stat().st_gid != facts.st_gid:
        try:
            os.chown(new, -1, facts.st_gid)
        except OSError:
            mode &= 0o700
    with contextlib.suppress(OSError):  # FAT has no modes
        new.chmod(mode)
