"""This machine's runs, as a table that keeps itself current while it is in view."""

import time
from pathlib import Path
from typing import Any

import msgspec
from PySide6.QtCore import QTimer, Signal
from PySide6.QtGui import QPainter
from PySide6.QtWidgets import QHeaderView, QStyle, QStyledItemDelegate

from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.pacing import Sight, is_seen
from gpumon.gui.kit.table import Table
from gpumon.runlog.contents import size_on_disk
from gpumon.runlog.listing import ListedRun, listed_runs
from gpumon.views.columns import Column
from gpumon.views.run_list import COLUMNS

_EVERY_S = 1.0
_SHARE = 0.01
"""Of the time, however many runs there are and however slow their file system is."""
_ID: Column[ListedRun] = Column("Id", lambda run: run.id, tone=lambda run: "muted")


class _KeepsItsColour(QStyledItemDelegate):
    """The first row begins selected, and its health must still show."""

    def initStyleOption(self, option: Any, index: Any) -> None:
        super().initStyleOption(option, index)
        option.state &= ~QStyle.StateFlag.State_Selected

    def paint(self, painter: QPainter, option: Any, index: Any) -> None:
        if option.state & QStyle.StateFlag.State_Selected:
            painter.fillRect(option.rect, option.palette.highlight())
        super().paint(painter, option, index)


class RunList(Table[ListedRun]):
    listed = Signal()

    def __init__(self, when_none: str, leave_out: str = "") -> None:
        super().__init__("Runs", [*COLUMNS, _ID], "Looking…")
        self._when_none, self._leave_out = when_none, leave_out
        self._is_listing = self._is_outdated = False
        self._runs: list[ListedRun] | None = None
        self._sized: dict[ListedRun, ListedRun] = {}
        self.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 14)
        for index, column in enumerate(COLUMNS):
            if column.tone:
                self.setItemDelegateForColumn(index, _KeepsItsColour(self))
        header = self.horizontalHeader()
        header.setStretchLastSection(False)
        header.setSectionResizeMode(len(COLUMNS) - 1, QHeaderView.ResizeMode.Stretch)
        self._next = QTimer(self, singleShot=True)
        self._next.timeout.connect(self.list_again)
        Sight(self, lambda _: self.list_again())

    def list_again(self) -> None:
        self._is_outdated = self._is_listing
        if is_seen(self) and not self._is_listing:
            self._is_listing = True
            in_background(self, self._list, self._take, self._fail, discard=lambda _: None)

    def _list(self) -> tuple[list[ListedRun], float]:
        """On a thread. A run is sized again only when its row changes."""
        began_s = time.monotonic()
        runs = [run for run in listed_runs(sizes=False) if run.path != self._leave_out]
        cost_s = time.monotonic() - began_s
        self._sized = {
            run: self._sized.get(run)
            or msgspec.structs.replace(run, size_bytes=size_on_disk(Path(run.path)))
            for run in runs
        }
        return [*self._sized.values()], cost_s

    def _take(self, listing: tuple[list[ListedRun], float]) -> None:
        runs, cost_s = listing
        self._is_listing, self.when_empty = False, self._when_none
        self._next.start(
            0 if self._is_outdated else round(1000 * min(15, max(_EVERY_S, cost_s / _SHARE)))
        )
        if runs != self._runs:
            was_empty, self._runs = not self._runs, runs
            self.replace(runs, identity=lambda run: run.path)
            if was_empty and runs:
                self.select(self.rows[0])
            self.listed.emit()

    def _fail(self, problem: str) -> None:
        self._take(([], 1))
        self.when_empty = problem
