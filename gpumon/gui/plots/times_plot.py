"""Kernel times: a dot a trial, the best so far of each shape, and a cross for each failure."""

import math
from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QPointF, Signal
from PySide6.QtGui import QColor

from gpumon.gui.kit import theme
from gpumon.gui.plots.plot import NEAR_PX, Entry, Plot
from gpumon.gui.plots.plot_items import LogTimeAxis
from gpumon.gui.plots.raster import DotRaster
from gpumon.gui.plots.reduce import Floats
from gpumon.protocol.events import Trial
from gpumon.state.dots import height_of
from gpumon.state.run import RunState
from gpumon.units import format_kernel, format_ms, format_values
from gpumon.views import wording

_MAX_ROUND_DOTS = 200
_MAX_BEST_LINES = 10
"""Above each other. More would hide the dots."""
_COLOURS = 8
_CROSS_PX, _ARM_PX = 8, 3
_FAILURE_STRIP_PX = 16
_TITLES = {"compile_only": "Compile times", "interpreted": "Interpreted times"}


class TimesPlot(Plot):
    trial_clicked = Signal(int)

    def __init__(self) -> None:
        super().__init__("Kernel times", LogTimeAxis("left"))
        self.dots: list[Any] = []
        self.crowd = self.add(DotRaster(), z=1)
        self.crosses = self.add(pg.PlotCurveItem(connect="pairs", antialias=True), z=2)
        self.ring = self.add(pg.ScatterPlotItem(size=13, brush=None), z=8)
        self.selected_trial: Trial | None = None
        self._best_curve = self.add(pg.PlotCurveItem(), z=3)
        self._state: RunState | None = None
        self._in_view = np.empty((4, 0))
        """The columns of ``Dots``."""
        self._drawn: object = None
        self._failure_height = 0.0

    def draw(self, state: RunState, start_s: float, end_s: float) -> None:
        super().draw(state, start_s, end_s)
        colours, self._state = theme.current(), state
        news = (start_s, end_s, state.done, state.is_live, id(state.curves.dots), colours)
        if self._drawn == (wanted := (*news, self.view.size(), self.selected_trial)):
            return
        self._drawn = wanted
        self.title.setText(_TITLES.get(state.plan.timing if state.plan else "", "Kernel times"))
        span = slice(*np.searchsorted(np.frombuffer(state.curves.dots.times_s), (start_s, end_s)))
        dots = np.array([np.frombuffer(column)[span] for column in state.curves.dots.columns])
        self._in_view = dots
        times_s, heights, kernels, _ = dots
        timed = ~np.isnan(heights)
        self._fit(heights[timed])
        self._draw_dots(times_s[timed], heights[timed], kernels[timed], len(state.trials.kernels))
        failures_s = times_s[~timed & (kernels >= 0)]
        if len(failures_s) > (room := max(1, self.view.width() // _CROSS_PX)):
            cells = (failures_s - start_s) * room // (end_s - start_s)
            failures_s = failures_s[np.diff(cells, prepend=-1) > 0]
        self._draw_crosses(failures_s, (end_s - start_s) / max(1, self.view.width()))
        best = state.trials.best_so_far.values()
        lines = [line for line in best if line[0][0] <= end_s and line[-1][0] >= start_s]
        covered_s = sum(min(end_s, line[-1][0]) - max(start_s, line[0][0]) for line in lines)
        lines = lines if covered_s <= _MAX_BEST_LINES * (end_s - start_s) else []
        steps = np.array([point for line in lines for point in (*line, (0, math.nan))])
        self._best_curve.setData(*steps.reshape(-1, 2).T, connect="finite", pen=colours.text)
        self._draw_ring()
        names = state.trials.kernels
        entries: list[Entry] = [(None, f"{len(names):,} kernels")]
        if len(names) <= _COLOURS:
            entries = [(_kernel_colour(index), name) for name, index in names.items()]
        entries += [(colours.text, "best time")] if lines else []
        failures = state.trials.failed
        entries += [(colours.bad, f"{failures:,} failed (×)")] if failures else []
        waiting = "Waiting for the first timing…" if state.is_live else "No trials"
        if state.request.job and state.began and state.began.pid and not state.steps:
            waiting += " (see the Best tab)"
        self.legend.set_entries(entries or [(None, waiting)])

    def describe(self, point: QPointF) -> str:
        dot, state = self._dot_near(point), self._state
        if dot is None or state is None:
            return super().describe(point)
        _, height, kernel, number = dot
        if 0 < number - state.trials.forgotten <= len(state.trials.latest):
            trial = state.trials.latest[int(number) - state.trials.forgotten - 1]
            ok = trial.outcome.status == "ok"
            return (
                f"{format_kernel(trial.candidate.kernel, trial.candidate.shape)}\n"
                f"{format_values(trial.candidate.config)}\n"
                + (wording.trial_time(trial) if ok else wording.first_line(trial))
            )
        name = next((name for name, index in state.trials.kernels.items() if index == kernel), "")
        result = "failed" if math.isnan(height) else format_ms(10**height)
        return f"{name}: {result}\nTrial {number:,.0f}. Click for its config."

    def click(self, point: QPointF) -> None:
        if (dot := self._dot_near(point)) is not None:
            self.trial_clicked.emit(int(dot[3]))

    def _draw_dots(self, times_s: Floats, heights: Floats, kernels: Floats, count: int) -> None:
        colours = [_kernel_colour(index) for index in range(_COLOURS)]
        kinds, is_crowd = kernels.astype(np.intp) % _COLOURS, len(times_s) > _MAX_ROUND_DOTS
        shown = slice(None if is_crowd else 0)
        self.crowd.set_dots(times_s[shown], heights[shown], kinds[shown], colours)
        while len(self.dots) < min(count, _COLOURS):
            self.dots.append(self.add(pg.ScatterPlotItem(size=5, pen=None), z=1))
        for index, dots in enumerate(self.dots):
            dots.setVisible(not is_crowd)
            if not is_crowd:
                colour, mine = QColor(colours[index]), kinds == index
                colour.setAlpha(190)
                dots.setData(times_s[mine], heights[mine], brush=pg.mkBrush(colour))

    def _draw_crosses(self, times_s: Floats, s_per_px: float) -> None:
        """As pairs of strokes, which cost a tenth of what symbols do."""
        low, high = self.view.viewRange()[1]
        across = np.array([-1, 1, -1, 1]) * _ARM_PX * s_per_px
        down = np.array([-1, 1, 1, -1]) * _ARM_PX * (high - low) / max(1, self.view.height())
        self.crosses.setData(
            np.add.outer(times_s, across).ravel(),
            np.tile(self._failure_height + down, len(times_s)),
            pen=theme.current().bad,
        )

    def _draw_ring(self) -> None:
        self.ring.setVisible(self.selected_trial is not None)
        if trial := self.selected_trial:
            height = height_of(trial)
            height = self._failure_height if math.isnan(height) else height
            self.ring.setData([trial.time_s], [height], pen=pg.mkPen(theme.current().text, width=2))

    def _fit(self, heights: Floats) -> None:
        low, high = (float(heights.min()), float(heights.max())) if len(heights) else (-1.0, 1.0)
        margin = max(0.06 * (high - low), (0.5 - (high - low)) / 2)
        low, high = math.floor(10 * (low - margin)) / 10, math.ceil(10 * (high + margin)) / 10
        strip = (high - low) * _FAILURE_STRIP_PX / max(self.view.height() - _FAILURE_STRIP_PX, 20)
        self._failure_height = high + strip / 2
        if self.view.viewRange()[1] != [low, high + strip]:
            self.view.setYRange(low, high + strip, padding=0)

    def _dot_near(self, point: QPointF) -> Floats | None:
        s_per_px, height_per_px = self.view.viewPixelSize()
        edges_s = point.x() + np.array([-NEAR_PX, NEAR_PX]) * s_per_px
        near = self._in_view[:, slice(*np.searchsorted(self._in_view[0], edges_s))]
        near = near[:, near[2] >= 0]
        heights = np.nan_to_num(near[1], nan=self._failure_height)
        apart_px = np.hypot((near[0] - point.x()) / s_per_px, (heights - point.y()) / height_per_px)
        return near[:, apart_px.argmin()] if apart_px.min(initial=np.inf) <= NEAR_PX else None


def _kernel_colour(index: int) -> str:
    return theme.current().nth(index + 2)  # the first two colours are the usual two workers'
