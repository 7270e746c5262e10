"""A successor from the pool itself, for a ``multiprocessing.Pool``'s worker that has no keeper.

The pool would replace a worker after it has gone, when it is too late to learn that the parent
has moved on. So the parent is asked to start one more first, which leaves if the handover fails.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from .. import channel, wrapping
from . import Obstacle, user_code
from .origin import descriptors

if TYPE_CHECKING:
    from .link import Address, HandoverLink

_NO_RESULT = (-1, 0, (True, None))  # the pool ignores the result of a job that it does not know
_STARTER = "Pool._handle_workers"
_REMEDY = "cap_from_start"


class SpareRequest:
    """Goes down the pool's queue of results, and does its work when the parent unpickles it."""

    def __init__(self, address: Address) -> None:
        self._address = address

    def __reduce__(self) -> tuple[Any, ...]:
        return _answer, (self._address,)


class Ticket:
    """Given to a spare in the place of the initializer's arguments, which its pool has none of."""

    def __init__(self, link: HandoverLink, strays: set[int]) -> None:
        self.link, self._strays = link, strays

    def close_strays(self) -> None:
        """What the parent has opened since. To hold a pipe would keep its reader waiting."""
        with open(os.devnull, "r+b") as nothing:
            for number in self._strays - {nothing.fileno(), *self.link.descriptors}:
                os.dup2(nothing.fileno(), number, inheritable=False)


def _answer(address: Address) -> tuple[Any, ...]:
    # An error would end the thread that reads the pool's results. The worker may have gone.
    with wrapping.hook("pool").guarding(), contextlib.suppress(OSError, EOFError):
        from .link import HandoverLink

        with contextlib.closing(HandoverLink.accept(address)) as link:
            try:
                link.send(_start(address[0], link))
            except Obstacle as obstacle:
                link.send(obstacle)
    return _NO_RESULT


def _start(pid: int, link: HandoverLink) -> int:
    from . import reimport

    # The thread that starts a pool's workers was given all that it takes.
    calls = [vars(each)["_args"] for each in threading.enumerate() if _job_of(each) == _STARTER]
    ((call, worker),) = [(call, each) for call in calls for each in call[5][:] if each.pid == pid]
    _, _, context, make_process, _, workers, tasks, results, _, _, _, wraps_errors, *_ = call
    strays: set[int] = set()
    if context.get_start_method() == "fork":
        others = set(threading.enumerate()) - {threading.main_thread()}
        if not all(_job_of(each).startswith("Pool._handle_") for each in others):
            raise Obstacle("its parent has threads, whose locks a new fork would inherit", _REMEDY)
        strays = {number for number, _ in descriptors().items() - descriptors(pid).items()}
    elif "__file__" in vars(sys.modules["__main__"]):
        try:
            for own in filter(user_code.is_users, user_code.loaded().values()):
                reimport.check(own, channel.began_s())
        except Obstacle as obstacle:
            raise Obstacle(obstacle.why, _REMEDY) from None
    work = vars(sys.modules["multiprocessing.pool"])["worker"]
    arguments = (tasks, results, None, Ticket(link, strays), None, wraps_errors)
    spare = make_process(context, target=work, args=arguments, name=worker.name, daemon=True)
    spare._identity = worker._identity
    spare.start()
    workers.append(spare)
    return int(spare.pid)


def _job_of(thread: threading.Thread) -> str:
    return getattr(getattr(thread, "_target", None), "__qualname__", "")
