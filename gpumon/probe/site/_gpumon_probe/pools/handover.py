"""How a worker and its successor make sure that the next task cannot tell them apart.

    worker                                  successor
    its modules and settings        ──▶     imports and adopts them
                                    ◀──     the records of its variables
    the changes to make             ──▶     makes them
                                    ◀──     ready
    its unwritten output, and ends  ──▶     takes the next task

Until that last step either may raise an obstacle. The successor then ends, and the worker stays.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import multiprocessing.util
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from .. import channel, control, values
from . import Obstacle, reimport, resources, settings, spare, user_code, uses
from .keeper import KeeperProcess
from .link import Address, HandoverLink
from .origin import WorkerOrigin, finalizers
from .variables import Differs, VariableSurvey

_KEEPER_HEARS_S = 30.0
_PARENT_HEARS_S = 2.0  # it stops listening once a closed pool has all its results


class _Estate(NamedTuple):
    modules: list[str]
    library_names: list[tuple[str, ...]]
    settings: dict[str, bytes | str]
    generators: list[Any]
    task_modules: set[str]
    task_uses: uses.Uses


class _Farewell(NamedTuple):
    unwritten: dict[int, bytes]
    generators: list[Any]
    blocked: set[Any]
    tasks: int


class Handover:
    """The worker's side. Its successor comes from its keeper, or else from the pool's parent."""

    def __init__(
        self,
        origin: WorkerOrigin,
        keeper: KeeperProcess | None,
        tell_parent: Callable[[Any], None] | None,
        reason: str,
        tasks: int,
    ) -> None:
        self._origin, self._keeper, self._tell_parent = origin, keeper, tell_parent
        self._reason, self._tasks = reason, tasks

    def make(self, *, is_checked: bool) -> NoReturn:
        """End this process if a successor can take over, and otherwise raise."""
        resources.check_at_rest(is_trusted=not is_checked)
        estate, survey = self._take_stock() if is_checked else (None, None)
        link, offered, address = HandoverLink.offer()
        with contextlib.closing(link):
            with contextlib.closing(offered):
                self._ask(link, address)
            if not (successor := link.receive()):
                raise Obstacle("no other process could be started", "none")
            link.send(estate)
            writers = resources.standard_streams()
            if survey:
                link.send((self._changes(survey, link.receive()), settings.warnings_shown()))
                writers = {**survey.fingerprints.writers, **writers}
            link.receive()
            generators = [] if is_checked else settings.generators()
            resources.flush_files(resources.written_files(self._origin.descriptors))
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            unwritten: dict[int, bytes] = {}
            try:
                unwritten = resources.take_unwritten(writers)
                link.send(_Farewell(unwritten, generators, blocked, self._tasks))
            except BaseException:
                resources.put_unwritten(writers, unwritten)
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
                raise
            self._leave(successor)

    def _ask(self, link: HandoverLink, address: Address) -> None:
        if self._keeper:
            self._keeper.ask_for_successor(address)
        elif self._tell_parent:
            self._tell_parent(spare.SpareRequest(address))
        link.receive(_KEEPER_HEARS_S if self._keeper else _PARENT_HEARS_S)

    def _changes(self, survey: VariableSurvey, theirs: Any) -> list[Any]:
        try:
            return survey.changes_from(theirs)
        except Differs as variable:
            if self._keeper:
                raise Obstacle(f"its tasks change and read {variable}") from None
            why = f"its tasks read {variable}, which they or its parent have changed"
            raise Obstacle(why, "cap_from_start") from None

    def _take_stock(self) -> tuple[_Estate, VariableSurvey]:
        origin = self._origin
        for path in resources.written_files(origin.descriptors).values():
            raise Obstacle(f"its tasks keep {os.path.basename(path)} open for writing")
        late = {name: own for name, own in user_code.loaded().items() if name not in origin.modules}
        for own in filter(user_code.is_users, late.values()):
            reimport.check(own, origin.began_s)
        survey = VariableSurvey()
        if (survey.mentions("Finalize") and finalizers.keys() - origin.finalizers) or (
            survey.mentions("atexit") and atexit._ncallbacks() > origin.exit_handlers
        ):
            raise Obstacle("its tasks have left something to be done when it exits")
        estate = _Estate(
            list(late),
            survey.library_names(),
            settings.read({**settings.FOR_IMPORTS, **settings.OTHERS}),
            settings.generators(),
            user_code.task_modules,
            user_code.task_uses,
        )
        return estate, survey

    def _leave(self, successor: int) -> NoReturn:
        """The exit handlers that it began with are left for the last worker to run."""
        try:
            if self._keeper:
                self._keeper.note_leaving()
            control.report_retired(os.getpid(), self._reason)
            channel.finish()
            if not self._origin.has_c_output:
                resources.flush_c_output()
            for key in self._origin.finalizers:
                finalizers.pop(key, None)
            vars(multiprocessing.util)["_exit_function"]()
            for number in signal.sigpending() - {signal.SIGCHLD}:
                os.kill(successor, number)
        finally:
            os._exit(0)


def succeed(link: HandoverLink) -> tuple[int, list[Any]]:
    """Take over, or end. Returns how many tasks went before, and any generators yet to be set."""
    try:
        try:
            estate = link.receive()
            writers = {**(_inherit(link, estate) if estate else {}), **resources.standard_streams()}
            resources.take_unwritten(writers)
        except Obstacle as obstacle:
            link.send(obstacle)
            raise
        except Exception as error:
            link.send(Obstacle(f"its state could not be handed on ({values.describe(error)})"))
            raise
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while signal.sigtimedwait(signal.valid_signals(), 0):
            pass  # those to the whole group, which the worker has had too
        link.send(True)
        farewell: _Farewell = link.receive()
    except BaseException:
        os._exit(0)
    link.wait_for_end()
    link.close()
    resources.put_unwritten(writers, farewell.unwritten)
    signal.pthread_sigmask(signal.SIG_SETMASK, farewell.blocked)
    return farewell.tasks, farewell.generators


def _inherit(link: HandoverLink, estate: _Estate) -> dict[int, Any]:
    """Returns the buffered files that its variables hold."""
    user_code.task_modules.update(estate.task_modules)
    uses.merge(user_code.task_uses, estate.task_uses.items())
    settings.adopt(settings.FOR_IMPORTS, estate.settings)
    for name in estate.modules:
        if name not in sys.modules:
            with contextlib.suppress(ImportError):  # some are made by other code, and not found
                importlib.import_module(name)
    for module, name in estate.library_names:
        with contextlib.suppress(Exception):  # a library may set it only when first asked for it
            getattr(sys.modules[module], name)
    settings.adopt({**settings.FOR_IMPORTS, **settings.OTHERS}, estate.settings)
    settings.adopt_generators(estate.generators)
    survey = VariableSurvey()
    link.send(survey.records())
    changes, warnings_shown = link.receive()
    survey.apply(changes)
    settings.adopt_warnings_shown(warnings_shown)
    return survey.fingerprints.writers
