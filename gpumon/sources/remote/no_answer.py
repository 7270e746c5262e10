"""The askpass of a reconnect, which nobody attends."""

import contextlib
import os
import sys
import time
from pathlib import Path

_ASKED_BY_SSH = ("Enter passphrase for", "Enter PIN for", "The authenticity of host")
"""Refusing these sends nothing, and another key may still do."""
_PATIENCE_S = 900  # by then the server has hung up


def give_up(cancelled: Path) -> None:
    with contextlib.suppress(OSError):
        cancelled.touch()
    time.sleep(_PATIENCE_S)


if __name__ == "__main__":
    is_notice = os.environ.get("SSH_ASKPASS_PROMPT")
    if not is_notice and not " ".join(sys.argv[2:]).startswith(_ASKED_BY_SSH):
        give_up(Path(sys.argv[1]))
    sys.exit(1)
