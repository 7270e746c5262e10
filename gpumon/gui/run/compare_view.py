"""Two runs in one tab: what changed, first, and then their curves overlaid."""

import bisect
import math

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Qt
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QSplitter, QWidget

from gpumon.gui.kit import theme
from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.banner import Banner
from gpumon.gui.kit.layouts import hbox, vbox
from gpumon.gui.kit.table import Table
from gpumon.gui.kit.widgets import ElidedLabel, button, small_choice
from gpumon.gui.plots.plot import Plot
from gpumon.gui.plots.plot_items import LogTimeAxis, SizeAxis
from gpumon.gui.plots.reduce import visible_curve
from gpumon.protocol import metrics
from gpumon.runlog.damage import as_sentence
from gpumon.runlog.source import Source
from gpumon.state.processes import TOTAL
from gpumon.state.run import RunState
from gpumon.state.series import Series
from gpumon.units import format_kernel, format_ms, format_size
from gpumon.views.comparison import CHANGES, OVERVIEW, Change, Comparison

_Pair = tuple[Series, Series]


class _Overlay(Plot):
    """One curve of each run, against the time since that run began. B's is drawn over A's."""

    def __init__(self, title: str, is_time: bool) -> None:
        super().__init__(title, LogTimeAxis("left") if is_time else SizeAxis("left"))
        self._is_time = is_time
        self.pair: _Pair = (Series(), Series())
        self.curves = [self.add(pg.PlotCurveItem(), z=z) for z in (1, 2)]
        self.show_time_axis(True)

    def draw_pair(self, start_s: float, end_s: float) -> None:
        self.view.setXRange(start_s, end_s, padding=0)
        pixels, known = max(100, int(self.view.width())), []
        for index, (series, curve) in enumerate(zip(self.pair, self.curves, strict=True)):
            times_s, values = visible_curve(series, start_s, end_s, pixels)
            pen = pg.mkPen(theme.current().nth(index), width=1.6 if len(values) < 1500 else 1)
            curve.setData(times_s, values, connect="finite", pen=pen, antialias=True)
            known += values[np.isfinite(values)].tolist()
        low, high = min(known, default=0), max(known, default=0 if self._is_time else 1 << 20)
        margin = max(0.1, 0.08 * (high - low))
        edges = (low - margin, high + margin) if self._is_time else (0, 1.08 * high)
        self.view.setYRange(*edges, padding=0)
        self.point_at(None)

    def point_at(self, time_s: float | None) -> None:
        super().point_at(time_s)
        entries: list[tuple[str | None, str]] = []
        for index, series in enumerate(self.pair):
            if time_s is None:
                value = series.last if self._is_time else series.peak
            else:
                at = bisect.bisect(series.times_s, time_s)
                value = series.values[at - 1] if at and time_s <= series.times_s[-1] else None
            if value is None or math.isnan(value):
                text = "–"
            else:
                word = "" if time_s is not None else "lowest " if self._is_time else "peak "
                text = word + (format_ms(10**value) if self._is_time else format_size(value))
            entries.append((theme.current().nth(index), f"{'AB'[index]}  {text}"))
        self.legend.set_entries(entries)


def _memory_curves(state: RunState) -> dict[str, Series]:
    """The host's total and the GPUs come first."""
    host, used = dict(state.curves.of(metrics.RSS)), state.curves.of(metrics.GPU_USED)
    total = {"Host total": host.pop(TOTAL)} if TOTAL in host else {}
    return total | {state.gpus.label(uuid): each for uuid, each in used.items()} | host


def _best_so_far(state: RunState, change: Change, side: int) -> Series:
    series, group = Series(), change.groups[side]
    for time_s, height in state.trials.best_so_far.get(group.key, ()) if group else ():
        series.add(time_s, height)
    series.add(state.time_s, series.last)
    return series


class CompareView(QWidget):
    def __init__(self, a: Source, b: Source) -> None:
        super().__init__()
        self._sources = a, b
        self.title = " vs ".join(each.origin.title or each.origin.name for each in self._sources)
        self.comparison: Comparison | None = None
        self._range: tuple[float, float] | None = None
        self._memory: tuple[dict[str, Series], dict[str, Series]] = ({}, {})
        self.headline, self._names = ElidedLabel("strong"), ElidedLabel("muted")
        self.problem = Banner()
        self._buttons = [button("S&wap A and B", self.swap), button("Read &again", self.load)]
        self.changes = Table("Best times", CHANGES, "")
        self.changes.selectionModel().selectionChanged.connect(lambda: self._choose_curves())
        what, of_a, of_b, change = OVERVIEW  # the values may be long, so they come last
        self.overview = Table("Failures, memory and environment", [what, change, of_a, of_b], "")
        self.overview.setSortingEnabled(False)
        self.memory, self.times = _Overlay("Memory", False), _Overlay("Best time", True)
        self._plots = self.memory, self.times
        self.which = small_choice("Which memory curve", self._choose_curves)
        self.memory.header.addWidget(self.which)
        for plot in self._plots:
            plot.moved.connect(lambda *edges_s: self._show_range(edges_s))
            plot.reset.connect(lambda: self._show_range(None))
            plot.hovered.connect(self._point_at)
        self._lay_out()
        self.load()

    def load(self) -> None:
        self.headline.setText("Reading both runs…")
        for each in self._buttons:
            each.setEnabled(False)
        sources = self._sources
        in_background(self, lambda: Comparison(*sources), self._show, self._fail, lambda _: None)

    def swap(self) -> None:
        self._sources = self._sources[::-1]
        self.load()

    def apply_theme(self) -> None:
        for plot in self._plots:
            plot.apply_theme()
        self._show_range(self._range)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._show_range(self._range)

    def _lay_out(self) -> None:
        down, across = Qt.Orientation.Vertical, Qt.Orientation.Horizontal
        plots, below, whole = QSplitter(down), QSplitter(across), QSplitter(down)
        for splitter, parts, sizes in (
            (plots, self._plots, [1000, 1000]),
            (below, (self.overview, plots), [950, 1050]),
            (whole, (self.changes, below), [800, 1200]),
        ):
            splitter.setChildrenCollapsible(False)
            splitter.setHandleWidth(10)
            for part in parts:
                splitter.addWidget(part)
            splitter.setSizes(sizes)
        words = vbox(self.headline, self._names, spacing=2)
        vbox(hbox(words, *self._buttons, grow=words), self.problem, whole, of=self, grow=whole)

    def _fail(self, message: str) -> None:
        self.headline.setText("The runs could not be compared.")
        self.problem.say(message)
        self._buttons[1].setEnabled(True)

    def _show(self, comparison: Comparison) -> None:
        self.comparison, sides = comparison, (comparison.a, comparison.b)
        for each in self._buttons:
            each.setEnabled(True)
        warnings = [text for source in self._sources for text in source.damage.warnings]
        self.problem.say(" ".join(map(as_sentence, warnings)), "warn")
        self.headline.setText(comparison.headline)
        names = (f"{side.name} ({side.origin.id or side.origin.place})" for side in sides)
        self._names.setText("A: {}      B: {}".format(*names))
        self._memory = _memory_curves(sides[0].state), _memory_curves(sides[1].state)
        chosen = self.which.currentText()
        self.which.clear()
        self.which.addItems(list(self._memory[0] | self._memory[1]))
        self.which.setCurrentText(chosen)
        self.which.setVisible(self.which.count() > 0)
        self.changes.setVisible(bool(comparison.changes))
        self.times.setVisible(any(side.state.trials.best_so_far for side in sides))
        self.overview.replace(comparison.overview(), lambda row: row[0])
        self.changes.replace(comparison.changes, lambda each: (each.kernel, each.group.shape))
        if comparison.changes and self.changes.selected() is None:
            self.changes.selectRow(0)
        self._choose_curves()

    def _choose_curves(self) -> None:
        of_a, of_b = (each.get(self.which.currentText(), Series()) for each in self._memory)
        self.memory.pair = of_a, of_b
        if self.comparison and (change := self.changes.selected()):
            a, b = self.comparison.a.state, self.comparison.b.state
            self.times.pair = _best_so_far(a, change, 0), _best_so_far(b, change, 1)
            name = format_kernel(change.group.kernel, change.group.shape)
            self.times.title.setText(f"Best time: {name[:40]}")
        self._show_range(self._range)

    def _show_range(self, edges_s: tuple[float, float] | None) -> None:
        self._range = edges_s
        sides = (self.comparison.a, self.comparison.b) if self.comparison else ()
        whole = (0.0, max([1.0, *(side.state.time_s for side in sides)]))
        for plot in self._plots:
            plot.draw_pair(*(edges_s or whole))

    def _point_at(self, time_s: float | None) -> None:
        for plot in self._plots:
            plot.point_at(time_s)
