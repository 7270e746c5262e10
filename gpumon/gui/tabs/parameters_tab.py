"""Time against each config parameter, for one kernel and shape."""

import math

import numpy as np
from PySide6.QtCore import QEvent, QLineF, QPointF, QRectF, Qt, Signal
from PySide6.QtGui import (
    QColor,
    QHelpEvent,
    QKeyEvent,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QPen,
    QShowEvent,
)
from PySide6.QtWidgets import QFrame, QScrollArea, QToolTip, QWidget

from gpumon.gui.kit import theme
from gpumon.gui.kit.layouts import hbox, vbox
from gpumon.gui.kit.pacing import Redraws
from gpumon.gui.kit.widgets import ElidedLabel, small_choice, tooltip
from gpumon.gui.model.run_model import RunModel
from gpumon.gui.plots.plot_items import log_ticks
from gpumon.gui.tabs.parameters import Level, Parameter, groups, parameters, values_in
from gpumon.units import format_ms
from gpumon.views.winners import BriefShapes
from gpumon.views.wording import counted

_AXIS_PX, _GAP_PX, _LEVEL_PX, _BOX_PX = 62, 16, 24, 14
_MAX_GROUPS = 500
_HINT = (
    "Boxes hold the middle half. The line joins each value's fastest. Click a value for that trial."
)
_CENTRE = Qt.AlignmentFlag.AlignCenter


def _in_words(name: str, level: Level) -> str:
    failed = f", {level.failed:,} failed" if level.failed else ""
    text = f"{name}={level.value}: {counted(level.trials, 'trial')}{failed}"
    if level.quartiles_ms:
        best, median = map(format_ms, level.quartiles_ms[0:3:2])
        text += f". Fastest {best}, median {median}"
    return text


class _Panels(QWidget):
    """A panel for each parameter, side by side on one scale."""

    chosen = Signal(int)

    def __init__(self) -> None:
        super().__init__()
        self.parameters: list[Parameter] = []
        self.when_empty = ""
        self._cells: list[tuple[QRectF, str, Level]] = []
        self._current = 0
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setAccessibleName("Time against each parameter")

    def show_parameters(self, shown: list[Parameter], when_empty: str) -> None:
        self.parameters, self.when_empty = shown, when_empty
        self.setMinimumSize(_AXIS_PX + sum(self._least_px(each) + _GAP_PX for each in shown), 90)
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        painter, colours, self._cells = QPainter(self), theme.current(), []
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        times_ms = [t for each in self.parameters for lv in each.levels for t in lv.quartiles_ms]
        if not times_ms:
            painter.setPen(QColor(colours.muted))
            painter.drawText(self.rect(), _CENTRE, self.when_empty)
            return
        line_px = self.fontMetrics().height() + 2
        area = QRectF(self.rect()).adjusted(_AXIS_PX, line_px + 2, 0, -line_px - 2)
        low, high = math.log10(min(times_ms)), math.log10(max(times_ms))
        margin = max(0.06 * (high - low), (0.3 - (high - low)) / 2)
        low, high = low - margin, high + margin
        self._scale = area.bottom(), area.height() / (high - low), low
        least_px = [self._least_px(each) for each in self.parameters]
        stretch = min(3, (area.width() - _GAP_PX * len(least_px)) / sum(least_px))
        ticks = [10**tick for tick in log_ticks(low, high, area.height())]
        painter.setPen(QColor(colours.muted))
        for time_ms in ticks:
            box = QRectF(0, self._y(time_ms) - line_px / 2, _AXIS_PX - 6, line_px)
            right = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
            painter.drawText(box, right, format_ms(time_ms))
        for parameter, width_px in zip(self.parameters, least_px, strict=True):
            area.setWidth(width_px * stretch)
            painter.setPen(QColor(colours.border))
            for y in map(self._y, ticks):
                painter.drawLine(QLineF(area.left(), y, area.right(), y))
            self._paint_panel(painter, area, parameter, min(times_ms), line_px)
            area.moveLeft(area.right() + _GAP_PX)
        if self.hasFocus():
            painter.setPen(QColor(colours.accent))
            painter.setBrush(Qt.BrushStyle.NoBrush)
            painter.drawRoundedRect(self._cells[self._current % len(self._cells)][0], 3, 3)

    def event(self, event: QEvent) -> bool:
        if isinstance(event, QHelpEvent):
            cells = (_in_words(*cell[1:]) for cell in self._cells if cell[0].contains(event.pos()))
            QToolTip.showText(event.globalPos(), tooltip(next(cells, "")), self)
            return True
        return super().event(event)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        for index, (box, _, level) in enumerate(self._cells):
            if box.contains(event.position()) and level.best_trial:
                self._current = index
                self.chosen.emit(level.best_trial)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        step = {Qt.Key.Key_Left.value: -1, Qt.Key.Key_Right.value: 1}.get(event.key(), 0)
        if not self._cells or not (step or event.key() == Qt.Key.Key_Return):
            return super().keyPressEvent(event)
        self._current = (self._current + step) % len(self._cells)
        box, name, level = self._cells[self._current]
        self.setAccessibleDescription(text := _in_words(name, level))
        if step:
            QToolTip.showText(self.mapToGlobal(box.center().toPoint()), tooltip(text), self)
        elif level.best_trial:
            self.chosen.emit(level.best_trial)
        return self.update()

    def _least_px(self, parameter: Parameter) -> int:
        measure = self.fontMetrics().horizontalAdvance
        level_px = max(_LEVEL_PX, *(min(90, measure(each.value) + 6) for each in parameter.levels))
        return max(level_px * len(parameter.levels), min(220, measure(parameter.name) + 50))

    def _y(self, time_ms: float) -> float:
        bottom, px_per_decade, low = self._scale
        return bottom - (math.log10(time_ms) - low) * px_per_decade

    def _paint_panel(
        self, painter: QPainter, area: QRectF, parameter: Parameter, best_ms: float, line_px: int
    ) -> None:
        colours, elide = theme.current(), self.fontMetrics().elidedText
        ink, tint = QColor(colours.nth(0)), QColor(colours.nth(0))
        tint.setAlpha(60)
        title = elide(parameter.name, Qt.TextElideMode.ElideRight, int(area.width()) - 44)
        painter.setPen(QColor(colours.text))
        heading = QRectF(area.left(), 0, area.width(), line_px)
        painter.drawText(heading, _CENTRE, f"{title}  {parameter.effect:.2g}×")
        step_px, bests = area.width() / len(parameter.levels), []
        for index, level in enumerate(parameter.levels):
            left = area.left() + index * step_px
            cell = QRectF(left, area.top(), step_px, area.height() + line_px)
            self._cells.append((cell, parameter.name, level))
            x, wins = cell.center().x(), level.quartiles_ms[:1] == (best_ms,)
            painter.setPen(QColor(colours.good if wins else colours.muted))
            name = elide(level.value, Qt.TextElideMode.ElideRight, int(step_px))
            painter.drawText(cell.adjusted(0, area.height(), 0, 0), _CENTRE, name)
            if not level.quartiles_ms:
                mark = "×" if level.failed else ""
                painter.setPen(QColor(colours.bad))
                painter.drawText(cell.adjusted(0, 0, 0, -line_px), _CENTRE, mark)
                continue
            best, low, median, high, worst = map(self._y, level.quartiles_ms)
            painter.setPen(ink)
            painter.setBrush(tint)
            painter.drawLine(QLineF(x, best, x, worst))
            painter.drawRect(QRectF(x - _BOX_PX / 2, high, _BOX_PX, low - high))
            painter.drawLine(QLineF(x - _BOX_PX / 2, median, x + _BOX_PX / 2, median))
            for nth, time_ms in enumerate(level.dots_ms):
                painter.drawEllipse(QPointF(x + nth * 5 % 9 - 4, self._y(time_ms)), 1.2, 1.2)
            bests.append((QPointF(x, best), wins))
        painter.setPen(QPen(QColor(colours.text), 1.2))
        painter.drawPolyline([point for point, _ in bests])
        painter.setPen(Qt.PenStyle.NoPen)
        for point, wins in bests:
            painter.setBrush(QColor(colours.good if wins else colours.text))
            painter.drawEllipse(point, *[4.5 if wins else 2.5] * 2)


class ParametersTab(QFrame):
    trial_clicked = Signal(int)

    def __init__(self, model: RunModel) -> None:
        super().__init__()
        self._model = model
        self._shown: object = None
        self._redraws = Redraws(self, self._work_out, share=0.02)
        self._redraws.rest_s = (0.08, 5.0)
        self.group = small_choice("Kernel and shape", self._work_out)
        self.group.setMaximumWidth(560)
        hint = ElidedLabel("muted")
        hint.setText(_HINT)
        self.panels = _Panels()
        self.panels.chosen.connect(self.trial_clicked)
        scroll = QScrollArea(widgetResizable=True)
        scroll.setWidget(self.panels)
        scroll.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        top = hbox(self.group, hint, grow=hint, spacing=12)
        vbox(top, scroll, of=self, grow=scroll, spacing=8, margins=(8, 8, 4, 2))
        self.setProperty("look", "card")
        model.trials.loaded.connect(self._work_out)

    def refresh(self) -> None:
        self._redraws.request(at_once=not self._model.is_live)

    def showEvent(self, event: QShowEvent) -> None:
        self._work_out()

    def _work_out(self) -> None:
        if not self.isVisible():
            return
        from gpumon.gui.model.trial_matching import matching  # the first picture needs no pyarrow

        model, store = self._model, self._model.trials.current()
        if not store.count:
            reading = f"Reading {model.state.done:,} trials…"
            self.panels.show_parameters([], reading if model.state.done else "No trials.")
            return
        if self._shown == (store, store.count, model.stretch, self.group.currentIndex()):
            return
        (keys, named), shapes = groups(store), BriefShapes()
        for kernel, shape in list(named)[self.group.count() : _MAX_GROUPS]:
            brief = shapes.of(kernel, values_in(shape), model.state.trials.groups)
            self.group.addItem(f"{kernel} {brief}".strip())
        self._shown = store, store.count, model.stretch, self.group.currentIndex()
        rows = matching(store, [], model.stretch)
        rows = rows[keys[rows] == list(named.values())[self.group.currentIndex()]]
        is_compiled = np.isnan(store["time_ms"][rows]).all()
        self.panels.show_parameters(
            parameters(store, rows, "compile_ms" if is_compiled else "time_ms"),
            "No parameter varies among its timed trials.",
        )
