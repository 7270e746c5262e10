"""The Summary tab, which lays out ``views.summary``."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PySide6.QtCore import QPointF, Qt, Signal
from PySide6.QtGui import QColor, QFontDatabase, QPainter, QPaintEvent
from PySide6.QtWidgets import (
    QApplication,
    QBoxLayout,
    QFrame,
    QGridLayout,
    QLabel,
    QScrollArea,
    QSizePolicy,
    QToolButton,
    QWidget,
)

from gpumon.gui.kit import theme
from gpumon.gui.kit.layouts import FLUSH, Spring, hbox, vbox
from gpumon.gui.kit.widgets import ElidedLabel, label, tool_button
from gpumon.gui.model.run_model import RunModel
from gpumon.gui.plots.reduce import visible_curve
from gpumon.state.series import Series
from gpumon.views import summary, winners
from gpumon.views.columns import Grid

_TITLE_PX = 130
_CURVE_PX = 200
_MAX_FINDINGS, _MAX_LINES = 3, 8
_TALL_PX = 900
_ONE_LINE, _LONG_CELL = 125, 28
_WORD_PX = 320
_MAX_TEXT = 1500
_TOP = Qt.AlignmentFlag.AlignTop


def _text(text: str, look: str = "", wrap: bool = True) -> QLabel:
    made = label(text[:_MAX_TEXT], look, wrap)
    made.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    made.setAlignment(_TOP)
    made.setMinimumWidth(60 * wrap)  # or a long path would widen the page
    return made


def _code(text: str) -> QLabel:
    made = _text(text, "command")
    made.setFont(QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont))
    return made


def _link(text: str, on_click: Callable[[], object]) -> QToolButton:
    made = tool_button(text, on_click)
    made.setProperty("look", "inline")
    made.setFixedHeight(made.fontMetrics().height())
    return made


def _frame(look: str) -> QFrame:
    made = QFrame()
    made.setProperty("look", look)
    return made


def _table(grid: Grid[Any]) -> QGridLayout:
    """Of labels, so that a long config wraps and is never cut."""
    cells, columns = QGridLayout(), grid.filled()
    cells.setHorizontalSpacing(18)
    cells.setVerticalSpacing(5)
    for across, column in enumerate(columns):
        texts = [column.header, *map(column.text, grid.rows)]
        is_long = max(map(len, texts)) > _LONG_CELL
        cells.setColumnStretch(across, max(map(len, texts)) * is_long)
        for down, text in enumerate(texts):
            cell = _text(text, "" if down else "muted", is_long)
            measure = cell.fontMetrics().horizontalAdvance
            if column.number:
                cell.setAlignment(_TOP | Qt.AlignmentFlag.AlignRight)
            if is_long:  # as wide as it needs, if there is room
                cell.setMinimumWidth(min(max(map(measure, text.split(" "))) + 4, _WORD_PX))
                cell.setMaximumWidth(max(map(measure, texts)) + 4)
            cells.addWidget(cell, down, across)
    cells.setColumnStretch(len(columns), 1)
    return cells


class _Curve(QWidget):
    """The whole run's, from zero to its peak."""

    def __init__(self, series: Series, end_s: float) -> None:
        super().__init__()
        self._end_s = max(end_s, 1e-3)
        self._times_s, self._values = visible_curve(series, 0, self._end_s, _CURVE_PX)

    def paintEvent(self, event: QPaintEvent) -> None:
        known, box = np.isfinite(self._values), self.rect().adjusted(0, 4, -1, -4)
        if not (known.any() and (peak := self._values[known].max()) > 0):
            return
        across = box.width() * self._times_s[known] / self._end_s
        down = box.bottom() - box.height() * self._values[known] / peak
        line = [*map(QPointF, across.tolist(), down.tolist())]
        feet = [QPointF(end.x(), box.bottom()) for end in (line[-1], line[0])]
        painter, colours = QPainter(self), theme.current()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(QColor(colours.selection))
        painter.drawPolygon([*line, *feet])
        painter.setPen(QColor(colours.accent))
        painter.drawPolyline(line)


class SummaryTab(QScrollArea):
    moment_chosen = Signal(float)
    trial_chosen = Signal(int)
    page_asked = Signal(str)

    def __init__(self, model: RunModel) -> None:
        super().__init__(widgetResizable=True)
        self.setAccessibleName("Summary")
        self._model = model
        self._version: object = None
        self._shown: dict[str, tuple[object, QWidget]] = {}
        self._tiles, self._card = hbox(spacing=8), _frame("card")
        self._sections = vbox(of=self._card, spacing=0, margins=(16, 0, 16, 0))
        self.setWidget(page := QWidget())
        vbox(self._tiles, self._card, Spring(1), of=page, spacing=8, margins=(0, 2, 0, 0))

    @property
    def _most_rows(self) -> int:
        """Of winners, which must leave room for the answers under them."""
        return 14 if self.window().height() >= _TALL_PX else 6

    def refresh(self) -> None:
        """Only what has changed is made again, so that a selection of text lasts."""
        state, origin = self._model.state, self._model.source.origin
        if self._version == (version := (self._model.version, origin, self._most_rows)):
            return
        before, self._shown, self._version = self._shown, {}, version

        def keep(name: str, content: object, make: Callable[[], QWidget]) -> QWidget:
            is_same = name in before and before[name][0] == content
            self._shown[name] = before.pop(name) if is_same else (content, make())
            return self._shown[name][1]

        for place, tile in enumerate(summary.tiles(state)):
            made = keep(tile.heading, (tile[:3], state.time_s), partial(self._tile, tile))
            self._tiles.insertWidget(place, made, 3 if tile.curve else 2)
        sections = summary.sections(origin, state)
        for place, each in enumerate(sections):
            rows = each.grid.rows
            cells = [
                [column.text(row) for column in each.grid.columns]
                for row in winners.a_few(each.grid, self._most_rows).rows
            ]
            content = place, each.title, each.statements, cells, len(rows)
            made = keep(each.question, content, partial(self._section, each, place))
            self._sections.insertWidget(place, made)
        self._card.setVisible(bool(sections))
        for _, widget in before.values():
            widget.hide()
            widget.deleteLater()

    def _tile(self, tile: summary.Tile) -> QWidget:
        made, remark = _frame("card"), ElidedLabel("muted")
        made.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        remark.setText(tile.remark)
        lines = vbox(label(tile.heading, "muted"), label(tile.figure, "figure"), remark, spacing=0)
        row = hbox(lines, of=made, spacing=14, margins=(16, 6, 12, 6))
        if tile.curve:
            row.addWidget(_Curve(tile.curve, tile.end or self._model.state.time_s), 1)
        return made

    def _section(self, section: summary.Section, place: int) -> QWidget:
        made, title = _frame("row" if place else ""), _text(section.title, "strong")
        title.setFixedWidth(_TITLE_PX)
        body, rows, statements = vbox(spacing=7), section.grid.rows, section.statements
        if rows:
            body.addLayout(_table(winners.a_few(section.grid, self._most_rows)))
        if len(rows) > self._most_rows:
            body.addLayout(self._page_link(f"All {len(rows):,} kernels and shapes", "Best"))
        most = _MAX_FINDINGS if section.question == "findings" else None
        for each in statements[:most]:
            body.addWidget(self._statement(each))
        if most and statements[most:]:
            body.addLayout(self._page_link("All findings", "Findings"))
        hbox(title, body, of=made, grow=body, margins=(0, 9, 0, 9))
        return made

    def _page_link(self, text: str, page: str) -> QBoxLayout:
        return hbox(_link(text, lambda: self.page_asked.emit(page)), Spring(1))

    def _statement(self, said: summary.Statement) -> QWidget:
        text = _text(said.text)
        after: list[QWidget] = []
        if said.label:
            after.append(_text(said.label, "muted", wrap=False))
        if said.trial is not None:
            after.append(_link("Show", lambda: self.trial_chosen.emit(said.trial)))
        elif said.time_s is not None:
            after.append(_link("Show", lambda: self.moment_chosen.emit(said.time_s)))
        lines = vbox(first := hbox(text, grow=text, spacing=12), spacing=3)
        for each in after:
            first.addWidget(each, 0, _TOP)
        if said.detail:
            lines.addWidget(_text(said.detail, "muted"))
        if listing := said.listing.splitlines():
            cut = ["…"] * (len(listing) > _MAX_LINES)
            lines.addWidget(_code("\n".join([*listing[:1], *cut, *listing[1:][-_MAX_LINES:]])))
        if said.command:
            command, copy = (
                _code(said.command),
                tool_button("Copy", lambda: self._copy(said.command)),
            )
            copy.setAccessibleName("Copy the command")
            if said.detail or len(said.text + said.command) > _ONE_LINE:
                lines.addLayout(hbox(command, copy, grow=command, spacing=6))
            else:
                text.setWordWrap(False)
                text.setAlignment(Qt.AlignmentFlag.AlignVCenter)
                first.setStretch(0, 0)
                first.addLayout(hbox(command, copy, grow=command, spacing=6), 1)
        dot = _text("●" if said.tone else "", wrap=False)
        dot.setProperty("tone", said.tone)
        parts = [dot, lines] if said.tone else [lines]
        hbox(*parts, of=(made := QWidget()), grow=lines, spacing=7, margins=FLUSH)
        return made

    def _copy(self, command: str) -> None:
        QApplication.clipboard().setText(command)
        self._model.answered.emit("Copied the command.")
