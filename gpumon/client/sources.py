"""From what a user names, to the source that reads it."""

import os
from collections.abc import Sequence
from pathlib import Path

from gpumon.client import remote
from gpumon.client.feed import Feed
from gpumon.errors import InputError
from gpumon.runlog.home import RUN_FILES, find_run
from gpumon.runlog.source import Source


def open_source(name: str, limit_bytes: int | None = None) -> Source:
    """``limit_bytes`` is what the leaks in another tool's log are forecast against."""
    if remote.is_remote(name):
        return remote.open_remote(name, limit_bytes)
    path = Path(name)
    is_file = os.path.lexists(name) and not path.is_dir() and path.name not in RUN_FILES
    if is_file or (not os.path.lexists(name) and ".csv" in name.lower()):
        from gpumon.client.files import open_file

        return open_file(path, limit_bytes, open_source)
    if limit_bytes:
        raise InputError("--max-total is for another tool's log. A run has its own limit.")
    return Feed(find_run(name))


def open_sources(names: Sequence[str], limit_bytes: int | None = None) -> Source:
    """Several sources read as one run."""
    if len(names) > 1:
        raise InputError("Name one source.")
    return open_source(names[0], limit_bytes)
