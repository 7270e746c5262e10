"""Host memory: the total, each process, the cap and the limit."""

import numpy as np
from PySide6.QtCore import Qt

from gpumon.gui.kit import theme
from gpumon.gui.kit.widgets import small_choice
from gpumon.gui.plots.memory_plot import MemoryPlot, PlotLine
from gpumon.gui.plots.plot import Entry
from gpumon.gui.plots.plot_items import Curve
from gpumon.protocol import metrics
from gpumon.state.processes import COMPILERS, HELPERS, MAIN, OWN, SPARE, TOTAL, WORKERS
from gpumon.state.run import RunState
from gpumon.units import MIB, format_size
from gpumon.views import memory
from gpumon.views.colours import SEATS

_MANY_WORKERS = 6
_MAX_NAMED, _MAX_DRAWN = 10, 500
_ROLES = (TOTAL, MAIN, WORKERS, HELPERS, COMPILERS, SPARE, OWN)


class HostPlot(MemoryPlot):
    def __init__(self) -> None:
        super().__init__("Host memory", labelled_marks=True)
        self.title.setToolTip(memory.TOTAL_HELP)
        self.cap = self.add(Curve(False, Qt.PenStyle.DashLine), z=4)
        self.scope = small_choice("What the host plot shows", self.changed.emit)
        self.scope.addItems(["Whole job", "Workers"])
        self.scope.hide()
        self.header.addWidget(self.scope)
        self._levels: list[Entry] = []
        """Figures that have no curve."""
        self._shares_pages, self._checked_s = False, -1.0

    def draw(self, state: RunState, start_s: float, end_s: float) -> None:
        super().draw(state, start_s, end_s)
        self.title.setText(memory.title(state))
        colours, curves = theme.current(), state.curves.of(metrics.RSS)
        seats = [name for name in SEATS if name in curves]
        group = f"{len(seats)} workers" if len(seats) > _MANY_WORKERS else ""
        self.scope.setVisible(bool(group))  # beside their sum, many workers are a smear
        lines = [PlotLine(n, colours.worker(SEATS[n]), curves[n], group=group) for n in seats]
        whole = self.scope.currentIndex() == 0
        limit_bytes, cap_bytes = state.limit_bytes if whole else None, state.limits.max_rss_bytes
        if whole:
            of_limit = f" of {format_size(limit_bytes)}" if limit_bytes else ""
            if not self._shares_pages and self._checked_s != state.time_s:
                self._shares_pages, self._checked_s = memory.shares_pages(state), state.time_s
            of_limit += f" ({memory.SHARED_ONCE})" * self._shares_pages
            lines += [
                PlotLine(name, colours.process(name), curves[name], of_limit * (name == TOTAL))
                for name in _ROLES
                if name in curves
            ]
            named = [name for name in curves if name not in SEATS and name not in _ROLES]
            many = f"{len(named):,} {'others' if lines else 'series'}"  # hosts, or a log's columns
            group = many if len(named) > _MAX_NAMED else ""
            lines += [
                PlotLine(name, colours.nth(index), curves[name], group=group)
                for index, name in enumerate(named[:_MAX_DRAWN], len(seats))
            ]
            lines.sort(key=lambda line: line.name not in (TOTAL, MAIN))
        self._levels = [(colours.bad, f"Cap  {format_size(cap_bytes)}")] if cap_bytes else []
        for metric in metrics.OF_HOST:
            value = state.host.latest.get(metric.name)
            if metric.label and not metric.is_plotted and value:
                figure = format_size(value) if metric.name.endswith("_bytes") else f"{value:,.0f}"
                self._levels.append((None, f"{metric.label}  {figure}"))
        highest = max(self._draw_lines(lines, start_s, end_s), 64 * MIB)
        highest = max(highest, self._draw_outlook(state, [None] * whole, limit_bytes, end_s))
        self.canvas.setVisible(bool(curves) or state.is_live)
        self._update_legend()
        changes_s = np.clip([*state.rss_caps.times_s, end_s], start_s, end_s)
        caps = np.repeat(np.array(state.rss_caps.values), 2)
        self.cap.set_data(np.repeat(changes_s, 2)[1:-1], caps, colours.bad)
        self._reach_under_labels(highest, cap_bytes, limit_bytes)

    def _entries(self) -> list[Entry]:
        nothing: Entry = (None, "" if self.canvas.isVisibleTo(self) else "Not recorded")
        total, *rest = super()._entries() or [nothing]
        return [total, *self._levels, *rest]
