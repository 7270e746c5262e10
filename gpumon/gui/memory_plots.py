"""The host and GPU memory plots."""

import bisect
import math
from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Qt

from gpumon.analysis.present import COMPILERS, OWN, SPARE, TOTAL, worker_series
from gpumon.analysis.series import Series
from gpumon.analysis.state import RunState
from gpumon.gui import theme
from gpumon.gui.plot import Plot
from gpumon.gui.plot_items import SizeAxis
from gpumon.gui.reduce import visible_curve
from gpumon.records import MAX_WORKERS
from gpumon.units import MIB, format_size

_Line = tuple[str, str, str, Series]
"""A name, what follows its value in the legend, a colour, and the data."""


class _MemoryPlot(Plot):
    def __init__(self, title: str, labelled_marks: bool) -> None:
        super().__init__(title, SizeAxis("left"), labelled_marks)
        self.curves: dict[str, Any] = {}
        self._lines: list[_Line] = []
        self._pointer_s: float | None = None
        self._notes: list[tuple[str | None, str]] = []

    def point_at(self, time_s: float | None) -> None:
        super().point_at(time_s)
        self._pointer_s = time_s
        self._update_legend()

    def _draw_lines(self, lines: list[_Line], start_s: float, end_s: float) -> float:
        """Returns the highest value in view."""
        self._lines, highest = lines, 0.0
        pixels = max(100, int(self.view.width()))
        for name, _, colour, series in lines:
            if name not in self.curves:
                self.curves[name] = self.add(pg.PlotCurveItem(antialias=True), z=-len(self.curves))
            times_s, values = visible_curve(series, start_s, end_s, pixels)
            highest = max(highest, float(np.fmax.reduce(values, initial=0)))
            width = 1.6 if len(values) * len(lines) < 3000 else 1  # wide pens cost ten times more
            pen = pg.mkPen(colour, width=width)
            self.curves[name].setData(times_s, values, connect="finite", pen=pen)
        self._update_legend()
        return highest

    def _update_legend(self) -> None:
        """Values under the pointer, or else the latest."""
        entries: list[tuple[str | None, str]] = []
        for name, suffix, colour, series in self._lines:
            value = series.last
            if self._pointer_s is not None:
                index = bisect.bisect_right(series.times_s, self._pointer_s) - 1
                value = (
                    None if index < 0 or math.isnan(series.values[index]) else series.values[index]
                )
            entries.append(
                (colour, name if value is None else f"{name}  {format_size(value)}{suffix}")
            )
        self.legend.set_entries(self._notes + entries)


class HostPlot(_MemoryPlot):
    def __init__(self) -> None:
        super().__init__("Host memory", labelled_marks=True)
        self.title.setToolTip("Each process's RSS. The total counts shared pages once a process.")
        self.cap = self.add(pg.PlotCurveItem(), z=4)

    def draw(self, state: RunState, start_s: float, end_s: float) -> None:
        super().draw(state, start_s, end_s)
        colours = theme.current()
        limit_bytes = state.began.memory_bytes if state.began else None
        styles = {
            TOTAL: colours.text,
            **{worker_series(n): colours.worker(n) for n in range(1, MAX_WORKERS + 1)},
            COMPILERS: colours.warn,
            SPARE: colours.outline,
            OWN: colours.muted,
        }
        of_limit = f" of {format_size(limit_bytes)}" if limit_bytes else ""
        lines = [
            (name, of_limit if name == TOTAL else "", colour, state.host[name])
            for name, colour in styles.items()
            if name in state.host
        ]
        cap_bytes = state.limits.max_rss_bytes
        self._notes = [(colours.bad, f"Cap  {format_size(cap_bytes)}")] if cap_bytes else []
        highest = max(self._draw_lines(lines, start_s, end_s), 64 * MIB)
        if cap_bytes and cap_bytes < 2 * highest:
            highest = max(highest, cap_bytes)
        changes_s = np.clip([*state.caps.times_s, end_s], start_s, end_s)
        self.cap.setData(
            np.repeat(changes_s, 2)[1:-1],
            np.repeat(np.array(state.caps.values), 2),
            connect="finite",
            pen=pg.mkPen(colours.bad, style=Qt.PenStyle.DashLine),
        )
        labels_share = min(0.4, 40 / max(self.view.height(), 1))
        self.view.setYRange(0, highest / (1 - labels_share), padding=0)


class GpuPlot(_MemoryPlot):
    def __init__(self) -> None:
        super().__init__("GPU memory", labelled_marks=False)
        self.canvas.hide()

    def draw(self, state: RunState, start_s: float, end_s: float) -> None:
        super().draw(state, start_s, end_s)
        colours, found = theme.current(), state.gpus_found
        gpus = [gpu for gpu in state.gpus.values() if gpu.uuid in state.gpu_memory]
        lines = [
            (
                f"GPU {gpu.index}" + (f": {gpu.name}" if len(gpus) <= 2 else ""),
                f" of {format_size(gpu.total_bytes)}" if gpu.total_bytes else "",
                colours.nth(gpu.index),
                state.gpu_memory[gpu.uuid],
            )
            for gpu in gpus
        ]
        self.canvas.setVisible(any(series.values for *_, series in lines))
        if found is None:
            note = "Looking for GPUs…" if state.is_live else "Not recorded"
        elif found.problem:
            note = found.problem
        elif not found.gpus:
            note = "No NVIDIA GPU was found on this machine."
        else:
            note = "" if not self.canvas.isHidden() else "The driver does not report it."
        self._notes = [(None, note)] if note else []
        highest = max(self._draw_lines(lines, start_s, end_s), 64 * MIB)
        self.view.setYRange(0, highest * 1.15, padding=0)
