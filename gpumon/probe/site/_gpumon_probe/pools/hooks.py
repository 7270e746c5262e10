"""Standing between each kind of pool and its workers, by way of the queue that they take from.

When a worker asks for a task it has sent its last result, and holds no task and no lock.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from .. import channel, control, cuda, wrapping
from ..wrapping import Function
from . import Obstacle, spare
from .worker import RetiringWorker

_BATCH_SHRINK = 10
_EXECUTOR_PARAMETERS = ("call_queue", "result_queue", "initializer")

# What a parent tells the workers that it forked, by its PID: one shared byte for each fact.
_USES_CUDA, _CANNOT_FORK = range(2)
_notices: dict[int, mmap.mmap] = {}


class _Queue:
    """One of a pool's queues, as one worker sees it."""

    def __init__(self, queue: Any, worker: RetiringWorker, limit: int | None = None) -> None:
        self._queue, self._worker, self._pid = queue, worker, os.getpid()
        self._limit = limit  # the pool's own count of tasks starts again in each successor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)


class _PoolTasks(_Queue):
    def get(self) -> Any:
        self._worker.rest()
        if self._worker.tasks == self._limit or self._worker.is_to_leave():
            return None  # how the pool itself tells a worker to leave
        task = self._queue.get()
        if task is not None:
            with self._worker.hook.guarding():
                self._worker.start_task(task[2:4], _name_subject(task))
        return task


class _ExecutorTasks(_Queue):
    def get(self, *args: Any, **kwargs: Any) -> Any:
        self._worker.rest()
        if self._worker.tasks == self._limit:
            raise SystemExit
        self._worker.is_to_leave()
        item = self._queue.get(*args, **kwargs)
        if item is not None:
            with self._worker.hook.guarding():
                self._worker.start_task((item.fn, item.args))
        return item


class _ExecutorResults(_Queue):
    """An executor is told which worker is leaving by its PID, and knows only the keeper's."""

    def put(self, item: Any) -> None:
        if isinstance(item, int):
            item = self._pid
        elif self._worker.tasks + 1 == self._limit:
            item.exit_pid = self._pid
        self._queue.put(item)


@contextlib.contextmanager
def _working(worker: RetiringWorker, initializer: Any) -> Iterator[None]:
    worker.before_initializer(initializer)
    try:
        yield
    finally:
        worker.rest()
        channel.finish()  # a forked worker runs no exit handlers


def _library_of(initializer: Any) -> str:
    return getattr(getattr(initializer, "func", initializer), "__module__", None) or ""


def hook_pool(module: Any) -> None:
    hook = wrapping.hook("pool")

    def work_in_pool(work: Function, inqueue: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(inqueue, "_writer") or len(args) < 4:  # a ThreadPool's queue has no pipe
            return work(inqueue, *args, **kwargs)
        outqueue, initializer, initargs, limit = args[:4]
        is_known = _library_of(initializer).startswith("tinygrad.")
        worker = RetiringWorker(
            "multiprocessing", hook, recycles=limit is not None, may_split=not is_known
        )
        worker.check_replaceable = functools.partial(_check_replaceable, limit is not None)
        worker.tell_parent = None if initializer or limit else outqueue.put
        if isinstance(initargs, spare.Ticket):
            worker.begin_as_spare(initargs)
        with _working(worker, initializer):
            return work(_PoolTasks(inqueue, worker, limit), *args, **kwargs)

    parameters = ("inqueue", "outqueue", "initializer", "initargs", "maxtasks")
    hook.wrap(module, "worker", work_in_pool, *parameters)
    os.register_at_fork(before=_open_notices)
    cuda.when_started.append(lambda: _post(_USES_CUDA))
    if (3, 12) <= sys.version_info < (3, 12, 3):  # these cannot fork once the main thread ends
        threading._register_atexit(_post, _CANNOT_FORK)  # type: ignore[attr-defined]


def hook_executor(module: Any) -> None:
    hook = wrapping.hook("executor")

    def work_in_executor(
        work: Function, calls: Any, results: Any, initializer: Any, *args: Any
    ) -> Any:
        if _library_of(initializer).startswith("torch._inductor."):  # see inductor_pool
            return work(calls, results, initializer, *args)
        limit = args[1] if args[1:] else None  # max_tasks_per_child, from Python 3.11
        worker = RetiringWorker("executor", hook, recycles=limit is not None)
        queues = _ExecutorTasks(calls, worker, limit), _ExecutorResults(results, worker, limit)
        with _working(worker, initializer):
            return work(*queues, initializer, *args)

    hook.wrap(module, "_process_worker", work_in_executor, *_EXECUTOR_PARAMETERS)


def hook_loky(module: Any) -> None:
    hook = wrapping.hook("loky")

    def work_in_loky(work: Function, calls: Any, results: Any, initializer: Any, *args: Any) -> Any:
        if measure := getattr(module, "_get_memory_usage", None):  # its own check for leaks
            module._get_memory_usage = lambda _, **options: measure(os.getpid(), **options)
        worker = RetiringWorker("loky", hook)
        queues = _ExecutorTasks(calls, worker), _ExecutorResults(results, worker)
        with _working(worker, initializer):
            return work(*queues, initializer, *args)

    hook.wrap(module, "_process_worker", work_in_loky, *_EXECUTOR_PARAMETERS)


def hook_joblib(module: Any) -> None:
    """joblib sizes its batches by the clock, and a worker can retire only between two of them.

    Under a cap on tasks, shorter batches would only mean more replacements.
    """
    if control.wants("capped") and not control.wants("max_tasks"):
        module.AutoBatchingMixin.MIN_IDEAL_BATCH_DURATION /= _BATCH_SHRINK


def _name_subject(task: Any) -> bytes | None:
    """If the task kills its worker, this is the only evidence of which candidate it was."""
    function, args = task[2:4]
    describe = isinstance(function, FunctionType) and vars(function).get(wrapping.SUBJECT)
    about = describe(*args) if describe else None
    return channel.encode({"type": "task", "busy": True, "compiling": about}) if about else None


def _open_notices() -> None:
    if os.getpid() not in _notices:
        with contextlib.suppress(OSError):
            _notices[os.getpid()] = mmap.mmap(-1, 2)


def _post(fact: int) -> None:
    if os.getpid() in _notices:
        _notices[os.getpid()][fact] = 1


def _check_replaceable(recycles: bool) -> None:
    parent = _notices.get(os.getppid(), bytes(2))
    if parent[_CANNOT_FORK]:
        raise Obstacle("Python 3.12.0 to 3.12.2 cannot fork once their main thread ends", "none")
    if parent[_USES_CUDA] and cuda.is_started():
        why = "its parent has since started CUDA, so a new fork could not use the GPU"
        raise Obstacle(why, "cap_from_start")
    if not recycles:
        from . import resources

        resources.check_at_rest(is_trusted=True)
