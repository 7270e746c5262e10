"""The relay of a job that has no terminal. It writes the run's ``output.log``, without secrets."""

import codecs
import contextlib
import os
import sys
from typing import Any

from gpumon import redact
from gpumon.launch import relay
from gpumon.sensors.processes import read_arguments


class _Logged(relay.Piped):
    """The log is gpumon's own, so a full disk is no reason for the job's writes to fail."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape")
        self._hider = redact.Secrets(read_arguments(os.getppid()), os.environ).stream()

    def _write(self, data: bytes) -> None:
        text = self._hider.feed(self._decoder.decode(data, final=not data))
        text += "" if data else self._hider.close()
        with contextlib.suppress(OSError):
            super()._write(text.encode(errors="surrogateescape"))

    def flush(self) -> None:
        super().flush()
        with self._lock:
            self._write(b"")


if __name__ == "__main__":
    relay.main(sys.argv[1:], _Logged)
