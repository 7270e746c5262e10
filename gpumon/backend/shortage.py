"""Waiting while the machine has no room for another process, thread or open file."""

import errno
import math
import os
import re
import threading
import time
from collections.abc import Callable

from gpumon.backend.recorder import Recorder

ADVICE = "Check `ulimit -u`, `ulimit -n`, the cgroup's pids.max, and what other programs hold."
_REFUSALS = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
# As the C library, Python, shells, OpenMP and LLVM word it.
_REFUSED = re.compile(
    r"Resource temporarily unavailable|Too many open files|\[Errno 12\]|can't start new thread"
    r"|(?i:can(not|'t) fork|fork: |pthread_create|thread creation failed|thread constructor failed)"
)
_LEAST_ROOM = 8
"""Processes and threads: enough for a worker, and a compiler with its passes."""
_RETRY_S = 1.0
_RECENT_S = 60.0
_SAY_EVERY_S = 120.0


def tells_of_refusal(text: str) -> bool:
    """Whether another program's error says that it was refused a process, a thread or a file."""
    return bool(_REFUSED.search(text))


def is_refusal(error: OSError | RuntimeError) -> bool:
    """Python gives a thread's refusal no class of its own."""
    return error.errno in _REFUSALS if isinstance(error, OSError) else tells_of_refusal(str(error))


def _has_room(count: int) -> bool:
    """Found by trying, since a limit can be hidden from here, as from inside a container."""
    done, started = threading.Event(), []
    try:
        for _ in range(count):
            (thread := threading.Thread(target=done.wait, daemon=True)).start()
            started.append(thread)
    except RuntimeError:
        return False
    finally:
        done.set()
        for thread in started:
            thread.join()
    return True


class Shortage:
    """Everything that the backend starts goes through ``attempt``. Times are the run's."""

    def __init__(self, recorder: Recorder, may_probe: bool) -> None:
        """A probe takes the last of the room for an instant, which could fail a watched job."""
        self._recorder, self._may_probe = recorder, may_probe
        self.since_s: float | None = None
        """When room ran out, if none has been found since."""
        self.is_holding = False
        """Something was refused a moment ago, so nothing is to be started just yet."""
        self._needed = _LEAST_ROOM
        self._waiting: list[Callable[[], object]] = []
        self._retry_s, self._said_s = 0.0, -math.inf

    def attempt(self, start: Callable[[], object]) -> bool:
        """False if it must be tried again later. Any error but a lack of room is raised."""
        if self.is_holding:
            return False
        try:
            start()
        except (OSError, RuntimeError) as error:
            if not is_refusal(error):
                raise
            self._hold()
            return False
        return True

    def start_when_possible(self, start: Callable[[], object]) -> None:
        if not self.attempt(start):
            self._waiting.append(start)

    def is_tight(self, was_refused: bool = False) -> bool:
        """Whether a child that starts processes of its own must expect to be refused some.

        A machine that has been tight for a long time may always be, and is then taken as it is,
        unless a child ``was_refused``. That may have been a library with a thread for each core.
        """
        needed = _LEAST_ROOM + was_refused * 2 * len(os.sched_getaffinity(0))
        if (self._is_old and not was_refused) or self._finds_room(needed):
            return False
        self._needed = max(self._needed, needed)
        self._hold()
        return True

    def poll(self) -> None:
        if self.since_s is None or time.monotonic() < self._retry_s:
            return
        self.is_holding = False
        self._retry_s = time.monotonic() + (_RECENT_S if self._is_old else _RETRY_S)
        self._waiting = [start for start in self._waiting if not self.attempt(start)]
        if not self.is_holding and self._finds_room(self._needed):
            self.since_s, self._needed = None, _LEAST_ROOM

    @property
    def _is_old(self) -> bool:
        return self.since_s is not None and self._recorder.now() - self.since_s > _RECENT_S

    def _finds_room(self, count: int) -> bool:
        return not self._may_probe or _has_room(count)

    def _hold(self) -> None:
        now_s = self._recorder.now()
        self.is_holding, self._retry_s = True, time.monotonic() + _RETRY_S
        self.since_s = now_s if self.since_s is None else self.since_s
        if now_s - self._said_s > _SAY_EVERY_S:
            self._said_s = now_s
            message = "There is no room for more processes, threads or open files."
            message += f" gpumon waits with what it has to start. {ADVICE}"
            self._recorder.notice("shortage", message, "out of processes")
