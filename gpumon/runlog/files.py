"""Small files: read within a bound, and written so that a reader never sees half of one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

DRAFT = ".gpumon-*.part"
_MAX_BYTES = 1 << 22
_Read = TypeVar("_Read")


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o600, sync: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` once it is complete. By default it is private."""
    draft = path.with_name(DRAFT.replace("*", os.urandom(4).hex()))
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_whole(path: Path, content: bytes, sync: bool = False) -> None:
    with replacing(path, sync=sync) as file:
        file.write(content)


def free_bytes(folder: Path | str) -> float:
    """Infinite on a file system that has no size."""
    disk = os.statvfs(folder)
    blocks = disk.f_bavail if os.geteuid() else disk.f_bfree  # root has a reserve
    return blocks * disk.f_frsize if disk.f_blocks else float("inf")


def read_json(path: Path, kind: type[_Read]) -> _Read:
    """Raises OSError, or ValueError if it is damaged."""
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES).removeprefix(b"\xef\xbb\xbf")
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def read_json_or_none(path: Path, kind: type[_Read]) -> _Read | None:
    with contextlib.suppress(OSError, ValueError):
        return read_json(path, kind)
    return None
