"""A process's open files: how many it has, how many it may have, and what they are."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from gpumon.sensors.files import field, read_bytes
from gpumon.units import printable

_NEWEST = 48


def listed(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/fd")  # noqa: PTH208 (a Path for each would cost most)
    except OSError:
        return []


def count(pid: int) -> int:
    """From Linux 6.2 on it is the folder's size, which costs the same for any count."""
    try:
        return os.stat(f"/proc/{pid}/fd").st_size or len(listed(pid))  # noqa: PTH116
    except OSError:
        return 0


def limit(pid: int) -> int | None:
    return field(read_bytes(f"/proc/{pid}/limits"), b"Max open files")


def targets(pid: int, numbers: Iterable[int | str]) -> Iterator[tuple[str, str]]:
    """Each link in /proc, and where it leads. No file is touched, so none can hang."""
    for number in numbers:
        with contextlib.suppress(OSError):
            yield (link := f"/proc/{pid}/fd/{number}"), os.readlink(link)  # noqa: PTH115


def pattern_of(name: str) -> str:
    """``/dev/shm/torch_*`` for ``/dev/shm/torch_12_345 (deleted)``, and ``pipes`` for a pipe."""
    name = printable(name.encode(errors="replace").decode())
    if not name.startswith("/"):
        return re.sub(r"^anon_inode:|:\[\d+\]|[\[\]]", "", name) + "s"
    folder, _, file = name.removesuffix(" (deleted)").rpartition("/")
    return f"{folder}/" + re.sub(r"(?<=^tmp)\w{8}|(?<![a-z])[a-f]*\d.*|\d.*", "*", file)


def commonest(names: Iterable[str]) -> str | None:
    """The pattern that most of them have, if there is one."""
    counts = Counter(map(pattern_of, names))
    return next((name for name, n in counts.most_common(1) if 2 * n >= counts.total()), None)


def newest_pattern(pid: int) -> str | None:
    """A new file takes the lowest free number, so those that leak end up with the highest."""
    last = count(pid)
    return commonest(name for _, name in targets(pid, range(max(0, last - _NEWEST), last)))
