"""The process that a pool knows as its worker, asleep while its forks run the tasks.

Each fork begins as the worker was just before its first task, whatever the pool's parent has done
since. The keeper passes signals on, and ends as its worker ends, so the pool notices nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import mmap
import multiprocessing
import os
import resource
import signal
import struct
import sys
import threading
from typing import NoReturn

from .. import channel
from . import Obstacle, resources
from .link import Address, HandoverLink
from .origin import finalizers

_PR_SET_PDEATHSIG = 1
_REQUEST = signal.SIGRTMAX
_ADDRESS = struct.Struct("4Q")
_IS_LEAVING = _ADDRESS.size  # the place of one more byte in the shared page
_SI_USER = 0

_getppid = os.getppid


class KeeperProcess:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self._pool_pid = getattr(multiprocessing.parent_process(), "pid", None) or _getppid()
        self._page = mmap.mmap(-1, _IS_LEAVING + 1)
        self._worker = self._successor = 0

    def split(self, remedy: str) -> HandoverLink | None:
        """Returns in the first worker, and then in each successor, with its link to the last."""
        resources.check_forkable(remedy)
        if gc.isenabled():
            gc.collect(1)  # else each successor would finalize the initializer's garbage
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        is_reaping_off = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
        if is_reaping_off:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        link = None
        try:
            if self._start_first(remedy):
                link = self._keep()
        finally:
            if is_reaping_off:
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            if link is None:  # a successor takes no signal until its worker has gone
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return link

    def ask_for_successor(self, address: Address) -> None:
        _ADDRESS.pack_into(self._page, 0, *address)
        os.kill(self.pid, _REQUEST)

    def note_leaving(self) -> None:
        self._page[_IS_LEAVING] = 1

    def _start_first(self, remedy: str) -> bool:
        """Whether this is the keeper."""
        reader, writer = os.pipe()
        with open(reader, "rb", 0) as verdicts, open(writer, "wb", 0) as verdict:
            self._worker = self._fork()
            if self._worker < 0:
                raise Obstacle("no more processes could be started when it began", "none")
            if not self._worker:
                verdict.close()
                if not verdicts.read(1):
                    os._exit(0)
                return False
            if not resources.has_native_threads():
                channel.send("keeper")
                verdict.write(b"1")
                return True
        os.waitpid(self._worker, 0)
        raise Obstacle("it started a thread before its first task, and so cannot be copied", remedy)

    def _fork(self) -> int:
        """Not ``os.fork``, whose handlers would reseed and reset what must carry on as it is."""
        pid: int = resources.libc.fork()
        if not pid:
            resources.libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
            if _getppid() != self.pid:
                os._exit(1)
            self._take_place()
        return pid

    def _take_place(self) -> None:
        channel.begin_in_child()
        threading.main_thread()._set_native_id()  # type: ignore[attr-defined]
        pid = os.getpid()
        for finalizer in finalizers.values():
            finalizer._pid = pid if finalizer._pid == self.pid else finalizer._pid

        @functools.wraps(_getppid)
        def getppid() -> int:
            if os.getpid() != pid:
                return _getppid()
            with open(f"/proc/{self.pid}/stat", "rb") as file:
                return int(file.read().rpartition(b")")[2].split()[1])

        os.getppid = sys.modules["posix"].getppid = getppid  # type: ignore[attr-defined]

    def _keep(self) -> HandoverLink:
        """Returns only in a successor."""
        collects = gc.isenabled()
        gc.disable()  # a finalizer that ran here would run in the worker too
        while True:
            got = signal.sigwaitinfo(signal.valid_signals())
            with contextlib.suppress(OSError):  # it must never go on to run tasks itself
                self._reap()
                if got.si_signo == _REQUEST and got.si_pid == self._worker:
                    if link := self._start_successor():
                        break
                elif got.si_signo != signal.SIGCHLD:
                    self._pass_on(got)
        if collects:
            gc.enable()
        return link

    def _reap(self) -> None:
        has_ended = self._has_ended(
            self._worker
        )  # first, since it says that it leaves and then does
        if has_ended or self._page[_IS_LEAVING]:
            status = os.waitpid(self._worker, 0)[1]
            if status or not self._page[_IS_LEAVING]:
                _end_as(status)
            self._worker, self._successor, self._page[_IS_LEAVING] = self._successor, 0, 0
            self._reap()
        elif self._successor and self._has_ended(self._successor) and not self._page[_IS_LEAVING]:
            self._dismiss_successor()

    @staticmethod
    def _has_ended(pid: int) -> bool:
        return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def _dismiss_successor(self) -> None:
        os.kill(self._successor, signal.SIGKILL)
        os.waitpid(self._successor, 0)
        self._successor = 0

    def _start_successor(self) -> HandoverLink | None:
        if self._successor:
            self._dismiss_successor()
        link = HandoverLink.accept(_ADDRESS.unpack_from(self._page))
        pid = self._fork()
        if not pid:
            return link
        self._successor = max(pid, 0)
        with contextlib.closing(link):
            link.send(self._successor)
        return None

    def _pass_on(self, got: signal.struct_siginfo) -> None:
        """A signal to the whole group has reached the worker too, and must not come twice."""
        number, is_sent = got.si_signo, got.si_code <= _SI_USER  # and not the terminal's
        if got.si_pid == self._worker:  # meant for its parent
            os.kill(_getppid(), number)
        elif got.si_pid == self._pool_pid or (is_sent and not self._catches(number)):
            os.kill(self._worker, number)
            if self._page[_IS_LEAVING]:
                os.kill(self._successor, number)

    def _catches(self, number: int) -> bool:
        with open(f"/proc/{self._worker}/status") as file:
            caught = next((line.split()[1] for line in file if line.startswith("SigCgt:")), "0")
        return bool(int(caught, 16) >> number - 1 & 1)


def _end_as(status: int) -> NoReturn:
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the worker's core is the one to keep
        resources.libc.signal(-code, None)  # SIG_DFL, also where faulthandler has a handler
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    os._exit(code)
