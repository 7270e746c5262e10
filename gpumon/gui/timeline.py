"""The three plots, on one time axis and one crosshair."""

from PySide6.QtCore import QEvent, QTimer, Signal
from PySide6.QtWidgets import QFrame, QVBoxLayout

from gpumon.analysis.state import RunState
from gpumon.gui import theme
from gpumon.gui.gpu_plot import GpuPlot
from gpumon.gui.host_plot import HostPlot
from gpumon.gui.plot import Plot
from gpumon.gui.plot_items import MARKED_KINDS
from gpumon.gui.times_plot import TimesPlot
from gpumon.gui.widgets import tool_button
from gpumon.protocol import Notice

_MIN_LIVE_SPAN_S = 20.0
_LIVE_HEADROOM = 1.06
_FORECAST_HEADROOM = 1.3


class Timeline(QFrame):
    stretch_chosen = Signal(object)
    """The start and end of a stretch of time, or None."""

    def __init__(self, state: RunState) -> None:
        super().__init__()
        self._state = state
        self._theme = theme.current()
        self._chosen_s: tuple[float, float] | None = None
        self._end_s = 0.0
        self._marked: list[Notice] = []
        self._notices_seen = 0
        self._shown: list[Plot] = []
        self._redraw = QTimer(self, singleShot=True)
        self._redraw.timeout.connect(self.refresh)
        self.host, self.gpu, self.times = HostPlot(), GpuPlot(), TimesPlot()
        self.plots = (self.host, self.gpu, self.times)
        self.show_all_button = tool_button("Show all", self.show_all)
        self.show_all_button.setToolTip(
            "Zoom out and follow the run. A double-click does the same."
        )
        self.show_all_button.setFixedHeight(self.host.title.sizeHint().height() + 4)
        self.host.title.setMinimumHeight(self.show_all_button.height())
        self.select_button = tool_button("Select", self._arm)
        self.select_button.setCheckable(True)
        self.select_button.setFixedHeight(self.show_all_button.height())
        self.select_button.setToolTip(
            "Then drag over a plot to list the trials that ran there. Shift and a drag do the same."
        )
        self.host.header.addWidget(self.show_all_button)
        self.host.header.addWidget(self.select_button)
        self.show_all_button.hide()
        self._layout = QVBoxLayout(self)
        self._layout.setContentsMargins(2, 6, 10, 2)
        self._layout.setSpacing(6)
        for plot in self.plots:
            self._layout.addWidget(plot, 5)
            plot.marks.notices = self._marked
            plot.moved.connect(self._choose)
            plot.hovered.connect(self._point_at)
            plot.reset.connect(self.show_all)
            plot.changed.connect(self._refresh_soon)
            plot.selected.connect(self._select)
            plot.view.sigResized.connect(self._refresh_soon)
        self.setProperty("look", "card")

    def refresh(self) -> None:
        state = self._state
        if self._theme is not theme.current():
            self._theme = theme.current()
            for plot in self.plots:
                plot.apply_theme()
        self._marked += [n for n in state.notices[self._notices_seen :] if n.kind in MARKED_KINDS]
        self._notices_seen = len(state.notices)
        if not state.is_live:
            self._end_s = max(1.0, state.time_s * 1.005)
        else:
            forecasts = (
                each.found.forecast for each in state.findings.values() if each.found.active
            )
            least_s = state.time_s * (_FORECAST_HEADROOM if any(forecasts) else 1.005)
            if not least_s < self._end_s <= max(_MIN_LIVE_SPAN_S, least_s * 1.1):
                # In steps, so that the picture mostly holds still.
                self._end_s = max(_MIN_LIVE_SPAN_S, least_s * _LIVE_HEADROOM)
        for plot in self.plots:
            plot.view.setLimits(xMax=self._end_s)
            plot.draw(state, *(self._chosen_s or (0, self._end_s)))
        self._share_space()

    def show_all(self) -> None:
        self._choose(0, self._end_s)

    def clear_stretch(self) -> None:
        self._select(0, 0, ended=True)

    def _share_space(self) -> None:
        """A plot with nothing to show is one line of text, and the last one has the time axis."""
        self.times.canvas.setVisible(bool(self._state.trials) or self._state.request.job is None)
        shown: list[Plot] = [plot for plot in self.plots if not plot.canvas.isHidden()]
        if shown != self._shown:
            self._shown = shown
            for plot in self.plots:
                self._layout.setStretchFactor(
                    plot, (6 if plot is self.host else 5) * (plot in shown)
                )
                plot.show_time_axis(plot is shown[-1])

    def _arm(self) -> None:
        for plot in self.plots:
            plot.selecting = self.select_button.isChecked()

    def _select(self, start_s: float, end_s: float, ended: bool) -> None:
        for plot in self.plots:
            plot.stretch.setRegion((start_s, end_s))
            plot.stretch.setVisible(end_s > start_s)
        if ended:
            self.select_button.setChecked(False)
            self._arm()
            self.stretch_chosen.emit((start_s, end_s) if end_s > start_s else None)

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.StyleChange:
            self._refresh_soon()

    def _choose(self, start_s: float, end_s: float) -> None:
        everything = end_s - start_s >= self._end_s * 0.999
        self._chosen_s = None if everything else (start_s, end_s)
        self.show_all_button.setVisible(not everything)
        self._refresh_soon()

    def _refresh_soon(self) -> None:
        self._redraw.start(0)

    def _point_at(self, time_s: float | None) -> None:
        for plot in self.plots:
            plot.point_at(time_s)
