"""How gpumon asks a process of the job to inspect itself, at no cost until then.

A thread that waited would be in every process, where a fork or ``unshare`` minds it. So gpumon
sends SIGURG, which is ignored by default, also after an ``exec``. The job is not shown the handler.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # importing signal would slow every start
import _thread
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SCRATCH = os.path.dirname(os.environ.get("GPUMON_CONTROL", ""))
_PATIENCE_S = 10.0
_WINDOW = f"{__package__}.inspector.window"
_threads: set[int] = set()
_inspected_until_s: dict[int, float] = {}  # by PID, since a fork is not traced
_set, _get, _set_wakeup = _signal.signal, _signal.getsignal, _signal.set_wakeup_fd
_EVENT_LOOPS = ("asyncio", "trio", "twisted")  # these pass over a signal that is not theirs


def install() -> None:
    if _SCRATCH and _get(_signal.SIGURG) == _signal.SIG_DFL:
        _set(_signal.SIGURG, _answer)
        _signal.signal, _signal.getsignal, _signal.set_wakeup_fd = signal, getsignal, set_wakeup_fd


def signal(signalnum: int, handler: Any, /) -> Any:
    before = _set(signalnum, handler)
    if signalnum == _signal.SIGURG:
        if callable(handler):
            _tell_that_it_is_taken()
        elif handler == _signal.SIG_DFL:
            _set(signalnum, _answer)
    return _signal.SIG_DFL if before is _answer else before


def getsignal(signalnum: int, /) -> Any:
    return _signal.SIG_DFL if (handler := _get(signalnum)) is _answer else handler


def set_wakeup_fd(fd: int, /, **options: Any) -> Any:
    """Python writes every caught signal to it, and the job may take any for the order to stop."""
    before, caller = _set_wakeup(fd, **options), sys._getframe().f_back
    module = str(caller and caller.f_globals.get("__name__"))
    if fd != -1 and module.partition(".")[0] not in _EVENT_LOOPS:
        _tell_that_it_is_taken()
    return before


signal.__doc__, getsignal.__doc__ = _set.__doc__, _get.__doc__
set_wakeup_fd.__doc__ = _set_wakeup.__doc__


def _tell_that_it_is_taken() -> None:
    try:
        os.mkdir(f"{_SCRATCH}/doorbell-taken")
    except OSError:
        pass


def _answer(number: int, frame: Any) -> None:
    """It may interrupt anything, so it does little more than start a thread."""
    folder = f"{_SCRATCH}/inspect-{os.getpid()}"
    is_importing = frame and frame.f_code.co_filename.startswith("<frozen importlib")
    if is_importing or not os.path.exists(f"{folder}/order"):
        return  # gpumon asks again
    _inspected_until_s.setdefault(os.getpid(), time.monotonic())  # before it imports anything
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
    try:  # the thread inherits this mask, and so takes none of the job's signals
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        __import__("threading")  # which takes whoever imports it first for the main thread
        _threads.add(_thread.start_new_thread(_inspect, (folder, sys.getprofile() is not None)))
    except (ImportError, MemoryError, OSError, RuntimeError):
        pass  # gpumon notices that nothing began
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def _inspect(folder: str, is_profiled: bool) -> None:
    try:
        _inspected_until_s[os.getpid()] = float("inf")
        from .inspector import forks

        with forks.held_off:
            from .inspector.window import Window

            window = Window(folder, is_profiled)
        window.watch()
    except BaseException:
        pass  # nothing may reach the job's stderr
    _inspected_until_s[os.getpid()] = time.monotonic()


def was_inspected_since(time_s: float) -> bool:
    """A winner that was picked meanwhile must stay out of its tuner's cache on disk."""
    return _inspected_until_s.get(os.getpid(), -1.0) >= time_s


def rest() -> None:
    """A pool's worker is between two tasks, and so holds only what it keeps."""
    if _threads and (window := sys.modules.get(_WINDOW)):
        getattr(window, "rest", str)()  # it may still be being imported


def end_inspection(why: str) -> None:
    """Returns once its thread has gone."""
    deadline_s = time.monotonic() + _PATIENCE_S
    while _threads and _threads & sys._current_frames().keys() and time.monotonic() < deadline_s:
        window = sys.modules.get(_WINDOW)
        getattr(window, "interrupt", str)(why)  # it may not have been imported yet
        time.sleep(0.01)
    _threads.clear()
