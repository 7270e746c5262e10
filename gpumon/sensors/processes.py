"""Linux processes, read from /proc. Any of them may vanish between two reads."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from gpumon import redact
from gpumon.sensors import gvisor
from gpumon.sensors.files import field, read_bytes

_EXITING, _FORKED_WITHOUT_EXEC = 0x4, 0x40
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
    is_exiting: bool = False
    """It has given its memory up, though a driver may keep it from ending for a long time."""

    @property
    def zombie(self) -> bool:
        return self.state in "ZX"

    @property
    def is_ending(self) -> bool:
        return self.zombie or self.is_exiting


def parse_stat(stat: bytes, before: Process | None = None) -> Process | None:
    """``before`` is the last reading of the same process."""
    head, _, tail = stat.rpartition(b")")  # the name may hold spaces and brackets
    pid, _, name = head.partition(b" (")
    fields = tail.split()
    if len(fields) < 20:
        return None
    process = Process(
        pid=int(pid),
        start_ticks=int(fields[19]),
        parent_pid=int(fields[1]),
        session=int(fields[3]),
        name=name.decode(errors="replace"),
        state=fields[0].decode(errors="replace"),
        forked=bool(int(fields[6]) & _FORKED_WITHOUT_EXEC),
        code_address=int(fields[23]) if len(fields) > 23 else 0,
        is_thread=False,
        is_exiting=bool(int(fields[6]) & _EXITING),
    )
    return _with_program(process, before) if gvisor.IS_HERE else process


def _with_program(process: Process, before: Process | None) -> Process:
    """gVisor leaves the flags and the address of the code at 0."""
    program = gvisor.read_program(process.pid)
    if before and program in (0, before.code_address):
        return replace(process, forked=before.forked, code_address=before.code_address)
    forked = bool(program) and program == gvisor.read_program(process.parent_pid)
    return replace(process, forked=forked, code_address=program)


def read_process(pid: int) -> Process | None:
    process = parse_stat(read_bytes(f"/proc/{pid}/stat"))
    if process is None or (owner := _process_of(pid)) is None:
        return None
    return process if owner == pid else replace(process, is_thread=True)


def _process_of(pid: int) -> int | None:
    """/proc answers for a thread's id as for a PID, with the memory of its whole process."""
    return field(read_bytes(f"/proc/{pid}/status"), b"Tgid:")


def read_rss_bytes(pid: int) -> int | None:
    """Resident memory, or None for a process that has ended or whose memory reads as 0."""
    fields = read_bytes(f"/proc/{pid}/statm").split()
    rss_bytes = int(fields[1]) * os.sysconf("SC_PAGE_SIZE") if fields else 0
    return (gvisor.Mappings(pid).without_files(rss_bytes) if gvisor.IS_HERE else rss_bytes) or None


def read_file_bytes(pid: int) -> int:
    """The part of its RSS that is pages of ordinary files."""
    return field(read_bytes(f"/proc/{pid}/status"), b"RssFile:") or 0


def newest_pid() -> int | None:
    """The last that was handed out. gVisor does not say."""
    last = read_bytes("/proc/loadavg").rpartition(b" ")[2].strip()
    return int(last) or None if last.isdigit() else None


def read_environment(pid: int) -> list[bytes]:
    return read_bytes(f"/proc/{pid}/environ").split(b"\0")


def read_variables(pid: int) -> dict[str, str]:
    entries = (each.decode(errors="replace").partition("=") for each in read_environment(pid))
    return {name: value for name, _, value in entries}


def read_arguments(pid: int) -> list[str]:
    line = read_bytes(f"/proc/{pid}/cmdline").decode(errors="replace").rstrip("\0")
    return line.split("\0") if line else []


def read_command(pid: int) -> str:
    return redact.shown(read_arguments(pid), {**os.environ, **read_variables(pid)})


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


def listed_pids() -> set[int]:
    try:
        return {int(entry.name) for entry in os.scandir("/proc") if entry.name.isdigit()}
    except OSError:  # descriptors have run out
        return set()


def all_processes() -> list[Process]:
    found = map(read_process, sorted(listed_pids()))
    return [process for process in found if process and not process.is_thread]


def thread_folders(pid: int) -> list[str]:
    try:
        return [entry.path for entry in os.scandir(f"/proc/{pid}/task")]
    except OSError:
        return []


_KERNEL_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()


def child_pids(pid: int) -> list[int]:
    if not _KERNEL_LISTS_CHILDREN:
        return [process.pid for process in all_processes() if process.parent_pid == pid]
    threads = thread_folders(pid)
    listed = (int(child) for each in threads for child in read_bytes(f"{each}/children").split())
    return [child for child in listed if _process_of(child) == child]  # gVisor lists threads too
