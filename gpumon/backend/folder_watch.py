"""What befalls a run's folder: its disk fills up, or it is moved or deleted."""

import contextlib
import os
import shlex
import tempfile
from typing import BinaryIO

from gpumon.backend.context import RunContext
from gpumon.runlog.files import free_bytes
from gpumon.runlog.home import relist
from gpumon.units import MIB, format_size, printable

_LITTLE_BYTES, _RESERVE_BYTES = 4 * MIB, MIB
_NO_RECORD = "The job goes on, but its memory and output are not recorded until there is room."


class FolderWatch:
    """A job is never disturbed. A sweep has nothing but its results, so it needs its folder."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._folder, self._recorder = context, context.folder, context.recorder
        self._path = self._folder.path
        self._is_full = self.is_deleted = False
        self._reserve: BinaryIO | None = None

    @property
    def _place(self) -> str:
        return printable(os.fsencode(self._path).decode(errors="replace"))

    def begin(self) -> None:
        relist(self._folder)
        with contextlib.suppress(OSError):
            if (room_bytes := free_bytes(self._folder.anchor)) >= _LITTLE_BYTES:
                self._reserve = tempfile.TemporaryFile(dir=self._folder.anchor)  # noqa: SIM115
                os.posix_fallocate(self._reserve.fileno(), 0, _RESERVE_BYTES)
            elif not self._recorder.journal.problem:
                message = f"The disk of {self._place} is all but full:"
                message += f" it has {format_size(room_bytes)} of space left."
                self._recorder.notice("disk", message, "disk all but full")
        self.check_disk()

    def make_room(self) -> None:
        """For the run's last lines. Without them, it would read as if its backend had died."""
        if self._reserve:
            self._reserve.close()

    def check_disk(self) -> None:
        context, journal = self._context, self._recorder.journal
        if journal.problem:
            journal.flush()
        was_full, self._is_full = self._is_full, bool(journal.problem)
        if was_full or not self._is_full:
            return
        message = f"Cannot write to {self._place}: {journal.problem}."
        if context.request.job:
            self._recorder.notice("disk", f"{message} {_NO_RECORD}", "disk full")
        elif context.current.plan:
            self._recorder.notice("disk", message, "disk full")
        else:  # it has only just been started, so its user is there to hear of it
            self._recorder.notice("disk", "The disk is full.", "disk full")
            again = f"gpumon resume {shlex.quote(self._place)}"
            context.end("failed", f"{message} Free some space, and then: {again}")

    def check_place(self) -> None:
        if self.is_deleted:
            return
        path = self._folder.path  # first: that of a deleted folder means nothing
        self.is_deleted = self._folder.is_deleted()
        if self.is_deleted:
            message = f"{self._place} was deleted, or moved to another file system."
            if self._context.request.job:
                message += " The job goes on, but nothing of it is stored."
                self._recorder.notice("disk", message, "folder deleted")
            else:
                self._context.end("failed", f"{message} A copy of it can be resumed.")
        elif path != self._path:
            self._path = path
            relist(self._folder)
            self._recorder.notice("moved", f"The run's folder is now {self._place}", "moved")
