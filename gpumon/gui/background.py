"""Work that must not block the window."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from PySide6.QtCore import QObject, QTimer

from gpumon.errors import GpumonError

_Result = TypeVar("_Result")


def in_background(
    owner: QObject,
    work: Callable[[], _Result],
    on_done: Callable[[_Result], object],
    on_error: Callable[[str], object],
) -> None:
    """Do ``work`` on a thread, then call back on this one, unless ``owner`` is gone by then.

    The app waits for the work before it exits, so that a Stop or an export is never cut off.
    """
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except GpumonError as error:
            future.set_exception(error)
        except Exception as error:
            traceback.print_exc()
            future.set_exception(GpumonError(f"Unexpected error: {error!r}"))

    def poll() -> None:
        if future.done():
            timer.stop()
            timer.deleteLater()
            if error := future.exception():
                on_error(str(error))
            else:
                on_done(future.result())

    timer = QTimer(owner, interval=10)
    timer.timeout.connect(poll)
    timer.start()
    threading.Thread(target=run).start()
