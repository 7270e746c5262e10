"""A sortable table over any list of rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic

from PySide6.QtCore import (
    QAbstractTableModel,
    QItemSelectionModel,
    QModelIndex,
    QPersistentModelIndex,
    QSize,
    Qt,
    QTimer,
)
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QStyledItemDelegate, QTableView

from gpumon.gui.kit import theme
from gpumon.gui.kit.steady import Steady
from gpumon.gui.kit.widgets import tooltip
from gpumon.views.columns import BLANKS, Column, Row

_Index = QModelIndex | QPersistentModelIndex
_ROOT = QModelIndex()
_MAX_COLUMN_PX, _MAX_LAST_PX = 640, 200
"""The last one stretches."""
_MEASURED_ROWS, _ROWS_IN_VIEW = 12, 45
_MIN_WRAPPED_PX, _WORD_PX = 300, 70
_SWATCH_PX = 9
_Select = QItemSelectionModel.SelectionFlag


class _Model(QAbstractTableModel, Generic[Row]):
    def __init__(self, columns: list[Column[Row]]) -> None:
        super().__init__()
        self.columns = columns
        self.rows: Sequence[Row] = []
        self.shares: dict[int, list[float]] = {}
        """How much of each cell its bar fills, by column."""

    def rowCount(self, parent: _Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.rows)

    def columnCount(self, parent: _Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.columns)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = 0) -> Any:
        if orientation != _HORIZONTAL:
            return None
        column = self.columns[section]
        if role == _DISPLAY:
            return column.header
        if role == _TOOLTIP:
            return tooltip(column.help) or None
        return _alignment(column) if role == _ALIGNMENT else None

    def data(self, index: _Index, role: int = 0) -> Any:
        if role not in _ROLES:
            return None
        row, column = self.rows[index.row()], self.columns[index.column()]
        if role == _DISPLAY:
            return (column.brief or column.text)(row)
        if role == _ALIGNMENT:
            return _alignment(column)
        if role == _FOREGROUND and column.tone and (tone := column.tone(row)):
            return QColor(getattr(theme.current(), tone))
        if role == _DECORATION and column.swatch:
            series = column.swatch(row)  # with none it is clear, so that texts stay in line
            return QColor(theme.current().process(series) if series else "transparent")
        if role == _TOOLTIP and len(text := column.text(row)) > 24:
            return tooltip(text)
        return None

    def show(self, rows: Sequence[Row]) -> None:
        """Never a reset, which would lose the keyboard's place and lay out every row again."""
        before, after = len(self.rows), len(rows)
        if after > before:
            self.beginInsertRows(_ROOT, before, after - 1)
        elif after < before:
            self.beginRemoveRows(_ROOT, after, before - 1)
        self.rows = rows
        for index, column in enumerate(self.columns):
            if column.bar:
                lengths = [column.bar(row) or 0 for row in rows]
                longest = max([1, *lengths])
                self.shares[index] = [length / longest for length in lengths]
        if after > before:
            self.endInsertRows()
        elif after < before:
            self.endRemoveRows()


# Looked up once: data() runs for every role of every visible cell.
_HORIZONTAL = Qt.Orientation.Horizontal
_DISPLAY = Qt.ItemDataRole.DisplayRole.value
_ALIGNMENT = Qt.ItemDataRole.TextAlignmentRole.value
_FOREGROUND = Qt.ItemDataRole.ForegroundRole.value
_DECORATION = Qt.ItemDataRole.DecorationRole.value
_TOOLTIP = Qt.ItemDataRole.ToolTipRole.value
_ROLES = {_DISPLAY, _ALIGNMENT, _FOREGROUND, _DECORATION, _TOOLTIP}
_LEFT = (Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter).value
_RIGHT = (Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter).value


def _alignment(column: Column[Any]) -> int:
    return int(_RIGHT if column.number else _LEFT)


class _BarDelegate(QStyledItemDelegate):
    def paint(self, painter: QPainter, option: Any, index: _Index) -> None:
        super().paint(painter, option, index)
        model = index.model()
        assert isinstance(model, _Model)
        if (share := model.shares[index.column()][index.row()]) > 0:
            box, colour = option.rect.adjusted(4, 3, -2, -3), QColor(theme.current().accent)
            box.setWidth(max(2, round(box.width() * share)))
            colour.setAlpha(55)
            painter.fillRect(box, colour)


class Table(QTableView, Generic[Row]):
    """A subclass with very many rows replaces ``sorted_rows``, ``position_of``, ``example_in``."""

    def __init__(self, name: str, columns: list[Column[Row]], when_empty: str) -> None:
        super().__init__()
        self.when_empty, self.columns = when_empty, columns
        self._model = _Model(columns)
        self._unsorted: Sequence[Row] = []
        self._identity: Callable[[Row], object] = id
        self._wanted_px = [0] * len(columns)
        self.wrapped: int | None = None
        """A column that is never cut. It takes the room that the others leave, on more lines."""
        self._wrapping = (0, 1)
        self.steady = Steady(self)
        self.setModel(self._model)
        self.setAccessibleName(name)
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.setHorizontalScrollMode(QTableView.ScrollMode.ScrollPerPixel)
        self.setAlternatingRowColors(True)
        self.setShowGrid(False)
        self.setIconSize(QSize(_SWATCH_PX, _SWATCH_PX))
        self.setWordWrap(False)
        self.setTabKeyNavigation(False)
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 8)
        header = self.horizontalHeader()
        header.setStretchLastSection(True)
        header.setHighlightSections(False)
        header.setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        self.setSortingEnabled(True)
        header.sortIndicatorChanged.connect(lambda: self._show(self._unsorted))
        for index, column in enumerate(columns):
            if column.bar:
                self.setItemDelegateForColumn(index, _BarDelegate(self))
        self._refit = QTimer(self, singleShot=True, interval=150)
        self._refit.timeout.connect(lambda: self._fit_columns(self.rows))
        self.verticalScrollBar().actionTriggered.connect(lambda _: self._refit.start())
        header.sortIndicatorChanged.connect(lambda: self._refit.start())
        self._fit_columns([])

    @property
    def rows(self) -> Sequence[Row]:
        return self._model.rows

    def selected(self) -> Row | None:
        return next(iter(self.all_selected()), None)

    def all_selected(self) -> list[Row]:
        return [self.rows[index.row()] for index in self.selectionModel().selectedRows()]

    def select(self, row: Row | None, scroll: bool = True) -> None:
        position = None if row is None else self.position_of(row)
        self._select_positions([] if position is None else [position])
        if position is not None and scroll:
            self.scrollTo(self._model.index(position, max(0, self.columnAt(0))))

    def grow_to(self, rows: Sequence[Row], follow: bool = True) -> None:
        """Rows that the user is aiming at stay where they are until then."""
        self.steady.run(lambda: self.show_now(rows, follow), at_once=not len(self.rows))

    def show_now(self, rows: Sequence[Row], follow: bool) -> None:
        """Stays scrolled to the newest row, unless the user has sorted, scrolled or selected."""
        bar = self.verticalScrollBar()
        unsorted = self.horizontalHeader().sortIndicatorSection() < 0
        following = follow and unsorted and bar.value() == bar.maximum() and self.selected() is None
        self._show(rows)
        self._fit_columns(rows)
        if following:
            self.scrollToBottom()

    def replace(self, rows: Sequence[Row], identity: Callable[[Row], object]) -> None:
        """Keeps the selection and the scroll position."""
        self._identity = identity
        self.grow_to(list(rows), follow=False)

    def sorted_rows(self, rows: Sequence[Row], column: int, descending: bool) -> Sequence[Row]:
        sorted_by = self.columns[column]
        keys: list[Any] = list(map(sorted_by.number or sorted_by.order or sorted_by.text, rows))
        known = (n for n, key in enumerate(keys) if key is not None)
        order = sorted(known, key=keys.__getitem__, reverse=descending)
        order += (n for n, key in enumerate(keys) if key is None)  # last, in either direction
        return [rows[n] for n in order]

    def position_of(self, row: Row) -> int | None:
        wanted = self._identity(row)
        return next((n for n, each in enumerate(self.rows) if self._identity(each) == wanted), None)

    def example_in(self, column: int, rows: Sequence[Row]) -> str | None:
        """The text of a cell that is not empty."""
        texts = map(self.columns[column].brief or self.columns[column].text, rows)
        return next((text for text in texts if text not in BLANKS), None)

    def fit_height(self, rows: int) -> None:
        """Be exactly as high as this many rows."""
        bar, header = self.horizontalScrollBar(), self.horizontalHeader()
        around_px = header.sizeHint().height() + 2 * self.frameWidth()
        around_px += bar.sizeHint().height() if header.length() > self.width() else 0
        self.setFixedHeight(around_px + rows * self.verticalHeader().defaultSectionSize())

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if not len(self.rows):
            painter = QPainter(self.viewport())
            painter.setPen(QColor(theme.current().muted))
            flags = Qt.AlignmentFlag.AlignCenter.value | Qt.TextFlag.TextWordWrap.value
            painter.drawText(self.viewport().rect().adjusted(24, 0, -24, 0), flags, self.when_empty)

    def resizeEvent(self, event: QResizeEvent) -> None:
        bar = self.verticalScrollBar()
        at_end = 0 < bar.maximum() == bar.value()
        super().resizeEvent(event)
        self._wrap()
        if at_end and self.selected() is None:
            self.scrollToBottom()

    def _show(self, rows: Sequence[Row]) -> None:
        header, selection = self.horizontalHeader(), self.selectionModel()
        chosen = self.all_selected()
        self._unsorted = rows
        if (column := header.sortIndicatorSection()) >= 0:
            descending = header.sortIndicatorOrder() == Qt.SortOrder.DescendingOrder
            rows = self.sorted_rows(rows, column, descending)
        selection.blockSignals(True)  # the same rows stay selected, wherever they now are
        if len(rows) < len(self.rows):
            selection.clear()
        self._model.show(rows)
        positions = [at for at in map(self.position_of, chosen) if at is not None]
        if chosen:
            self._select_positions(positions)
        selection.blockSignals(False)
        if len(positions) < len(chosen):
            selection.selectionChanged.emit(selection.selection(), selection.selection())
        self.viewport().update()

    def _select_positions(self, positions: list[int]) -> None:
        selection, was_automatic = self.selectionModel(), self.hasAutoScroll()
        self.setAutoScroll(False)
        if not positions:
            selection.clearSelection()
        for nth, position in enumerate(positions):
            how = _Select.Rows | (_Select.Select if nth else _Select.ClearAndSelect)
            selection.setCurrentIndex(self._model.index(position, 0), how)
        self.setAutoScroll(was_automatic)

    def _fit_columns(self, rows: Sequence[Row]) -> None:
        """To those in view and a sample. They only widen, so that they stay still as rows come."""
        measure = self.fontMetrics().horizontalAdvance
        top = max(0, self.rowAt(0))
        in_view = self.rows[top : top + _ROWS_IN_VIEW]
        sample = [*rows[:: len(rows) // _MEASURED_ROWS + 1], *rows[-2:], *in_view]
        if self.wrapped is not None and rows:
            text = self.columns[self.wrapped].text
            sample.append(max(rows, key=lambda row: len(text(row))))
        for index, column in enumerate(self.columns):
            texts = [column.header]
            if column.optional and not self._wanted_px[index]:
                example = self.example_in(index, rows)
                self.setColumnHidden(index, example is None)
                if example is None:
                    continue
                texts.append(example)
            widest_px = max(map(measure, {*texts, *map(column.brief or column.text, sample)}))
            most_px = _MAX_LAST_PX if column is self.columns[-1] else _MAX_COLUMN_PX
            most_px = widest_px + 24 if index == self.wrapped else most_px
            wanted_px = min(most_px, widest_px + 24 + 2 * _SWATCH_PX * bool(column.swatch))
            if wanted_px > self._wanted_px[index]:
                self._wanted_px[index] = wanted_px
                self.setColumnWidth(index, wanted_px)
        self._wrap()

    def _wrap(self) -> None:
        if (index := self.wrapped) is None:
            return
        whole_px, metrics = self._wanted_px[index], self.fontMetrics()
        room_px = max(_MIN_WRAPPED_PX, self.viewport().width() - sum(self._wanted_px) + whole_px)
        lines = 1 if whole_px <= room_px else math.ceil(whole_px / (room_px - _WORD_PX))
        if self._wrapping != (wanted := (min(whole_px, room_px), lines)):
            self._wrapping = wanted
            self.setWordWrap(lines > 1)
            self.setColumnWidth(index, wanted[0])
            self.verticalHeader().setDefaultSectionSize(lines * metrics.height() + 8)


class LiveTable(Table[Row]):
    """Its rows are values that ``read`` makes anew, and it repaints only if they differ."""

    def __init__(
        self,
        name: str,
        columns: list[Column[Row]],
        when_empty: str,
        read: Callable[[], list[Row]],
        identity: Callable[[Row], object] = lambda row: row,
    ) -> None:
        super().__init__(name, columns, when_empty)
        self._read, self._identity = read, identity
        self.follows = False

    def refresh(self) -> None:
        self.steady.run(self._reread, at_once=not len(self.rows))

    def _reread(self) -> None:
        if (rows := self._read()) != self._unsorted:
            self.show_now(rows, self.follows)
