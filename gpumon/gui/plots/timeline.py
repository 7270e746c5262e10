"""The three plots, on one time axis and one crosshair."""

import time

from PySide6.QtCore import QEvent, Qt, QTimer, Signal
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QFrame

from gpumon.gui.kit import theme
from gpumon.gui.kit.layouts import vbox
from gpumon.gui.kit.widgets import label, tool_button
from gpumon.gui.model.run_model import RunModel
from gpumon.gui.plots.gpu_plot import GpuPlot
from gpumon.gui.plots.host_plot import HostPlot
from gpumon.gui.plots.marks import MarkedNotices
from gpumon.gui.plots.plot import Plot
from gpumon.gui.plots.times_plot import TimesPlot
from gpumon.gui.plots.zoom_detail import ZoomDetail

_MIN_LIVE_SPAN_S = 20.0
_LIVE_HEADROOM = 1.06
_FORECAST_HEADROOM = 1.3
_MAX_LAG_S = 5.0
_ZOOM_STEP, _PAN_SHARE = 2.0, 0.25
_KEYS = "Left and Right pan, + and - zoom, Home shows all, End follows, Enter selects the view."


class Timeline(QFrame):
    stretch_chosen = Signal(object)
    """The start and end of a stretch of time, or None."""

    def __init__(self, model: RunModel) -> None:
        super().__init__()
        self._model, self._state = model, model.state
        self._theme = theme.current()
        self._chosen_s: tuple[float, float] | None = None
        self._end_s = 0.0
        self._marked = MarkedNotices()
        self._shown: list[Plot] = []
        self._drawn: tuple[object, float, float] = (None, 0.0, 0.0)
        self._memory: object = None
        self._redraw = QTimer(self, singleShot=True)
        self._redraw.timeout.connect(self.draw)
        self.detail = ZoomDetail(model, self)
        self.detail.arrived.connect(self._draw_soon)
        self.host, self.gpu, self.times = HostPlot(), GpuPlot(), TimesPlot()
        self.plots = (self.host, self.gpu, self.times)
        self._waiting = label("Loading detail…", "muted")
        self.follow_button = tool_button("Follow", self._draw_soon)
        self.show_all_button = tool_button("Show all", self.show_all)
        self.select_button = tool_button("Select", self._arm)
        self.host.header.addWidget(self._waiting)
        for button, hint in (
            (self.follow_button, "Keep the newest readings in view, at this zoom."),
            (self.show_all_button, "Zoom out. A double-click does the same."),
            (self.select_button, "Then drag to list the trials that ran there. Or hold Shift."),
        ):
            button.setToolTip(hint)
            button.setFixedHeight(self.host.title.sizeHint().height() + 4)
            button.setCheckable(button is not self.show_all_button)
            self.host.header.addWidget(button)
        self.host.title.setMinimumHeight(self.show_all_button.height())
        for widget in (self._waiting, self.follow_button, self.show_all_button):
            widget.hide()
        self._layout = vbox(of=self, spacing=6, margins=(2, 6, 10, 2))
        for plot in self.plots:
            self._layout.addWidget(plot, 5)
            plot.marks.marked = self._marked
            plot.moved.connect(self._drag_to)
            plot.hovered.connect(self._point_at)
            plot.reset.connect(self.show_all)
            plot.changed.connect(self._draw_soon)
            plot.selected.connect(self._select)
            plot.view.sigResized.connect(self._draw_soon)
            plot.canvas.setFocusProxy(self)
        model.trial_selected.connect(self._show_selected_trial)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setAccessibleName("Plots")
        self.setAccessibleDescription(_KEYS)
        self.setProperty("look", "card")

    @property
    def span_s(self) -> tuple[float, float]:
        return self._chosen_s or (0, self._end_s)

    def refresh(self) -> None:
        """For news. A long run's is drawn once it fills a pixel, or has waited a few seconds."""
        state, (start_s, end_s) = self._state, self.span_s
        outline, drawn_until_s, drawn_at_s = self._drawn
        pixel_s = (end_s - start_s) / max(self.host.view.width(), 1)
        is_slight = state.time_s - drawn_until_s < pixel_s and pixel_s > 1
        wait_s = drawn_at_s + min(pixel_s, _MAX_LAG_S) - time.monotonic()
        if outline != self._outline():
            self.draw()
        elif not is_slight or wait_s <= 0:
            self.draw(only_news=True)
        elif not self._redraw.isActive():
            self._redraw.start(round(wait_s * 1000))

    def draw(self, only_news: bool = False) -> None:
        state = self._state
        only_news &= not self._redraw.isActive()
        self._redraw.stop()
        if self.window().isMinimized():
            return
        self._drawn = self._outline(), state.time_s, time.monotonic()
        if self._theme is not theme.current():
            self._theme = theme.current()
            for plot in self.plots:
                plot.apply_theme()
        self._marked.take(state.log.notices)
        self._find_end()
        if self._chosen_s and state.is_live and self.follow_button.isChecked():
            width_s = self._chosen_s[1] - self._chosen_s[0]
            end_s = max(width_s, state.time_s + 0.02 * width_s)
            self._chosen_s, self._end_s = (end_s - width_s, end_s), max(self._end_s, end_s)
        shown = self.detail.state_for(*self.span_s, max(self.host.view.width(), 100))
        points = sum(len(series.values) for _, _, series in state.curves)
        memory = (self.span_s, state.log.notice_count, points)
        is_only_trials, self._memory = only_news and memory == self._memory, memory
        for plot in [self.times] if is_only_trials else self.plots:
            plot.view.setLimits(xMax=self._end_s)
            plot.draw(shown, *self.span_s)
            plot.view.prepareForPaint()  # left to the painting, it would ask for a second one
        self._waiting.setVisible(self.detail.is_waiting)
        self.follow_button.setVisible(bool(self._chosen_s) and state.is_live)
        self.show_all_button.setVisible(bool(self._chosen_s))
        self._share_space()

    def show_all(self) -> None:
        self.show_span(0, self._end_s)

    def show_span(self, start_s: float, end_s: float) -> None:
        width_s = max(1.0, end_s - start_s)
        start_s = max(0.0, min(start_s, self._end_s - width_s))
        everything = width_s >= self._end_s * 0.999
        self._chosen_s = None if everything else (start_s, start_s + width_s)
        self._draw_soon()

    def zoom_in(self) -> None:
        self._zoom(1 / _ZOOM_STEP)

    def zoom_out(self) -> None:
        self._zoom(_ZOOM_STEP)

    def follow(self) -> None:
        """Go to the newest readings, and stay with them."""
        start_s, end_s = self.span_s
        self.follow_button.setChecked(True)
        self.show_span(self._end_s - (end_s - start_s), self._end_s)

    def set_clock_time(self, is_on: bool) -> None:
        """Whether the axis has the time of day, where that is known, or the time into the run."""
        for plot in self.plots:
            plot.time_axis.shows_clock = is_on
        self._draw_soon()

    def clear_stretch(self) -> None:
        self._select(0, 0, ended=True)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        (start_s, end_s), key = self.span_s, Qt.Key
        step_s = _PAN_SHARE * (end_s - start_s)
        actions = {
            key.Key_Left: lambda: self._drag_to(start_s - step_s, end_s - step_s),
            key.Key_Right: lambda: self._drag_to(start_s + step_s, end_s + step_s),
            **dict.fromkeys((key.Key_Plus, key.Key_Equal, key.Key_Up), self.zoom_in),
            **dict.fromkeys((key.Key_Minus, key.Key_Down), self.zoom_out),
            key.Key_Home: self.show_all,
            key.Key_End: self.follow,
            key.Key_Return: lambda: self._select(start_s, end_s, ended=True),
            key.Key_Escape: self.clear_stretch,
        }
        if action := next((each for code, each in actions.items() if code == event.key()), None):
            action()
        else:
            super().keyPressEvent(event)

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.StyleChange:
            self._draw_soon()

    def _outline(self) -> object:
        """What is drawn at once when it changes."""
        state = self._state
        return state.status, state.limits, len(state.findings), self._model.loading, theme.current()

    def _find_end(self) -> None:
        state = self._state
        if not state.is_live or self._model.loading:
            self._end_s = max(1.0, state.time_s * 1.005)
            return
        forecasts = (each.found.forecast for each in state.findings.values() if each.found.active)
        least_s = state.time_s * (_FORECAST_HEADROOM if any(forecasts) else 1.005)
        lowest_s, highest_s = max(_MIN_LIVE_SPAN_S, least_s), max(_MIN_LIVE_SPAN_S, least_s * 1.1)
        if not lowest_s <= self._end_s <= highest_s:  # in steps, so that the picture holds still
            self._end_s = max(_MIN_LIVE_SPAN_S, least_s * _LIVE_HEADROOM)

    def _zoom(self, factor: float) -> None:
        start_s, end_s = self.span_s
        trial, middle_s = self.times.selected_trial, (start_s + end_s) / 2
        middle_s = trial.time_s if trial and start_s <= trial.time_s <= end_s else middle_s
        half_s = factor * (end_s - start_s) / 2
        self.show_span(middle_s - half_s, middle_s + half_s)

    def _drag_to(self, start_s: float, end_s: float) -> None:
        """A view that is left holding the present goes on following it."""
        self.follow_button.setChecked(start_s <= self._state.time_s <= end_s)
        self.show_span(start_s, end_s)

    def _show_selected_trial(self) -> None:
        self.times.selected_trial = trial = self._model.selected_trial
        start_s, end_s = self.span_s
        for plot in self.plots:
            plot.pin(trial.time_s if trial else None)
        if trial and not start_s <= trial.time_s <= end_s:
            self._drag_to(*(trial.time_s + side * (end_s - start_s) / 2 for side in (-1, 1)))
        self._draw_soon()

    def _share_space(self) -> None:
        """A plot with nothing to show is one line of text, and the last one has the time axis."""
        state = self._state
        expects_trials = state.request.job is None and state.is_live
        self.times.canvas.setVisible(bool(state.done) or expects_trials)
        shown: list[Plot] = [plot for plot in self.plots if not plot.canvas.isHidden()]
        if shown != self._shown:
            self._shown = shown
            for plot in self.plots:
                weight = 6 if plot is self.host else 5
                self._layout.setStretchFactor(plot, weight if plot in shown else 0)
                plot.show_time_axis(plot in shown[-1:])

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
            self._model.stretch = (start_s, end_s) if end_s > start_s else None
            self.stretch_chosen.emit(self._model.stretch)

    def _draw_soon(self) -> None:
        self._redraw.start(0)

    def _point_at(self, time_s: float | None) -> None:
        for plot in self.plots:
            plot.point_at(time_s)
