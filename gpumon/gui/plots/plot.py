"""What every plot has: a title, a legend, the time axis, action marks and a crosshair."""

import time
from typing import Any

import pyqtgraph as pg
from PySide6.QtCore import QEvent, QObject, QPointF, QRectF, Qt, QTimer, Signal
from PySide6.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QToolTip, QWidget

from gpumon.gui.kit import theme
from gpumon.gui.kit.layouts import FLUSH, hbox, vbox
from gpumon.gui.kit.widgets import label, tooltip
from gpumon.gui.plots.marks import Marks
from gpumon.gui.plots.plot_items import TimeAxis
from gpumon.state.run import RunState
from gpumon.units import format_clock
from gpumon.views.history import in_past

Entry = tuple[str | None, str]
NEAR_PX = 6
_AXIS_WIDTH_PX = 68
_DOT_PX, _GAP_PX = 13, 14
_WRAP_ABOVE = 2
_MAX_NOTICES = 6


class Legend(QWidget):
    """Colours and names on one line, or on two where there are many, as far as they fit."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self._widths_px: list[int] = []
        self._rows = 1

    def set_entries(self, entries: list[Entry]) -> None:
        if entries != self.entries:
            self.entries = entries
            self.setToolTip(tooltip("\n".join(text for _, text in entries)))
            self._widths_px = [self._width_px(*entry) for entry in entries]
            self.update()
        # It never shrinks again, or the plot would jump as the pointer changes its figures.
        is_cut = self.isVisible() and sum(self._widths_px) - _GAP_PX > self.width() > 200
        if self._rows == 1 and len(entries) > _WRAP_ABOVE and is_cut:
            self._rows = 2
            self.setMinimumHeight(2 * self.fontMetrics().height())

    def resizeEvent(self, event: QResizeEvent) -> None:
        QTimer.singleShot(0, self, lambda: self.set_entries(self.entries))

    def paintEvent(self, event: QPaintEvent) -> None:
        painter, x, row = QPainter(self), 0.0, 0
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        fit_one_row = sum(self._widths_px) - _GAP_PX <= self.width()
        rows = 1 if fit_one_row else self._rows
        row_px = self.height() / rows
        for index, (colour, text) in enumerate(self.entries):
            left, width_px = len(self.entries) - index, self._widths_px[index]
            if x and x + width_px - _GAP_PX > self.width() and row + 1 < rows:
                x, row = 0.0, row + 1
            must_leave = left > 1 and row + 1 == rows
            spare_px = self._width_px(None, "+00 more") if must_leave else 0
            fits = not x or x + width_px + spare_px - _GAP_PX <= self.width()
            box = QRectF(x, row * row_px, self.width() - x, row_px)
            if fits and colour:
                painter.setPen(Qt.PenStyle.NoPen)
                painter.setBrush(QColor(colour))
                painter.drawEllipse(QPointF(x + 4, box.center().y()), 4, 4)
                box.setLeft(x + _DOT_PX)
            painter.setPen(QColor(theme.current().muted))
            painter.drawText(box, Qt.AlignmentFlag.AlignVCenter, text if fits else f"+{left} more")
            if not fits:
                break
            x += width_px

    def _width_px(self, colour: str | None, text: str) -> int:
        return _DOT_PX * bool(colour) + self.fontMetrics().horizontalAdvance(text) + _GAP_PX


def style_canvas(canvas: Any) -> None:
    colours = theme.current()
    canvas.setBackground(colours.surface)
    for side in ("left", "bottom"):
        axis = canvas.getAxis(side)
        axis.setPen(colours.surface if side == "left" else colours.outline)
        axis.setTickPen(colours.border)
        axis.setTextPen(colours.muted)
    canvas.getAxis("left").setGrid(200)
    canvas.getAxis("left").setZValue(-1000)


class Plot(QWidget):
    moved = Signal(float, float)
    """The user panned or zoomed to this range."""
    hovered = Signal(object)
    """The time under the pointer, or None."""
    reset = Signal()
    changed = Signal()
    """The user chose something else for it to show."""
    selected = Signal(float, float, bool)
    """A stretch of time, and whether the drag has ended."""
    shows_trials = False

    def __init__(self, title: str, y_axis: Any, labelled_marks: bool = False) -> None:
        super().__init__()
        self.title = label(title, "strong")
        self.legend = Legend()
        self.time_axis = TimeAxis("bottom")
        self.canvas = pg.PlotWidget(
            axisItems={"left": y_axis, "bottom": self.time_axis}, enableMenu=False
        )
        self.canvas.setAccessibleName(title)
        self.canvas.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.canvas.setMinimumHeight(56)
        self.canvas.hideButtons()
        self.view = self.canvas.getViewBox()
        self.view.setMouseEnabled(x=True, y=False)
        self.view.disableAutoRange()
        self.view.setLimits(xMin=0, minXRange=1)
        self.view.sigRangeChangedManually.connect(self._on_moved)
        y_axis.setWidth(_AXIS_WIDTH_PX)
        y_axis.setStyle(hideOverlappingLabels=False)
        self.show_time_axis(False)
        self.marks: Marks = self.add(Marks(labelled_marks), z=5)
        self._crosshair = self.add(pg.InfiniteLine(), z=6)
        self._crosshair.hide()
        self._pin = self.add(pg.InfiniteLine(), z=6)
        self._pin.hide()
        self.selecting = False
        """Whether a plain drag selects, as one with Shift always does."""
        self._anchor_s: float | None = None
        self.stretch = self.add(pg.LinearRegionItem(movable=False), z=7)
        self.stretch.hide()
        self.canvas.viewport().installEventFilter(self)
        self.header = hbox(
            self.title, self.legend, grow=self.legend, spacing=14, margins=(10, 0, 4, 0)
        )
        vbox(self.header, self.canvas, of=self, grow=self.canvas, spacing=3, margins=FLUSH)
        self.apply_theme()

    def add(self, item: Any, z: int = 0) -> Any:
        item.setZValue(z)
        self.view.addItem(item, ignoreBounds=True)
        item.viewRangeChanged()
        return item

    def show_time_axis(self, shown: bool) -> None:
        self.time_axis.setStyle(showValues=shown, tickLength=4 if shown else 0)
        self.time_axis.setHeight(22 if shown else 9)

    def apply_theme(self) -> None:
        colours = theme.current()
        style_canvas(self.canvas)
        self._crosshair.setPen(colours.muted)
        self._pin.setPen(colours.text, style=Qt.PenStyle.DotLine)
        self.stretch.setBrush(pg.mkBrush(f"{colours.accent}30"))
        for edge in self.stretch.lines:
            edge.setPen(colours.accent)

    def draw(self, state: RunState, start_s: float, end_s: float) -> None:
        if self.view.viewRange()[0] != [start_s, end_s]:
            self.view.setXRange(start_s, end_s, padding=0)
        self.time_axis.follow(state.beginnings)
        self.marks.refresh()

    def lacks(self, state: RunState) -> bool:
        """Whether it needs something that an earlier release left out of the run's overview."""
        return False

    def pin(self, time_s: float | None) -> None:
        """Mark when the selected trial ended."""
        self._pin.setVisible(time_s is not None)
        self._pin.setValue(time_s or 0)

    def show_stretch(self, start_s: float, end_s: float) -> None:
        self.stretch.setRegion((start_s, end_s))
        self.stretch.setVisible(end_s > start_s)

    def point_at(self, time_s: float | None) -> None:
        self._crosshair.setVisible(time_s is not None)
        self._crosshair.setValue(time_s or 0)

    def describe(self, point: QPointF) -> str:
        """What is under the pointer, which is given in the plot's own units."""
        near_s = NEAR_PX * self.view.viewPixelSize()[0]
        marked = self.marks.marked
        notices = marked.notices[marked.span(point.x() - near_s, point.x() + near_s)]
        last = [in_past(each) if marked.is_past else each for each in notices[-_MAX_NOTICES:]]
        lines = [f"{format_clock(each.time_s)}  {each.message}" for each in last]
        if len(notices) > _MAX_NOTICES:
            lines = [f"{len(notices):,} events near here. Zoom in to see each."]
        moment = self.time_axis.moment(point.x())
        clock = time.strftime("  (%a %d %b %H:%M:%S)", moment) if moment else ""
        return "\n".join([f"At {format_clock(point.x())}{clock}", *lines])

    def click(self, point: QPointF) -> None:
        pass

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        kind = event.type()
        if kind == QEvent.Type.Leave:
            self.hovered.emit(None)
        elif kind == QEvent.Type.MouseButtonDblClick:
            self.reset.emit()
        elif isinstance(event, QMouseEvent):
            point = self.view.mapSceneToView(self.canvas.mapToScene(event.position().toPoint()))
            if self._drags_stretch(event, point.x()):
                return True
            if kind == QEvent.Type.MouseMove:
                inside = self.view.viewRect().contains(point)
                self.hovered.emit(point.x() if inside else None)
                text = tooltip(self.describe(point)) if inside else ""
                QToolTip.showText(event.globalPosition().toPoint(), text, self.canvas)
            elif kind == QEvent.Type.MouseButtonPress:
                self.click(point)
        return False

    def _drags_stretch(self, event: QMouseEvent, time_s: float) -> bool:
        shifted = event.modifiers() & Qt.KeyboardModifier.ShiftModifier
        if event.type() == QEvent.Type.MouseButtonPress and (self.selecting or shifted):
            self._anchor_s = time_s
        if self._anchor_s is None:
            return False
        ended = event.type() == QEvent.Type.MouseButtonRelease
        self.selected.emit(*(max(0, each) for each in sorted((self._anchor_s, time_s))), ended)
        self._anchor_s = None if ended else self._anchor_s
        return True

    def _on_moved(self) -> None:
        self.moved.emit(*self.view.viewRange()[0])
