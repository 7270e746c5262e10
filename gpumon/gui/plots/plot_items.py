"""The pyqtgraph items that the plots are made of: axes, curves and forecasts."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPainterPath, QPen, QPolygonF

from gpumon.findings.kinds import level_of
from gpumon.findings.words.leaks import roughly
from gpumon.gui.kit import theme
from gpumon.gui.plots.reduce import Floats
from gpumon.protocol.events import Found
from gpumon.state.series import Series
from gpumon.units import format_clock, format_duration, format_ms, format_size

Ticks = list[tuple[float, list[float]]]
_TIME_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200)
_MANTISSAS = (
    (500, (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)),
    (180, (1, 1.5, 2, 3, 5, 7)),
    (70, (1, 2, 5)),
    (44, (1, 3)),
    (0, (1,)),
)
"""The ticks in a decade, by the pixels that a decade has."""
_MIN_ROW_PX, _MAX_ROWS = 22, 9
_MARGIN_PX = 8
_DAY_S = 86400
_CLOCK_FORMS = ((_DAY_S, "%a %d %b"), (3600, "%a %H:%M"), (60, "%H:%M"), (0, "%H:%M:%S"))


def _multiples(step: float, low: float, high: float) -> Ticks:
    return [(step, [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)])]


class _PlainAxis(pg.AxisItem):
    def setRange(self, low: float, high: float) -> None:
        """pyqtgraph's lays out a title again, and redraws an axis that has only its line."""
        self.range = [low, high]
        if self.style["showValues"]:
            self.picture = None
            self.update()


class TimeAxis(_PlainAxis):
    """The time into a run, or the time of day."""

    def __init__(self, side: str) -> None:
        super().__init__(side)
        self.shows_clock = False
        self.beginnings: list[tuple[float, float]] = []
        self._drawn: object = None

    def follow(self, beginnings: list[tuple[float, float]]) -> None:
        self.beginnings = beginnings
        if self._drawn != (wanted := (self.shows_clock, len(beginnings))):
            self._drawn, self.picture = wanted, None
            self.update()

    def moment(self, time_s: float) -> time.struct_time | None:
        """The run's clock stands still between an interruption and a resume."""
        if not self.beginnings:
            return None
        since = [each for each in self.beginnings if each[0] <= time_s] or self.beginnings[:1]
        try:
            return time.localtime(round(since[-1][1] + time_s - since[-1][0]))
        except (OverflowError, OSError, ValueError):
            return None

    def tickValues(self, low: float, high: float, pixels: float) -> Ticks:
        least = (high - low) * 90 / max(pixels, 1)
        step = next((s for s in _TIME_STEPS_S if s >= least), math.ceil(least / _DAY_S) * _DAY_S)
        low, shift_s = max(low, 0), 0
        if self.shows_clock and (moment := self.moment(whole := math.floor(low))):
            shift_s = moment.tm_hour * 3600 + moment.tm_min * 60 + moment.tm_sec - whole
        values = _multiples(step, low + shift_s, high + shift_s)[0][1]
        return [(step, [value - shift_s for value in values])]

    def tickStrings(self, values: list[float], scale: float, spacing: float) -> list[str]:
        moments = [each for each in map(self.moment, values) if each] if self.shows_clock else []
        if moments and len(moments) == len(values):
            form = next(form for least_s, form in _CLOCK_FORMS if spacing >= least_s)
            return [time.strftime(form, each) for each in moments]
        return [
            format_duration(value) if spacing >= 3600 and value else format_clock(value)
            for value in values
        ]


class SizeAxis(_PlainAxis):
    def tickValues(self, low: float, high: float, pixels: float) -> Ticks:
        least = max(1.0, (high - low) * max(_MIN_ROW_PX / max(pixels, 1), 1 / _MAX_ROWS))
        return _multiples(2 ** math.ceil(math.log2(least)), max(low, 0), high)

    def tickStrings(self, values: list[float], scale: float, spacing: float) -> list[str]:
        return [format_size(value) if value else "0" for value in values]


class NumberAxis(_PlainAxis):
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


def log_ticks(low: float, high: float, pixels: float) -> list[float]:
    decade_px = max(pixels, 1) / max(high - low, 1e-9)
    mantissas = next(each for room_px, each in _MANTISSAS if decade_px >= room_px)
    stride = math.ceil(_MIN_ROW_PX / decade_px)
    decades = range(math.floor(low / stride) * stride, math.ceil(high) + 1, stride)
    values = (decade + math.log10(mantissa) for decade in decades for mantissa in mantissas)
    return [value for value in values if low <= value <= high]


class LogTimeAxis(_PlainAxis):
    """For values that are the base-10 logarithm of milliseconds, or of a ratio."""

    is_ratio = False

    def tickValues(self, low: float, high: float, pixels: float) -> Ticks:
        return [(1, log_ticks(low, high, pixels))]

    def tickStrings(self, values: list[float], scale: float, spacing: float) -> list[str]:
        return [f"{10**v:,.4g}×" if self.is_ratio else format_ms(10**v) for v in values]


class FillsView(pg.GraphicsObject):
    def __init__(self) -> None:
        super().__init__()
        self._bounds = QRectF()

    def boundingRect(self) -> QRectF:
        return self._bounds

    def viewRangeChanged(self) -> None:
        self.prepareGeometryChange()
        self._bounds = QRectF(view.viewRect()) if (view := self.getViewBox()) else QRectF()

    def repaint_changes(self, old: Floats, new: Floats) -> None:
        """Each has a column a point, and its times first. A live plot changes only at its end."""
        shared = min(old.shape[1], new.shape[1])
        if old[:, : shared - 1].tobytes() != new[:, : shared - 1].tobytes() or shared < 2:
            self.update()
        elif old.tobytes() != new.tobytes() and (view := self.getViewBox()):
            area = QRectF(self._bounds)
            is_level = old[1, shared - 2] == old[1, shared - 1] == new[1, shared - 1]
            first = shared - (1 if is_level else 2)  # a level line only gets longer
            since_s = min(*old[0, first:].tolist(), *new[0, first:].tolist())
            area.setLeft(since_s - _MARGIN_PX * area.width() / max(1, view.width()))
            self.update(area)


class Curve(FillsView):
    """A line, left open at each NaN. It costs a fraction of pyqtgraph's, which finds its bounds."""

    def __init__(self, is_smooth: bool = True, style: Qt.PenStyle = Qt.PenStyle.SolidLine) -> None:
        super().__init__()
        self.points = np.empty((2, 0))
        self._path, self._pen = QPainterPath(), QPen(style)
        self._pen.setCosmetic(True)
        self._is_smooth = is_smooth
        self._ink: object = None

    def set_data(self, times_s: Floats, values: Floats, colour: str, width: float = 1) -> None:
        old, self.points = self.points, np.array((times_s, values), np.float64)
        if self._ink != (colour, width):
            self._ink = colour, width
            self._pen.setColor(colour)
            self._pen.setWidthF(width)
            self.update()
        self.setVisible(bool(len(values)))
        if old.tobytes() != self.points.tobytes():
            self._path = pg.arrayToQPath(*self.points, connect="finite")
            self.repaint_changes(old, self.points)

    def paint(self, painter: QPainter, *_: Any) -> None:
        painter.setRenderHint(QPainter.RenderHint.Antialiasing, self._is_smooth)
        painter.strokePath(self._path, self._pen)


class Cone(FillsView):
    """A forecast: the likely course, its range, and when it meets the limit."""

    def __init__(self) -> None:
        super().__init__()
        self.found: Found | None = None
        self._now_s = 0.0
        self.start = QPointF()

    def show_for(self, found: Found | None, now_s: float, curve: Series) -> None:
        """It starts at the curve's end, though a forecast counts from the curve's recent peaks."""
        self.found, self._now_s = found, now_s
        if found and found.forecast:
            self.start = QPointF(now_s, found.forecast.level_bytes)
            if curve.last is not None:
                self.start = QPointF(curve.times_s[-1], curve.last)
        self.setVisible(found is not None)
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
        left_s = forecast.reached_in_s(forecast.bytes_per_s) - (self._now_s - from_s)
        if left_s <= 0:  # the limit has been reached, or the forecast is out of date
            return

        def tip(bytes_per_s: float) -> QPointF:
            span_s = min(view.right() - from_s, forecast.reached_in_s(bytes_per_s))
            point = QPointF(from_s + span_s, forecast.level_bytes + bytes_per_s * span_s)
            return QPointF(transform.map(point))

        start, likely = transform.map(self.start), tip(forecast.bytes_per_s)
        high, low = tip(forecast.high_bytes_per_s), tip(forecast.low_bytes_per_s)
        area, colours = transform.mapRect(view), theme.current()
        colour = QColor(colours.bad if level_of(self.found) == "alarm" else colours.muted)
        faint = QColor(colour.red(), colour.green(), colour.blue(), 40)
        painter.resetTransform()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(faint)
        painter.drawPolygon(QPolygonF([start, high, QPointF(low.x(), high.y()), low]))
        painter.setPen(QPen(colour, 1.5, Qt.PenStyle.DashLine))
        painter.drawLine(start, likely)
        text = f"{format_size(forecast.limit_bytes)} in {roughly(left_s)}"
        text += ": all that\nother programs leave" * bool(self.found.facts.get("is_limit_shared"))
        size = painter.fontMetrics().size(0, text).toSizeF()
        x = min(likely.x(), area.right() - size.width() - 4)
        y = min(area.bottom() - size.height(), max(start.y(), low.y()) + 3)
        painter.drawText(QRectF(QPointF(x, y), size), Qt.AlignmentFlag.AlignRight, text)
