"""A sortable table over any list of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from PySide6.QtCore import QAbstractTableModel, QModelIndex, QPersistentModelIndex, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QStyledItemDelegate, QTableView

from gpumon.gui import theme
from gpumon.gui.widgets import tooltip

Row = TypeVar("Row")
_Index = QModelIndex | QPersistentModelIndex
_ROOT = QModelIndex()
_MAX_COLUMN_PX = 460
_MEASURED_ROWS = 24


@dataclass(frozen=True)
class Column(Generic[Row]):
    """With ``number``, a column is aligned right and sorts by that. An ``optional`` one is hidden
    until a row has something in it. ``tone`` names a colour of the theme. ``bar`` is the share of
    the cell to fill."""

    header: str
    text: Callable[[Row], str]
    number: Callable[[Row], float | None] | None = None
    tone: Callable[[Row], str | None] | None = None
    optional: bool = False
    help: str = ""
    bar: Callable[[Row], float | None] | None = None


class _Model(QAbstractTableModel, Generic[Row]):
    def __init__(self, columns: list[Column[Row]]) -> None:
        super().__init__()
        self.columns = columns
        self.rows: list[Row] = []
        self._order: tuple[int, Qt.SortOrder] | None = None

    def rowCount(self, parent: _Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.rows)

    def columnCount(self, parent: _Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.columns)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = 0) -> Any:
        if orientation != Qt.Orientation.Horizontal:
            return None
        column = self.columns[section]
        if role == Qt.ItemDataRole.DisplayRole:
            return column.header
        if role == Qt.ItemDataRole.ToolTipRole:
            return column.help or None
        return _alignment(column) if role == Qt.ItemDataRole.TextAlignmentRole else None

    def data(self, index: _Index, role: int = 0) -> Any:
        row, column = self.rows[index.row()], self.columns[index.column()]
        if role == _DISPLAY:
            return column.text(row)
        if role == _ALIGNMENT:
            return _alignment(column)
        if role == _FOREGROUND and column.tone and (tone := column.tone(row)):
            return QColor(getattr(theme.current(), tone))
        if role == _TOOLTIP and len(text := column.text(row)) > 24:
            return tooltip(text)
        return None

    def sort(self, column: int, order: Qt.SortOrder = Qt.SortOrder.AscendingOrder) -> None:
        self._order = (column, order) if column >= 0 else None
        self._resort()

    def append(self, rows: Sequence[Row]) -> None:
        if rows:
            self.beginInsertRows(_ROOT, len(self.rows), len(self.rows) + len(rows) - 1)
            self.rows += rows
            self.endInsertRows()
            self._resort()

    def reset(self, rows: Sequence[Row]) -> None:
        self.beginResetModel()
        self.rows = list(rows)
        self.endResetModel()
        self._resort()

    def _resort(self) -> None:
        if self._order is None:
            return
        column, descending = self.columns[self._order[0]], self._order[1].value == 1
        keys: list[Any] = list(map(column.number or column.text, self.rows))
        known = (n for n, key in enumerate(keys) if key is not None)
        order = sorted(known, key=keys.__getitem__, reverse=descending)
        order += (n for n, key in enumerate(keys) if key is None)  # last, in either direction
        self.layoutAboutToBeChanged.emit()
        self.rows = [self.rows[n] for n in order]
        for index in self.persistentIndexList():
            self.changePersistentIndex(index, self.index(order.index(index.row()), index.column()))
        self.layoutChanged.emit()


# Looked up once: data() runs for every role of every visible cell.
_DISPLAY = Qt.ItemDataRole.DisplayRole.value
_ALIGNMENT = Qt.ItemDataRole.TextAlignmentRole.value
_FOREGROUND = Qt.ItemDataRole.ForegroundRole.value
_TOOLTIP = Qt.ItemDataRole.ToolTipRole.value
_LEFT = (Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter).value
_RIGHT = (Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter).value


def _alignment(column: Column[Any]) -> int:
    return int(_RIGHT if column.number else _LEFT)


class _BarDelegate(QStyledItemDelegate):
    def paint(self, painter: QPainter, option: Any, index: _Index) -> None:
        super().paint(painter, option, index)
        model = index.model()
        assert isinstance(model, _Model)
        bar = model.columns[index.column()].bar
        share = bar(model.rows[index.row()]) if bar else None
        if share and share > 0:
            box, colour = option.rect.adjusted(4, 3, -2, -3), QColor(theme.current().accent)
            box.setWidth(max(2, round(box.width() * min(1, share))))
            colour.setAlpha(55)
            painter.fillRect(box, colour)


class Table(QTableView, Generic[Row]):
    def __init__(self, name: str, columns: list[Column[Row]], when_empty: str) -> None:
        super().__init__()
        self.when_empty = when_empty
        self._model = _Model(columns)
        self._wanted_px = [0] * len(columns)
        self.setModel(self._model)
        self.setAccessibleName(name)
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.setHorizontalScrollMode(QTableView.ScrollMode.ScrollPerPixel)
        self.setAlternatingRowColors(True)
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setTabKeyNavigation(False)
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 8)
        header = self.horizontalHeader()
        header.setStretchLastSection(True)
        header.setHighlightSections(False)
        header.setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        self.setSortingEnabled(True)
        for index, column in enumerate(columns):
            if column.bar:
                self.setItemDelegateForColumn(index, _BarDelegate(self))
        self._fit_columns([])

    @property
    def rows(self) -> list[Row]:
        return self._model.rows

    def selected(self) -> Row | None:
        chosen = self.selectionModel().selectedRows()
        return self.rows[chosen[0].row()] if chosen else None

    def append(self, rows: Sequence[Row]) -> None:
        """Stays scrolled to the newest row, unless the user has sorted, scrolled or selected."""
        if not rows:
            return
        bar = self.verticalScrollBar()
        unsorted = self.horizontalHeader().sortIndicatorSection() < 0
        following = unsorted and bar.value() == bar.maximum() and self.selected() is None
        self._model.append(rows)
        self._fit_columns(rows)
        if following:
            self.scrollToBottom()

    def replace(self, rows: Sequence[Row], identity: Callable[[Row], object]) -> None:
        """Keeps the selection and the scroll position."""
        selected, position = self.selected(), self.verticalScrollBar().value()
        sideways = self.horizontalScrollBar().value()
        self._model.reset(rows)
        self._fit_columns(rows)
        if selected is not None:
            for index, row in enumerate(self.rows):
                if identity(row) == identity(selected):
                    self.selectRow(index)
        self.updateGeometries()
        self.verticalScrollBar().setValue(position)
        self.horizontalScrollBar().setValue(sideways)

    def fit_height(self, rows: int) -> None:
        """Be exactly as high as this many rows."""
        bar, header = self.horizontalScrollBar(), self.horizontalHeader()
        around_px = header.sizeHint().height() + 2 * self.frameWidth()
        around_px += bar.sizeHint().height() if header.length() > self.width() else 0
        self.setFixedHeight(around_px + rows * self.verticalHeader().defaultSectionSize())

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if not self.rows:
            painter = QPainter(self.viewport())
            painter.setPen(QColor(theme.current().muted))
            painter.drawText(self.viewport().rect(), Qt.AlignmentFlag.AlignCenter, self.when_empty)

    def resizeEvent(self, event: QResizeEvent) -> None:
        bar = self.verticalScrollBar()
        at_end = 0 < bar.maximum() == bar.value()
        super().resizeEvent(event)
        if at_end:
            self.scrollToBottom()

    def _fit_columns(self, rows: Sequence[Row]) -> None:
        """Columns only widen, so that they stay still while rows arrive."""
        measure = self.fontMetrics().horizontalAdvance
        sample = [*rows[:: len(rows) // _MEASURED_ROWS + 1], *rows[-1:]]
        for index, column in enumerate(self._model.columns):
            texts = list(map(column.text, sample))
            if column.optional and not self._wanted_px[index]:
                first = next((text for row in rows if (text := column.text(row)) not in "–"), None)
                self.setColumnHidden(index, first is None)
                if first is None:
                    continue
                texts.append(first)
            wanted_px = min(_MAX_COLUMN_PX, max(map(measure, [column.header, *texts])) + 24)
            if wanted_px > self._wanted_px[index]:
                self._wanted_px[index] = wanted_px
                self.setColumnWidth(index, wanted_px)
