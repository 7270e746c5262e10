"""Keeping what the user is about to click where it is."""

import time
from collections.abc import Callable

from PySide6.QtCore import QObject, QPoint, Qt, QTimer
from PySide6.QtGui import QCursor
from PySide6.QtWidgets import QApplication, QWidget

REST_S = 2.0


class Steady(QObject):
    """Puts off a change to a widget while the pointer moves over it or presses it.

    The latest change is made once the pointer has left, or has rested, so nothing stays stale.
    """

    def __init__(self, widget: QWidget) -> None:
        super().__init__(widget)
        self._widget = widget
        self._change: Callable[[], object] | None = None
        self._place: QPoint | None = None
        self._moved_s = 0.0
        self._retry = QTimer(self, singleShot=True, interval=100)
        self._retry.timeout.connect(lambda: self._change and self.run(self._change))

    def run(self, change: Callable[[], object], at_once: bool = False) -> None:
        if not at_once and self._is_aimed_at():
            self._change = change
            self._retry.start()
        else:
            self._change = None
            change()

    def _is_aimed_at(self) -> bool:
        place = QCursor.pos() if self._widget.underMouse() else None
        if place != self._place or QApplication.mouseButtons() != Qt.MouseButton.NoButton:
            self._place, self._moved_s = place, time.monotonic()
        return place is not None and time.monotonic() - self._moved_s < REST_S
