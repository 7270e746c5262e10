"""``backend.log`` and ``alerts.log``, which are kept free of secrets as the journal is."""

import contextlib
import io
import os
import tempfile
from typing import TextIO

from gpumon import redact
from gpumon.runlog.folder import RunFolder

_MAX_ALERT_BYTES = 1 << 20


class WithoutSecrets(io.TextIOBase):
    """In place of the backend's stderr: a traceback may quote a config or a job's line."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._stream = file, redact.Secrets((), os.environ).stream()

    def write(self, text: str) -> int:
        self._file.write(self._stream.feed(text))
        return len(text)

    def flush(self) -> None:
        self._file.flush()

    def fileno(self) -> int:
        return self._file.fileno()


class AlertOutput:
    """An alert command prints to a file with no name. Unlike a pipe, that outlives the backend."""

    def __init__(self, folder: RunFolder, command: list[str]) -> None:
        self._folder, self._command = folder, command
        folder.alerts_log.touch(0o600)
        self.file = tempfile.TemporaryFile(dir=folder.anchor)  # noqa: SIM115

    def keep(self) -> None:
        """Add what it has printed to the log."""
        with self.file, contextlib.suppress(OSError):
            if printed := os.pread(self.file.fileno(), _MAX_ALERT_BYTES, 0):
                secrets = redact.Secrets(self._command, os.environ)
                text = secrets.hide(printed.decode(errors="surrogateescape"))
                with self._folder.alerts_log.open("ab") as log:
                    log.write(text.encode(errors="surrogateescape"))
