"""Whether a process does any work, and what it waits for if not, as far as /proc shows."""

import contextlib
import os
import termios
import time
from dataclasses import dataclass, replace
from pathlib import Path

from gpumon.sensors.files import field, read_bytes, read_stat
from gpumon.sensors.processes import thread_folders
from gpumon.sensors.signs import BUSY_SHARE, Activity, ThreadWait, WaitKind

_TICK_S = 1 / os.sysconf("SC_CLK_TCK")
_LEAST_WORK_S = 0.02  # CPU time is counted in ticks, so less may be a rounding
_WORK_PER_WAKE_S = 0.0015  # a loop that only looks and sleeps again takes a tenth of this
_LISTENING, _ESTABLISHED = b"0A", b"01"
ABSOLUTE_SLEEP = [b"0x1", b"0x1"]  # CLOCK_MONOTONIC and TIMER_ABSTIME


@dataclass(frozen=True)
class _Counters:
    time_s: float
    cpu_s: float
    children_cpu_s: float
    children_faults: int
    read_bytes: int
    written_bytes: int


class ActivityMeter:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._last: _Counters | None = None
        self._threads: dict[str, tuple[float, int]] | None = None
        """The CPU time and the wakes of each, when the process had used ``_threads_cpu_s``."""
        self._threads_cpu_s = 0.0
        self._first_io = b""

    def read(self) -> Activity:
        stat = read_stat(f"/proc/{self._pid}")
        if len(stat) < 15:
            return Activity()
        io = read_bytes(f"/proc/{self._pid}/io")
        now = _Counters(
            time.monotonic(),
            (int(stat[11]) + int(stat[12])) * _TICK_S,
            (int(stat[13]) + int(stat[14])) * _TICK_S,
            int(stat[8]),
            field(io, b"rchar:") or 0,
            field(io, b"wchar:") or 0,
        )
        is_first = self._last is None
        before, self._last = self._last or replace(now, read_bytes=0, written_bytes=0), now
        own_s, children_s = now.cpu_s - before.cpu_s, now.children_cpu_s - before.children_cpu_s
        busy_s = BUSY_SHARE * (now.time_s - before.time_s)
        if has_computed := own_s > busy_s:
            self._threads = None  # which saves reading them
        elif not is_first:
            has_computed = self._works_lightly(now.cpu_s, own_s)
        is_aside = False
        if (now.read_bytes, now.written_bytes) != (before.read_bytes, before.written_bytes):
            first_io = read_bytes(f"/proc/{self._pid}/task/{self._pid}/io")
            is_aside, self._first_io = bool(first_io) and first_io == self._first_io, first_io
        return Activity(
            is_busy=own_s + children_s > busy_s,
            has_computed=has_computed,
            read_bytes=max(0, now.read_bytes - before.read_bytes),
            written_bytes=max(0, now.written_bytes - before.written_bytes),
            shows_io=bool(now.read_bytes or now.written_bytes),
            has_reaped=bool(children_s or now.children_faults != before.children_faults),
            is_stopped=stat[0] in b"Tt",
            is_aside=is_aside,
        )

    def _works_lightly(self, cpu_s: float, lately_s: float) -> bool:
        """Watchdogs and pollers use the CPU too, but only for a moment each time they wake."""
        before, unexplained_s = self._threads, cpu_s - self._threads_cpu_s
        if before is not None and unexplained_s < _LEAST_WORK_S:
            return False
        self._threads = {each: _read_thread(each) for each in thread_folders(self._pid)}
        self._threads_cpu_s = cpu_s
        if before is None:
            return lately_s >= _LEAST_WORK_S
        for thread, (total_s, wakes) in self._threads.items():
            total_before_s, wakes_before = before.get(thread, (0, 0))
            used_s = total_s - total_before_s
            if used_s > _WORK_PER_WAKE_S * (wakes - wakes_before + 2):
                return True
            unexplained_s -= used_s
        return unexplained_s > _LEAST_WORK_S  # by threads that have ended


def _read_thread(folder: str) -> tuple[float, int]:
    times = read_bytes(f"{folder}/schedstat").split()
    return (int(times[0]) / 1e9 if times else 0.0), _wakes(folder)


def _wakes(folder: str) -> int:
    return field(read_bytes(f"{folder}/status"), b"voluntary_ctxt_switches:") or 0


def read_wait(pid: int, root_pid: int) -> ThreadWait:
    """``root_pid`` is the job's first process, which has the streams that the job was given."""
    return ThreadWait(_wait_kind(f"/proc/{pid}", f"/proc/{root_pid}"), _wakes(f"/proc/{pid}"))


def read_deadline_address(pid: int) -> int | None:
    """Where its first thread keeps the monotonic time that it sleeps until, as time.sleep does."""
    place, call = (read_bytes(f"/proc/{pid}/{name}").split() for name in ("wchan", "syscall"))
    is_absolute = b"nanosleep" in b"".join(place) and call[1:3] == ABSOLUTE_SLEEP
    return int(call[3], 16) if is_absolute else None


def _wait_kind(folder: str, root: str) -> WaitKind:
    if (stat := read_stat(folder))[:1] == [b"Z"]:
        return "parent"
    is_in_front = stat[2:3] == stat[5:6]  # its group is the one that its terminal listens to
    place = read_bytes(f"{folder}/wchan").decode(errors="replace")  # a function of the kernel
    if place in ("", "0"):
        return "unknown"
    # Yama shows a call's arguments only to an ancestor. Most often, the descriptor is stdin.
    call = read_bytes(f"{folder}/syscall").split()
    file = _link(f"{folder}/fd/{int(call[1], 16) if call[3:] else 0}")
    if "tty" in place or "wait_woken" in place:
        is_sure = call or (is_in_front and not _ports(folder)[_ESTABLISHED])
        return "terminal" if is_sure and _is_terminal(file) else "network"
    if "pipe" in place:
        is_given = call and file in (_link(f"{root}/fd/{number}") for number in range(3))
        return "stream" if is_given else "blocked"
    if "accept" in place:
        return "clients"
    if "poll" in place or "select" in place:
        if is_in_front and _takes_keys(f"{folder}/fd/0"):
            return "terminal"
        ports = _ports(folder)  # ranks listen too, but they are connected to each other
        if ports[_LISTENING] and not ports[_LISTENING] & ports[_ESTABLISHED]:
            return "clients"
        # Up to Python 3.10, time.sleep is a select. An event loop has its timers in epoll.
        return "timer" if any(name in place for name in ("select", "epoll", "ep_")) else "blocked"
    return "timer" if "nanosleep" in place else "blocked"


def _link(path: str | Path) -> str:
    try:
        return str(Path(path).readlink())
    except OSError:
        return ""


def _is_terminal(file: str) -> bool:
    return file.startswith(("/dev/pts/", "/dev/tty", "/dev/console"))


def _takes_keys(stdin: str) -> bool:
    """A prompt with line editing polls its terminal, which it has told not to gather lines."""
    if _is_terminal(_link(stdin)):
        with contextlib.suppress(OSError, termios.error):
            terminal = os.open(stdin, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
            try:
                return not termios.tcgetattr(terminal)[3] & termios.ICANON
            finally:
                os.close(terminal)
    return False


def _ports(folder: str) -> dict[bytes, set[bytes]]:
    """Its own TCP ports, by the state of their sockets."""
    ports: dict[bytes, set[bytes]] = {_LISTENING: set(), _ESTABLISHED: set()}
    with contextlib.suppress(OSError):
        links = map(_link, Path(folder, "fd").iterdir())
        sockets = {each for each in links if each.startswith("socket:")}
        for table in ("tcp", "tcp6") if sockets else ():
            for row in map(bytes.split, read_bytes(f"{folder}/net/{table}").splitlines()[1:]):
                if row[3] in ports and f"socket:[{row[9].decode()}]" in sockets:
                    ports[row[3]].add(row[1].rpartition(b":")[2])
    return ports
