"""gVisor, the sandbox of Modal and GKE. Its /proc has Linux's files, but not all of their meaning.

Its RSS takes in the whole of a mapped file at the first touch: gigabytes for PyTorch's libraries,
which are the page cache of the machine outside, and mostly never read. So here a process's memory
is only what is anonymous or shared memory.
"""

import re
import time
import zlib
from pathlib import Path

from gpumon.sensors.files import field, read_bytes

_MAPPING = re.compile(
    rb"^\w+-\w+ ...(.) \w+ (\S+ \d+) *(.*)\nSize:.*\nRss: *(\d+) kB\n(?:.*\n)*?Anonymous: *(\d+)",
    re.MULTILINE,
)
_SHARED_MEMORY = (b"/dev/shm/", b"/memfd:")
_SHARED_ANONYMOUS = (b"/dev/zero", b"/SYSV")  # anonymous to its meminfo, but not to its smaps
_SURPRISE_BYTES = 16 << 20
_BUDGET = 0.002
"""The share of one core, for each process whose RSS moves."""


def is_at(root: Path) -> bool:
    """It gives itself a fixed date as a kernel, whatever its release."""
    version = read_bytes(root / "proc/version")
    return b"Sun Jan 10 15:06:54 PST 2016" in version or b"gvisor" in version.lower()


IS_HERE = is_at(Path("/"))


def read_anonymous_bytes() -> int:
    """The whole sandbox's. Its ``AnonPages`` takes in shared memory and files in RAM too."""
    meminfo = read_bytes("/proc/meminfo")
    return (field(meminfo, b"AnonPages:") or 0) - (field(meminfo, b"Shmem:") or 0)


def read_program(pid: int) -> int:
    """A number that a fork inherits and that each exec changes, or 0 if it cannot be read.

    The auxiliary vector holds addresses that are chosen at random for each program.
    """
    vector = read_bytes(f"/proc/{pid}/auxv")
    return zlib.crc32(vector) if any(vector) else 0


class Mappings:
    """How much of one process's RSS is files. That takes milliseconds to read, so it is kept."""

    def __init__(self, pid: int) -> None:
        self.shared_bytes: dict[bytes, int] = {}
        """Each piece of shared memory that it maps, by device and inode."""
        self._pid = pid
        self._file_bytes = self._read_rss_bytes = self._most_bytes = 0
        self._due_s = 0.0

    def without_files(self, rss_bytes: int) -> int:
        if not rss_bytes:
            return 0
        own_bytes = rss_bytes - self._file_bytes
        # A new high may be a library, and must not reach a cap or the guard unchecked.
        is_likely = 0 < own_bytes <= self._most_bytes + _SURPRISE_BYTES
        if is_likely and (rss_bytes == self._read_rss_bytes or time.monotonic() < self._due_s):
            return own_bytes
        return self._read() or rss_bytes

    def _read(self) -> int:
        began_s = time.monotonic()
        rss_bytes = anonymous_bytes = 0
        shared: dict[bytes, int] = {}
        smaps = read_bytes(f"/proc/{self._pid}/smaps")
        for mode, identity, name, rss_kb, anonymous_kb in _MAPPING.findall(smaps):
            rss_bytes += int(rss_kb) << 10
            is_anonymous = mode == b"s" and name.startswith(_SHARED_ANONYMOUS)
            anonymous_bytes += int(rss_kb if is_anonymous else anonymous_kb) << 10
            if mode == b"s" and name.startswith(_SHARED_MEMORY):
                shared[identity] = shared.get(identity, 0) + (int(rss_kb) << 10)
        self.shared_bytes, own_bytes = shared, anonymous_bytes + sum(shared.values())
        self._read_rss_bytes, self._file_bytes = rss_bytes, rss_bytes - own_bytes
        self._most_bytes = max(self._most_bytes, own_bytes)
        self._due_s = began_s + (time.monotonic() - began_s) / _BUDGET
        return own_bytes
