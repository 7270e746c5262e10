"""One run for the window: its state kept current, its selection, and its commands sent."""

import contextlib
import queue
import threading
import time

from PySide6.QtCore import QObject, Qt, QTimer, Signal

from gpumon.gui.kit.background import in_background
from gpumon.gui.model.trial_loader import TrialLoader
from gpumon.protocol.commands import Command, RestartJob
from gpumon.protocol.events import Trial
from gpumon.runlog.source import Batch, Source
from gpumon.views.followed import FollowedRun, Update

_APPLY_BUDGET_S = 0.015
_MAX_QUEUED_BATCHES = 16
_UNCOUNTED_TRIALS = 500


class RunModel(FollowedRun, QObject):
    changed = Signal()
    answered = Signal(str)
    failed = Signal(str)
    trial_selected = Signal()
    restart_asked = Signal()
    _arrived = Signal()

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.stretch: tuple[float, float] | None = None
        self.selected_number: int | None = None
        self.selected_trial: Trial | None = None
        """It follows its number, once it has been read."""
        self._batches: queue.Queue[Update] = queue.Queue(_MAX_QUEUED_BATCHES)
        self._closed = threading.Event()
        self.trials = TrialLoader(source, self.state, self._closed)
        self.trials.setParent(self)
        self.trials.failed.connect(self.failed)
        self._soon = QTimer(self, singleShot=True)
        self._soon.timeout.connect(self._take_batches)
        self._arrived.connect(self._take_soon, Qt.ConnectionType.QueuedConnection)
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, command: Command, is_confirmed: bool = False) -> None:
        """Whichever control asks for a job's restart, the user is asked first."""
        if isinstance(command, RestartJob) and not is_confirmed:
            self.restart_asked.emit()
            return
        source = self.source
        in_background(self, lambda: source.send(command), self.answered.emit, self.failed.emit)

    def select_trial(self, number: int | None) -> None:
        if number == self.selected_number:
            return
        index, source = (number or 0) - self.state.trials.forgotten - 1, self.source
        is_at_hand = number is not None and 0 <= index < len(self.state.trials.latest)
        self.selected_number = number
        self.selected_trial = self.state.trials.latest[index] if is_at_hand else None
        self.trial_selected.emit()

        def take(trial: Trial | None) -> None:
            if number == self.selected_number:
                self.selected_trial = trial
                self.trial_selected.emit()

        def read() -> Trial | None:  # a held arrow key asks for many that nobody waits for
            return source.trial(number) if number and number == self.selected_number else None

        if number is not None and not is_at_hand:
            QTimer.singleShot(50, self, lambda: in_background(self, read, take, self.failed.emit))

    def select_like(self, trial: Trial) -> None:
        """Select a trial that is known by its content, such as a winner."""
        from gpumon.runlog.past.trial_table import number_of

        state, source, numbers = self.state, self.source, self.numbers_around(trial.time_s)

        def find() -> int | None:
            return number_of(trial, source.trial_tables(numbers))

        if trial in state.trials.latest:
            self.select_trial(state.trials.forgotten + state.trials.latest.index(trial) + 1)
        else:
            in_background(self, find, self.select_trial, self.failed.emit)

    def numbers_around(self, start_s: float, length_s: float = 0) -> range | None:
        """Which trials to read for a stretch. A merged run's are not numbered in order of time."""
        dots = self.state.curves.dots
        return None if self.state.parts else dots.numbers_around(start_s, start_s + length_s)

    def close(self) -> None:
        """Stop watching. The run is not affected."""
        self._closed.set()
        self._soon.stop()
        threading.Thread(target=self.source.close, daemon=True).start()

    def _read(self) -> None:
        """On a thread."""
        news = None
        for update in self.updates():
            if isinstance(update, Batch):
                was, news = news, (update.current, update.link)
                if update.events or update.state or news != was:
                    self._put(update)
            else:
                self._put(update)
            if self._closed.is_set():
                return

    def _put(self, item: Update) -> None:
        while not self._closed.is_set():
            try:
                self._batches.put(item, timeout=0.1)
            except queue.Full:
                continue
            with contextlib.suppress(RuntimeError):  # the window is gone
                self._arrived.emit()
            return

    def _take_soon(self) -> None:
        if not self._soon.isActive() and not self._closed.is_set():
            self._soon.start(0)

    def _take_batches(self) -> None:
        deadline_s, version = time.monotonic() + _APPLY_BUDGET_S, self.version
        revised = self.state.trials.revised
        while not self._batches.empty() and time.monotonic() < deadline_s:
            self.take(self._batches.get())
        if not self._batches.empty():
            self._take_soon()
        if self.state.trials.revised != revised and (number := self.selected_number):
            self.selected_number = None
            self.select_trial(number)
        if self.version != version:
            if self.state.trials.uncounted > _UNCOUNTED_TRIALS:
                self.state.trials.causes()  # now, or forgetting a segment would hold the window up
            self.changed.emit()
