"""Training steps: their times, memory, GFLOPS and loss, by step."""

import math
from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtWidgets import QFrame, QGridLayout

from gpumon.gui.kit import theme
from gpumon.gui.kit.layouts import hbox
from gpumon.gui.kit.widgets import ElidedLabel, label
from gpumon.gui.plots.plot import Legend, style_canvas
from gpumon.gui.plots.plot_items import NumberAxis, SizeAxis
from gpumon.gui.plots.reduce import visible_curve
from gpumon.state.run import RunState
from gpumon.state.steps import TIMES
from gpumon.units import format_ms, format_rate
from gpumon.views import wording

_PLOTS = {"Time": list(TIMES), "Memory": ["used_bytes"], "GFLOPS": ["gflops"], "Loss": ["loss"]}
_DOTS_UP_TO = 60


class StepsTab(QFrame):
    def __init__(self, state: RunState) -> None:
        super().__init__()
        self.setProperty("look", "card")
        self._state, self._shown = state, (0, theme.current())
        self.summary = ElidedLabel("muted")
        self._legend = Legend()
        self.curves: dict[str, Any] = {}
        self._canvases: dict[str, Any] = {}

    def _build(self) -> None:
        """Only once there are steps: most runs have none, and open sooner without these plots."""
        axes = {"Time": NumberAxis(format_ms), "Memory": SizeAxis("left")}
        grid = QGridLayout(self)
        grid.setContentsMargins(8, 4, 8, 2)
        grid.setVerticalSpacing(2)
        grid.addWidget(self.summary, 0, 0, 1, len(_PLOTS))
        for column, (title, names) in enumerate(_PLOTS.items()):
            left = axes.get(title) or NumberAxis(format_rate)
            bottom = NumberAxis("{:,.0f}".format, "bottom")
            canvas = pg.PlotWidget(axisItems={"left": left, "bottom": bottom}, enableMenu=False)
            canvas.setAccessibleName(f"{title} by step")
            canvas.setMinimumHeight(50)
            canvas.setMouseEnabled(x=False, y=False)
            canvas.hideButtons()
            self.curves |= {name: canvas.plot() for name in names}
            self._canvases[title] = canvas
            header = hbox(label(title, "strong"), spacing=14)
            if len(names) > 1:
                header.addWidget(self._legend, 1)
            grid.addLayout(header, 1, column)
            grid.addWidget(canvas, 2, column)
            grid.setColumnStretch(column, 3 if len(names) > 1 else 2)
        grid.setRowStretch(2, 1)

    def refresh(self) -> None:
        steps, colours = self._state.steps, theme.current()
        if not steps or self._shown == (len(steps), colours):
            return
        if not self._canvases:
            self._build()
        self._shown = len(steps), colours
        self.summary.setText(wording.step_averages(steps))
        timed = {n: TIMES[name] for n, name in enumerate(TIMES) if steps.curves[name].values}
        self._legend.set_entries([(colours.nth(n), text) for n, text in timed.items()])
        numbers, skipped = steps.curves["time_s"].times_s, steps.compiling
        first, last = numbers[0], numbers[-1]
        for title, canvas in self._canvases.items():
            style_canvas(canvas)
            steady = []
            for index, name in enumerate(_PLOTS[title]):
                x, y = visible_curve(steps.curves[name], first, last + 1, 400)
                dots = {"symbol": "o" if len(steps) <= _DOTS_UP_TO else None, "symbolSize": 4}
                colour = colours.nth(index)
                self.curves[name].setData(
                    x, y, connect="finite", pen=colour, symbolPen=None, symbolBrush=colour, **dots
                )
                # Steps that compiled would flatten all the others.
                is_skipping = title == "Time" and skipped < len(steps)
                steady += list(y[x >= first + skipped] if is_skipping else y)
            known = np.array([value for value in steady if not math.isnan(value)] or [1])
            canvas.setXRange(first, max(first + 1, last), padding=0.04)
            canvas.setYRange(min(0, known.min()), 1.1 * max(known.max(), 1e-9), padding=0)
