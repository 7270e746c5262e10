"""A file as a source. It is read into a private temporary folder, and is never changed."""

import atexit
import functools
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import msgspec

from gpumon.errors import InputError
from gpumon.formats.archive import is_archive, unpack
from gpumon.formats.imports import read_log
from gpumon.runlog.folder import FORMAT, Meta, RunFolder
from gpumon.runlog.segments import SEGMENT_BYTES
from gpumon.runlog.source import Origin, Source
from gpumon.runlog.writing import write_run


def open_file(path: Path, limit_bytes: int | None, open_folder: Callable[[str], Source]) -> Source:
    scratch, place = Path(tempfile.mkdtemp(prefix="gpumon-open-")), str(path.absolute())
    remove = functools.partial(shutil.rmtree, scratch, ignore_errors=True)
    atexit.register(remove)  # the window may be closed in the middle of a long read
    try:
        if is_archive(path):
            if limit_bytes:
                raise InputError("--max-total is for another tool's log. A run has its own limit.")
            unpack(path, scratch)
            source = open_folder(str(scratch))
            source.origin = msgspec.structs.replace(
                source.origin, place=place, is_listed=False, is_archive=True
            )
        else:
            imported = read_log(path, limit_bytes)
            meta = Meta(FORMAT, scratch.name, time.time(), "", imported.request)
            write_run(
                RunFolder.create(scratch, meta), imported.events, last_bytes=SEGMENT_BYTES
            )  # it is read only once
            source = open_folder(str(scratch))
            source.origin = Origin(None, place, path.name)
            source.damage.lost += imported.losses
            source.damage.notes += [t for t in imported.warnings if t not in imported.losses]
    except BaseException:
        remove()
        raise
    source.is_copy = True
    weakref.finalize(source, remove)
    return source
