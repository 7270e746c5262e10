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
import threading
import time
from collections.abc import Callable
from typing import Any

from . import channel, control, wrapping
from .wrapping import Function

_IDLE_CHECK_S = 0.25
_EXIT_WAIT_S = 5.0

_hook = wrapping.hook("inductor_pool")
_announced_pid: int | None = None


class Answer(bytes):
    """A job's pickled result, which also tells the sidecar who did the job."""

    pid: int


class _Gate:
    def __init__(self, sidecar: Any, orders: Any) -> None:
        self._sidecar, self._orders = sidecar, orders
        self._events: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._held: collections.deque[Any] = collections.deque()  # the executor's queue, moved here
        self._running: set[int] = set()
        self._tasks: collections.Counter[int | None] = collections.Counter()
        self._began_s = time.monotonic()
        self._reason: str | None = None
        self._reader: threading.Thread | None = None
        self._leaving: threading.Thread | None = None

    def note_sent(
        self,
        write_pipe: Any,
        msg_header: Any,
        job_id: int = -1,
        data: Any = b"",
        *_: Any,
        **__: Any,
    ) -> None:
        if msg_header.name in ("JOB", "JOB_ERROR"):  # the second is from PyTorch 2.16
            self._events.put(("ended", (job_id, getattr(data, "pid", None))))

    def next_order(self, read: Callable[[], Any]) -> Any:
        if self._leaving:  # so that the old workers and the new do not hold memory together
            self._leaving.join(_EXIT_WAIT_S)
            self._leaving = None
        while True:
            if self._events.empty() and (order := _hook.guard(self._choose)()):
                return order
            if not _hook.is_on and self._held:
                return self._held.popleft()
            if self._events.empty() and self._reader is None:
                self._reader = threading.Thread(target=self._read, args=(read,), daemon=True)
                self._reader.start()
            try:
                kind, value = self._events.get(timeout=_IDLE_CHECK_S)
            except queue.Empty:
                if not getattr(self._sidecar.pool, "_pending_work_items", None):
                    self._running.clear()  # never wait for a job whose end went unseen
                continue
            if kind == "error":
                raise value
            if kind == "order":
                self._held.append(value)
            elif kind == "ended":
                self._running.discard(value[0])
                self._tasks[value[1]] += 1
            else:
                self._reader = None
                if _hook.is_on or not self._held:
                    return value
                self._held.append(value)

    def _read(self, read: Callable[[], Any]) -> None:
        """Up to an order of another kind, which is the last unless the hook does not fit."""
        try:
            while _hook.guard(self._is_usual)(order := read()):
                self._events.put(("order", order))
            self._events.put(("other", order))
        except Exception as error:
            self._events.put(("error", error))

    def _is_usual(self, order: Any) -> bool:
        header, _, _ = order
        return header.name in ("JOB", "WAKEUP", "QUIESCE")

    def _choose(self) -> Any:
        executor = self._sidecar.pool
        if executor is None:
            self._began_s, self._reason = time.monotonic(), None
            self._tasks.clear()
        reasons = {
            pid: control.reason_to_retire(pid, self._began_s, self._tasks[pid])
            for pid in list(executor._processes or () if executor else ())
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
        header, job_id, _ = self._held[0]
        if header == self._orders.JOB:
            if len(self._running) >= self._sidecar.nprocs:
                return None
            self._running.add(job_id)
        return self._held.popleft()


def _announce() -> None:
    global _announced_pid
    if _announced_pid != os.getpid():
        _announced_pid = os.getpid()
        channel.send("worker", pool="inductor")


def hook(module: Any) -> None:
    if not hasattr(module, "MsgHeader"):  # before PyTorch 2.9
        raise wrapping.Unfamiliar("its compile workers cannot be told to leave")
    sidecar = module.SubprocMain
    _hook.wrap(sidecar, "main", functools.partial(_run_behind_gate, module), "self")
    _hook.wrap(sidecar, "do_job", _do_job_and_sign)
    wrapping.find(module, "_recv_msg", "read_pipe")
    wrapping.find(module, "_send_msg", "write_pipe", "msg_header", "job_id", "data")
    wrapping.require_use(sidecar, "do_job", "_recv_msg", "_send_msg", "JOB", "WAKEUP", "QUIESCE")


def _run_behind_gate(module: Any, main: Function, sidecar: Any, *args: Any, **kwargs: Any) -> Any:
    if not all(hasattr(sidecar, name) for name in ("pool", "nprocs", "read_pipe")):
        raise wrapping.Unfamiliar("its compile workers are kept another way")
    receive, pid = module._recv_msg, os.getpid()
    gate = _Gate(sidecar, module.MsgHeader)

    def next_order(read_pipe: Any, *args: Any, **kwargs: Any) -> Any:
        read = functools.partial(receive, read_pipe, *args, **kwargs)
        return gate.next_order(read) if read_pipe is sidecar.read_pipe else read()

    def send_result(send: Function, *args: Any, **kwargs: Any) -> Any:
        try:
            return send(*args, **kwargs)
        finally:
            gate.note_sent(*args, **kwargs)

    def announce_worker() -> None:
        if os.getppid() == pid:
            _announce()

    module._recv_msg = next_order  # it stays once the hook is off, as the gate holds orders
    _hook.wrap(module, "_send_msg", send_result)
    os.register_at_fork(after_in_child=announce_worker)
    return main(sidecar, *args, **kwargs)


def _do_job_and_sign(do_job: Function, *args: Any, **kwargs: Any) -> Answer:
    _announce()
    channel.send("task", busy=True)
    try:
        result = do_job(*args, **kwargs)
    finally:
        channel.send("task", busy=False)
    if type(result) is not bytes:
        raise wrapping.Unfamiliar("its result is not bytes")
    answer = Answer(result)
    answer.pid = os.getpid()
    return answer
