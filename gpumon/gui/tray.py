"""An icon in the desktop's tray for as long as a live run is open."""

import html
from collections.abc import Callable

from PySide6.QtCore import QPointF
from PySide6.QtGui import QColor, QIcon, QPainter, QPen
from PySide6.QtWidgets import QApplication, QMenu, QSystemTrayIcon, QWidget

from gpumon.gui import theme
from gpumon.gui.glance import Glance
from gpumon.gui.widgets import menu_text

_GRAVEST_FIRST = ("bad", "warn", "good")


class Tray(QSystemTrayIcon):
    def __init__(self, window: QWidget) -> None:
        super().__init__(window)
        self._window = window
        self._tone = ""
        self._menu = QMenu(window)
        self.setContextMenu(self._menu)
        self.activated.connect(self._on_activated)
        self.messageClicked.connect(self._raise)

    def list_runs(self, runs: list[tuple[Glance, Callable[[], object]]]) -> None:
        """Each with what brings its tab to the front."""
        self._menu.clear()
        lines = [f"{glance.name[:40]}: {glance.words}" for glance, _ in runs]
        for line, (_, show) in zip(lines, runs, strict=True):
            action = self._menu.addAction(menu_text(line))
            action.triggered.connect(show)
            action.triggered.connect(self._raise)
        self._menu.addSeparator()
        self._menu.addAction("Quit", self._quit)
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

    def _raise(self) -> None:
        window = self._window
        window.setWindowState(window.windowState() & ~type(window.windowState()).WindowMinimized)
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
        painter.setPen(QPen(QColor(theme.DARK.window), 4))
        painter.setBrush(QColor(getattr(theme.DARK, tone)))
        painter.drawEllipse(QPointF(47, 47), 15, 15)
        painter.end()
    return QIcon(picture)
