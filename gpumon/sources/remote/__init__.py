"""Runs on other machines, through the system's ssh. Importing this costs nothing."""

import os
import re
import sys
from typing import TYPE_CHECKING

from gpumon.errors import InputError

if TYPE_CHECKING:
    from gpumon.runlog.source import Source

_NAME = re.compile(r"((?:[^/:\[\]]*@)?\[[^/\]]*\]|[^/\\:]+):(.*)", re.DOTALL)


def split_name(name: str) -> tuple[str, str] | None:
    """The two parts of ``HOST:RUN``. As for scp, the colon must come before any slash."""
    match = _NAME.fullmatch(name)
    is_drive = sys.platform == "win32" and name[1:2] == ":"
    return (match[1], match[2]) if match and not is_drive else None


def is_remote(name: str) -> bool:
    """Whether it is ``HOST:RUN`` or ``HOST:``, and no file or run here has that name."""
    if split_name(name) is None or os.path.lexists(name):
        return False
    from gpumon.runlog.home import runs_called

    return not runs_called(name)


def host_and_run(name: str) -> tuple[str, str]:
    host, run = split_name(name) or (name, "")
    if not run:
        raise InputError(f"Name a run after the colon. See: gpumon list {host}:")
    return host, run


def open_remote(name: str, limit_bytes: int | None = None) -> "Source":
    from gpumon.sources.remote import wire
    from gpumon.sources.remote.host import Host
    from gpumon.sources.remote.source import RemoteSource, new_name

    host, run = host_and_run(name)
    return RemoteSource(Host(host, None), wire.Open(new_name(run, limit_bytes)))


def prompt_in_window() -> None:
    """From now on, ssh asks for passwords and about host keys in a dialog, not on the terminal."""
    from gpumon.sources.remote.host import Host

    Host.prompts = "window"
