"""Small widgets. Each shows its text as it is: a job's words are never markup."""

import html
from collections.abc import Callable, Mapping

from PySide6.QtCore import QEvent, QPointF, QSize, Qt, QTimer
from PySide6.QtGui import (
    QAccessible,
    QAccessibleAnnouncementEvent,
    QColor,
    QFontDatabase,
    QIcon,
    QKeyEvent,
    QPainter,
    QPaintEvent,
    QPixmap,
    QWheelEvent,
)
from PySide6.QtWidgets import (
    QComboBox,
    QGridLayout,
    QLabel,
    QMessageBox,
    QPlainTextEdit,
    QPushButton,
    QSpinBox,
    QTabBar,
    QTabWidget,
    QToolButton,
    QWidget,
)

from gpumon.gui.kit import theme
from gpumon.gui.kit.layouts import FLUSH, hbox

_Answers = Mapping[str, Callable[[], object]]


def tooltip(text: str) -> str:
    """Qt guesses whether a tooltip is HTML, so make it HTML that says just this."""
    text = text[:2000]
    spacing = "pre-wrap" if any(len(line) > 90 for line in text.splitlines()) else "pre"
    return f"<div style='white-space: {spacing}'>{html.escape(text)}</div>" if text else ""


def menu_text(text: str) -> str:
    """For a menu, tab or button, where ``&`` would mark a key and a tab would begin a shortcut."""
    return " ".join(text.split()).replace("&", "&&")


def dot_icon(tone: str) -> QIcon:
    picture = QPixmap(48, 48)
    picture.fill(Qt.GlobalColor.transparent)
    painter = QPainter(picture)
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(QColor(getattr(theme.current(), tone)))
    if tone in ("good", "outline"):
        painter.drawEllipse(QPointF(24, 25), 12, 12)
    else:  # by shape too, for those who cannot tell the colours
        painter.drawPolygon([QPointF(24, 9), QPointF(41, 39), QPointF(7, 39)])
    painter.end()
    return QIcon(picture)


def first_control(pane: QWidget) -> QWidget | None:
    """Where the Tab key would enter a part of the window."""
    if pane.focusPolicy() & Qt.FocusPolicy.TabFocus and pane.isVisible():
        return pane
    widget = pane.nextInFocusChain()
    while widget and widget is not pane:
        takes_tab = widget.focusPolicy() & Qt.FocusPolicy.TabFocus
        if takes_tab and pane.isAncestorOf(widget) and widget.isVisible() and widget.isEnabled():
            return widget
        widget = widget.nextInFocusChain()
    return None


def pressed_key(event: QEvent) -> int | None:
    is_press = event.type() == QEvent.Type.KeyPress
    return event.key() if is_press and isinstance(event, QKeyEvent) else None


def announce(widget: QWidget, text: str) -> None:
    """Have a screen reader say something that has appeared away from the focus."""
    if QAccessible.isActive():
        QAccessible.updateAccessibility(QAccessibleAnnouncementEvent(widget, text))


def restyle(widget: QWidget, name: str, value: str | None) -> None:
    """Set or remove a property that the style sheet selects on."""
    if widget.property(name) != value:
        widget.setProperty(name, value)
        widget.style().unpolish(widget)
        widget.style().polish(widget)


def label(text: str = "", look: str = "", wrap: bool = False) -> QLabel:
    made = QLabel(text, textFormat=Qt.TextFormat.PlainText, wordWrap=wrap)
    made.setProperty("look", look)
    return made


def stretched(field: QWidget, beside: QWidget) -> QWidget:
    """A row in which the field takes the room that the other widget leaves."""
    made = QWidget()
    hbox(field, beside, of=made, grow=field, margins=FLUSH)
    return made


def add_field(
    grid: QGridLayout,
    row: int,
    column: int,
    name: str,
    field: QWidget,
    holder: QWidget | None = None,
) -> list[QWidget]:
    """Put a field beside its caption, and return both. A holder of the field spans the grid."""
    caption = label(name)
    caption.setBuddy(field)
    field.setAccessibleName(name.replace("&", ""))
    grid.addWidget(caption, row, column)
    grid.addWidget(holder or field, row, column + 1, 1, -1 if holder else 1)
    return [caption, holder or field]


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


class ComboBox(QComboBox):
    """The wheel scrolls what is behind it, and never changes the choice."""

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()


class SpinBox(QSpinBox):
    """As with ``ComboBox``, the wheel changes nothing."""

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()


def small_choice(name: str, on_chosen: Callable[[], object]) -> QComboBox:
    """For the edge of a panel. ``on_chosen`` is called only for the user's own choices."""
    made = ComboBox()
    made.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
    made.setProperty("look", "small")
    made.setAccessibleName(name)
    made.setToolTip(name)
    made.activated.connect(lambda: on_chosen())
    return made


def message_box(parent: QWidget, title: str, text: str) -> QMessageBox:
    box = QMessageBox(parent, text=text, textFormat=Qt.TextFormat.PlainText)
    box.setWindowTitle(title)
    box.finished.connect(box.deleteLater)
    return box


def question(
    parent: QWidget, title: str, text: str, safe: _Answers, destructive: _Answers
) -> QMessageBox:
    """The answers stand beside Cancel. Enter gives the first safe answer, or else cancels."""
    box, role = message_box(parent, title, text), QMessageBox.ButtonRole
    for words, action in {**safe, **destructive}.items():
        made = box.addButton(words, role.AcceptRole if words in safe else role.DestructiveRole)
        made.clicked.connect(lambda *_, action=action: action())
        if words == next(iter(safe), None):
            restyle(made, "look", "primary")
            box.setDefaultButton(made)
    cancel = box.addButton("Cancel", role.RejectRole)
    box.setDefaultButton(box.defaultButton() or cancel)
    return box


def confirm(
    parent: QWidget, title: str, text: str, verb: str, action: Callable[[], object]
) -> None:
    """Do something that cannot be undone, if the user says so. Enter does not."""
    question(parent, title, text, {}, {verb: action}).open()


def text_view(placeholder: str = "", name: str = "Details") -> QPlainTextEdit:
    set_up_text_view(made := QPlainTextEdit(), placeholder, name)
    return made


def set_up_text_view(view: QPlainTextEdit, placeholder: str, name: str) -> None:
    flag = Qt.TextInteractionFlag
    view.setReadOnly(True)
    view.setTextInteractionFlags(flag.TextSelectableByMouse | flag.TextSelectableByKeyboard)
    view.setTabChangesFocus(True)
    view.setPlaceholderText(placeholder)
    view.setAccessibleName(name)
    view.setFont(QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont))


class ElidedLabel(QLabel):
    """One line that never widens its layout. The whole text is in its tooltip."""

    def __init__(self, look: str = "") -> None:
        super().__init__(textFormat=Qt.TextFormat.PlainText)
        self.setProperty("look", look)
        self._whole = ""

    def setText(self, text: str) -> None:
        if text != self._whole:
            self._whole = text
            super().setText(" ".join(text[:1000].splitlines()))
            self.setToolTip(tooltip(text))

    def minimumSizeHint(self) -> QSize:
        return QSize(30, super().minimumSizeHint().height())

    def paintEvent(self, event: QPaintEvent) -> None:
        shown = self.fontMetrics().elidedText(
            self.text(), Qt.TextElideMode.ElideRight, self.width()
        )
        QPainter(self).drawText(self.rect(), self.alignment(), shown)


class Toast(QLabel):
    """A passing message, over the foot of the window."""

    def __init__(self, window: QWidget) -> None:
        super().__init__(window, textFormat=Qt.TextFormat.PlainText)
        self.setProperty("look", "toast")
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self._timer = QTimer(self, singleShot=True, interval=5000)
        self._timer.timeout.connect(self.hide)
        self.hide()

    def say(self, text: str) -> None:
        room = self.window().size()
        line = " ".join(text.split())
        self.setText(
            self.fontMetrics().elidedText(line, Qt.TextElideMode.ElideMiddle, room.width() - 80)
        )
        self.adjustSize()
        self.move((room.width() - self.width()) // 2, room.height() - self.height() - 24)
        self.setVisible(bool(line))
        self.raise_()
        self._timer.start()
        announce(self, line)


class Tabs(QTabWidget):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.tabBar().setAccessibleName(name)
        self._laid_out_for: object = None

    def event(self, event: QEvent) -> bool:
        """Qt repaints all of a tab widget whenever a label anywhere in it changes its text."""
        if event.type() == QEvent.Type.LayoutRequest:
            corner = self.cornerWidget()
            needs = self.minimumSizeHint(), self.tabBar().sizeHint(), corner and corner.sizeHint()
            if needs == self._laid_out_for:
                return True
            self._laid_out_for = needs
        return super().event(event)

    def tabInserted(self, index: int) -> None:
        for side in QTabBar.ButtonPosition:
            if close := self.tabBar().tabButton(index, side):
                close.setAccessibleName("Close tab")
