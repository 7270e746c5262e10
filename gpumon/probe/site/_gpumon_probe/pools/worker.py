"""One of a pool's workers, between its tasks: whether it is due to retire, and by which way.

The handover's modules load only in a worker that has a cap, or has been asked to retire.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import channel, control, cuda, doorbell, values
from ..wrapping import Hook
from . import Obstacle, Unsettled, spare, user_code
from .origin import WorkerOrigin

if TYPE_CHECKING:
    from .keeper import KeeperProcess
    from .link import HandoverLink

_BUSY, _IDLE = b'{"type":"task","busy":true}\n', b'{"type":"task","busy":false}\n'
_LONGEST_PAUSE_S, _WORK_PER_ATTEMPT = 30.0, 50
_LEAST_GROWTH_BYTES = 4 << 20


class RetiringWorker:
    def __init__(
        self, pool: str, hook: Hook, *, recycles: bool = False, may_split: bool = True
    ) -> None:
        self.hook = hook
        self.tasks = 0
        """With those of the workers that it succeeded."""
        self.tell_parent: Callable[[Any], None] | None = None
        """Set if the pool can start a spare."""
        self.check_replaceable: Callable[[], None] | None = None
        """Set if the pool replaces a worker that just leaves. Raises if it no longer could."""
        self._pool, self._recycles, self._may_split = pool, recycles, may_split
        self._origin: WorkerOrigin | None = None
        self._keeper: KeeperProcess | None = None
        self._no_keeper = Obstacle("it began with no cap", "cap_from_start")
        self._is_stateless = self._has_begun = self._is_busy = False
        self._initializer: Any = None
        self._generators: list[Any] = []
        self._inherited_tasks = self._fresh_bytes = 0
        self._retry_s = self._pause_s = 0.0
        self._tried = ""
        self._told: set[tuple[str, str]] = set()

    def before_initializer(self, initializer: Any) -> None:
        """If that may run again, the keeper comes first, before any threads or CUDA."""
        self._is_stateless = control.wants("capped") and control.wants("stateless_workers")
        if self._is_stateless:
            self._split(remedy="none")
        self._initializer = initializer

    def begin_as_spare(self, ticket: spare.Ticket) -> None:
        ticket.close_strays()
        self._succeed(ticket.link)

    def is_to_leave(self) -> bool:
        """Call it before taking each task. If a successor takes over, it does not return."""
        self.rest()
        return bool(self.hook.guard(self._is_to_leave)())

    def _is_to_leave(self) -> bool:
        if not self._has_begun:
            self._begin()
        own_tasks = self.tasks - self._inherited_tasks
        reason = own_tasks and control.reason_to_retire(os.getpid(), channel.began_s(), own_tasks)
        if not reason or (reason == self._tried and time.monotonic() < self._retry_s):
            return False
        if reason == "max_rss" and not self._is_worth_replacing():
            if control.is_over_cap(self._fresh_bytes):
                self._tell(reason, Obstacle("a new worker would be over the cap too", "none"))
            return False
        return self._attempt(reason)

    def start_task(self, task: Any, line: bytes | None = None) -> None:
        self._is_busy = True
        channel.send_lines(line or _BUSY)
        if self._keeper or self.tell_parent:
            user_code.note_task(task)

    def rest(self) -> None:
        if self._is_busy:
            self.tasks, self._is_busy = self.tasks + 1, False
            channel.send_lines(_IDLE)
            cuda.notice()
            doorbell.rest()

    def _begin(self) -> None:
        self._has_begun = True
        if not self._is_stateless and control.wants("capped"):
            self._split(remedy="opt_in")
        if self._generators:
            from . import settings

            settings.adopt_generators(self._generators)
        self._origin = self._origin or WorkerOrigin()
        self._fresh_bytes = max(self._fresh_bytes, control.rss_bytes(os.getpid()))
        channel.send("worker", pool=self._pool, rss_bytes=self._fresh_bytes)

    def _split(self, remedy: str) -> None:
        if not self._may_split:
            return
        try:
            from . import handover, resources  # noqa: F401 (once, rather than in each successor)
            from .keeper import KeeperProcess

            if user_code.asks_for_pid(self._initializer):
                raise Obstacle("its initializer notes its PID, which a successor would not have")
            if self._pool == "loky":
                user_code.note_script()
            keeper, origin = (
                KeeperProcess(),
                WorkerOrigin(has_c_output=bool(resources.c_output_bytes())),
            )
            self._fresh_bytes = control.rss_bytes(os.getpid())
            link = keeper.split(remedy)
        except Obstacle as obstacle:
            self._no_keeper = Obstacle(obstacle.why, obstacle.remedy)
        except Exception as error:
            self._no_keeper = Obstacle(f"it could not be copied ({values.describe(error)})", "none")
        else:
            self._keeper, self._origin = keeper, origin
            if link:
                self._succeed(link)

    def _succeed(self, link: HandoverLink) -> None:
        from . import handover

        self.tasks, self._generators = handover.succeed(link)
        self._inherited_tasks = self.tasks

    def _is_worth_replacing(self) -> bool:
        """Else a cap below a new worker's size would have one replaced after every task."""
        if not self._may_split:
            return True  # tinygrad's own pool replaces its workers nearly as often
        if not self._inherited_tasks and (self._keeper or self.tell_parent):
            return True  # its successor will know that it is one
        growth_bytes = control.rss_bytes(os.getpid()) - self._fresh_bytes
        return growth_bytes > max(_LEAST_GROWTH_BYTES, self._fresh_bytes // 20)

    def _attempt(self, reason: str) -> bool:
        doorbell.end_inspection("the worker was due to retire")  # or its threads would keep it
        began_s = time.monotonic()
        try:
            self._retire(reason)
        except Obstacle as obstacle:
            if self._tried or not isinstance(obstacle, Unsettled):
                self._tell(reason, obstacle)
        except TimeoutError:
            pass  # the pool is closing
        except Exception as error:
            self._tell(reason, Obstacle(f"its handover failed ({values.describe(error)})"))
        else:
            control.report_retired(os.getpid(), reason)
            return True
        # Some obstacles pass, so it tries again, but ever more rarely.
        cost_s = time.monotonic() - began_s
        longest_s = max(_LONGEST_PAUSE_S, _WORK_PER_ATTEMPT * cost_s)
        self._pause_s = min(4 * self._pause_s + cost_s, longest_s)
        self._tried, self._retry_s = reason, time.monotonic() + self._pause_s
        return False

    def _retire(self, reason: str) -> None:
        """Returns if the pool is to replace it."""
        is_trusted = self._recycles or control.wants("stateless_workers")
        if not self._keeper and is_trusted and self.check_replaceable:
            self.check_replaceable()
            return
        if not self._keeper and not self.tell_parent:
            is_hopeless = self._no_keeper.remedy == "none" and not self.check_replaceable
            remedy = "none" if is_hopeless else self._no_keeper.remedy
            raise Obstacle(self._no_keeper.why, remedy)
        from .handover import Handover

        assert self._origin
        handover = Handover(self._origin, self._keeper, self.tell_parent, reason, self.tasks)
        if not self._is_stateless:
            with contextlib.suppress(Exception if is_trusted else ()):  # type: ignore[arg-type]
                handover.make(is_checked=True)
        handover.make(is_checked=False)

    def _tell(self, reason: str, obstacle: Obstacle) -> None:
        if (reason, obstacle.why) not in self._told:
            self._told.add((reason, obstacle.why))
            why = values.text(obstacle.why)
            channel.send("kept", pid=os.getpid(), reason=reason, why=why, remedy=obstacle.remedy)
