"""Linux processes, read from /proc. Any of them may vanish between two reads."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Process:
    """A PID and a start time identify a process. A PID alone does not."""

    pid: int
    start_ticks: int
    parent_pid: int
    session: int
    name: str
    zombie: bool


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - Path costs more than the read
            return file.readall()
    except OSError:
        return b""


def parse_stat(stat: bytes) -> Process | None:
    head, _, tail = stat.rpartition(b")")  # the name may hold spaces and brackets
    pid, _, name = head.partition(b" (")
    fields = tail.split()
    if len(fields) < 20:
        return None
    return Process(
        pid=int(pid),
        start_ticks=int(fields[19]),
        parent_pid=int(fields[1]),
        session=int(fields[3]),
        name=name.decode(errors="replace"),
        zombie=fields[0] in (b"Z", b"X"),
    )


def read_process(pid: int) -> Process | None:
    return parse_stat(_read(f"/proc/{pid}/stat"))


def read_rss_bytes(pid: int) -> int | None:
    """Resident memory, or None for a process that has ended."""
    fields = _read(f"/proc/{pid}/statm").split()
    return int(fields[1]) * os.sysconf("SC_PAGE_SIZE") or None if fields else None


def read_environment(pid: int) -> list[bytes]:
    return _read(f"/proc/{pid}/environ").split(b"\0")


def all_processes() -> list[Process]:
    pids = (int(entry.name) for entry in os.scandir("/proc") if entry.name.isdigit())
    return [process for pid in pids if (process := read_process(pid))]


_KERNEL_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()


def child_pids(pid: int) -> list[int]:
    if not _KERNEL_LISTS_CHILDREN:
        return [process.pid for process in all_processes() if process.parent_pid == pid]
    try:
        threads = [entry.path for entry in os.scandir(f"/proc/{pid}/task")]
    except OSError:
        return []
    return [int(child) for thread in threads for child in _read(f"{thread}/children").split()]


def descendant_pids(pid: int) -> list[int]:
    found = child_pids(pid)
    for child in found:  # grows as it is walked
        found.extend(other for other in child_pids(child) if other not in found)
    return found
