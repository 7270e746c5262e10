"""Host memory: the total, each process, the cap and the limit."""

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Qt

from gpumon.gui.kit import theme
from gpumon.gui.kit.widgets import small_choice
from gpumon.gui.plots.memory_plot import SEATS, Entry, MemoryPlot, PlotLine
from gpumon.protocol import metrics
from gpumon.state.processes import COMPILERS, HELPERS, MAIN, OWN, SPARE, TOTAL, WORKERS
from gpumon.state.run import RunState
from gpumon.units import MIB, format_size

_MANY_WORKERS = 6
_MAX_NAMED, _MAX_DRAWN = 10, 500
_ROLES = (TOTAL, MAIN, WORKERS, HELPERS, COMPILERS, SPARE, OWN)


class HostPlot(MemoryPlot):
    def __init__(self) -> None:
        super().__init__("Host memory", labelled_marks=True)
        self.title.setToolTip("Each process's RSS. The total is PSS: a shared page counts once.")
        self.cap = self.add(pg.PlotCurveItem(), z=4)
        self.scope = small_choice("What the host plot shows", self.changed.emit)
        self.scope.addItems(["Whole job", "Workers"])
        self.scope.hide()
        self.header.addWidget(self.scope)
        self._before: list[Entry] = []
        self._after: list[Entry] = []

    def draw(self, state: RunState, start_s: float, end_s: float) -> None:
        super().draw(state, start_s, end_s)
        colours, limit_bytes = theme.current(), state.limit_bytes
        seats = [name for name in SEATS if name in state.curves.of(metrics.RSS)]
        group = f"{len(seats)} workers" if len(seats) > _MANY_WORKERS else ""
        self.scope.setVisible(bool(group))  # beside their sum, many workers are a smear
        lines = [
            PlotLine(n, colours.worker(SEATS[n]), state.curves.of(metrics.RSS)[n], group=group)
            for n in seats
        ]
        if whole := self.scope.currentIndex() == 0:
            of_limit = f" of {format_size(limit_bytes)}" if limit_bytes else ""
            lines += [
                PlotLine(
                    name,
                    colours.process(name),
                    state.curves.of(metrics.RSS)[name],
                    of_limit * (name == TOTAL),
                )
                for name in _ROLES
                if name in state.curves.of(metrics.RSS)
            ]
            named = [
                name
                for name in state.curves.of(metrics.RSS)
                if name not in SEATS and name not in _ROLES
            ]
            many = f"{len(named):,} {'others' if lines else 'series'}"  # hosts, or a log's columns
            lines += [
                PlotLine(
                    name,
                    colours.nth(index),
                    state.curves.of(metrics.RSS)[name],
                    "",
                    many * (len(named) > _MAX_NAMED),
                )
                for index, name in enumerate(named[:_MAX_DRAWN], len(seats))
            ]
            lines.sort(key=lambda line: line.name not in (TOTAL, MAIN))
        cap_bytes, swap_bytes = state.limits.max_rss_bytes, state.host.latest.get(metrics.SWAP)
        self._before = [(colours.bad, f"Cap  {format_size(cap_bytes)}")] if cap_bytes else []
        self._after = [(None, f"In swap  {format_size(swap_bytes)}")] if swap_bytes else []
        highest = max(self._draw_lines(lines, start_s, end_s), 64 * MIB)
        shown = ([None], limit_bytes) if whole else ([], None)
        highest = max(highest, self._draw_outlook(state, [*shown[0]], shown[1], end_s))
        for level_bytes in (cap_bytes, shown[1]):
            if level_bytes and level_bytes < 1.6 * highest:
                highest = max(highest, level_bytes)
        self.canvas.setVisible(bool(state.curves.of(metrics.RSS)) or state.is_live)
        self._update_legend()
        changes_s = np.clip([*state.rss_caps.times_s, end_s], start_s, end_s)
        self.cap.setData(
            np.repeat(changes_s, 2)[1:-1],
            np.repeat(np.array(state.rss_caps.values), 2),
            connect="finite",
            pen=pg.mkPen(colours.bad, style=Qt.PenStyle.DashLine),
        )
        labels_share = min(0.25, 36 / max(self.view.height(), 1))
        self._reach(highest / (1 - labels_share))

    def _entries(self) -> list[Entry]:
        total, *rest = super()._entries() or [
            (None, "" if self.canvas.isVisibleTo(self) else "Not recorded")
        ]
        return [total, *self._before, *self._after, *rest]
