"""Keeping what the user is about to click where it is."""

import time
from collections.abc import Callable

from PySide6.QtCore import QObject, Qt, QTimer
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
        self._again: Callable[[], object] | None = None
        self._place, self._moved_s = QCursor.pos(), 0.0
        self._retry = QTimer(self, singleShot=True, interval=100)
        self._retry.timeout.connect(self._try_again)

    def run(self, change: Callable[[], object], at_once: bool = False) -> None:
        if at_once or not self.holds(lambda: self.run(change)):
            self._again = None
            change()

    def holds(self, again: Callable[[], object]) -> bool:
        """Whether a change must wait. If so, ``again`` is called once it need not."""
        self._again = again
        self._retry.start() if self._is_aimed_at() else self._retry.stop()
        return self._retry.isActive()

    def _try_again(self) -> None:
        if (again := self._again) and not self.holds(again):
            again()

    def _is_aimed_at(self) -> bool:
        if not self._widget.underMouse():
            return False
        place = QCursor.pos()
        if place != self._place or QApplication.mouseButtons() != Qt.MouseButton.NoButton:
            self._place, self._moved_s = place, time.monotonic()
        return time.monotonic() - self._moved_s < REST_S
