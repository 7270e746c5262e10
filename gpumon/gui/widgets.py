"""Small widgets. Each shows its text as it is: a job's words are never markup."""

import html
from collections.abc import Callable

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QFontDatabase, QPainter, QPaintEvent
from PySide6.QtWidgets import (
    QComboBox,
    QFrame,
    QHBoxLayout,
    QLabel,
    QMessageBox,
    QPlainTextEdit,
    QPushButton,
    QSizePolicy,
    QToolButton,
    QWidget,
)

STATE_TONES = {
    "running": "good",
    "paused": "warn",
    "interrupted": "warn",
    "failed": "bad",
}


def tooltip(text: str) -> str:
    """Qt guesses whether a tooltip is HTML, so make it HTML that says just this."""
    return f"<div style='white-space: pre-wrap'>{html.escape(text[:2000])}</div>" if text else ""


def restyle(widget: QWidget, name: str, value: str) -> None:
    """Set a property that the style sheet selects on."""
    if widget.property(name) != value:
        widget.setProperty(name, value)
        widget.style().unpolish(widget)
        widget.style().polish(widget)


def label(text: str = "", look: str = "", wrap: bool = False) -> QLabel:
    made = QLabel(text, textFormat=Qt.TextFormat.PlainText, wordWrap=wrap)
    made.setProperty("look", look)
    return made


def button(text: str, on_click: Callable[[], object] | None = None, look: str = "") -> QPushButton:
    made = QPushButton(text)
    made.setProperty("look", look)
    if on_click:
        made.clicked.connect(lambda: on_click())
    return made


def tool_button(text: str, on_click: Callable[[], object]) -> QToolButton:
    """A smaller button, for the edge of a panel."""
    made = QToolButton()
    made.setText(text)
    made.clicked.connect(lambda: on_click())
    return made


def small_choice(name: str, on_chosen: Callable[[], object]) -> QComboBox:
    """For the edge of a panel. ``on_chosen`` is called only for the user's own choices."""
    made = QComboBox()
    made.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
    made.setProperty("look", "small")
    made.setAccessibleName(name)
    made.setToolTip(name)
    made.activated.connect(lambda: on_chosen())
    return made


def confirm(
    parent: QWidget, title: str, text: str, verb: str, action: Callable[[], object]
) -> None:
    """Do something that cannot be undone, if the user says so. Enter does not."""
    box = QMessageBox(parent, text=text, textFormat=Qt.TextFormat.PlainText)
    box.setWindowTitle(title)
    box.addButton(verb, QMessageBox.ButtonRole.DestructiveRole).clicked.connect(lambda: action())
    box.setDefaultButton(box.addButton("Cancel", QMessageBox.ButtonRole.RejectRole))
    box.finished.connect(box.deleteLater)
    box.open()


def text_view(placeholder: str = "") -> QPlainTextEdit:
    made = QPlainTextEdit(readOnly=True, placeholderText=placeholder)
    made.setFont(QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont))
    return made


class ElidedLabel(QLabel):
    """One line that never widens its layout. The whole text is in its tooltip."""

    def __init__(self, look: str = "") -> None:
        super().__init__(textFormat=Qt.TextFormat.PlainText)
        self.setProperty("look", look)

    def setText(self, text: str) -> None:
        super().setText(" ".join(text[:1000].splitlines()))
        self.setToolTip(tooltip(text))

    def minimumSizeHint(self) -> QSize:
        return QSize(30, super().minimumSizeHint().height())

    def paintEvent(self, event: QPaintEvent) -> None:
        shown = self.fontMetrics().elidedText(
            self.text(), Qt.TextElideMode.ElideRight, self.width()
        )
        QPainter(self).drawText(self.rect(), self.alignment(), shown)


class Banner(QFrame):
    """A message across the top of a page, with room for a remedy."""

    def __init__(self, *remedies: QPushButton) -> None:
        super().__init__()
        self.message = label(wrap=True)
        self.message.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.message.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        layout = QHBoxLayout(self)
        layout.setContentsMargins(12, 6, 6, 6)
        layout.addWidget(self.message, 1)
        for remedy in remedies:
            layout.addWidget(remedy)
        self.hide()

    def say(self, text: str | None, tone: str = "bad") -> None:
        self.message.setText((text or "")[:1500])
        restyle(self, "banner", tone)
        self.setVisible(bool(text))
