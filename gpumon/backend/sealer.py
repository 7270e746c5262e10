"""Setting a full journal aside, for a short-lived child to seal. The backend stays small."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable

from gpumon.backend.context import RunContext
from gpumon.runlog.segments import LAST_SEGMENT_BYTES, SEGMENT_BYTES

_LAST_WAIT_S = 8.0
_NICENESS = 10


class Sealer:
    def __init__(self, context: RunContext, on_set_aside: Callable[[], None]) -> None:
        self._folder, self._recorder = context.folder, context.recorder
        self._children, self._on_set_aside = context.children, on_set_aside
        self._shortage = context.shortage
        self._child: subprocess.Popen[bytes] | None = None
        self._has_work = False

    def poll(self, least_bytes: int = SEGMENT_BYTES) -> None:
        journal = self._recorder.journal
        is_due = journal.size_bytes >= least_bytes and not self._folder.is_deleted()
        if is_due and journal.set_aside(self._recorder.now()):
            self._has_work = True
            self._on_set_aside()
        if self._child and self._child.poll() is not None:
            del self._children.names[self._child.pid]
            self._has_work |= self._child.returncode != 0 and self._shortage.is_tight()
            self._child = None
        if self._has_work and self._child is None:
            with contextlib.suppress(OSError):  # a segment that waits is read just as well
                self._shortage.attempt(lambda: self._start(least_bytes == LAST_SEGMENT_BYTES))

    async def finish(self) -> None:
        deadline_s = time.monotonic() + _LAST_WAIT_S
        self.poll(LAST_SEGMENT_BYTES)
        while self._child and time.monotonic() < deadline_s:
            await asyncio.sleep(0.01)
            self.poll(LAST_SEGMENT_BYTES)
        if self._child:
            self._child.kill()

    def _start(self, is_last: bool) -> None:
        self._child = subprocess.Popen(
            [sys.executable, "-m", "gpumon.runlog.sealing", str(self._folder.anchor)],
            stdin=subprocess.DEVNULL,
            pass_fds=self._folder.descriptors,
        )
        self._children.names[self._child.pid] = "sealer"
        self._has_work = False
        if not is_last:  # the job comes first, until it has ended
            os.setpriority(os.PRIO_PROCESS, self._child.pid, _NICENESS)
