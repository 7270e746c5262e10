"""A file as a source. It is read into a private temporary folder, and is never changed."""

import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import msgspec

from gpumon.formats.imports import read_log
from gpumon.runlog.folder import FORMAT, Meta, RunFolder
from gpumon.runlog.source import Origin, Source
from gpumon.runlog.writing import write_run


def open_file(path: Path, limit_bytes: int | None, open_folder: Callable[[str], Source]) -> Source:
    scratch, place = Path(tempfile.mkdtemp(prefix="gpumon-open-")), str(path.absolute())
    try:
        imported = read_log(path, limit_bytes)
        meta = Meta(FORMAT, scratch.name, time.time(), "", imported.request)
        write_run(RunFolder.create(scratch, meta), imported.events)
        source = open_folder(str(scratch))
        source.origin = Origin(None, place, path.name)
        source.damage.notes += imported.warnings
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    source.origin, source.is_copy = msgspec.structs.replace(source.origin, place=place), True
    weakref.finalize(source, shutil.rmtree, scratch, ignore_errors=True)
    return source
