"""Deleting a run: never a live one, and never a file that gpumon did not write."""

import contextlib
import os
import sys
from pathlib import Path

from gpumon.errors import InputError
from gpumon.runlog import hooks
from gpumon.runlog.contents import SUBFOLDERS, own_files, parts_of
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import home
from gpumon.runlog.parts import is_live, part_folders

_LOCK = "lock"


def check_deletable(folder: RunFolder) -> None:
    if is_live(folder):
        raise InputError(f"Run {folder.meta.id} is still going. Stop it before you delete it.")


def delete_run(folder: RunFolder) -> bool:
    """Returns whether the folder is gone too. It stays if the user keeps other files in it."""
    check_deletable(folder)
    if folder.is_deleted():
        raise InputError(f"Run {folder.meta.id} is no longer in {folder.path}.")
    folder = RunFolder(folder.path, folder.meta)  # one that is held would lose its name as it goes
    inner = part_folders(folder) if folder.meta.request.is_parent else []
    paths = parts_of(folder.path) if folder.meta.request.is_parent else [folder.path]
    lockable = [] if sys.platform == "win32" else [folder, *inner]  # no backend runs there
    for path in reversed(paths):
        with contextlib.ExitStack() as held:
            for each in (each for each in lockable if each.path == path):
                held.callback(os.close, each.lock())  # so that no resume begins meanwhile
            try:
                _empty(path)
            except OSError as error:
                raise InputError(f"Cannot delete {error.filename}: {error.strerror}.") from None
        # Only now, since NFS keeps a file that is open, and Windows will not delete one.
        with contextlib.suppress(OSError):
            (path / _LOCK).unlink()
        for empty in (*(path / name for name in SUBFOLDERS), path):
            with contextlib.suppress(OSError):
                empty.rmdir()
    _forget(folder, inner)
    return not folder.path.exists()


def _empty(part: Path) -> None:
    """``meta.json`` goes last, so that what a failure leaves is still a run to delete."""
    for entry in sorted(own_files(part), key=lambda each: each.name == "meta.json"):
        if entry.name != _LOCK:
            Path(entry.path).unlink(missing_ok=True)


def _forget(folder: RunFolder, parts: list[RunFolder]) -> None:
    """Its link in the home, and its alert command, unless this was only a copy of the run."""
    with contextlib.suppress(OSError, ValueError):
        listed = home() / "runs" / folder.meta.id
        if listed.parent != home() / "runs" or listed.resolve() != folder.path:
            return
        if listed.is_symlink():
            listed.unlink()
        for each in (folder, *parts):
            hooks.forget(each.meta.request, home())
