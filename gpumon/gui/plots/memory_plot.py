"""What the plots of readings share: curves, their legend, a limit and a forecast."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass

import numpy as np
from PySide6.QtCore import QPointF

from gpumon.findings.kinds import by_urgency
from gpumon.gui.kit import theme
from gpumon.gui.plots.marks import LABELS_PX
from gpumon.gui.plots.plot import NEAR_PX, Entry, Plot
from gpumon.gui.plots.plot_items import Cone, Curve, NumberAxis, SizeAxis
from gpumon.gui.plots.raster import LineRaster
from gpumon.gui.plots.reduce import Floats, column_spans, count_between, visible_curve
from gpumon.protocol import metrics
from gpumon.state.processes import TOTAL
from gpumon.state.run import RunState
from gpumon.state.series import Series
from gpumon.units import format_size

_MAX_SMOOTH_LINES = 20
_STEPS_A_DOUBLING = 6


@dataclass(frozen=True)
class PlotLine:
    """Lines of one ``group`` share an entry in the legend."""

    name: str
    colour: str
    series: Series
    suffix: str = ""
    group: str = ""


class MemoryPlot(Plot):
    max_smooth_points = 2400
    """More are drawn straight into an image."""

    def __init__(
        self, title: str, labelled_marks: bool, show: Callable[[float], str] | None = None
    ) -> None:
        """``show`` is for readings that are not bytes."""
        super().__init__(title, NumberAxis(show) if show else SizeAxis("left"), labelled_marks)
        self._show: Callable[[float], str] = show or format_size
        self.curves: dict[str, Curve] = {}
        self.raster = self.add(LineRaster())
        self.cone = self.add(Cone(), z=3)
        self._limit = self.add(Curve(is_smooth=False), z=2)
        self._lines: list[PlotLine] = []
        self._peaks: list[float] = []
        """Of each line, in view."""
        self._is_live = True
        self._pointer_s: float | None = None

    def draw(self, state: RunState, start_s: float, end_s: float) -> None:
        super().draw(state, start_s, end_s)
        self._is_live = state.is_live

    @property
    def _shows_peaks(self) -> bool:
        """A run that has ended has no latest value."""
        return self._pointer_s is None and not self._is_live

    def point_at(self, time_s: float | None) -> None:
        super().point_at(time_s)
        self._pointer_s = time_s
        self._update_legend()

    def value_of(self, series: Series) -> float | None:
        """The value under the pointer, or else the latest."""
        return series.last if self._pointer_s is None else series.at(self._pointer_s)

    def describe(self, point: QPointF) -> str:
        """The line nearest to the pointer, and a spike at its full height."""
        s_per_px, bytes_per_px = self.view.viewPixelSize()
        edges_s = point.x() + np.array([-2, 2]) * s_per_px
        nearest: tuple[float, str] = (NEAR_PX * bytes_per_px, "")
        for line in self._lines:
            (low,), (high,) = column_spans(line.series, edges_s)
            if (apart := max(low - point.y(), point.y() - high, 0)) < nearest[0]:
                sizes = dict.fromkeys(map(self._show, (low, high)))
                nearest = apart, f"{line.name}  {' to '.join(sizes)}"
        return "\n".join(filter(None, (nearest[1], super().describe(point))))

    def _column_edges(self, start_s: float, end_s: float) -> Floats:
        columns = round(max(100, int(self.view.width())) * self.devicePixelRatioF())
        return np.linspace(start_s, end_s, columns + 1)

    def _draw_lines(self, lines: list[PlotLine], start_s: float, end_s: float) -> float:
        """Returns the highest value in view."""
        self._lines, self._peaks, pixels = lines, [], max(100, int(self.view.width()))
        counted = lines[:_MAX_SMOOTH_LINES]
        points = sum(count_between(line.series, start_s, end_s) for line in counted)
        is_heavy = points > self.max_smooth_points or len(lines) > _MAX_SMOOTH_LINES
        for name in self.curves.keys() - {line.name for line in lines if not is_heavy}:
            self.view.removeItem(self.curves.pop(name))
        edges_s = self._column_edges(start_s, end_s)
        spans = [column_spans(line.series, edges_s) for line in lines if is_heavy]
        self.raster.set_lines(spans, [line.colour for line in lines])
        if is_heavy:
            self._peaks = np.fmax.reduce(self.raster.highs, axis=1, initial=0).tolist()
            return float(max(self._peaks))
        for line in lines:
            if line.name not in self.curves:
                self.curves[line.name] = self.add(Curve())
            self.curves[line.name].setZValue(-len(self._peaks))
            times_s, values = visible_curve(line.series, start_s, end_s, pixels)
            self._peaks.append(float(np.fmax.reduce(values, initial=0)))
            is_light = points < self.max_smooth_points / 2  # wide pens cost ten times more
            width = 1.6 * self.devicePixelRatioF() if is_light and not line.group else 1
            self.curves[line.name].set_data(times_s, values, line.colour, width)
        return max(self._peaks, default=0)

    def _draw_outlook(
        self, state: RunState, gpus: Container[str | None], limit_bytes: int | None, end_s: float
    ) -> float:
        """The limit, and the most urgent forecast for these GPUs (None is the host).

        Returns the height that the forecast reaches in view.
        """
        ends_s = np.array(self.view.viewRange()[0] if limit_bytes else ())
        self._limit.set_data(ends_s, np.full(len(ends_s), limit_bytes or 0.0), theme.current().bad)
        found = (each.found for each in by_urgency(state.findings) if each.found.active)
        plotted = (f for f in found if f.forecast and not f.forecast.metric)
        chosen = next((f for f in plotted if f.forecast and f.forecast.gpu in gpus), None)
        gpu = chosen and chosen.forecast and chosen.forecast.gpu
        curve = state.curves.get(*((metrics.GPU_USED, gpu) if gpu else (metrics.RSS, TOTAL)))
        self.cone.show_for(chosen if state.is_live else None, state.time_s, curve)
        return float(self.cone.height_at(end_s))

    def _reach(self, top_bytes: float) -> None:
        """In steps, so that the axis mostly holds still."""
        top_bytes = 2 ** (math.ceil(_STEPS_A_DOUBLING * math.log2(top_bytes)) / _STEPS_A_DOUBLING)
        if self.view.viewRange()[1] != [0, top_bytes]:
            self.view.setYRange(0, top_bytes, padding=0)

    def _reach_under_labels(self, highest: float, *levels: int | None) -> None:
        """A level, such as a limit, is shown if it is near."""
        for level_bytes in levels:
            if level_bytes and level_bytes < 1.6 * highest:
                highest = max(highest, level_bytes)
        self._reach(highest / (1 - min(0.25, LABELS_PX / max(self.view.height(), 1))))

    def _entries(self) -> list[Entry]:
        entries: dict[str, Entry] = {}
        groups: dict[str, list[float]] = {}
        for line, peak in zip(self._lines, self._peaks, strict=True):
            value = (peak or None) if self._shows_peaks else self.value_of(line.series)
            if line.group:
                groups.setdefault(line.group, []).extend([] if value is None else [value])
                entries[line.group] = (None, line.group)
            else:
                size = "" if value is None else f"  {self._show(value)}{line.suffix}"
                entries[line.name] = (line.colour, line.name + size)
        for group, sizes in groups.items():
            span = f"  {format_size(min(sizes))} to {format_size(max(sizes))}" if sizes else ""
            entries[group] = (None, group + span)
        return list(entries.values())

    def _update_legend(self) -> None:
        heading: list[Entry] = [(None, "Peaks:")] if self._shows_peaks and any(self._peaks) else []
        self.legend.set_entries(heading + self._entries())
