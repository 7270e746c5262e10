"""The host's memory as a job meets it: the machine's, or its cgroup's if that is tighter."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpumon.sensors import gvisor
from gpumon.sensors.files import field, read_bytes, read_number, read_text

Overrun = Literal["kill", "kill_all", "throttle"]
"""What Linux does at the limit: end one process, end the whole cgroup, or slow it to a crawl."""


@dataclass(frozen=True)
class _Files:
    mount: str
    limit: str
    usage: str
    prefix: bytes
    oom: str


_V1 = _Files(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    b"total_",
    "memory.oom_control",
)
_V2 = _Files("sys/fs/cgroup", "memory.max", "memory.current", b"", "memory.events")
_CACHES = (b"inactive_file ", b"active_file ", b"slab_reclaimable ")


@dataclass(frozen=True)
class Room:
    limit_bytes: int | None = None
    available_bytes: int | None = None
    """What can still be had without swapping. The page cache counts as available."""
    swap_used_bytes: int | None = None
    swap_total_bytes: int | None = None
    by_cgroup: bool = False
    overrun: Overrun = "kill"


class HostMemory:
    def __init__(self, root: Path = Path("/"), pid: int | str = "self") -> None:
        self._meminfo, self._vmstat = str(root / "proc/meminfo"), str(root / "proc/vmstat")
        self._is_gvisor = gvisor.is_at(root)
        lines = read_text(root / f"proc/{pid}/cgroup").splitlines()
        entries = [line.split(":", 2) for line in lines]
        version_1 = [path for _, controllers, path in entries if "memory" in controllers.split(",")]
        version_2 = [path for _, controllers, path in entries if not controllers]
        self._files = _V1 if version_1 else _V2
        group = Path(next(iter(version_1 or version_2), "/")).relative_to("/")
        folders = (root / self._files.mount / each for each in (group, *group.parents))
        # In a container, the path may name groups above the one that is mounted.
        self._groups = [str(each) for each in folders if os.access(each, os.R_OK)]
        self._is_killed_whole = any(read_number(f"{g}/memory.oom.group") for g in self._groups)

    def read(self) -> Room:
        meminfo, files = read_bytes(self._meminfo), self._files
        total, available = field(meminfo, b"MemTotal:"), field(meminfo, b"MemAvailable:")
        if total is None:
            return Room()
        if self._is_gvisor:  # its own figure takes every mapped file for memory in use
            available = max(0, total - (field(meminfo, b"AnonPages:") or 0))
        limit_bytes = hard_bytes = total
        for group in self._groups:
            hard = read_number(f"{group}/{files.limit}") or total
            limit = min(hard, read_number(f"{group}/memory.high") or total)
            if limit >= total:
                continue
            limit_bytes, hard_bytes = min(limit_bytes, limit), min(hard_bytes, hard)
            if (usage := read_number(f"{group}/{files.usage}")) is not None:
                stat = read_bytes(f"{group}/memory.stat")
                usage -= sum(field(stat, files.prefix + cache) or 0 for cache in _CACHES)
                left = max(0, limit - max(0, usage))
                available = left if available is None else min(available, left)
        swap, swap_free = field(meminfo, b"SwapTotal:"), field(meminfo, b"SwapFree:")
        swap_used = None if swap is None or swap_free is None else swap - swap_free
        overrun: Overrun = "kill_all" if self._is_killed_whole else "kill"
        if limit_bytes < hard_bytes:
            overrun = "throttle"
        return Room(limit_bytes, available, swap_used, swap, limit_bytes < total, overrun)

    def oom_kills(self) -> int | None:
        """How many processes the kernel has killed for memory: in our cgroup, or else anywhere."""
        for path in (*(f"{group}/{self._files.oom}" for group in self._groups), self._vmstat):
            if (count := field(read_bytes(path), b"oom_kill ")) is not None:
                return count
        return None


@functools.cache
def host() -> HostMemory:
    return HostMemory()
