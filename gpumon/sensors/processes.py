"""Linux processes, read from /proc. Any of them may vanish between two reads."""

import os
from dataclasses import dataclass
from pathlib import Path

from gpumon import redact
from gpumon.sensors.files import field, read_bytes

_FORKED_WITHOUT_EXEC = 0x40
_FIRST_PID_NAMESPACE = 0xEFFFFFFC


@dataclass(frozen=True)
class Process:
    """A PID and a start time identify a process. A PID alone does not."""

    pid: int
    start_ticks: int
    parent_pid: int
    session: int
    name: str
    state: str
    forked: bool
    """It still runs its parent's program, and so began by sharing all of its pages."""
    is_thread: bool
    code_address: int
    """It changes when the process runs another program, and not when it is only renamed."""

    @property
    def zombie(self) -> bool:
        return self.state in "ZX"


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
        state=fields[0].decode(errors="replace"),
        forked=bool(int(fields[6]) & _FORKED_WITHOUT_EXEC),
        code_address=int(fields[23]) if len(fields) > 23 else 0,
        is_thread=fields[35:36] == [b"-1"],  # a thread sends no signal at its end
    )


def read_process(pid: int) -> Process | None:
    return parse_stat(read_bytes(f"/proc/{pid}/stat"))


def read_rss_bytes(pid: int) -> int | None:
    """Resident memory, or None for a process that has ended."""
    fields = read_bytes(f"/proc/{pid}/statm").split()
    return int(fields[1]) * os.sysconf("SC_PAGE_SIZE") or None if fields else None


def read_file_bytes(pid: int) -> int:
    """The part of its RSS that is pages of ordinary files."""
    return field(read_bytes(f"/proc/{pid}/status"), b"RssFile:") or 0


def read_environment(pid: int) -> list[bytes]:
    return read_bytes(f"/proc/{pid}/environ").split(b"\0")


def read_arguments(pid: int) -> list[str]:
    line = read_bytes(f"/proc/{pid}/cmdline").decode(errors="replace").rstrip("\0")
    return line.split("\0") if line else []


def read_command(pid: int) -> str:
    return redact.shown(read_arguments(pid))


def read_executable(pid: int) -> str:
    try:
        return str(Path(f"/proc/{pid}/exe").readlink())
    except OSError:
        return ""


def exists(pid: int) -> bool:
    return os.access(f"/proc/{pid}", os.F_OK)


def in_container() -> bool:
    """Whether our PIDs differ from the ones that the kernel's drivers know."""
    try:
        return Path("/proc/self/ns/pid").stat().st_ino != _FIRST_PID_NAMESPACE
    except OSError:
        return False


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
    return [int(child) for thread in threads for child in read_bytes(f"{thread}/children").split()]
