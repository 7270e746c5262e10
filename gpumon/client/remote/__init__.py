"""Runs on other machines, through the system's ssh. Importing this costs nothing."""

import os
import re
import sys
from typing import TYPE_CHECKING

from gpumon.errors import GpumonError

if TYPE_CHECKING:
    from gpumon.runlog.listing import Listed
    from gpumon.runlog.source import Source

_NAME = re.compile(r"((?:[^/:\[\]]*@)?\[[^/\]]*\]|[^/\\:]+):(.*)", re.DOTALL)


def split_name(name: str) -> tuple[str, str] | None:
    """The two parts of ``HOST:RUN``. As for scp, the colon must come before any slash."""
    match = _NAME.fullmatch(name)
    is_drive = sys.platform == "win32" and name[1:2] == ":"
    return (match[1], match[2]) if match and not is_drive else None


def is_remote(name: str) -> bool:
    """Whether it is ``HOST:RUN`` or ``HOST:``, and no file here has that name."""
    return split_name(name) is not None and not os.path.lexists(name)


def open_remote(name: str, limit_bytes: int | None = None) -> "Source":
    raise GpumonError("Not yet.")


def list_remote(host: str) -> "list[Listed]":
    """``host`` may end in its colon. Each ``path`` is ``HOST:PATH``."""
    raise GpumonError("Not yet.")


def resume_remote(name: str, allow_changes: bool = False) -> "Source":
    """Returns once the new backend has begun, so the first state is already that backend's."""
    raise GpumonError("Not yet.")
