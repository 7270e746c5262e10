"""Plots above each other, on one time axis and one crosshair."""

import math
import time

from PySide6.QtCore import QEvent, QObject, Qt, QTimer, Signal
from PySide6.QtGui import QKeyEvent, QShowEvent
from PySide6.QtWidgets import QFrame

from gpumon.gui.kit import theme
from gpumon.gui.kit.layouts import vbox
from gpumon.gui.kit.steady import Steady
from gpumon.gui.kit.widgets import label, tool_button
from gpumon.gui.model.run_model import RunModel
from gpumon.gui.plots.marks import MarkedNotices
from gpumon.gui.plots.plot import Plot
from gpumon.gui.plots.zoom_detail import ZoomDetail
from gpumon.state.run import RunState

_MIN_LIVE_SPAN_S = 20.0
_LIVE_HEADROOM = 1.06
_FORECAST_HEADROOM = 1.3
_MAX_LAG_S = 5.0
_ZOOM_STEP, _PAN_SHARE = 2.0, 0.25
_KEYS = "Left and Right pan, + and - zoom, Home shows all, End follows, Enter selects the view."


class _SharedAxis(QObject):
    """What the stacks of one run have in common, so that each shows the same stretch of time."""

    def __init__(self, model: RunModel) -> None:
        super().__init__(model)
        self.detail = ZoomDetail(model, self)
        self.stacks: list[PlotStack] = []
        self.chosen_s: tuple[float, float] | None = None
        self.end_s = 0.0
        self.shows_clock = False


class PlotStack(QFrame):
    stretch_chosen = Signal(object)
    """The start and end of a stretch of time, or None. The first stack speaks for them all."""

    def __init__(self, model: RunModel, weights: dict[Plot, int]) -> None:
        super().__init__()
        self._model, self._state = model, model.state
        self._theme = theme.current()
        self._axis = model.findChild(_SharedAxis) or _SharedAxis(model)
        self._axis.stacks.append(self)
        self.plots, self._weights = list(weights), weights
        self._marked = MarkedNotices()
        self._shown: list[Plot] = []
        self._drawn: tuple[object, float, float] = (None, 0.0, 0.0)
        self._readings: object = None
        self._redraw = QTimer(self, singleShot=True)
        self._redraw.timeout.connect(lambda: self.draw() if self.isVisible() else None)
        self._steady = Steady(self)
        self.detail = self._axis.detail
        self.detail.arrived.connect(self._draw_soon)
        self._waiting = label("Loading detail…", "muted")
        self.follow_button = tool_button("Follow", self._draw_soon)
        self.show_all_button = tool_button("Show all", self.show_all)
        self.select_button = tool_button("Select", self._arm)
        top = self.plots[0]
        top.header.insertWidget(2, self._waiting)  # what comes and goes is left of what stays
        for button, hint in (
            (self.follow_button, "Keep the newest readings in view, at this zoom."),
            (self.show_all_button, "Zoom out. A double-click does the same."),
            (self.select_button, "Then drag to list the trials that ran there. Or hold Shift."),
        ):
            button.setToolTip(hint)
            button.setFixedHeight(top.title.sizeHint().height() + 4)
            button.setCheckable(button is not self.show_all_button)
        top.header.insertWidget(3, self.follow_button)
        top.header.insertWidget(4, self.show_all_button)
        top.header.addWidget(self.select_button)
        for first in self._axis.stacks[:-1][:1]:
            self.follow_button.setChecked(first.follow_button.isChecked())
            first.follow_button.toggled.connect(self.follow_button.setChecked)
            self.follow_button.toggled.connect(first.follow_button.setChecked)
        top.title.setMinimumHeight(self.show_all_button.height())
        for widget in (self._waiting, self.follow_button, self.show_all_button):
            widget.hide()
        self._layout = vbox(of=self, spacing=6, margins=(2, 6, 10, 2))
        for plot in self.plots:
            self._layout.addWidget(plot, 5)
            plot.marks.marked = self._marked
            plot.show_stretch(*model.stretch or (0, 0))
            plot.moved.connect(self._drag_to)
            plot.hovered.connect(self._point_at)
            plot.reset.connect(self.show_all)
            plot.changed.connect(self._draw_soon)
            plot.selected.connect(self._select)
            plot.view.sigResized.connect(self._draw_soon)
            plot.canvas.setFocusProxy(self)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setAccessibleDescription(_KEYS)
        self.setProperty("look", "card")

    @property
    def span_s(self) -> tuple[float, float]:
        return self._axis.chosen_s or (0, self._axis.end_s)

    def refresh(self) -> None:
        """For news. A long run's is drawn once it fills a pixel, or has waited a few seconds."""
        is_among_controls = not any(plot.canvas.underMouse() for plot in self.plots)
        if is_among_controls and self._steady.holds(self.refresh):  # news may bring a plot with it
            return
        state, (start_s, end_s) = self._state, self.span_s
        outline, drawn_until_s, drawn_at_s = self._drawn
        pixel_s = (end_s - start_s) / max(self._width_px, 1)
        is_slight = state.time_s - drawn_until_s < pixel_s and pixel_s > 1
        wait_s = drawn_at_s + min(pixel_s, _MAX_LAG_S) - time.monotonic()
        if outline != self._outline():
            self.draw()
        elif not is_slight or wait_s <= 0:
            self.draw(only_news=True)
        elif not self._redraw.isActive():
            self._redraw.start(round(wait_s * 1000))

    def draw(self, only_news: bool = False) -> None:
        state, axis = self._state, self._axis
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
        self._marked.is_past = not state.is_live
        self._find_end()
        if axis.chosen_s and state.is_live and self.follow_button.isChecked():
            width_s = axis.chosen_s[1] - axis.chosen_s[0]
            end_s = max(width_s, state.time_s + 0.02 * width_s)
            axis.chosen_s, axis.end_s = (end_s - width_s, end_s), max(axis.end_s, end_s)
        insists = any(plot.lacks(state) for plot in self.plots)
        shown = self.detail.state_for(*self.span_s, max(self._width_px, 100), insists)
        points = sum(len(series.values) for _, _, series in state.curves) if state.is_live else 0
        readings = (
            self.span_s,
            state.is_live or self._model.version,
            state.log.notice_count,
            points,
        )
        is_only_trials, self._readings = only_news and readings == self._readings, readings
        for plot in self.plots:
            if plot.shows_trials or not is_only_trials:
                plot.time_axis.shows_clock = axis.shows_clock
                if plot.view.state["limits"]["xLimits"][1] != axis.end_s:
                    plot.view.setLimits(xMax=axis.end_s)
                plot.draw(shown, *self.span_s)
                plot.view.prepareForPaint()  # left to the painting, it would ask for a second one
        if not is_only_trials:
            self._draw_more(shown)
        self._waiting.setVisible(self.detail.is_waiting)
        self.follow_button.setVisible(bool(axis.chosen_s) and state.is_live)
        self.show_all_button.setVisible(bool(axis.chosen_s))
        self._share_space()

    def show_all(self) -> None:
        self.show_span(0, math.inf)

    def show_span(self, start_s: float, end_s: float) -> None:
        axis, width_s = self._axis, max(1.0, end_s - start_s)
        if not self.isVisible():  # it has not kept up with the run
            self._find_end()
        start_s = max(0.0, min(start_s, axis.end_s - width_s))
        everything = width_s >= axis.end_s * 0.999
        axis.chosen_s = None if everything else (start_s, start_s + width_s)
        self._draw_soon()

    def zoom_in(self) -> None:
        self._zoom(1 / _ZOOM_STEP)

    def zoom_out(self) -> None:
        self._zoom(_ZOOM_STEP)

    def follow(self) -> None:
        """Go to the newest readings, and stay with them."""
        start_s, end_s = self.span_s
        self.follow_button.setChecked(True)
        self.show_span(self._axis.end_s - (end_s - start_s), self._axis.end_s)

    def set_clock_time(self, is_on: bool) -> None:
        """Whether the axis has the time of day, where that is known, or the time into the run."""
        self._axis.shows_clock = is_on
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

    def showEvent(self, event: QShowEvent) -> None:
        self._draw_soon()

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.StyleChange:
            self._draw_soon()

    def _outline(self) -> object:
        """What is drawn at once when it changes."""
        state = self._state
        return state.status, state.limits, len(state.findings), self._model.loading, theme.current()

    def _find_end(self) -> None:
        state, axis = self._state, self._axis
        if not state.is_live or self._model.loading:
            axis.end_s = max(1.0, state.time_s * 1.005)
            return
        forecasts = (each.found.forecast for each in state.findings.values() if each.found.active)
        least_s = state.time_s * (_FORECAST_HEADROOM if any(forecasts) else 1.005)
        lowest_s, highest_s = max(_MIN_LIVE_SPAN_S, least_s), max(_MIN_LIVE_SPAN_S, least_s * 1.1)
        if not lowest_s <= axis.end_s <= highest_s:  # in steps, so that the picture holds still
            axis.end_s = max(_MIN_LIVE_SPAN_S, least_s * _LIVE_HEADROOM)

    def _zoom(self, factor: float) -> None:
        start_s, end_s = self.span_s
        trial, middle_s = self._model.selected_trial, (start_s + end_s) / 2
        middle_s = trial.time_s if trial and start_s <= trial.time_s <= end_s else middle_s
        half_s = factor * (end_s - start_s) / 2
        self.show_span(middle_s - half_s, middle_s + half_s)

    def _drag_to(self, start_s: float, end_s: float) -> None:
        """A view that is left holding the present goes on following it."""
        self.follow_button.setChecked(start_s <= self._state.time_s <= end_s)
        self.show_span(start_s, end_s)

    def _draw_more(self, state: RunState) -> None:
        """Whatever else shows the readings of this stretch."""

    @property
    def _width_px(self) -> float:
        return float(max(plot.view.width() for plot in self._shown or self.plots))

    def _share_space(self) -> None:
        """A plot with nothing to show is one line of text, and the last one has the time axis."""
        shown = [plot for plot in self.plots if not plot.canvas.isHidden()]
        if shown != self._shown:
            self._shown = shown
            for plot, weight in self._weights.items():
                self._layout.setStretchFactor(plot, weight if plot in shown else 0)
                plot.show_time_axis(plot in shown[-1:])

    def _arm(self) -> None:
        for plot in self.plots:
            plot.selecting = self.select_button.isChecked()

    def _select(self, start_s: float, end_s: float, ended: bool) -> None:
        for plot in (plot for stack in self._axis.stacks for plot in stack.plots):
            plot.show_stretch(start_s, end_s)
        if ended:
            self.select_button.setChecked(False)
            self._arm()
            self._model.stretch = (start_s, end_s) if end_s > start_s else None
            self._axis.stacks[0].stretch_chosen.emit(self._model.stretch)

    def _draw_soon(self) -> None:
        for stack in self._axis.stacks:
            stack._redraw.start(0)

    def _point_at(self, time_s: float | None) -> None:
        for plot in self.plots:
            plot.point_at(time_s)
