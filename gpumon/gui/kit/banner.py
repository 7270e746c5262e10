"""Messages with their remedies, in a place that is kept for them, so that none moves a control."""

from PySide6.QtCore import QPoint, Qt, Signal
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QFrame, QLabel, QPushButton, QSizePolicy, QStackedWidget, QWidget

from gpumon.gui.kit.layouts import Spring, hbox, vbox
from gpumon.gui.kit.steady import Steady
from gpumon.gui.kit.widgets import ElidedLabel, announce, button, label, restyle, text_view
from gpumon.views.wording import first_sentence

_DETAILS_PX = 680, 360


class Banner(QFrame):
    """One sentence, and the rest under Details."""

    said = Signal()

    def __init__(self, *remedies: QPushButton, message: QLabel | None = None) -> None:
        super().__init__()
        self.text = self.others = ""
        """All that it says, and what the banners behind it do."""
        self.message = message or ElidedLabel()
        self.more = button("Details", self._show_details)
        self.more.setAutoDefault(False)
        parts = (self.message, self.more, *remedies)
        hbox(*parts, of=self, grow=self.message, margins=(12, 2, 3, 2))
        self.hide()

    def say(self, text: str | None, tone: str = "bad", lead: str = "") -> None:
        """``lead`` is the sentence to show, if not the first."""
        if text and not self.text:
            announce(self, text)
        self.text = text or ""
        self.message.setText(lead or first_sentence(self.text))
        restyle(self, "banner", tone)
        if not isinstance(self.parent(), BannerSlot):
            self.setVisible(bool(text))
        self.said.emit()

    def _links(self) -> list[QPushButton]:
        """For the foot of the details."""
        return []

    def _show_details(self) -> None:
        popup = QFrame(self, Qt.WindowType.Popup)
        popup.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        popup.setProperty("look", "popup")
        view, text = text_view(), f"{self.text}\n\n{self.others}".strip()
        view.setFont(self.font())
        view.setPlainText(text)
        view.setProperty("look", "bare")
        buttons = [*self._links(), button("Close")]
        for each in buttons:
            each.clicked.connect(popup.close)
        vbox(view, hbox(Spring(1), *buttons), of=popup, margins=(10, 8, 10, 8))
        width, most = _DETAILS_PX
        needed = self.fontMetrics().boundingRect(
            0, 0, width - 50, 0, Qt.TextFlag.TextWordWrap, text
        )
        popup.resize(width, min(most, needed.height() + 80))
        corner = QPoint(max(0, self.more.geometry().right() - width), self.height() + 2)
        place, screen = self.mapToGlobal(corner), self.screen().availableGeometry()
        popup.move(place.x(), min(place.y(), screen.bottom() - popup.height()))
        popup.show()
        view.setFocus()


class Problem(Banner):
    """What is wrong with a form. How to put it right is shown too, as far as two lines allow."""

    def __init__(self) -> None:
        super().__init__(message=label(wrap=True))
        self.message.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.message.setFixedHeight(2 * self.fontMetrics().lineSpacing())

    def say(self, text: str | None, tone: str = "bad", lead: str = "") -> None:
        super().say(text, tone, (text or "")[:1000])
        self._fit()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._fit()

    def _fit(self) -> None:
        is_cut = self.message.heightForWidth(self.width() - 24) > self.message.height() + 2
        self.more.setVisible(is_cut)
        flag = Qt.AlignmentFlag
        self.message.setAlignment(flag.AlignTop if is_cut else flag.AlignVCenter)


class BannerSlot(QStackedWidget):
    """Shows the first banner that is red, or else the first that speaks, or else ``calm``."""

    def __init__(self, calm: QWidget, *banners: Banner) -> None:
        super().__init__()
        self._banners, self._steady = banners, Steady(self)
        self.addWidget(calm)
        for each in banners:
            self.addWidget(each)
            each.said.connect(self._on_said)
        self.setFixedHeight(max(each.layout().minimumSize().height() for each in banners) + 4)  # type: ignore[union-attr]
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)

    def _on_said(self) -> None:
        shown = self.currentWidget()
        self._steady.run(self._choose, at_once=not (isinstance(shown, Banner) and shown.text))

    def _choose(self) -> None:
        speaking = [each for each in self._banners if each.text]
        speaking.sort(key=lambda each: each.property("banner") != "bad")
        if not speaking:
            self.setCurrentIndex(0)
            return
        first, *rest = speaking
        first.others = "\n\n".join(each.text for each in rest)
        first.more.setText(f"Details, and {len(rest)} more" if rest else "Details")
        self.setCurrentWidget(first)
