"""One run for the window: its state kept current, its selection, and its commands sent."""

import contextlib
import queue
import threading
import time

from PySide6.QtCore import QObject, Qt, QTimer, Signal

from gpumon.errors import GpumonError
from gpumon.gui.kit.background import in_background
from gpumon.gui.model.trial_loader import TrialLoader
from gpumon.protocol.commands import Command, RestartJob
from gpumon.protocol.events import Trial
from gpumon.runlog.source import Batch, Source
from gpumon.state.run import RunState

_APPLY_BUDGET_S = 0.015
_MAX_QUEUED_BATCHES = 16
_UNCOUNTED_TRIALS = 500

_Item = Batch | GpumonError | None


class RunModel(QObject):
    changed = Signal()
    answered = Signal(str)
    failed = Signal(str)
    trial_selected = Signal()
    restart_asked = Signal()
    _arrived = Signal()

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source
        self.state = RunState(source.request)
        self.version = 0
        """It counts the state's changes."""
        self.link: str | None = None
        """What is wrong with the link to a run on another host."""
        self.loading = True
        self.ended = False
        """No more events will come."""
        self.read_error: str | None = None
        self.stretch: tuple[float, float] | None = None
        self.selected_number: int | None = None
        self.selected_trial: Trial | None = None
        """It follows its number, once it has been read."""
        self._last_event_s = time.monotonic()
        self._batches: queue.Queue[_Item] = queue.Queue(_MAX_QUEUED_BATCHES)
        self._closed = threading.Event()
        self.trials = TrialLoader(source, self.state, self._closed)
        self.trials.setParent(self)
        self.trials.failed.connect(self.failed)
        self._soon = QTimer(self, singleShot=True)
        self._soon.timeout.connect(self._take_batches)
        self._arrived.connect(self._take_soon, Qt.ConnectionType.QueuedConnection)
        threading.Thread(target=self._read, daemon=True).start()

    @property
    def name(self) -> str:
        return self.source.origin.name_in(self.state)

    @property
    def is_live(self) -> bool:
        return not self.loading and not self.ended and self.state.is_live

    @property
    def now_s(self) -> float:
        """The run's clock, which goes on between its events."""
        is_heard = self.is_live and self.link is None
        return self.state.time_s + (time.monotonic() - self._last_event_s if is_heard else 0)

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
        try:
            for batch in self.source.batches():
                if batch.events or batch.state or news != (batch.current, batch.link):
                    self._put(batch)
                news = batch.current, batch.link
                if self._closed.is_set():
                    return
        except GpumonError as error:
            self._put(error)
        self._put(None)

    def _put(self, item: _Item) -> None:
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
            item, self.version = self._batches.get(), self.version + 1
            if isinstance(item, Batch):
                item.apply_to(self.state)
                if item.events or item.state:
                    self._last_event_s = time.monotonic()
                self.link = item.link
                self.loading &= not item.current
            elif item is not None:
                self.read_error = str(item)
            else:
                if self.read_error is None:
                    self.state.lose_backend(has_died=not self.source.is_copy)
                self.loading, self.ended = False, True
        if not self._batches.empty():
            self._take_soon()
        if self.state.trials.revised != revised and (number := self.selected_number):
            self.selected_number = None
            self.select_trial(number)
        if self.version != version:
            if self.state.trials.uncounted > _UNCOUNTED_TRIALS:
                self.state.trials.causes()  # now, or forgetting a segment would hold the window up
            self.changed.emit()
