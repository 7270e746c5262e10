"""The pyqtgraph items that the plots are made of: axes and action marks."""

import bisect
import itertools
import math
from typing import Any

import pyqtgraph as pg
from PySide6.QtCore import QLineF, QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter

from gpumon.gui import theme
from gpumon.protocol import Notice
from gpumon.units import format_clock, format_ms, format_size

Ticks = list[tuple[float, list[float]]]
_TIME_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200)
_MANTISSAS = ((125, (1, 1.5, 2, 3, 5, 7)), (55, (1, 2, 5)), (34, (1, 3)), (0, (1,)))
"""The ticks in a decade, by the pixels that a decade has."""
_MIN_ROW_PX = 22
_ALARMING = ("kill", "crash", "fail", "interrupt")
MARKED_KINDS = (
    *_ALARMING,
    *("restart", "retire", "limits", "pause", "continue", "stop", "resume", "budget"),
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


class Marks(pg.GraphicsObject):
    """A line for each action, all in one item, and labels for as many as fit, newest first."""

    def __init__(self, labelled: bool) -> None:
        super().__init__()
        self._labelled = labelled
        self.notices: list[Notice] = []

    def boundingRect(self) -> QRectF:
        return QRectF(self.viewRect() or QRectF())

    def viewRangeChanged(self) -> None:
        self.prepareGeometryChange()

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
