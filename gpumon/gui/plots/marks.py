"""Restarts, alerts and other actions, marked on the plots."""

from array import array
from typing import Any

import numpy as np
from PySide6.QtCore import QLineF, QRectF, Qt
from PySide6.QtGui import QColor, QImage, QPainter, QPicture

from gpumon.findings.log import announces_alarm
from gpumon.gui.kit import theme
from gpumon.gui.plots.plot_items import FillsView
from gpumon.legacy.sentences import notice_code
from gpumon.protocol.events import Notice
from gpumon.state.processes import worker_series
from gpumon.units import format_size
from gpumon.views.wording import status_label

_ALARMING = frozenset(("kill", "crash", "fail", "interrupt"))
_ROUTINE = frozenset(("restart", "retire"))
_MARKED = {*_ALARMING, *_ROUTINE, "limits", "pause", "continue", "stop", "resume", "budget"}
_MARKED |= {"shrink", "grow", "frozen", "suspend", "restart_job"}
_OF_A_SERIES = ("leak", "allocator_gap", "fragmentation", "throttled")
_FAINT_ABOVE, _TICKS_ABOVE = 40, 24
_TICK_PX = 4
_MAX_LABELS, _MAX_TRIED, _MAX_TOPICS = 5, 12, 100
LABELS_PX = 20
"""The height of the one row that they have."""


def _topic(notice: Notice) -> str:
    if notice.kind in _OF_A_SERIES and notice.series:
        is_note = notice.kind == "leak" and not announces_alarm(notice)
        return f"{notice.series[:30]}: {'growth' if is_note else status_label(notice.kind)}"
    action = "restart " if notice.kind == "restart" and notice_code(notice) == "on_request" else ""
    reason = None if notice.series else notice.reason
    return action + (reason or status_label(notice.kind))[:50]


def mark_label(notice: Notice) -> str:
    who = f"Worker {notice.worker}: " if notice.worker and not notice.series else ""
    freed = f", freed {format_size(notice.freed_bytes)}" if notice.freed_bytes else ""
    if gpu_bytes := notice.freed_gpu_bytes:
        host_bytes = (notice.freed_bytes or 0) - gpu_bytes
        freed = f", freed {format_size(gpu_bytes)} GPU + {format_size(host_bytes)} RSS"
    return who + _topic(notice) + freed


def _is_alarming(notice: Notice) -> bool:
    return notice.kind in _ALARMING or announces_alarm(notice)


def _colour_of(notice: Notice) -> QColor:
    colours = theme.current()
    colour = colours.worker(notice.worker) if notice.worker else colours.muted
    return QColor(colours.bad if _is_alarming(notice) else colour)


class MarkedNotices:
    def __init__(self) -> None:
        self.notices: list[Notice] = []
        self.times_s, self.are_routine, self._topics = array("d"), array("b"), array("i")
        self._numbers: dict[str, int] = {}
        self._all: list[Notice] = []
        self._seen, self.is_past = 0, False
        self._subjects: set[str] | None = None

    def narrow_to(self, subjects: set[str]) -> None:
        """Leave out what concerns any other worker or series."""
        if subjects != self._subjects:
            self._subjects, self._all = subjects, []

    def take(self, notices: list[Notice]) -> None:
        if notices is not self._all:
            del self.notices[:], self.times_s[:], self.are_routine[:], self._topics[:]
            self._all, self._seen, self._numbers = notices, 0, {}
        new = [each for each in notices[self._seen :] if each.kind in _MARKED or each.series]
        if subjects := self._subjects:
            named = ((n, n.series or (n.worker and worker_series(n.worker))) for n in new)
            new = [
                each for each, name in named if not name or name in subjects or each.kind == "died"
            ]
        self._seen, numbers = len(notices), self._numbers
        self.notices += new
        self.times_s.extend([each.time_s for each in new])
        self.are_routine.extend([each.kind in _ROUTINE for each in new])
        self._topics.extend([numbers.setdefault(_topic(each), len(numbers)) for each in new])

    def labels(self, span: slice) -> list[tuple[Notice, str]]:
        """One for each topic, at its latest mark. Alarms come first, and routine comes last."""
        topics = np.frombuffer(self._topics, np.intc)[span]
        counts, latest = np.bincount(topics), np.zeros(len(self._numbers), np.intp)
        latest[topics] = np.arange(span.start, span.stop)
        newest = sorted(latest[np.flatnonzero(counts)].tolist(), reverse=True)[:_MAX_TOPICS]
        found = [(self.notices[at], counts[self._topics[at]]) for at in newest]
        found.sort(key=lambda each: (not _is_alarming(each[0]), each[0].kind in _ROUTINE))
        return [
            (
                notice,
                mark_label(notice)
                if count == 1 or notice.series
                else f"{_topic(notice)} × {count:,}",
            )
            for notice, count in found[:_MAX_TRIED]
        ]

    def first_like(self, notice: Notice, span: slice) -> float:
        """When its topic is first marked, for a label that has no room at the latest mark."""
        return self.times_s[self._topics.index(self._numbers[_topic(notice)], span.start)]

    def span(self, start_s: float, end_s: float) -> slice:
        return slice(*np.searchsorted(np.frombuffer(self.times_s), (start_s, end_s)))


class Marks(FillsView):
    """A line for each action, and one row of labels, in which actions that are alike share one.

    Where recycling would fill the plot with lines, it is a row of ticks along the top.
    """

    def __init__(self, labelled: bool) -> None:
        super().__init__()
        self._labelled = labelled
        self.marked = MarkedNotices()
        self.boxes: dict[str, QRectF] = {}
        """The labels, as they were last drawn."""
        self._drawn: object = None
        self._picture: tuple[object, QPicture] = None, QPicture()

    def refresh(self) -> None:
        if self._drawn != (wanted := (len(self.marked.notices), self.marked.notices[-1:])):
            self._drawn = wanted
            self.setVisible(bool(wanted[0]))
            self.update()

    def paint(self, painter: QPainter, *_: Any) -> None:
        """A live plot is painted for each new point, and its marks seldom change."""
        view, area = self.boundingRect(), painter.transform().mapRect(self.boundingRect())
        if self._picture[0] != (wanted := (self._drawn, view, area, theme.current())):
            self._picture = wanted, QPicture()
            with QPainter(self._picture[1]) as recorder:
                recorder.setFont(painter.font())
                self._paint_marks(recorder, view, area)
        painter.resetTransform()
        self._picture[1].play(painter)

    def _paint_marks(self, painter: QPainter, view: QRectF, area: QRectF) -> None:
        span = self.marked.span(view.left(), view.right())
        offsets_s = np.frombuffer(self.marked.times_s)[span] - view.left()
        xs = np.rint(area.left() + offsets_s * area.width() / view.width())
        chosen = np.arange(len(xs))
        if len(xs) > _TICKS_ABOVE:
            routine = np.frombuffer(self.marked.are_routine, bool)[span]
            chosen = chosen[~routine]
            if self._labelled:
                self._paint_ticks(painter, xs[routine], area)
        chosen = chosen[np.diff(xs[chosen], append=np.inf) > 0]
        for index in chosen.tolist():
            colour, x = _colour_of(self.marked.notices[span.start + index]), float(xs[index])
            colour.setAlpha(110 if len(chosen) < _FAINT_ABOVE else 45)
            painter.setPen(colour)
            painter.drawLine(QLineF(x, area.top(), x, area.bottom()))
        if self._labelled and len(xs):
            self._paint_labels(painter, area, span)

    def _paint_ticks(self, painter: QPainter, xs: Any, area: QRectF) -> None:
        row = np.zeros(int(area.width()) + 2, np.uint32)
        row[(xs - area.left()).astype(np.intp)] = QColor(theme.current().outline).rgba()
        image = QImage(row.data, len(row), 1, QImage.Format.Format_ARGB32_Premultiplied)
        painter.drawImage(QRectF(area.left(), area.top(), len(row), _TICK_PX), image.copy())

    def _paint_labels(self, painter: QPainter, area: QRectF, span: slice) -> None:
        font, colours, view = painter.font(), theme.current(), self.boundingRect()
        font.setPointSizeF(font.pointSizeF() * 0.9)
        painter.setFont(font)
        painter.setBrush(QColor(colours.surface))
        metrics = painter.fontMetrics()
        self.boxes = {}
        for notice, text in self.marked.labels(span):
            width, px_per_s = metrics.horizontalAdvance(text) + 10, area.width() / view.width()
            times_s = notice.time_s, self.marked.first_like(notice, span)
            xs = (round(area.left() + (time_s - view.left()) * px_per_s) for time_s in times_s)
            places = (at for x in xs for at in (x, x - width))
            for left in (at for at in places if area.left() <= at <= area.right() - width):
                box = QRectF(left, area.top() + 1, width, metrics.height() + 1)
                is_free = not any(map(box.adjusted(-6, 0, 6, 0).intersects, self.boxes.values()))
                if is_free and len(self.boxes) < _MAX_LABELS:
                    self.boxes[text] = box
                    painter.setPen(_colour_of(notice))
                    painter.drawRect(box)
                    painter.setPen(QColor(colours.text))
                    painter.drawText(box, Qt.AlignmentFlag.AlignCenter, text)
                    break
