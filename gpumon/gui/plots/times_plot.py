"""Kernel times: a dot a trial, the best so far of each shape, and a cross for each failure."""

import itertools
import math
from collections.abc import Mapping

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QPointF, Signal

from gpumon.gui.kit import theme
from gpumon.gui.kit.widgets import tool_button
from gpumon.gui.plots.kernel_picker import KernelPicker
from gpumon.gui.plots.plot import NEAR_PX, Entry, Plot
from gpumon.gui.plots.plot_items import Curve, LogTimeAxis
from gpumon.gui.plots.raster import DotRaster
from gpumon.gui.plots.reduce import Floats
from gpumon.protocol.events import Trial
from gpumon.state.dots import Staircase, height_of, tag_for
from gpumon.state.run import RunState
from gpumon.units import format_kernel, format_ms, format_values
from gpumon.views import wording

_MAX_BEST_LINES = 10
"""Above each other. More would hide the dots."""
_COLOURS, _FIRST_COLOUR = 8, 2
"""The two before it are the usual two workers'."""
_CROSS_PX = 8
_CROSS = 3 * np.array([[-1, 1, 0, -1, 1, 0], [-1, 1, np.nan, 1, -1, np.nan]])
_FAILURE_STRIP_PX = 16
_TITLES = {"compile_only": "Compile times", "interpreted": "Interpreted times"}


class TimesPlot(Plot):
    trial_clicked = Signal(int)
    shows_trials = True

    def __init__(self) -> None:
        super().__init__("Kernel times", axis := LogTimeAxis("left"))
        self._axis = axis
        self.picker = KernelPicker()
        self.picker.changed.connect(self.changed)
        self.relative = tool_button("Relative to best", self.changed.emit)
        self.relative.setCheckable(True)
        self.relative.setToolTip("Plot each time as a multiple of its kernel and shape's best.")
        for button in (self.picker, self.relative):
            button.setFixedHeight(self.title.sizeHint().height() + 4)
            self.header.addWidget(button)
            button.hide()
        self.crowd = self.add(DotRaster(), z=1)
        self.crosses = self.add(Curve(), z=2)
        self.ring = self.add(pg.ScatterPlotItem(size=13, brush=None), z=8)
        self.selected_trial: Trial | None = None
        self._best_curve = self.add(Curve(is_smooth=False), z=3)
        self._state: RunState | None = None
        self._in_view = np.empty((5, 0))
        """The columns of ``Dots``, with the heights that are drawn."""
        self._floors: dict[float, float] = {}
        """By tag, the height that is drawn as 1×. Empty unless the times are relative."""
        self._drawn: object = None
        self._failure_height = 0.0

    def draw(self, state: RunState, start_s: float, end_s: float) -> None:
        super().draw(state, start_s, end_s)
        colours, self._state, trials = theme.current(), state, state.trials
        chosen, is_relative = self.picker.chosen, self.relative.isChecked()
        news = (start_s, end_s, state.done, state.is_live, id(state.curves.dots), colours)
        choices = (self.selected_trial, *chosen, is_relative)
        if self._drawn == (wanted := (*news, self.view.size(), choices)):
            return
        self._drawn = wanted
        self.title.setText(_TITLES.get(state.plan.timing if state.plan else "", "Kernel times"))
        self.canvas.setVisible(bool(state.done) or (state.request.job is None and state.is_live))
        self.picker.offer(trials.groups)
        self.relative.setVisible(len(trials.groups) > 1)
        self.relative.setEnabled(bool(trials.best_so_far))
        if self._axis.is_ratio != is_relative:
            self._axis.is_ratio, self._axis.picture = is_relative, None
        best = self._best_lines(state, is_relative)
        self._in_view, untagged = self._dots_between(state, start_s, end_s)
        times_s, heights, kernels, _, tags = self._in_view
        timed, is_by_shape = ~np.isnan(heights), 0 < len(chosen) <= _COLOURS
        kinds = _looked_up(tags, dict(zip(chosen, itertools.count()))) if is_by_shape else kernels
        self._fit(np.append(heights[timed], [0] * is_relative))
        inks = [colours.nth(index + _FIRST_COLOUR) for index in range(_COLOURS)]
        self.crowd.set_dots(times_s[timed], heights[timed], kinds[timed], inks)
        failures_s = times_s[~timed & (kernels >= 0)]
        if len(failures_s) > (room := max(1, self.view.width() // _CROSS_PX)):
            cells = (failures_s - start_s) * room // (end_s - start_s)
            failures_s = failures_s[np.diff(cells, prepend=-1) > 0]
        self._draw_crosses(failures_s, (end_s - start_s) / max(1, self.view.width()))
        entries = self._names(state)
        entries += [(colours.text, "best time")] * self._draw_best(best, start_s, end_s)
        if failed := len(failures_s) if chosen else trials.failed:
            entries.append((colours.bad, f"{'' if chosen else f'{failed:,} '}failed (×)"))
        entries += [(None, "older trials are left out")] * untagged
        self._draw_ring()
        waiting = "Waiting for the first timing…" if state.is_live else "No trials"
        if state.request.job and state.began and state.began.pid and not state.steps:
            waiting += " (see the Summary)"
        self.legend.set_entries(entries or [(None, waiting)])

    def lacks(self, state: RunState) -> bool:
        return 0 in state.curves.dots.tags[:1] and bool(
            self.picker.chosen or self.relative.isChecked()
        )

    def _best_lines(self, state: RunState, is_relative: bool) -> list[tuple[float, Staircase]]:
        """Of the chosen kernels and shapes, each with its tag. Where they end are the floors."""
        chosen, trials = self.picker.chosen, state.trials
        if not (chosen or is_relative):
            self._floors = {}
            return [(0, line) for line in trials.best_so_far.values()]
        groups = (group for key, group in trials.groups.items() if key in trials.best_so_far)
        lines = [(tag_for(group), trials.best_so_far[group.key]) for group in groups]
        ends = sorted(((tag, line[-1][1]) for tag, line in lines), reverse=True)
        self._floors = dict(ends if is_relative else ())
        return [(tag, line) for tag, line in lines if tag in chosen or not chosen]

    def _dots_between(self, state: RunState, start_s: float, end_s: float) -> tuple[Floats, bool]:
        """And whether any are left out only because their shape is not known."""
        span = slice(*np.searchsorted(np.frombuffer(state.curves.dots.times_s), (start_s, end_s)))
        dots = np.array([np.frombuffer(column)[span] for column in state.curves.dots.columns])
        untagged = bool((self.picker.chosen or self._floors) and not dots[4].all())
        if self.picker.chosen:
            dots = dots[:, np.isin(dots[4], [*self.picker.chosen])]
        if self._floors:
            floors = _looked_up(dots[4], self._floors)
            is_kept = np.isnan(dots[1]) | ~np.isnan(floors)
            dots[1] -= floors
            dots = dots[:, is_kept]
        return dots, untagged

    def _draw_best(self, best: list[tuple[float, Staircase]], start_s: float, end_s: float) -> bool:
        lines = [
            (tag, each) for tag, each in best if each[0][0] <= end_s and each[-1][0] >= start_s
        ]
        covered_s = sum(min(end_s, each[-1][0]) - max(start_s, each[0][0]) for _, each in lines)
        lines = lines if covered_s <= _MAX_BEST_LINES * (end_s - start_s) else []
        steps = [
            (time_s, height - self._floors.get(tag, 0))
            for tag, line in lines
            for time_s, height in ((line[0][0], math.nan), *line)
        ]
        points = np.array(steps).reshape(-1, 2).T
        self._best_curve.set_data(points[0], points[1], theme.current().text)
        return bool(lines)

    def _names(self, state: RunState) -> list[Entry]:
        """Each colour's. A few chosen shapes have one each, and otherwise each kernel has."""
        chosen, names = self.picker.chosen.values(), state.trials.kernels
        if 0 < len(chosen) <= _COLOURS:
            texts = (f"{group.kernel} {self.picker.shape_of(group)}".strip() for group in chosen)
            names = dict(zip(texts, itertools.count()))
        elif chosen:
            names = {group.kernel: names.get(group.kernel, 0) for group in chosen}
        if len(names) > _COLOURS:
            return [(None, f"{len(names):,} kernels")]
        return [(theme.current().nth(index + _FIRST_COLOUR), name) for name, index in names.items()]

    def describe(self, point: QPointF) -> str:
        dot, state = self._dot_near(point), self._state
        if dot is None or state is None:
            return super().describe(point)
        _, height, kernel, number, tag = dot
        ratio = f" ({10**height:,.2f}× its best)" if self._floors and not math.isnan(height) else ""
        if 0 < number - state.trials.forgotten <= len(state.trials.latest):
            trial = state.trials.latest[int(number) - state.trials.forgotten - 1]
            ok = trial.outcome.status == "ok"
            return (
                f"{format_kernel(trial.candidate.kernel, trial.candidate.shape)}\n"
                f"{format_values(trial.candidate.config)}\n"
                + (wording.trial_time(trial) + ratio if ok else wording.first_line(trial))
            )
        name = next((name for name, index in state.trials.kernels.items() if index == kernel), "")
        named = (g for g in state.trials.groups.values() if g.kernel == name and tag_for(g) == tag)
        name = next((format_kernel(name, group.shape) for group in named), name)
        time_ms = 10 ** (height + self._floors.get(tag, 0))
        result = "failed" if math.isnan(height) else format_ms(time_ms) + ratio
        return f"{name}: {result}\nTrial {number:,.0f}. Click for its config."

    def click(self, point: QPointF) -> None:
        if (dot := self._dot_near(point)) is not None:
            self.trial_clicked.emit(int(dot[3]))

    def _draw_crosses(self, times_s: Floats, s_per_px: float) -> None:
        """As pairs of strokes, which cost a tenth of what symbols do."""
        if len(times_s) or self.crosses.isVisible():
            low, high = self.view.viewRange()[1]
            across, down = _CROSS * [[s_per_px], [(high - low) / max(1, self.view.height())]]
            heights = np.tile(self._failure_height + down, len(times_s))
            self.crosses.set_data(
                np.add.outer(times_s, across).ravel(), heights, theme.current().bad
            )

    def _draw_ring(self) -> None:
        self.ring.setVisible(self.selected_trial is not None)
        if trial := self.selected_trial:
            tag = tag_for(trial.candidate)
            height = height_of(trial) - self._floors.get(tag, 0)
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


def _looked_up(tags: Floats, values: Mapping[float, float]) -> Floats:
    """NaN for a tag that has no value."""
    known, found = np.array([*sorted(values.items()), (math.inf, math.nan)]).T
    places = np.searchsorted(known, tags)
    return np.where(known[places] == tags, found[places], np.nan)
