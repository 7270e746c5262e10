"""Keeping a store of every trial current, but only while something shows it."""

import threading
import time
from typing import TYPE_CHECKING

from PySide6.QtCore import QObject, QTimer, Signal

from gpumon.gui.kit.background import in_background
from gpumon.runlog.source import Source
from gpumon.state.run import RunState

if TYPE_CHECKING:
    from gpumon.gui.model.trial_store import TrialStore

_REST_TIMES = 10


def _load(source: Source, expected: int, closed: threading.Event) -> "TrialStore":
    from gpumon.gui.model.trial_store import TrialStore

    store = TrialStore(expected)
    for table in source.trial_tables():
        if closed.is_set():
            break
        store.extend(table)
    store.words["config"].ranks()  # the one sort that could take long
    return store


class TrialLoader(QObject):
    loaded = Signal()
    failed = Signal(str)

    def __init__(self, source: Source, state: RunState, closed: threading.Event) -> None:
        super().__init__()
        self._source, self._state, self._closed = source, state, closed
        self._store: TrialStore | None = None
        self._covered = self._revised = 0
        self.is_loading = False
        self._rest = QTimer(self, singleShot=True)
        self._rest.timeout.connect(self.loaded)

    def current(self) -> "TrialStore":
        """What is at hand. If more must be read first, ``loaded`` follows."""
        from gpumon.gui.model.trial_store import TrialStore  # the first picture needs no pyarrow
        from gpumon.runlog.past.trial_table import to_table

        state = self._state
        self._store = self._store or TrialStore()
        if self._revised != state.trials.revised and not self.is_loading:
            self._covered, self._revised = 0, state.trials.revised
            self._store = self._store if state.trials.forgotten else TrialStore()
        if self._covered < state.trials.forgotten:
            if not self.is_loading and not self._rest.isActive():
                self._start()
        elif self._covered < state.done:
            new = slice(self._covered - state.trials.forgotten, None)
            trials, starts_s = state.trials.latest[new], state.trials.starts_s[new]
            self._store.extend(to_table(trials, self._covered + 1, starts_s))
            self._covered = state.done
        return self._store

    def _start(self) -> None:
        source, closed, done = self._source, self._closed, self._state.done
        began_s = time.monotonic()
        self.is_loading = True

        def take(store: "TrialStore") -> None:
            self._store, self._covered = store, max(done, store.last_number)
            rest(_REST_TIMES * (time.monotonic() - began_s))
            self.loaded.emit()

        def fail(problem: str) -> None:
            rest(_REST_TIMES)
            self.failed.emit(problem)

        def rest(seconds: float) -> None:
            """A merged run has only to gain one trial to be read again."""
            self.is_loading = False
            self._rest.start(round(1000 * seconds))

        in_background(self, lambda: _load(source, done, closed), take, fail, lambda _: None)
