"""The Summary tab, which lays out ``views.summary``."""

from collections.abc import Callable
from typing import Any

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QFontDatabase
from PySide6.QtWidgets import (
    QApplication,
    QFrame,
    QGridLayout,
    QLabel,
    QScrollArea,
    QToolButton,
    QWidget,
)

from gpumon.gui.kit.layouts import FLUSH, Spring, hbox, vbox
from gpumon.gui.kit.widgets import ElidedLabel, label, tool_button
from gpumon.gui.model.run_model import RunModel
from gpumon.views import summary
from gpumon.views.columns import Grid

_TITLE_PX = 130
_MAX_ROWS = 8
_MAX_TEXT = 1500
_TOP = Qt.AlignmentFlag.AlignTop


def _text(text: str, look: str = "", wrap: bool = True) -> QLabel:
    made = label(text[:_MAX_TEXT], look, wrap)
    made.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    made.setAlignment(_TOP)
    return made


def _link(text: str, on_click: Callable[[], object]) -> QToolButton:
    made = tool_button(text, on_click)
    made.setProperty("look", "link")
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
        texts = [column.header, *map(column.text, grid.rows[:_MAX_ROWS])]
        is_long = max(map(len, texts)) > 36
        cells.setColumnStretch(across, max(map(len, texts)) * is_long)
        for down, text in enumerate(texts):
            cell = _text(text, "" if down else "muted", is_long)
            if column.number:
                cell.setAlignment(_TOP | Qt.AlignmentFlag.AlignRight)
            cells.addWidget(cell, down, across)
    cells.setColumnStretch(len(columns), 1)
    return cells


class SummaryTab(QScrollArea):
    moment_chosen = Signal(float)
    trial_chosen = Signal(int)
    winners_asked = Signal()

    def __init__(self, model: RunModel) -> None:
        super().__init__(widgetResizable=True)
        self.setAccessibleName("Summary")
        self._model = model
        self._shown: dict[str, tuple[object, QWidget]] = {}
        self._tiles, self._card = hbox(spacing=8), _frame("card")
        self._sections = vbox(of=self._card, spacing=0, margins=(16, 0, 16, 0))
        self.setWidget(page := QWidget())
        vbox(self._tiles, self._card, Spring(1), of=page, spacing=8, margins=(0, 2, 0, 0))

    def refresh(self) -> None:
        """Only what has changed is made again, so that a selection of text lasts."""
        state, before = self._model.state, self._shown
        self._shown = {}

        def keep(name: str, content: object, make: Callable[[], QWidget]) -> QWidget:
            is_same = name in before and before[name][0] == content
            self._shown[name] = before.pop(name) if is_same else (content, make())
            return self._shown[name][1]

        for place, tile in enumerate(summary.tiles(state)):
            made = keep(tile.heading, tile, lambda tile=tile: self._tile(tile))  # type: ignore[misc]
            self._tiles.insertWidget(place, made, 1)
        for place, each in enumerate(summary.sections(self._model.source.origin, state)):
            rows = each.grid.rows
            cells = [[column.text(row) for column in each.grid.columns] for row in rows[:_MAX_ROWS]]
            content = place, each.title, each.statements, cells, len(rows)
            made = keep(each.question, content, lambda e=each, n=place: self._section(e, n))  # type: ignore[misc]
            self._sections.insertWidget(place, made)
        for _, widget in before.values():
            widget.hide()
            widget.deleteLater()

    def _tile(self, tile: summary.Tile) -> QWidget:
        made, remark = _frame("card"), ElidedLabel("muted")
        remark.setText(tile.remark)
        lines = label(tile.heading, "muted"), label(tile.figure, "figure"), remark
        vbox(*lines, of=made, spacing=0, margins=(16, 8, 16, 8))
        return made

    def _section(self, section: summary.Section, place: int) -> QWidget:
        made, title = _frame("row" if place else ""), _text(section.title, "strong")
        title.setFixedWidth(_TITLE_PX)
        body = vbox(spacing=8)
        if rows := section.grid.rows:
            body.addLayout(_table(section.grid))
        if len(rows) > _MAX_ROWS:
            body.addLayout(hbox(_link(f"All {len(rows):,}", self.winners_asked.emit), Spring(1)))
        for each in section.statements:
            body.addWidget(self._statement(each))
        hbox(title, body, of=made, grow=body, margins=(0, 11, 0, 11))
        return made

    def _statement(self, said: summary.Statement) -> QWidget:
        lines = vbox(_text(said.text), spacing=3)
        if said.detail:
            lines.addWidget(_text(said.detail, "muted"))
        if said.command:
            command = _text(said.command, "command")
            command.setFont(QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont))
            copy = tool_button("Copy", lambda: self._copy(said.command))
            lines.addLayout(hbox(command, copy, grow=command))
        row = hbox(lines, of=(made := QWidget()), grow=lines, margins=FLUSH)
        if said.trial is not None:
            row.addWidget(_link("Show", lambda: self.trial_chosen.emit(said.trial)), 0, _TOP)
        elif said.time_s is not None:
            row.addWidget(_link("Show", lambda: self.moment_chosen.emit(said.time_s)), 0, _TOP)
        return made

    def _copy(self, command: str) -> None:
        QApplication.clipboard().setText(command)
        self._model.answered.emit("Copied the command.")
