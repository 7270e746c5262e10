"""The three plots, on one time axis and one crosshair."""

from PySide6.QtCore import QEvent, QTimer
from PySide6.QtWidgets import QFrame, QVBoxLayout

from gpumon.analysis.state import RunState
from gpumon.gui import theme
from gpumon.gui.memory_plots import GpuPlot, HostPlot
from gpumon.gui.plot_items import MARKED_KINDS
from gpumon.gui.times_plot import TimesPlot
from gpumon.gui.widgets import tool_button
from gpumon.protocol import Notice

_MIN_LIVE_SPAN_S = 20.0
_LIVE_HEADROOM = 1.06


class Timeline(QFrame):
    def __init__(self, state: RunState) -> None:
        super().__init__()
        self._state = state
        self._theme = theme.current()
        self._chosen_s: tuple[float, float] | None = None
        self._end_s = 0.0
        self._marked: list[Notice] = []
        self._notices_seen = 0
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
        self.host.header.addWidget(self.show_all_button)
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
        elif (
            state.time_s >= self._end_s * 0.995
        ):  # in steps, so that the picture mostly holds still
            self._end_s = max(_MIN_LIVE_SPAN_S, state.time_s * _LIVE_HEADROOM)
        for plot in self.plots:
            plot.view.setLimits(xMax=self._end_s)
            plot.draw(state, *(self._chosen_s or (0, self._end_s)))
        self._layout.setStretchFactor(self.gpu, 0 if self.gpu.canvas.isHidden() else 3)

    def show_all(self) -> None:
        self._choose(0, self._end_s)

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
