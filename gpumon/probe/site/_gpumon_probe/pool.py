"""Retiring the workers of a ``multiprocessing.Pool`` between tasks.

A worker leaves just where ``maxtasksperchild`` would have it leave: it has sent its result, and
holds no task and no lock. The pool replaces it for as long as any result is owed, even after
``close()``. A worker stays if the job may not have been written to survive its replacement.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import sys
import threading
from types import FunctionType
from typing import Any

from . import channel, control, cuda, wrapping

_BUSY, _IDLE = b'{"type":"task","busy":true}\n', b'{"type":"task","busy":false}\n'

# What a parent tells the workers that it forked, by its PID: one shared byte for each fact.
_USES_CUDA, _CANNOT_FORK = range(2)
_notices: dict[int, mmap.mmap] = {}


def hook(module: Any) -> None:
    work = wrapping.find(
        module, "worker", "inqueue", "outqueue", "initializer", "initargs", "maxtasks"
    )

    @functools.wraps(work)  # spawn and forkserver pickle it by name
    def worker(inqueue: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(inqueue, "_writer") or len(args) < 4:  # a ThreadPool's queue has no pipe
            return work(inqueue, *args, **kwargs)
        tasks = _Tasks(inqueue, *args[1:4])
        channel.send("worker", pool="multiprocessing")
        try:
            return work(tasks, *args, **kwargs)
        finally:
            tasks.rest()
            channel.finish()  # a forked worker runs no exit handlers

    module.worker = worker
    os.register_at_fork(before=_open_notices)
    cuda.when_started.append(lambda: _post(_USES_CUDA))
    if (3, 12) <= sys.version_info < (3, 12, 3):  # these cannot fork once the main thread ends
        threading._register_atexit(_post, _CANNOT_FORK)  # type: ignore[attr-defined]


def _open_notices() -> None:
    if os.getpid() not in _notices:
        with contextlib.suppress(OSError):
            _notices[os.getpid()] = mmap.mmap(-1, 2)


def _post(fact: int) -> None:
    if os.getpid() in _notices:
        _notices[os.getpid()][fact] = 1


def _is_shared_state(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_is_shared_state, value[:100]))
    kind = type(value)
    is_used_up = any(word in kind.__name__ for word in ("Queue", "Proxy", "Barrier", "Connection"))
    is_counter = kind.__name__ in ("Synchronized", "Semaphore", "BoundedSemaphore")
    return kind.__module__.startswith("multiprocessing") and (is_used_up or is_counter)


def _uses_shared_state(initializer: Any, initargs: Any) -> bool:
    given = list(initargs)
    if isinstance(initializer, functools.partial):
        given += [*initializer.args, *initializer.keywords.values()]
        initializer = initializer.func
    if hasattr(initializer, "__code__"):
        given += map(initializer.__globals__.get, initializer.__code__.co_names)
        given += [cell.cell_contents for cell in initializer.__closure__ or ()]
    return any(map(_is_shared_state, given))


def _would_delay_exit(thread: threading.Thread) -> bool:
    if thread is threading.current_thread() or thread.name.startswith("ThreadPoolExecutor"):
        return False
    return not thread.daemon or thread.name == "QueueFeederThread"


@wrapping.or_none
def _name_subject(task: Any) -> bytes | None:
    """If the task kills its worker, this is the only evidence of which candidate it was."""
    function, args = task[2:4]
    describe = isinstance(function, FunctionType) and vars(function).get(wrapping.SUBJECT)
    about = describe(*args) if describe else None
    return channel.encode({"type": "task", "busy": True, "compiling": about}) if about else None


class _Tasks:
    """The pool's queue, as one worker sees it."""

    def __init__(self, queue: Any, initializer: Any, initargs: Any, maxtasks: int | None) -> None:
        self._queue, self._initializer, self._initargs = queue, initializer, initargs
        self._expects_replacement = maxtasks is not None
        self._done, self._is_busy = 0, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def get(self) -> Any:
        self.rest()
        if self._done and self._retires():
            return None  # how the pool itself tells a worker to leave
        task = self._queue.get()
        if task is not None:
            self._is_busy = True
            channel.send_lines(_name_subject(task) or _BUSY)
        return task

    def rest(self) -> None:
        if self._is_busy:
            self._done, self._is_busy = self._done + 1, False
            channel.send_lines(_IDLE)
            cuda.notice()

    @wrapping.or_none
    def _retires(self) -> bool:
        reason = control.reason_to_retire(os.getpid(), channel.began_s(), self._done)
        if reason is None:
            return False
        if obstacle := self._obstacle():
            channel.warn("worker_kept", f"A pool's worker was not restarted, because {obstacle}.")
            return False
        control.report_retired(os.getpid(), reason)
        return True

    def _obstacle(self) -> str | None:
        parent = _notices.get(os.getppid(), bytes(2))
        if parent[_CANNOT_FORK]:
            return "this Python cannot fork once its main thread has ended. Use 3.12.3 or newer"
        if parent[_USES_CUDA] and cuda.is_started():
            return (
                "its parent has since started CUDA, so a new fork could not use the GPU. Make the "
                'pool with multiprocessing.get_context("spawn")'
            )
        if self._expects_replacement:
            return None
        remedy = "If its workers can be replaced, give the Pool any maxtasksperchild"
        # Workers often take their GPU's number from a queue, which a replacement finds empty.
        if self._initializer and _uses_shared_state(self._initializer, self._initargs):
            return f"the pool's initializer uses a shared queue or counter. {remedy}"
        if any(map(_would_delay_exit, threading.enumerate())):
            return f"it has a thread or a queue that could keep it from exiting. {remedy}"
        return None
