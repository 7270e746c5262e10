"""What a process has that a fork does not get: threads, children, timers, locks and its output."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import gc
import io
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from .. import cuda
from . import Obstacle, Unsettled
from .origin import descriptors

_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
_SETTLING_S = 1.0
_CUDA_NOT_INITIALIZED = 3

libc = ctypes.PyDLL(None)


def wait_until(condition: Callable[[], object], timeout_s: float = _SETTLING_S) -> bool:
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline_s:
            return False
        time.sleep(0.001)
    return True


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _has_timer() -> bool:
    return any(signal.getitimer(each)[0] for each in _TIMERS)


def _uses_cuda() -> bool:
    """Even ``torch.cuda.is_available()`` starts the driver, which a fork then cannot use."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return cuda.is_started()
    return cuda.is_started() or not driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))


def _holds_lock() -> bool:
    for number in descriptors():
        with contextlib.suppress(OSError), open(f"/proc/self/fdinfo/{number}", "rb") as file:
            if b" POSIX " in file.read():
                return True
    return False


def check_forkable(remedy: str) -> None:
    for is_so, what in (
        (_uses_cuda, "started CUDA"),
        (lambda: len(sys._current_frames()) > 1, "started a thread"),
        (_has_children, "started a process"),
        (_has_timer, "set a timer"),
        (_holds_lock, "locked a file"),
        (lambda: not os.access("/proc/self/mem", os.R_OK), "changed its user"),
    ):
        if is_so():
            raise Obstacle(f"it {what} before its first task, and so cannot be copied", remedy)


def has_native_threads() -> bool:
    """Ask just after a fork, since libraries that expect one, like OpenBLAS, end theirs for it."""

    def is_alone() -> bool:
        names = []
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as file:
                names.append(file.read())
        return sum(not name.startswith("jemalloc") for name in names) <= 1

    return not wait_until(is_alone, 0.1)


def _is_idle(thread: threading.Thread) -> bool | None:
    """Whether a thread that its library starts on demand owes nothing. None for any other."""
    frame = sys._current_frames().get(thread.ident or 0)
    doing = frame.f_code.co_name if frame else None
    if thread.name == "QueueFeederThread":
        arguments = getattr(thread, "_args", None)
        return not arguments or (not arguments[0] and doing == "wait")
    sharer = getattr(sys.modules.get("multiprocessing.resource_sharer"), "_resource_sharer", None)
    if sharer and thread is sharer._thread:  # it serves the descriptors in a task's result
        return not sharer._cache and doing == "accept"
    return True if type(thread).__module__.startswith("tqdm.") else None


def check_at_rest(is_trusted: bool) -> None:
    """Nothing that a task began may still be going on."""
    for thread in threading.enumerate():
        if thread is threading.current_thread():
            continue
        if _is_idle(thread) is not None:
            if not wait_until(lambda: _is_idle(thread)):  # noqa: B023
                raise Unsettled("what its tasks sent to another process is not yet read", "none")
        elif not is_trusted or not (thread.daemon or thread.name.startswith("ThreadPoolExecutor")):
            remedy = "opt_in" if thread.daemon else "none"
            raise Obstacle(f"its thread `{thread.name}` is still running", remedy)
    if not is_trusted and _has_children():
        raise Obstacle("a process that its tasks started is still there")
    if not is_trusted and _has_timer():
        raise Obstacle("its tasks have set a timer")


def written_files(at_start: dict[int, str]) -> dict[int, str]:
    """The files that have been opened for writing since, and are still open."""
    found = {}
    for number, path in descriptors().items() - at_start.items():
        with contextlib.suppress(OSError):
            is_written = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            is_memory = path.startswith(("/dev/shm/", "/memfd:"))
            if is_written and stat.S_ISREG(os.fstat(number).st_mode) and not is_memory:
                found[number] = path
    return found


def flush_files(numbers: Iterable[int]) -> None:
    if wanted := set(numbers):
        for each in gc.get_objects():
            if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with contextlib.suppress(OSError, ValueError):
                    each.flush() if each.fileno() in wanted else None


def standard_streams() -> dict[int, Any]:
    found = {}
    for stream in (sys.__stdout__, sys.__stderr__, sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            if type(stream) is io.TextIOWrapper and stream.writable():
                found[stream.fileno()] = stream
    return found


def take_unwritten(files: dict[int, Any]) -> dict[int, bytes]:
    """Empty their buffers, and write nothing.

    To flush would write it early, and would write what the pool's parent left there a second time.
    """
    found = {}
    for number, file in files.items():
        with open(libc.memfd_create(b"unwritten", 0), "rb") as trap:  # conda's os module has none
            real, is_inherited = os.dup(number), os.get_inheritable(number)
            try:
                os.dup2(trap.fileno(), number)
                file.flush()
            finally:
                os.dup2(real, number, is_inherited)
                os.close(real)
            trap.seek(0)
            found[number] = trap.read()
    return found


def put_unwritten(files: dict[int, Any], unwritten: dict[int, bytes]) -> None:
    for number, data in unwritten.items():
        with contextlib.suppress(OSError):  # the job meets the error at its own next write
            if data and number in files:
                getattr(files[number], "buffer", files[number]).write(data)
            elif data:
                os.write(number, data)


def c_output_bytes() -> int:
    """How much C code has printed that is still in its buffer."""
    return int(libc.__fpending(ctypes.c_void_p.in_dll(libc, "stdout")))


def flush_c_output() -> None:
    libc.fflush(ctypes.c_void_p.in_dll(libc, "stdout"))
