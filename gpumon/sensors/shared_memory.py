"""What a job holds in /dev/shm and in memfds. Its RSS has only the pages that it has touched.

A file is the job's if one of its processes has it open or mapped: for writing, if it has a name.
A named file stays the job's once it is closed. Linux does not say who made a file, so one that was
closed before it was seen is the job's only if its name has the job's PID, or if the job and nobody
else wrote about that much. Once most files of a pattern are the job's, only its writes count.
"""

import contextlib
import itertools
import math
import os
import re
import stat
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gpumon.protocol.metrics import MEMFD, SHM
from gpumon.sensors import descriptors, files
from gpumon.sensors.processes import listed_pids
from gpumon.sensors.tree import PAGE_BYTES

_MOUNT = "/dev/shm/"
_PREFIXES = (_MOUNT, "/memfd:")
_MAPPED = re.compile(r"\n(\w+)-(\w+) .(.).s \S+ \S+ (\d+) +((?:/dev/shm/|/memfd:).*)")
_MAKER = re.compile(r"[-_./]([0-9]+)[-_./][a-z_-]*[0-9]")
"""A number that another follows, as a PID is followed by a count in ``torch_4711_2``."""
_MAX_NAMED, _NEWEST = 100_000, 48
_LEAST_WRITTEN, _MOST_WRITTEN, _AS_CLOSE = 0.8, 3.0, 0.1


@dataclass(slots=True)
class _Segment:
    name: str
    size_bytes: int
    pid: int | None = None
    is_measured: bool = True
    """Of a mapping, only the length is known."""


@dataclass(frozen=True)
class SharedUse:
    named_bytes: int = 0
    host_bytes: int = 0
    mount_bytes: int = 0
    free_bytes: int = 0
    by_pid: dict[str, Counter[int]] = field(default_factory=dict)
    """Bytes, by metric. A file counts once, for the oldest process that has it."""
    patterns: dict[str, str | None] = field(default_factory=dict)
    """What most of the newest files are called, by metric."""
    unnamed: Counter[int] = field(default_factory=Counter)
    """The bytes that are sure to go when a process ends."""


def mount_of(pid: int) -> Path:
    """A container has its own."""
    return Path(f"/proc/{pid}/root{_MOUNT}")


def read_levels(mount: Path) -> tuple[int, int, int]:
    """All the shared memory on the host, and what the mount has used and free. This is cheap."""
    host_bytes = files.field(files.read_bytes("/proc/meminfo"), b"Shmem:") or 0
    try:
        disk = os.statvfs(mount)
    except OSError:
        return host_bytes, 0, 0
    return host_bytes, (disk.f_blocks - disk.f_bfree) * disk.f_frsize, disk.f_bavail * disk.f_frsize


class SharedScanner:
    def __init__(self) -> None:
        self._named: dict[int, _Segment] = {}
        self._first_bytes: dict[int, int] | None = None
        """By inode too. Of a file that was there at first, only what it has gained counts."""
        self._written: dict[int, tuple[int, int]] = {}

    def scan(self, pids: list[int], mount: Path) -> SharedUse:
        """``pids`` are the job's, oldest first."""
        host_bytes, used_bytes, free_bytes = read_levels(mount)
        before, named = self._named, dict(itertools.islice(_walk(mount), _MAX_NAMED))
        if self._first_bytes is None:
            self._first_bytes = {inode: file.size_bytes for inode, file in named.items()}
            self._written = {pid: _read_written(pid) for pid in listed_pids()}
        for inode, file in named.items():
            file.size_bytes = max(0, file.size_bytes - self._first_bytes.get(inode, 0))
            file.pid = before[inode].pid if inode in before else None
        held = {(SHM, inode): file for inode, file in named.items()}
        for pid in reversed(pids):
            for inode, file, is_writable in _held_by(pid):
                key = (SHM if file.name.startswith(_MOUNT) else MEMFD, inode)
                if file.name.endswith(" (deleted)") and (key[0] == MEMFD or inode not in named):
                    held.setdefault(key, file).pid = pid
                elif inode in named and is_writable:
                    named[inode].pid = pid
        self._find_writers({i: f for i, f in named.items() if f.pid is None}, pids, mount)
        self._named, named_bytes = named, sum(f.size_bytes for f in named.values() if f.pid)
        found = SharedUse(named_bytes, host_bytes, used_bytes + free_bytes, free_bytes)
        for metric, most_bytes in ((SHM, used_bytes), (MEMFD, host_bytes)):
            own = {i: file for (kind, i), file in held.items() if kind == metric and file.pid}
            # A mapping may be longer than what it has in memory.
            claimed_bytes = sum(file.size_bytes for file in own.values())
            share = most_bytes / claimed_bytes if claimed_bytes > most_bytes > 0 else 1
            found.by_pid[metric] = sizes = Counter[int]()
            for inode, file in own.items():
                sizes[file.pid or 0] += int(share * file.size_bytes)
                if file.is_measured and (metric == MEMFD or inode not in named):
                    found.unnamed[file.pid or 0] += file.size_bytes
            found.patterns[metric] = descriptors.commonest(
                own[i].name for i in sorted(own)[-_NEWEST:]
            )
        return found

    def _find_writers(self, unowned: dict[int, _Segment], pids: list[int], mount: Path) -> None:
        grown: defaultdict[str, list[tuple[_Segment, int]]] = defaultdict(list)
        for inode, file in unowned.items():
            was_bytes = self._named[inode].size_bytes if inode in self._named else 0
            if (maker := _MAKER.search(file.name)) and int(maker[1]) in pids:
                file.pid = int(maker[1])
            elif file.size_bytes > was_bytes:
                grown[descriptors.pattern_of(file.name)].append((file, file.size_bytes - was_bytes))
        if not grown:
            return
        before, self._written = self._written, {pid: _read_written(pid) for pid in listed_pids()}
        amounts = [
            (pid, now - was)
            for pid, counts in self._written.items()
            for now, was in zip(counts, before.get(pid, (0, 0)), strict=True)
            if now > was and _device_of(mount_of(pid)) == _device_of(mount)
        ]
        newest = [self._named[inode] for inode in sorted(self._named)[-_NEWEST:]]
        usual = descriptors.commonest(e.name if e.pid else "" for e in newest if e.size_bytes)
        # Names that are wholly random have no pattern in common, so all are tried together too.
        for pattern, alike in (*grown.items(), ("", [*itertools.chain(*grown.values())])):
            rivals = [each for each in amounts if pattern != usual or each[0] in pids]
            if writer := writer_of(sum(size for _, size in alike), rivals, pids):
                for file, _ in alike:
                    file.pid = file.pid or writer


def writer_of(size_bytes: int, amounts: list[tuple[int, int]], pids: list[int]) -> int | None:
    """The one of ``pids`` that wrote about that much, unless another process did so too."""
    misses = sorted(
        (abs(math.log(amount / size_bytes)), pid)
        for pid, amount in amounts
        if _LEAST_WRITTEN * size_bytes <= amount <= _MOST_WRITTEN * size_bytes
    )
    closest = [pid for miss, pid in misses if miss <= misses[0][0] + _AS_CLOSE]
    return closest[0] if closest and set(closest) <= set(pids) else None


def _device_of(mount: Path) -> int | None:
    with contextlib.suppress(OSError):
        return mount.stat().st_dev
    return None


def _read_written(pid: int) -> tuple[int, int]:
    """With its ended children: bytes written but not to a disk, and faulted in but not kept."""
    io, fields = files.read_bytes(f"/proc/{pid}/io"), files.read_stat(f"/proc/{pid}")
    pages = int(fields[7]) + int(fields[8]) - int(fields[21]) if len(fields) > 21 else 0
    written = (files.field(io, b"wchar:") or 0) - (files.field(io, b"write_bytes:") or 0)
    return written, pages * PAGE_BYTES


def _walk(mount: Path) -> Iterator[tuple[int, _Segment]]:
    for folder, _, names in os.walk(mount):
        for name in names:
            with contextlib.suppress(OSError):
                status = os.lstat(path := f"{folder}/{name}")
                yield status.st_ino, _Segment(path[path.index(_MOUNT) :], status.st_blocks * 512)


def _held_by(pid: int) -> Iterator[tuple[int, _Segment, bool]]:
    """Each file's inode, and whether it may be written. Open ones come first, with true sizes."""
    for link, name in descriptors.targets(pid, descriptors.listed(pid)):
        if name.startswith(_PREFIXES):
            with contextlib.suppress(OSError):
                status = os.stat(link)  # noqa: PTH116
                is_writable = not status.st_nlink or os.lstat(link).st_mode & stat.S_IWUSR
                yield status.st_ino, _Segment(name, status.st_blocks * 512), bool(is_writable)
    maps = "\n" + files.read_text(f"/proc/{pid}/maps")
    for start, end, access, inode, name in _MAPPED.findall(maps):
        yield int(inode), _Segment(name, int(end, 16) - int(start, 16), None, False), access == "w"
