"""Restarting Inductor's compile workers between tasks.

They are the executor of a sidecar process, which reads its orders from a pipe. One worker cannot
leave an executor alone, but the order QUIESCE ends them all, and the next job starts new ones. So
the probe stands between the pipe and the sidecar. It hands over a job only when a worker is free,
and when a worker is due it lets the running jobs finish and slips in a QUIESCE.
"""

from __future__ import annotations

import collections
import functools
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from . import channel, control, wrapping

_IDLE_CHECK_S = 0.25
_EXIT_WAIT_S = 5.0
_NO_POOL = "its compile workers are kept another way"

_announced_pid: int | None = None


class Answer(bytes):
    """A job's pickled result, which also tells the sidecar who did the job."""

    pid: int


class _Gate:
    def __init__(self, sidecar: Any, orders: Any, receive: Callable[..., Any]) -> None:
        self._sidecar, self._orders = sidecar, orders
        self._events: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._held: collections.deque[Any] = collections.deque()  # the executor's queue, moved here
        self._running = 0
        self._tasks: collections.Counter[int] = collections.Counter()
        self._began_s = time.monotonic()
        self._reason: str | None = None
        self._leaving: threading.Thread | None = None
        threading.Thread(target=self._read, args=(receive,), daemon=True).start()

    def job_ended(self, pid: int | None) -> None:
        self._events.put(("ended", pid))

    def next_order(self) -> Any:
        if self._leaving:  # so that the old workers and the new do not hold memory together
            self._leaving.join(_EXIT_WAIT_S)
            self._leaving = None
        while True:
            if self._sidecar.pool is None:
                self._began_s, self._reason = time.monotonic(), None
                self._tasks.clear()
            order = self._choose() if self._events.empty() else None
            if order:
                return order
            try:
                kind, value = self._events.get(timeout=_IDLE_CHECK_S)
            except queue.Empty:
                continue
            if kind == "error":
                raise value
            if kind == "last":
                return value
            if kind == "order":
                self._held.append(value)
            else:
                self._running -= 1
                self._tasks[value] += 1

    def _read(self, receive: Callable[..., Any]) -> None:
        usual = (self._orders.JOB, self._orders.WAKEUP, self._orders.QUIESCE)
        try:
            while (order := receive(self._sidecar.read_pipe))[0] in usual:
                self._events.put(("order", order))
            self._events.put(("last", order))
        except Exception as error:
            self._events.put(("error", error))

    def _choose(self) -> Any:
        executor = self._sidecar.pool
        reasons = {
            pid: control.reason_to_retire(pid, self._began_s, self._tasks[pid])
            for pid in list(getattr(executor, "_processes", None) or ())
        }
        self._reason = self._reason or next(filter(None, reasons.values()), None)
        if self._reason:
            if self._running:
                return None
            for pid, reason in reasons.items():
                control.report_retired(pid, reason or self._reason)
            self._leaving = getattr(executor, "_executor_manager_thread", None)
            return self._orders.QUIESCE, -1, b""
        if not self._held:
            return None
        if self._held[0][0] == self._orders.JOB:
            if self._running >= self._sidecar.nprocs:
                return None
            self._running += 1
        return self._held.popleft()


def _announce() -> None:
    global _announced_pid
    if _announced_pid != os.getpid():
        _announced_pid = os.getpid()
        channel.send("worker", pool="inductor")


def hook(module: Any) -> None:
    version = getattr(sys.modules.get("torch"), "__version__", "")
    with wrapping.announcing("inductor_pool", str(version)):
        _hook(module)


def _hook(module: Any) -> None:
    if not hasattr(module, "MsgHeader"):  # before PyTorch 2.9
        raise wrapping.Unfamiliar("its compile workers cannot be told to leave")
    sidecar_class, orders = module.SubprocMain, module.MsgHeader
    main = wrapping.find(sidecar_class, "main", "self")
    do_job = wrapping.find(sidecar_class, "do_job")  # its arguments are only passed on
    receive = wrapping.find(module, "_recv_msg", "read_pipe")
    send = wrapping.find(module, "_send_msg", "write_pipe", "msg_header", "job_id", "data")
    if not {"_recv_msg", "JOB", "WAKEUP", "QUIESCE"} <= set(main.__code__.co_names):
        raise wrapping.Unfamiliar("its compile workers take other orders")

    @functools.wraps(main)
    def main_behind_gate(self: Any) -> Any:
        if not all(hasattr(self, name) for name in ("pool", "nprocs", "read_pipe")):
            version = str(sys.modules["torch"].__version__)
            channel.send("hooked", tuner="inductor_pool", version=version, problem=_NO_POOL)
            return main(self)
        gate, pid = _Gate(self, orders, receive), os.getpid()

        def next_order(read_pipe: Any) -> Any:
            return gate.next_order() if read_pipe is self.read_pipe else receive(read_pipe)

        def send_result(write_pipe: Any, msg_header: Any, job_id: int = -1, data: Any = b"") -> Any:
            try:
                return send(write_pipe, msg_header, job_id, data)
            finally:
                if msg_header == orders.JOB:
                    gate.job_ended(getattr(data, "pid", None))

        def announce_worker() -> None:
            if os.getppid() == pid:
                _announce()

        module._recv_msg, module._send_msg = next_order, send_result
        os.register_at_fork(after_in_child=announce_worker)
        return main(self)

    @functools.wraps(do_job)  # the executor pickles it by name
    def do_job_and_sign(*args: Any, **kwargs: Any) -> Any:
        _announce()
        channel.send("task", busy=True)
        try:
            result = do_job(*args, **kwargs)
        finally:
            channel.send("task", busy=False)
        if type(result) is bytes:
            result = Answer(result)
            result.pid = os.getpid()
        return result

    sidecar_class.main, sidecar_class.do_job = main_behind_gate, staticmethod(do_job_and_sign)
