"""One GPU over time: who holds its memory, and its load, temperature, power and throttling."""

import functools
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QPointF
from PySide6.QtGui import QColor

from gpumon.gui.kit import theme
from gpumon.gui.plots.memory_plot import MemoryPlot, PlotLine
from gpumon.gui.plots.plot import Entry
from gpumon.gui.plots.raster import AreaRaster
from gpumon.gui.plots.reduce import Floats, column_spans
from gpumon.protocol import metrics
from gpumon.state.run import RunState
from gpumon.state.series import Series
from gpumon.units import MIB, format_size
from gpumon.views import gpus
from gpumon.views.colours import SEATS

_UNREPORTED = "not reported"
_NEGLIGIBLE = 0.02
_PIDS_UP_TO = 3
_HELP = (
    "Each process has the driver's figure or, where the driver gives none, what PyTorch reserves."
)


class Layer(NamedTuple):
    name: str
    colour: str
    top: Floats
    """In each column, with the layers under it."""


def _paler(colour: str, share: float) -> str:
    return _mixed(colour, theme.current().surface, share)


@functools.cache
def _mixed(colour: str, surface: str, share: float) -> str:
    ink, paper = (np.array(QColor(each).getRgb()) for each in (colour, surface))
    return QColor(*np.rint(share * ink + (1 - share) * paper).astype(int).tolist()).name()


def memory_layers(state: RunState, uuid: str, edges_s: Floats) -> list[Layer]:
    """From the bottom up: each of the job's processes, the rest of the job, and all the rest."""
    colours, curves = theme.current(), state.curves
    used, job = (
        column_spans(curves.get(metric, uuid), edges_s)[1]
        for metric in (metrics.GPU_USED, metrics.GPU_JOB)
    )
    layers, top, most = [], np.zeros_like(used), np.fmin(job, used)
    inks: list[str] = []
    for name, series in sorted(curves.holders(uuid).items(), key=lambda e: SEATS.get(e[0], 0)):
        if not np.isnan(held := column_spans(series, edges_s)[1]).all():
            # Workers 1 and 9 have one colour, and are likely to share a GPU.
            unused = (ink for ink in (colours.process(name), *colours.series) if ink not in inks)
            inks.append(next(unused, colours.nth(len(inks))))
            top = np.fmin(top + np.nan_to_num(held), most)  # their peaks need not coincide
            layers.append(Layer(name, _paler(inks[-1], 0.72), top))
    return [
        *layers,
        Layer(gpus.OUR_JOB, _paler(colours.accent, 0.4), job),
        Layer(gpus.OTHERS, _paler(colours.muted, 0.45), np.where(np.isnan(job), np.nan, used)),
        Layer(gpus.UNOWNED, _paler(colours.muted, 0.22), used),
    ]


class SharesPlot(MemoryPlot):
    def __init__(self) -> None:
        super().__init__("Memory", labelled_marks=True)
        self.title.setToolTip(_HELP)
        self.uuid = ""
        self.areas = self.add(AreaRaster(), z=-900)
        self._parts: list[tuple[PlotLine, float]] = []
        """Each with its peak in view."""
        self._note = ""

    def draw(self, state: RunState, start_s: float, end_s: float) -> None:
        super().draw(state, start_s, end_s)
        uuid, curves, edges_s = self.uuid, state.curves, self._column_edges(start_s, end_s)
        gpu, used = state.gpus.cards.get(uuid), curves.get(metrics.GPU_USED, uuid)
        total_bytes = gpu.total_bytes if gpu else None
        of_total = f" of {format_size(total_bytes)}" if total_bytes else ""
        lines = [PlotLine("Used", theme.current().text, used, of_total)] if used.values else []
        layers = memory_layers(state, uuid, edges_s)
        self.areas.set_areas([each.top for each in layers], [each.colour for each in layers])
        highest = max(self._draw_lines(lines, start_s, end_s), 64 * MIB)
        highest = max(highest, np.fmax.reduce(self.areas.tops, axis=None, initial=0))
        self._list_parts(state, layers, edges_s, _NEGLIGIBLE * highest)
        highest = max(highest, self._draw_outlook(state, [uuid], total_bytes, end_s))
        self._note = "shares the host's" if gpu and gpu.unified else "" if lines else _UNREPORTED
        self.canvas.setVisible(bool(lines or self._parts))
        self._update_legend()
        self._reach_under_labels(highest, total_bytes)

    def describe(self, point: QPointF) -> str:
        sizes = ((line.name, line.series.at(point.x())) for line, _ in reversed(self._parts))
        lines = [f"{name}  {format_size(size)}" for name, size in sizes if size]
        return "\n".join([*lines, super().describe(point)])

    def _list_parts(
        self, state: RunState, layers: list[Layer], edges_s: Floats, least_bytes: float
    ) -> None:
        uuid, held = self.uuid, state.curves.holders(self.uuid)
        job = state.curves.get(metrics.GPU_JOB, uuid)
        known = held | {gpus.OUR_JOB: job, gpus.OTHERS: gpus.others_curve(state, uuid)}
        holders = [process for process, _ in gpus.holders(state, uuid)]
        self._parts, below = [], np.zeros(len(edges_s) - 1)
        for name, colour, top in layers:
            series, pids = known.get(name, Series()), [p.pid for p in holders if p.series == name]
            is_seen = np.count_nonzero(top - below > least_bytes) > _NEGLIGIBLE * len(top)
            peak = np.fmax.reduce(column_spans(series, edges_s)[1], initial=0)
            if is_seen or name in held or (name == gpus.OTHERS and peak):
                has_pid = len(pids) == 1 and pids[0] and len(holders) <= _PIDS_UP_TO
                name += f" (PID {pids[0]})" if has_pid else ""
                self._parts.append((PlotLine(name, colour, series), peak))
            below = np.fmax(below, top)

    def _entries(self) -> list[Entry]:
        entries = [*super()._entries(), *[(None, self._note)] * bool(self._note)]
        for line, peak in self._parts:
            size = peak if self._shows_peaks else self.value_of(line.series)
            entries.append((line.colour, line.name + (f"  {format_size(size)}" if size else "")))
        return entries


class GaugePlot(MemoryPlot):
    """It is shaded wherever the GPU was throttled."""

    max_smooth_points = 600  # its line zigzags, which is slow to smooth

    def __init__(self, gauge: gpus.Gauge) -> None:
        super().__init__(gauge.name, labelled_marks=False, show=gauge.show)
        self.canvas.setMinimumHeight(44)
        self.gauge, self.uuid = gauge, ""
        self.areas = self.add(AreaRaster(), z=-1100)
        self._series, self._throttle, self._of_limit = Series(), Series(), ""
        self._bits_in_view, self._why_empty = 0, _UNREPORTED

    def lacks(self, state: RunState) -> bool:
        return bool(state.curves.of(metrics.GPU_USED)) and not state.curves.of(self.gauge.metric)

    def draw(self, state: RunState, start_s: float, end_s: float) -> None:
        super().draw(state, start_s, end_s)
        colours, metric, gpu = theme.current(), self.gauge.metric, state.gpus.cards.get(self.uuid)
        self._series = series = state.curves.get(metric, self.uuid)
        self._throttle = state.curves.get(metrics.GPU_THROTTLE, self.uuid)
        limit_w = gpu.power_limit_w if gpu and metric == metrics.GPU_POWER else None
        self._of_limit = f" of {self.gauge.show(limit_w)}" if limit_w else ""
        line = PlotLine(self.gauge.name, colours.accent, series)
        top = max(self._draw_lines([line], start_s, end_s), limit_w or 100) * 1.2
        edges_s = self._column_edges(start_s, end_s)
        slowed = np.where(column_spans(self._throttle, edges_s)[1] > 0, top, 0)
        inks = [_paler(colours.warn, 0.25), _paler(colours.accent, 0.14)]
        self.areas.set_areas([slowed, column_spans(series, edges_s)[0]], inks)
        bits = np.nan_to_num(self._throttle.cut(start_s, end_s, margin=1).values).astype(np.intp)
        self._bits_in_view = int(np.bitwise_or.reduce(bits)) * bool(slowed.any())
        is_reported = state.gpus.latest.get(self.uuid, {}).get(metric) is not None
        self._why_empty = "zoom in to see it" if is_reported else _UNREPORTED
        self.canvas.setVisible(bool(series.values))
        self.view.setYRange(0, top, padding=0)
        self._update_legend()

    def _update_legend(self) -> None:
        value = self._peaks[0] if self._peaks and self._shows_peaks else self.value_of(self._series)
        text = "peak " * self._shows_peaks + self.gauge.show(value) + self._of_limit
        entries: list[Entry] = [(None, text if self._series.values else self._why_empty)]
        if self._bits_in_view and self.gauge is gpus.GAUGES[0]:
            reasons = metrics.throttle_reasons(self._bits_in_view)
            entries.append((_paler(theme.current().warn, 0.45), f"Throttled: {reasons}"))
        self.legend.set_entries(entries)
