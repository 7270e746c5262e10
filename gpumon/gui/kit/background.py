"""Work that must not block the window."""

import contextlib
import functools
import itertools
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import shiboken6
from PySide6.QtCore import QObject, Qt, Signal

from gpumon.errors import GpumonError

_Result = TypeVar("_Result")


@dataclass
class _Task:
    owner: QObject
    work: Callable[[], Any]
    on_done: Callable[[Any], object]
    on_error: Callable[[str], object]
    discard: Callable[[Any], object] | None
    result: Any = None
    problem: str | None = None

    def run(self) -> None:
        try:
            self.result = self.work()
        except GpumonError as error:
            self.problem = str(error)
        except Exception as error:
            traceback.print_exc()
            self.problem = f"Unexpected error: {error!r}"


class _Courier(QObject):
    """Holds each task, so that the last reference to a widget is never dropped on its thread."""

    finished = Signal(int)

    def __init__(self) -> None:
        super().__init__()
        self._tasks: dict[int, _Task] = {}
        self._numbers = itertools.count()
        self.finished.connect(self._deliver, Qt.ConnectionType.QueuedConnection)

    def start(self, task: _Task) -> None:
        self._tasks[number := next(self._numbers)] = task
        thread = threading.Thread(target=self._run, args=[number], daemon=task.discard is not None)
        try:
            thread.start()
        except RuntimeError:  # threads have run out, and a slow window is better than a deaf one
            self._run(number)

    def _run(self, number: int) -> None:
        self._tasks[number].run()
        with contextlib.suppress(RuntimeError):  # the application has gone
            self.finished.emit(number)

    def _deliver(self, number: int) -> None:
        task = self._tasks.pop(number)
        if not shiboken6.isValid(task.owner):
            if task.discard and task.problem is None:
                task.discard(task.result)
        elif task.problem is None:
            task.on_done(task.result)
        else:
            task.on_error(task.problem)


_courier = functools.cache(_Courier)


def in_background(
    owner: QObject,
    work: Callable[[], _Result],
    on_done: Callable[[_Result], object],
    on_error: Callable[[str], object],
    discard: Callable[[_Result], object] | None = None,
) -> None:
    """Do ``work`` on a thread, then call back on this one, unless ``owner`` is gone by then.

    The app waits for the work before it exits, so that a Stop or an export is never cut off.
    Work that only reads gives ``discard``, which gets a result that nobody wants any more, and
    is not waited for.
    """
    _courier().start(_Task(owner, work, on_done, on_error, discard))
