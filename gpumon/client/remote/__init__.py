"""Runs on other machines, through the system's ssh. Importing this costs nothing."""

import contextlib
import os
import re
import sys
from typing import TYPE_CHECKING

from gpumon.errors import InputError

if TYPE_CHECKING:
    from gpumon.client.remote.machine import RemoteMachine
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


def _run_on_host(name: str) -> tuple["RemoteMachine", str]:
    from gpumon.client.remote.machine import RemoteMachine

    host, run = split_name(name) or (name, "")
    if not run:
        raise InputError(f"Name a run after the colon. See: gpumon list {host}:")
    return RemoteMachine(host), run


def open_remote(name: str, limit_bytes: int | None = None) -> "Source":
    machine, run = _run_on_host(name)
    with contextlib.closing(machine):
        return machine.open(run, limit_bytes)


def resume_remote(name: str, allow_changes: bool = False) -> "Source":
    """Returns once the new backend has begun, so the first state is already that backend's."""
    machine, run = _run_on_host(name)
    with contextlib.closing(machine):
        return machine.resume(run, allow_changes)


def list_remote(host: str) -> "list[Listed]":
    """``host`` may end in its colon. Each ``path`` is ``HOST:PATH``."""
    from gpumon.client.remote.machine import RemoteMachine

    with contextlib.closing(RemoteMachine(host.removesuffix(":"))) as machine:
        return machine.runs()


def prompt_in_window() -> None:
    """From now on, ssh asks for passwords and about host keys in a dialog, not on the terminal."""
    from gpumon.client.remote.host import Host

    Host.prompts = "window"
