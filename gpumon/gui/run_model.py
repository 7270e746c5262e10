"""One run for the window: its state kept current, and its commands sent."""

import queue
import threading
import time

from PySide6.QtCore import QObject, QTimer, Signal

from gpumon.analysis.state import RunState
from gpumon.errors import GpumonError
from gpumon.gui.background import in_background
from gpumon.protocol import Command
from gpumon.runlog.source import Batch, Source

_POLL_MS = 25
_APPLY_BUDGET_S = 0.015
_MAX_QUEUED_BATCHES = 16

_Queue = queue.Queue[Batch | GpumonError | None]


def _read(source: Source, batches: _Queue, closed: threading.Event) -> None:
    def put(item: Batch | GpumonError | None) -> None:
        while not closed.is_set():
            try:
                return batches.put(item, timeout=0.1)
            except queue.Full:
                continue
        return None

    try:
        for batch in source.batches():
            put(batch)
            if closed.is_set():
                return
    except GpumonError as error:
        put(error)
    finally:
        if closed.is_set():
            source.close()
    put(None)


class RunModel(QObject):
    changed = Signal()
    answered = Signal(str)
    failed = Signal(str)

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source
        self.state = RunState(source.request)
        self.link: str | None = None
        """What is wrong with the link to a run on another host."""
        self.loading = True
        self.ended = False
        """No more events will come."""
        self.read_error: str | None = None
        self._last_event_s = time.monotonic()
        self._batches: _Queue = queue.Queue(_MAX_QUEUED_BATCHES)
        self._closed = threading.Event()
        arguments = (source, self._batches, self._closed)
        threading.Thread(target=_read, args=arguments, daemon=True).start()
        self._timer = QTimer(self, interval=_POLL_MS)
        self._timer.timeout.connect(self._take_batches)
        self._timer.start()

    @property
    def name(self) -> str:
        return self.source.origin.name_in(self.state)

    @property
    def is_live(self) -> bool:
        return not self.loading and not self.ended and self.state.is_live

    @property
    def now_s(self) -> float:
        """The run's clock, which goes on between its events."""
        return self.state.time_s + (time.monotonic() - self._last_event_s if self.is_live else 0)

    def send(self, command: Command) -> None:
        source = self.source
        in_background(self, lambda: source.send(command), self.answered.emit, self.failed.emit)

    def close(self) -> None:
        """Stop watching. The run is not affected."""
        self._closed.set()
        self._timer.stop()

    def _take_batches(self) -> None:
        deadline_s, changed = time.monotonic() + _APPLY_BUDGET_S, False
        while not self._batches.empty() and time.monotonic() < deadline_s:
            item = self._batches.get()
            if isinstance(item, Batch):
                item.apply_to(self.state)
                if item.events or item.state:
                    self._last_event_s, changed = time.monotonic(), True
                changed |= (self.loading and item.current) or self.link != item.link
                self.link = item.link
                self.loading &= not item.current
            elif item is not None:
                self.read_error = str(item)
            else:
                if self.read_error is None:
                    self.state.lose_backend()
                self.loading, self.ended, changed = False, True, True
                self._timer.stop()
        if changed:
            self.changed.emit()
