"""Hiding in ``output.log`` the secrets that a job sets itself, which its writer cannot know."""

import contextlib
import os
from collections.abc import Mapping

from gpumon import redact
from gpumon.runlog.folder import RunFolder

_STEP_BYTES, _OVERLAP_BYTES = 1 << 20, 1 << 14


class OutputLog:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._secrets, self._done_bytes = folder, redact.Secrets(), 0

    def learn(self, variables: Mapping[str, str]) -> None:
        self._secrets.learn_variables({n: v for n, v in variables.items() if os.getenv(n) != v})

    def clean_more(self) -> bool:
        """Returns whether there may be more to clean."""
        with contextlib.suppress(OSError):  # a job in a terminal has no such file
            if self._secrets.knows_any:
                with self._folder.job_output.open("r+b") as file:
                    file.seek(start := max(0, self._done_bytes - _OVERLAP_BYTES))
                    data = file.read(_STEP_BYTES)
                    if (starred := self._secrets.starred(data)) != data:
                        file.seek(start)
                        file.write(starred)
                self._done_bytes = start + len(data)
                return len(data) == _STEP_BYTES
        return False
