"""The pyqtgraph items that the plots are made of: axes, action marks, bands and forecasts."""

import bisect
import itertools
import math
from collections.abc import Callable
from typing import Any, get_args

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QLineF, QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPainterPath, QPen, QPolygonF

from gpumon.analysis.diagnosis.advice import roughly
from gpumon.gui import theme
from gpumon.gui.reduce import Floats
from gpumon.protocol import Found, Notice
from gpumon.records import FindingKind
from gpumon.units import format_clock, format_ms, format_size

Ticks = list[tuple[float, list[float]]]
_TIME_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200)
_MANTISSAS = ((125, (1, 1.5, 2, 3, 5, 7)), (55, (1, 2, 5)), (34, (1, 3)), (0, (1,)))
"""The ticks in a decade, by the pixels that a decade has."""
_MIN_ROW_PX = 22
_ALARMING = ("kill", "crash", "fail", "interrupt", *get_args(FindingKind))
MARKED_KINDS = (
    *_ALARMING,
    *("restart", "retire", "limits", "pause", "continue", "stop", "resume", "budget"),
    *("shrink", "grow", "frozen", "suspend", "restart_job"),
)


def _multiples(step: float, low: float, high: float) -> Ticks:
    return [(step, [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)])]


class TimeAxis(pg.AxisItem):
    def tickValues(self, low: float, high: float, pixels: float) -> Ticks:
        least = (high - low) * 90 / max(pixels, 1)
        step = next((s for s in _TIME_STEPS_S if s >= least), math.ceil(least / 86400) * 86400)
        return _multiples(step, max(low, 0), high)

    def tickStrings(self, values: list[float], scale: float, spacing: float) -> list[str]:
        return [format_clock(value) for value in values]


class SizeAxis(pg.AxisItem):
    def tickValues(self, low: float, high: float, pixels: float) -> Ticks:
        least = max(1.0, (high - low) * _MIN_ROW_PX / max(pixels, 1))
        return _multiples(2 ** math.ceil(math.log2(least)), max(low, 0), high)

    def tickStrings(self, values: list[float], scale: float, spacing: float) -> list[str]:
        return [format_size(value) if value else "0" for value in values]


class NumberAxis(pg.AxisItem):
    def __init__(self, show: Callable[[float], str], side: str = "left") -> None:
        super().__init__(side)
        self._show, self._least_px = show, _MIN_ROW_PX if side == "left" else 70
        self._least = 1e-12 if side == "left" else 1

    def tickValues(self, low: float, high: float, pixels: float) -> Ticks:
        least = max(self._least, (high - low) * self._least_px / max(pixels, 1))
        decade = 10.0 ** math.floor(math.log10(least))
        return _multiples(next(n * decade for n in (1, 2, 5, 10) if n * decade >= least), low, high)

    def tickStrings(self, values: list[float], scale: float, spacing: float) -> list[str]:
        return [self._show(value) if value else "0" for value in values]


class LogTimeAxis(pg.AxisItem):
    """For values that are the base-10 logarithm of milliseconds."""

    def tickValues(self, low: float, high: float, pixels: float) -> Ticks:
        decade_px = max(pixels, 1) / max(high - low, 1e-9)
        mantissas = next(each for room_px, each in _MANTISSAS if decade_px >= room_px)
        stride = math.ceil(_MIN_ROW_PX / decade_px)
        decades = range(math.floor(low / stride) * stride, math.ceil(high) + 1, stride)
        values = (decade + math.log10(mantissa) for decade in decades for mantissa in mantissas)
        return [(1, [value for value in values if low <= value <= high])]

    def tickStrings(self, values: list[float], scale: float, spacing: float) -> list[str]:
        return [format_ms(10**value) for value in values]


def mark_label(notice: Notice) -> str:
    who = f"Worker {notice.worker}: " if notice.worker else ""
    freed = f", freed {format_size(notice.freed_bytes)}" if notice.freed_bytes else ""
    action = "restart " if notice.kind == "restart" and notice.reason == "on request" else ""
    return f"{who}{action}{notice.reason or notice.kind}"[:70] + freed


class _FillsView(pg.GraphicsObject):
    def boundingRect(self) -> QRectF:
        return QRectF(self.viewRect() or QRectF())

    def viewRangeChanged(self) -> None:
        self.prepareGeometryChange()


class Band(_FillsView):
    """The area under a curve, left open at its gaps."""

    def __init__(self) -> None:
        super().__init__()
        self.path, self._colour = QPainterPath(), QColor()

    def set_data(self, times_s: Floats, values: Floats, colour: str) -> None:
        self.path, self._colour = QPainterPath(), QColor(colour)
        known = np.pad(~np.isnan(values), 1)
        for start, end in np.flatnonzero(known[1:] != known[:-1]).reshape(-1, 2):
            x = np.pad(times_s[start:end], 1, mode="edge")
            self.path.addPath(pg.arrayToQPath(x, np.pad(values[start:end], 1)))
        self.update()

    def paint(self, painter: QPainter, *_: Any) -> None:
        painter.fillPath(self.path, self._colour)


class Cone(_FillsView):
    """A forecast: the likely course, its range, and when it meets the limit."""

    def __init__(self) -> None:
        super().__init__()
        self.found: Found | None = None
        self._now_s = 0.0

    def show_for(self, found: Found | None, now_s: float) -> None:
        self.found, self._now_s = found, now_s
        self.update()

    def height_at(self, time_s: float) -> float:
        if not self.found or not (forecast := self.found.forecast) or time_s < self._now_s:
            return 0
        rise_bytes = forecast.high_bytes_per_s * (time_s - self.found.time_s)
        return min(forecast.limit_bytes, forecast.level_bytes + rise_bytes)

    def paint(self, painter: QPainter, *_: Any) -> None:
        view, transform = self.boundingRect(), painter.transform()
        if not self.found or not (forecast := self.found.forecast) or view.right() < self._now_s:
            return
        from_s = self.found.time_s

        def tip(bytes_per_s: float) -> QPointF:
            span_s = min(view.right() - from_s, forecast.reached_in_s(bytes_per_s))
            point = QPointF(from_s + span_s, forecast.level_bytes + bytes_per_s * span_s)
            return QPointF(transform.map(point))

        start, likely = tip(1e-9), tip(forecast.bytes_per_s)
        start.setX(transform.map(QPointF(from_s, 0)).x())
        high, low = tip(forecast.high_bytes_per_s), tip(forecast.low_bytes_per_s)
        area, colour = transform.mapRect(view), QColor(theme.current().bad)
        faint = QColor(colour.red(), colour.green(), colour.blue(), 40)
        painter.resetTransform()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(faint)
        painter.drawPolygon(QPolygonF([start, high, QPointF(low.x(), high.y()), low]))
        painter.setPen(QPen(colour, 1.5, Qt.PenStyle.DashLine))
        painter.drawLine(start, likely)
        left_s = forecast.reached_in_s(forecast.bytes_per_s) - (self._now_s - from_s)
        text = f"{format_size(forecast.limit_bytes)} in {roughly(left_s)}"
        metrics = painter.fontMetrics()
        x = min(likely.x(), area.right() - metrics.horizontalAdvance(text) - 4)
        y = min(area.bottom() - 4, max(start.y(), low.y()) + metrics.height())
        painter.drawText(QPointF(x, y), text)


class Marks(_FillsView):
    """A line for each action, all in one item, and labels for as many as fit, newest first."""

    def __init__(self, labelled: bool) -> None:
        super().__init__()
        self._labelled = labelled
        self.notices: list[Notice] = []

    def between(self, start_s: float, end_s: float) -> list[Notice]:
        first, last = (
            bisect.bisect_left(self.notices, time_s, key=lambda notice: notice.time_s)
            for time_s in (start_s, end_s)
        )
        return self.notices[first:last]

    def paint(self, painter: QPainter, *_: Any) -> None:
        view, transform, colours = self.boundingRect(), painter.transform(), theme.current()
        area = transform.mapRect(view)
        by_pixel = {
            round(transform.map(QPointF(notice.time_s, 0)).x()): notice
            for notice in self.between(view.left(), view.right())
        }
        painter.resetTransform()
        font = painter.font()
        font.setPointSizeF(font.pointSizeF() * 0.9)
        painter.setFont(font)
        metrics = painter.fontMetrics()
        labels: list[tuple[QRectF, str, QColor]] = []
        for x, notice in reversed(by_pixel.items()):
            colour = QColor(colours.worker(notice.worker) if notice.worker else colours.muted)
            colour = QColor(colours.bad) if notice.kind in _ALARMING else colour
            faint = QColor(colour)
            faint.setAlpha(110 if len(by_pixel) < 40 else 45)
            painter.setPen(faint)
            painter.drawLine(QLineF(x, area.top(), x, area.bottom()))
            if self._labelled and len(labels) < 12:
                text = mark_label(notice)
                width, height = metrics.horizontalAdvance(text) + 10, metrics.height() + 1
                sides = [at for at in (x, x - width) if area.left() <= at <= area.right() - width]
                for left, row in itertools.product(sides, range(2)):
                    box = QRectF(left, area.top() + row * (height + 2) + 1, width, height)
                    if not any(box.adjusted(-4, 0, 4, 0).intersects(each[0]) for each in labels):
                        labels.append((box, text, colour))
                        break
        for box, text, colour in labels:
            painter.setPen(colour)
            painter.setBrush(QColor(colours.surface))
            painter.drawRect(box)
            painter.setPen(QColor(colours.text))
            painter.drawText(box, Qt.AlignmentFlag.AlignCenter, text)
