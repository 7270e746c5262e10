"""Deleting a run: never a live one, and never a file that gpumon did not write."""

import contextlib
import os
import sys
from pathlib import Path

from gpumon.errors import InputError
from gpumon.records import LIVE_STATES
from gpumon.runlog import segments
from gpumon.runlog.contents import own_files, parts_of
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import home
from gpumon.runlog.privacy import alert_file


def check_deletable(folder: RunFolder) -> None:
    if folder.is_live() or folder.summary().state in LIVE_STATES:
        raise InputError(f"Run {folder.meta.id} is still going. Stop it before you delete it.")


def delete_run(folder: RunFolder) -> bool:
    """Returns whether the folder is gone too. It stays if the user keeps other files in it."""
    check_deletable(folder)
    parts = parts_of(folder.path)
    with contextlib.ExitStack() as held:
        for part in () if sys.platform == "win32" else parts:  # so that no resume begins meanwhile
            held.callback(os.close, RunFolder(part, folder.meta).lock())
        try:
            for part in reversed(parts):
                _empty(part)
        except OSError as error:
            raise InputError(f"Cannot delete {error.filename}: {error.strerror}.") from None
    for part in reversed(parts):  # NFS keeps a file that is open, so only now
        for each in (part / segments.FOLDER, part):
            with contextlib.suppress(OSError):
                each.rmdir()
    _forget(folder)
    return not folder.path.exists()


def _empty(part: Path) -> None:
    """``meta.json`` goes last, so that what a failure leaves is still a run to delete."""
    for entry in sorted(own_files(part), key=lambda each: each.name == "meta.json"):
        Path(entry.path).unlink(missing_ok=True)


def _forget(folder: RunFolder) -> None:
    """Its link in the home, and its alert command, unless this was only a copy of the run."""
    with contextlib.suppress(OSError, ValueError):
        listed = home() / "runs" / folder.meta.id
        if listed.parent != home() / "runs" or listed.resolve() != folder.path:
            return
        if listed.is_symlink():
            listed.unlink()
        if alert := alert_file(folder.meta.request, home()):
            alert.unlink()
