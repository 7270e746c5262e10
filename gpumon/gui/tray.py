"""An icon in the desktop's tray for as long as a live run is open."""

import functools
import html
from collections.abc import Callable

from PySide6.QtCore import QPointF, Qt
from PySide6.QtGui import QColor, QIcon, QPainter, QPen
from PySide6.QtWidgets import QApplication, QMenu, QSystemTrayIcon, QWidget

from gpumon.gui.kit.widgets import menu_text
from gpumon.gui.model.glance import Glance
from gpumon.views.colours import DARK

_GRAVEST_FIRST = ("bad", "warn", "good")


class Tray(QSystemTrayIcon):
    def __init__(self, window: QWidget) -> None:
        super().__init__(window)
        self._window = window
        self._tone = ""
        self._shows: list[Callable[[], object]] = []
        self._menu = QMenu(window)
        self.setContextMenu(self._menu)
        self.activated.connect(self._on_activated)
        self.messageClicked.connect(self._raise)

    def list_runs(self, runs: list[tuple[Glance, Callable[[], object]]]) -> None:
        """Each with what brings its tab to the front."""
        lines = [f"{glance.name[:40]}: {glance.words}" for glance, _ in runs]
        self._shows = [show for _, show in runs]
        if len(self._menu.actions()) != len(runs) + 2:  # an open menu must not lose its place
            self._menu.clear()
            for index in range(len(runs)):
                self._menu.addAction("", functools.partial(self._show_run, index))
            self._menu.addSeparator()
            self._menu.addAction("Quit", self._quit)
        for action, line in zip(self._menu.actions(), lines, strict=False):
            action.setText(menu_text(line))
        self.setToolTip("\n".join(["gpumon", *lines]).replace("<", "("))  # some trays read markup
        tones = {glance.tone for glance, _ in runs}
        if (tone := next((each for each in _GRAVEST_FIRST if each in tones), "good")) != self._tone:
            self._tone = tone
            self.setIcon(_badged(tone))
        self.setVisible(bool(runs) and self.isSystemTrayAvailable())

    def announce(self, title: str, message: str) -> None:
        if self.isVisible():
            self.showMessage(title, html.escape(message, quote=False), self.MessageIcon.Warning)

    def _on_activated(self, reason: QSystemTrayIcon.ActivationReason) -> None:
        if reason == QSystemTrayIcon.ActivationReason.Trigger:
            self._raise()

    def _show_run(self, index: int) -> None:
        self._shows[index]()
        self._raise()

    def _raise(self) -> None:
        window = self._window
        window.setWindowState(window.windowState() & ~Qt.WindowState.WindowMinimized)
        window.raise_()
        window.activateWindow()

    def _quit(self) -> None:
        self._raise()
        self._window.close()


def _badged(tone: str) -> QIcon:
    picture = QApplication.windowIcon().pixmap(64, 64)
    if tone != "good":
        painter = QPainter(picture)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(QPen(QColor(DARK.window), 4))
        painter.setBrush(QColor(getattr(DARK, tone)))
        painter.drawEllipse(QPointF(47, 47), 15, 15)
        painter.end()
    return QIcon(picture)
