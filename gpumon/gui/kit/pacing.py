"""When to do recurring work: never out of sight, and less often the more it costs."""

import time
from collections.abc import Callable

from PySide6.QtCore import QEvent, QObject, Qt, QTimer
from PySide6.QtWidgets import QWidget

_SIGHT_EVENTS = (QEvent.Type.Show, QEvent.Type.Hide, QEvent.Type.WindowStateChange)


def is_seen(widget: QWidget) -> bool:
    return widget.isVisible() and not widget.window().isMinimized()


class Sight(QObject):
    """Calls back when a widget comes into view or leaves it, by its tab or with its window."""

    def __init__(self, widget: QWidget, on_change: Callable[[bool], object]) -> None:
        super().__init__(widget)
        self._widget, self._on_change = widget, on_change
        self._window: QWidget | None = None
        self._seen = False
        widget.installEventFilter(self)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        kind = event.type()
        if kind in _SIGHT_EVENTS and hasattr(self, "_seen"):  # not while it is collected
            if kind == QEvent.Type.Show and self._window is None:
                self._window = self._widget.window()
                self._window.installEventFilter(self)
            if (seen := kind != QEvent.Type.Hide and is_seen(self._widget)) != self._seen:
                self._seen = seen
                self._on_change(seen)
        return False


class Redraws(QObject):
    """Redraws on request, then rests for long enough to keep within a share of a core."""

    def __init__(self, widget: QWidget, redraw: Callable[[], object], share: float) -> None:
        super().__init__(widget)
        self.rest_s = (0.08, 1.0)
        """The least and the most."""
        self._widget, self._redraw, self._share = widget, redraw, share
        self._is_stale = self._is_urgent = False
        self._began_s = 0.0
        self._rest = QTimer(self, singleShot=True, timerType=Qt.TimerType.PreciseTimer)
        self._rest.timeout.connect(self._redraw_if_stale)
        self._painted = QTimer(self, singleShot=True, interval=60)
        self._painted.timeout.connect(self._measure)

    def request(self, at_once: bool = False) -> None:
        self._is_stale = True
        self._is_urgent |= at_once
        if not self._painted.isActive() and (at_once or not self._rest.isActive()):
            self._redraw_if_stale()

    def _redraw_if_stale(self) -> None:
        if self._is_stale and is_seen(self._widget):
            self._is_stale = self._is_urgent = False
            self._began_s = time.thread_time()
            self._rest.stop()
            self._redraw()
            self._painted.start()  # most of the cost is the painting that follows

    def _measure(self) -> None:
        cost_s, (least_s, most_s) = time.thread_time() - self._began_s, self.rest_s
        rest_s = least_s if self._is_urgent else min(most_s, max(least_s, cost_s / self._share))
        self._rest.start(round(1000 * rest_s) - self._painted.interval())
