"""Restarts, alerts and other actions, marked on the plots."""

import itertools
from array import array
from typing import Any

import numpy as np
from PySide6.QtCore import QLineF, QRectF, Qt
from PySide6.QtGui import QColor, QImage, QPainter

from gpumon.findings.log import announces_alarm
from gpumon.gui.kit import theme
from gpumon.gui.plots.plot_items import FillsView
from gpumon.legacy.sentences import notice_code
from gpumon.protocol.events import Notice
from gpumon.units import format_size

_ALARMING = frozenset(("kill", "crash", "fail", "interrupt"))
_ROUTINE = frozenset(("restart", "retire"))
_MARKED = {*_ALARMING, *_ROUTINE, "limits", "pause", "continue", "stop", "resume", "budget"}
_MARKED |= {"shrink", "grow", "frozen", "suspend", "restart_job"}
_FAINT_ABOVE, _TICKS_ABOVE = 40, 100
_TICK_PX = 4
_MAX_LABELS, _MAX_TRIED = 12, 40


def mark_label(notice: Notice) -> str:
    who = f"Worker {notice.worker}: " if notice.worker else ""
    freed = f", freed {format_size(notice.freed_bytes)}" if notice.freed_bytes else ""
    if gpu_bytes := notice.freed_gpu_bytes:
        host_bytes = (notice.freed_bytes or 0) - gpu_bytes
        freed = f", freed {format_size(gpu_bytes)} GPU + {format_size(host_bytes)} RSS"
    action = "restart " if notice.kind == "restart" and notice_code(notice) == "on_request" else ""
    if notice.kind == "leak" and not announces_alarm(notice):
        return "growth"
    return f"{who}{action}{notice.reason or notice.kind}"[:70] + freed


class MarkedNotices:
    def __init__(self) -> None:
        self.notices: list[Notice] = []
        self.times_s, self.are_routine = array("d"), array("b")
        self._all: list[Notice] = []
        self._seen = 0

    def take(self, notices: list[Notice]) -> None:
        if notices is not self._all:
            del self.notices[:], self.times_s[:], self.are_routine[:]
            self._all, self._seen = notices, 0
        new = [each for each in notices[self._seen :] if each.kind in _MARKED or each.series]
        self._seen = len(notices)
        self.notices += new
        self.times_s.extend([each.time_s for each in new])
        self.are_routine.extend([each.kind in _ROUTINE for each in new])

    def span(self, start_s: float, end_s: float) -> slice:
        return slice(*np.searchsorted(np.frombuffer(self.times_s), (start_s, end_s)))


class Marks(FillsView):
    """A line for each action, and labels for as many as fit, newest first.

    Where recycling would fill the plot with lines, it is a row of ticks along the top.
    """

    def __init__(self, labelled: bool) -> None:
        super().__init__()
        self._labelled = labelled
        self.marked = MarkedNotices()

    def paint(self, painter: QPainter, *_: Any) -> None:
        view, colours = self.boundingRect(), theme.current()
        area, span = painter.transform().mapRect(view), self.marked.span(view.left(), view.right())
        offsets_s = np.frombuffer(self.marked.times_s)[span] - view.left()
        xs = np.rint(area.left() + offsets_s * area.width() / view.width())
        chosen = np.arange(len(xs))
        painter.resetTransform()
        if len(xs) > _TICKS_ABOVE:
            routine = np.frombuffer(self.marked.are_routine, bool)[span]
            chosen = chosen[~routine]
            if self._labelled:
                self._paint_ticks(painter, xs[routine], area)
        chosen = chosen[np.diff(xs[chosen], append=np.inf) > 0]
        marks = []
        for index in chosen[::-1].tolist():
            notice, x = self.marked.notices[span.start + index], float(xs[index])
            colour = QColor(colours.worker(notice.worker) if notice.worker else colours.muted)
            if notice.kind in _ALARMING or announces_alarm(notice):
                colour = QColor(colours.bad)
            faint = QColor(colour)
            faint.setAlpha(110 if len(chosen) < _FAINT_ABOVE else 45)
            painter.setPen(faint)
            painter.drawLine(QLineF(x, area.top(), x, area.bottom()))
            marks.append((x, notice, colour))
        if self._labelled:
            self._paint_labels(painter, area, marks[:_MAX_TRIED])

    def _paint_ticks(self, painter: QPainter, xs: Any, area: QRectF) -> None:
        row = np.zeros(int(area.width()) + 2, np.uint32)
        row[(xs - area.left()).astype(np.intp)] = QColor(theme.current().outline).rgba()
        image = QImage(row.data, len(row), 1, QImage.Format.Format_ARGB32_Premultiplied)
        painter.drawImage(QRectF(area.left(), area.top(), len(row), _TICK_PX), image)

    def _paint_labels(
        self, painter: QPainter, area: QRectF, marks: list[tuple[float, Notice, QColor]]
    ) -> None:
        font, colours = painter.font(), theme.current()
        font.setPointSizeF(font.pointSizeF() * 0.9)
        painter.setFont(font)
        metrics = painter.fontMetrics()
        boxes: list[QRectF] = []
        for x, notice, colour in marks:
            text = mark_label(notice)
            width, height = metrics.horizontalAdvance(text) + 10, metrics.height() + 1
            sides = [at for at in (x, x - width) if area.left() <= at <= area.right() - width]
            for left, row in itertools.product(sides, range(2)):
                box = QRectF(left, area.top() + row * (height + 2) + 1, width, height)
                padded = box.adjusted(-4, 0, 4, 0)
                if len(boxes) < _MAX_LABELS and not any(map(padded.intersects, boxes)):
                    boxes.append(box)
                    painter.setPen(colour)
                    painter.setBrush(QColor(colours.surface))
                    painter.drawRect(box)
                    painter.setPen(QColor(colours.text))
                    painter.drawText(box, Qt.AlignmentFlag.AlignCenter, text)
                    break
