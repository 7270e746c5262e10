"""Every GPU at a glance, and the chosen one in detail, on the timeline's own time axis."""

import functools
from typing import Any

import numpy as np
from PySide6.QtCore import QRect, QRectF, QSize, Qt
from PySide6.QtGui import QColor, QFont, QImage, QPainter, QPen, QResizeEvent
from PySide6.QtWidgets import QListWidget, QStyle, QStyledItemDelegate, QWidget

from gpumon.gui.kit import theme
from gpumon.gui.kit.layouts import FLUSH, hbox
from gpumon.gui.kit.widgets import ElidedLabel, label, restyle
from gpumon.gui.model.run_model import RunModel
from gpumon.gui.plots.gpu_detail import GaugePlot, SharesPlot, memory_layers
from gpumon.gui.plots.plot import Plot
from gpumon.gui.plots.plot_stack import PlotStack
from gpumon.gui.plots.raster import area_pixels, image_of
from gpumon.state.run import RunState
from gpumon.views import gpus

_TILE_CHARACTERS = 44
_LEAST_LINES, _MOST_LINES = 4.1, 9
"""A tile's height, in lines of text."""


class _TileDelegate(QStyledItemDelegate):
    def __init__(self, tiles: "GpuTiles") -> None:
        super().__init__(tiles)
        self._tiles = tiles

    def sizeHint(self, option: Any, index: Any) -> QSize:
        return QSize(1, self._tiles.tile_px)

    def paint(self, painter: QPainter, option: Any, index: Any) -> None:
        tiles, colours = self._tiles, theme.current()
        row, is_chosen = tiles.rows[index.row()], option.state & QStyle.StateFlag.State_Selected
        tone = row.trouble.tone if row.trouble else None
        edge = colours.accent if is_chosen else getattr(colours, tone or "border")
        box: QRect = option.rect.adjusted(0, 0, 0, -4)
        painter.save()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(QPen(QColor(edge), width := 2 if is_chosen else 1))
        painter.setBrush(QColor(getattr(colours, f"{tone}_tint" if tone else "surface")))
        painter.drawRoundedRect(QRectF(box).adjusted(*[width / 2] * 2, *[-width / 2] * 2), 6, 6)
        box.adjust(9, 4, -9, -5)
        chart, bold = tiles.chart_in(box), QFont(option.font)
        painter.fillRect(chart, QColor(colours.window))
        painter.drawImage(chart, tiles.chart_of(row, chart.size()))
        bold.setWeight(QFont.Weight.DemiBold)
        side = box.adjusted(chart.width() + 8, chart.top() - box.top(), 0, 0)
        memory, load = tiles.words[index.row()]
        left, right = Qt.AlignmentFlag.AlignLeft, Qt.AlignmentFlag.AlignRight
        name_px = self._write(painter, box, row.label, left, bold, colours.text)
        words = row.trouble.words if row.trouble else gpus.model_of(row)
        ink = getattr(colours, tone or "muted")
        box.setLeft(box.left() + name_px + 10)
        self._write(painter, box, words, right, bold if tone else option.font, ink)
        line_px = option.fontMetrics.height()
        side.setTop(max(side.top() - 2, side.center().y() - line_px))
        self._write(painter, side, memory, right, option.font, colours.text)
        self._write(painter, side.translated(0, line_px), load, right, option.font, colours.muted)
        painter.restore()

    @staticmethod
    def _write(painter: QPainter, box: QRect, text: str, side: Any, font: QFont, ink: str) -> int:
        painter.setFont(font)
        painter.setPen(QColor(ink))
        text = painter.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, box.width())
        return painter.drawText(box, side | Qt.TextFlag.TextDontClip, text).width()


class GpuTiles(QListWidget):
    """They share the height between them, so that eight need no scrolling."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[gpus.GpuRow] = []
        self.words: list[tuple[str, str]] = []
        self._view: tuple[RunState, float, float] | None = None
        self._charts: dict[str, QImage] = {}
        self.setAccessibleName("GPUs")
        self.setProperty("look", "tiles")
        self.setItemDelegate(_TileDelegate(self))
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setFixedWidth(_TILE_CHARACTERS * self.fontMetrics().horizontalAdvance("0"))

    @property
    def tile_px(self) -> int:
        lines = (self.viewport().height() // max(1, len(self.rows))) / self.fontMetrics().height()
        return int(min(max(lines, _LEAST_LINES), _MOST_LINES) * self.fontMetrics().height())

    def show_stretch(self, state: RunState, start_s: float, end_s: float) -> None:
        self._view, self._charts = (state, start_s, end_s), {}
        self.viewport().update()

    def show_rows(self, state: RunState) -> None:
        self.rows = rows = gpus.rows(state)
        self.words = [gpus.in_brief(state, row) for row in rows]
        self.setVisible(len(rows) > 1)
        self.addItems([""] * (len(rows) - self.count()))
        while self.count() > len(rows):
            self.takeItem(self.count() - 1)
        for index, row in enumerate(rows):  # for a screen reader
            said = (row.label, row.trouble.words if row.trouble else "", *self.words[index])
            self.item(index).setText(", ".join(filter(None, said)))

    def chart_in(self, box: QRect) -> QRect:
        metrics = self.fontMetrics()
        words_px = metrics.horizontalAdvance("100% · 88 °C · 888 W")
        return box.adjusted(0, metrics.height() + 2, -words_px - 12, 0)

    def chart_of(self, row: gpus.GpuRow, size: QSize) -> QImage:
        """Its memory over the stretch in view, out of all that it has."""
        if (uuid := row.gpu.uuid) not in self._charts and self._view:
            (state, *span_s), size = self._view, size * self.devicePixelRatioF()
            layers = memory_layers(state, uuid, np.linspace(span_s[0], span_s[1], size.width() + 1))
            tops = np.array([each.top for each in layers])
            tops /= row.gpu.total_bytes or np.fmax.reduce(tops, axis=None, initial=1)
            pixels = area_pixels(tops, [each.colour for each in layers], max(1, size.height()))
            self._charts[uuid] = image_of(pixels).copy()
        return self._charts[uuid]

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._charts = {}
        self.doItemsLayout()
        self.scrollTo(self.currentIndex())


class GpuStack(PlotStack):
    def __init__(self, model: RunModel) -> None:
        memory, gauges = SharesPlot(), [GaugePlot(gauge) for gauge in gpus.GAUGES]
        weights: dict[Plot, int] = dict(zip((memory, *gauges), (15, 5, 5, 6), strict=True))
        super().__init__(model, weights)
        self.memory, self.gauges, self.tiles = memory, gauges, GpuTiles()
        self.name, self.trouble, self.facts = label("", "title"), label(), ElidedLabel("muted")
        self.trouble.setProperty("pill", "plain")
        words = (self.name, self.trouble, self.facts)
        heading = hbox(*words, grow=self.facts, spacing=10, margins=(10, 0, 0, 0))
        self._layout.insertLayout(0, heading)
        self._layout.addStretch(0)  # for a GPU that reports nothing
        self.setAccessibleName("The chosen GPU's plots")
        self._chosen = self._troubled = ""
        """Until the user chooses, the GPU that is worst off is shown, and stays once it is well."""
        self._told: object = None
        self.tiles.currentRowChanged.connect(self._choose)
        self.tiles.clicked.connect(lambda index: self._choose(index.row()))  # if it was current

    def draw(self, only_news: bool = False) -> None:
        if self._told != (wanted := (self._model.version, self._chosen)):
            self._troubled = next(iter(gpus.troubles(self._state)), self._troubled)
            self._told, uuid = (
                wanted,
                self._chosen or self._troubled or gpus.first_used(self._state),
            )
            only_news &= uuid == self.memory.uuid
            self._turn_to(uuid)
        super().draw(only_news)

    def _draw_more(self, state: RunState) -> None:
        self.tiles.show_stretch(state, *self.span_s)

    def _turn_to(self, uuid: str) -> None:
        state, tiles, self.memory.uuid = self._state, self.tiles, uuid
        for plot in self.gauges:
            plot.uuid = uuid
        self._marked.narrow_to({state.gpus.label(uuid), *state.curves.holders(uuid)})
        tiles.blockSignals(True)
        tiles.show_rows(state)
        for index, row in enumerate(tiles.rows):
            if row.gpu.uuid == uuid:
                if index != tiles.currentRow():
                    tiles.setCurrentRow(index)
                self.name.setText(row.label)
                self.facts.setText("  ·  ".join(gpus.particulars(state, row)))
                self.trouble.setText(row.trouble.words if row.trouble else "")
                self.trouble.setVisible(bool(row.trouble))
                restyle(self.trouble, "pill", row.trouble.tone if row.trouble else "plain")
        tiles.blockSignals(False)

    def _choose(self, index: int) -> None:
        self._chosen = self.tiles.rows[index].gpu.uuid if index >= 0 else ""
        self._draw_soon()


class GpusTab(QWidget):
    def __init__(self, model: RunModel) -> None:
        super().__init__()
        self._model = model

    @functools.cached_property
    def stack(self) -> GpuStack:
        """Made when it is first seen, so that a run opens no later for it."""
        stack = GpuStack(self._model)
        hbox(stack.tiles, stack, of=self, grow=stack, spacing=8, margins=FLUSH)
        return stack

    def refresh(self) -> None:
        self.stack.refresh()
