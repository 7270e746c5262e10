"""Kernel times: a dot a trial, the best so far of each shape, and a cross for each failure."""

import math
from array import array
from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QPointF, Signal
from PySide6.QtGui import QColor

from gpumon.analysis import wording
from gpumon.analysis.state import RunState
from gpumon.analysis.winners import group_key
from gpumon.gui import theme
from gpumon.gui.plot import NEAR_PX, Plot
from gpumon.gui.plot_items import LogTimeAxis
from gpumon.gui.reduce import Floats, distinct_dots
from gpumon.protocol import Trial
from gpumon.units import format_kernel, format_values

_MAX_DOTS = 3000
_COLOURS = 8
_CELL_PX = 3
_FAILURE_STRIP_PX = 16
_TITLES = {"compile_only": "Compile times", "interpreted": "Interpreted times"}


class TimesPlot(Plot):
    trial_clicked = Signal(int)

    def __init__(self) -> None:
        super().__init__("Kernel times", LogTimeAxis("left"))
        self.dots: list[Any] = []
        self.crosses = self.add(pg.ScatterPlotItem(symbol="x", size=8, pen=None), z=2)
        self._best_curve = self.add(pg.PlotCurveItem(), z=3)
        self._trials: list[Trial] = []
        self._kernels: dict[str, int] = {}
        self._times_s, self._heights, self._kernel_of = array("d"), array("d"), array("d")
        """For each trial. A height is log10 of its milliseconds, or NaN if it failed."""
        self._best: dict[str, list[tuple[float, float]]] = {}
        self._failure_height = 0.0

    def draw(self, state: RunState, start_s: float, end_s: float) -> None:
        super().draw(state, start_s, end_s)
        self._take_in(state.trials)
        colours = theme.current()
        self.title.setText(_TITLES.get(state.plan.timing if state.plan else "", "Kernel times"))
        times_s = np.array(self._times_s)
        span = slice(*np.searchsorted(times_s, (start_s, end_s)))
        times_s, heights = times_s[span], np.array(self._heights[span])
        kernel_of, failed = np.array(self._kernel_of[span]), np.isnan(heights)
        low, high = self._fit(heights[~failed])
        x_px = (times_s - start_s) / (end_s - start_s) * self.view.width()
        y_px = (np.nan_to_num(heights) - low) / (high - low) * self.view.height()

        def thinned(chosen: Any) -> tuple[Floats, Floats]:
            kept = np.flatnonzero(chosen)
            if len(times_s) > _MAX_DOTS:
                kept = kept[distinct_dots(x_px[kept], y_px[kept], _CELL_PX)]
            return times_s[kept], heights[kept]

        for index, dots in enumerate(self.dots):
            colour = QColor(_kernel_colour(index))
            colour.setAlpha(190)
            dots.setData(*thinned(~failed & (kernel_of == index)), brush=pg.mkBrush(colour))
        failures_s = thinned(failed & (kernel_of >= 0))[0]
        top = np.full(len(failures_s), self._failure_height)
        self.crosses.setData(failures_s, top, brush=pg.mkBrush(colours.bad))
        steps = [point for points in self._best.values() for point in (*points, (0, math.nan))]
        line = np.array(steps).reshape(-1, 2)
        self._best_curve.setData(line[:, 0], line[:, 1], connect="finite", pen=colours.text)
        entries: list[tuple[str | None, str]] = [
            (_kernel_colour(index), name) for name, index in self._kernels.items()
        ]
        entries = entries if len(entries) <= _COLOURS else [(None, f"{len(entries):,} kernels")]
        entries += [(colours.text, "best so far")] if self._best else []
        failures = len(state.trials) - state.statuses["ok"]
        entries += [(colours.bad, f"{failures:,} failed (×)")] if failures else []
        waiting = "Waiting for the first timing…" if state.is_live else "No trials"
        self.legend.set_entries(entries or [(None, waiting)])

    def describe(self, point: QPointF) -> str:
        index = self._trial_near(point)
        if index is None:
            return super().describe(point)
        trial = self._trials[index]
        ok = trial.outcome.status == "ok"
        return (
            f"{format_kernel(trial.candidate.kernel, trial.candidate.shape)}\n"
            f"{format_values(trial.candidate.config)}\n"
            + (wording.trial_time(trial) if ok else wording.first_line(trial))
        )

    def click(self, point: QPointF) -> None:
        if (index := self._trial_near(point)) is not None:
            self.trial_clicked.emit(index + 1)

    def _take_in(self, trials: list[Trial]) -> None:
        self._trials = trials
        for trial in trials[len(self._times_s) :]:
            candidate, outcome = trial.candidate, trial.outcome
            if candidate.kernel not in self._kernels:
                self._kernels[candidate.kernel] = len(self._kernels)
            if len(self.dots) < min(len(self._kernels), _COLOURS):
                self.dots.append(self.add(pg.ScatterPlotItem(size=5, pen=None), z=1))
            time_ms = outcome.compile_ms if trial.timing == "compile_only" else outcome.time_ms
            height = math.log10(max(time_ms or 0, 1e-7)) if outcome.status == "ok" else math.nan
            is_untimed = outcome.status == "ok" and time_ms is None  # as in Triton's log
            height = math.nan if is_untimed else height
            self._times_s.append(trial.time_s)
            self._heights.append(height)
            self._kernel_of.append(-1 if is_untimed else self._kernels[candidate.kernel] % _COLOURS)
            if not math.isnan(height) and trial.timing == "measured":
                key, here = group_key(candidate.kernel, candidate.shape), (trial.time_s, height)
                steps = self._best.setdefault(key, [here, here])
                steps[-1] = (trial.time_s, steps[-1][1])  # the last point extends the level line
                if height < steps[-1][1]:
                    steps += [here, here]

    def _fit(self, heights: Floats) -> tuple[float, float]:
        low, high = (float(heights.min()), float(heights.max())) if len(heights) else (-1.0, 1.0)
        margin = max(0.06 * (high - low), (0.5 - (high - low)) / 2)
        low, high = low - margin, high + margin
        strip = (high - low) * _FAILURE_STRIP_PX / max(self.view.height() - _FAILURE_STRIP_PX, 20)
        self._failure_height = high + strip / 2
        self.view.setYRange(low, high + strip, padding=0)
        return low, high + strip

    def _trial_near(self, point: QPointF) -> int | None:
        if not self._times_s:
            return None
        s_per_px, height_per_px = self.view.viewPixelSize()
        heights = np.nan_to_num(np.array(self._heights), nan=self._failure_height)
        distances_px = np.hypot(
            (np.array(self._times_s) - point.x()) / s_per_px, (heights - point.y()) / height_per_px
        )
        index = int(distances_px.argmin())
        return index if distances_px[index] <= NEAR_PX and self._kernel_of[index] >= 0 else None


def _kernel_colour(index: int) -> str:
    return theme.current().nth(index + 2)  # the first two colours are the usual two workers'
