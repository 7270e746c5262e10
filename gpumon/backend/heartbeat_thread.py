"""The backend's heartbeat, for other hosts. It has a thread, so that a busy loop still beats."""

import os
import sys
import threading

from gpumon.runlog import heartbeat
from gpumon.runlog.folder import RunFolder


class HeartbeatThread:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._beat = folder, heartbeat.read(folder.anchor)
        """The first beat was written with the lock, by this backend's parent."""
        self._ended, self._writing = threading.Event(), threading.Lock()

    def start(self) -> None:
        self.beat()  # all that there is, for as long as threads have run out
        threading.Thread(target=self._repeat, daemon=True).start()

    def beat(self) -> None:
        """A backend that was silent for so long that it was replaced must write nothing more."""
        with self._writing:
            if self._beat is None or self._ended.is_set() or self._folder.is_deleted():
                return
            if not (self._beat.is_here and heartbeat.renew(self._folder.anchor, self._beat)):
                print("Another backend has taken this run over.", file=sys.stderr, flush=True)
                os._exit(1)

    def end(self) -> None:
        with self._writing:
            self._ended.set()
            heartbeat.release(self._folder.anchor, self._beat)

    def _repeat(self) -> None:
        while not self._ended.wait(heartbeat.EVERY_S):
            self.beat()
