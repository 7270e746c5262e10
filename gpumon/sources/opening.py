"""From what a user names, to the source that reads it."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from gpumon.errors import InputError
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import RUN_FILES, find_run, runs_called
from gpumon.runlog.source import Source
from gpumon.sources import remote
from gpumon.sources.folder import FolderSource


def open_source(name: str, limit_bytes: int | None = None) -> Source:
    """``limit_bytes`` is what the leaks in another tool's log are forecast against."""
    if remote.is_remote(name):
        return remote.open_remote(name, limit_bytes)
    path = Path(name)
    is_file = os.path.lexists(name) and not path.is_dir() and path.name not in RUN_FILES
    if is_file or (not os.path.lexists(name) and ".csv" in name.lower()):
        from gpumon.sources.files import open_file

        try:
            return open_file(path, limit_bytes, open_source)
        except InputError:
            if not runs_called(name):  # a job is named after its script, which is no log
                raise
    if limit_bytes:
        raise InputError("--max-total is for another tool's log. A run has its own limit.")
    if runs := _parts_in(path):
        return open_sources(runs)
    source = open_folder(folder := find_run(name))
    source.damage.add_stored(folder.path)
    return source


def open_folder(folder: RunFolder) -> Source:
    if not folder.meta.request.is_parent:
        return FolderSource(folder)
    from gpumon.sources.merged.source import MergedSource

    return MergedSource([], [folder])


def open_sources(names: Sequence[str], limit_bytes: int | None = None) -> Source:
    """Several sources read as one run. One that is named twice counts once."""
    if len(names) == 1:
        return open_source(names[0], limit_bytes)
    from gpumon.sources.merged.source import MergedSource

    opened: dict[str, Source] = {}
    with contextlib.ExitStack() as failed:
        for name in dict.fromkeys(names):
            is_run = os.path.isdir(name) or (not os.path.lexists(name) and runs_called(name))  # noqa: PTH112
            source = open_source(name, None if is_run else limit_bytes)
            failed.callback(source.close)
            if opened.setdefault(source.origin.place, source) is not source:
                source.close()
        failed.pop_all()
    sources = list(opened.values())
    return sources[0] if len(sources) == 1 else MergedSource.of(sources)


def _parts_in(path: Path) -> list[str]:
    """The shards or ranks in a plain folder, each of which was given an ``--out`` of its own."""
    runs = []
    with contextlib.suppress(OSError, ValueError):
        if path.name and path.is_dir() and not (path / "meta.json").exists():
            for meta in sorted(path.glob("*/meta.json")):
                with contextlib.suppress(InputError):
                    runs += (
                        [str(meta.parent)] if RunFolder.open(meta.parent).meta.request.parts else []
                    )
    return runs
