"""One worker in the panel: three lines of detail, or one where there are many."""

import bisect
import math

from PySide6.QtCore import QPointF, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QFrame, QMenu, QToolButton, QWidget

from gpumon.findings.rates import with_found_rates
from gpumon.gui.kit import theme
from gpumon.gui.kit.layouts import hbox, vbox
from gpumon.gui.kit.widgets import ElidedLabel, confirm, label, restyle, tool_button, tooltip
from gpumon.gui.model.run_model import RunModel
from gpumon.protocol import metrics
from gpumon.protocol.commands import RestartWorkers
from gpumon.state.processes import ProcessState, worker_series
from gpumon.state.run import RunState
from gpumon.units import format_size
from gpumon.views import wording, workers

_TREND_S = 60.0


def restart_button(model: RunModel, text: str, number: int | None) -> QToolButton:
    made = tool_button(text, lambda: model.send(RestartWorkers(number)))
    made.setAccessibleName(f"Restart worker {number}" if number else "Restart all workers")
    if model.state.request.job:
        made.setToolTip("Restart between two tasks.")
        return made
    made.setToolTip("Restart when the candidate in hand ends. The arrow offers to restart now.")
    menu = QMenu(made)
    menu.addAction("After the candidate", lambda: model.send(RestartWorkers(number)))
    menu.addAction(
        "Now, and try its candidate again", lambda: model.send(RestartWorkers(number, True))
    )
    made.setMenu(menu)
    made.setPopupMode(QToolButton.ToolButtonPopupMode.MenuButtonPopup)
    return made


class _Trend(QWidget):
    """A worker's RSS over the last minute, or its GPU memory if that leaks, in its colour."""

    def __init__(self, state: RunState, number: int) -> None:
        super().__init__()
        self._state, self._number = state, number
        self.setFixedSize(72, 18)
        self._is_of_gpu = False

    def refresh(self, process: ProcessState) -> None:
        verdict = process.gpu_verdict
        self._is_of_gpu = bool(process.gpu_bytes and verdict and verdict.bytes_per_s)
        self.setToolTip(f"{'GPU memory' if self._is_of_gpu else 'RSS'} over the last minute")
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        metric = metrics.GPU_JOB if self._is_of_gpu else metrics.RSS
        series = self._state.curves.get(metric, worker_series(self._number))
        start_s = self._state.time_s - _TREND_S
        first = bisect.bisect_left(series.times_s, start_s)
        samples = zip(series.times_s[first:], series.values[first:], strict=True)
        known = [(time_s, value) for time_s, value in samples if not math.isnan(value)]
        if not known:
            return
        high = max(value for _, value in known)
        span = max(high - min(value for _, value in known), 0.1 * high)
        painter = QPainter(self)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(QPen(QColor(theme.current().worker(self._number)), 1.5))
        x_per_s, y_per_byte = (self.width() - 1) / _TREND_S, (self.height() - 2) / span
        places = [((at_s - start_s) * x_per_s, (high - size) * y_per_byte) for at_s, size in known]
        painter.drawPolyline([QPointF(x, 1 + y) for x, y in places])


class _Swatch(QWidget):
    def __init__(self, number: int) -> None:
        super().__init__()
        self._number = number
        self.setFixedSize(9, 9)

    def paintEvent(self, event: QPaintEvent) -> None:
        painter = QPainter(self)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(QColor(theme.current().worker(self._number)))
        painter.drawEllipse(self.rect())


class WorkerRow(QFrame):
    def __init__(self, model: RunModel, number: int, compact: bool) -> None:
        super().__init__()
        self._model, self.compact = model, compact
        self.setProperty("look", "row")
        self.name = label(worker_series(number), "strong")
        self.status, self.candidate = ElidedLabel("muted"), ElidedLabel("muted")
        self.figures = ElidedLabel()
        self.restart = restart_button(model, "↻" if compact else "Restart", number)
        self.end = tool_button("End…", self._ask_to_end)
        self.end.setAccessibleName(f"End worker {number}")
        self.end.setToolTip("gpumon cannot restart this worker safely, only kill it.")
        self.end.hide()
        self._process: ProcessState | None = None
        self._trend = _Trend(model.state, number)
        middle = self.figures if compact else self.status
        top = hbox(
            _Swatch(number), self.name, middle, self.restart, self.end, grow=middle, spacing=6
        )
        if compact:
            self.name.setText(str(number))
            self.name.setMinimumWidth(self.fontMetrics().horizontalAdvance("000"))
            vbox(top, of=self, margins=(10, 2, 6, 2))
        else:
            bottom = hbox(self.figures, self._trend, grow=self.figures)
            vbox(top, self.candidate, bottom, of=self, spacing=2, margins=(10, 5, 10, 5))
            self.candidate.setVisible(model.state.request.job is None)

    def refresh(self, process: ProcessState) -> None:
        state = self._model.state
        self._process, can_restart = process, workers.can_restart(process)
        self.restart.setVisible(can_restart)
        self.end.setVisible(not can_restart)
        status, what = workers.status(process, self._model.now_s), workers.task(process)
        figures = [("" if self.compact else "RSS ") + format_size(process.rss_bytes)]
        if process.gpu and process.gpu in state.gpus.cards:
            figures.append(f"{state.gpus.label(process.gpu)}: {format_size(process.gpu_bytes)}")
        elif process.gpu or process.gpu_bytes:
            figures.append(f"GPU {format_size(process.gpu_bytes)}")
        tasks = f"{process.tasks:,} task{'' if process.tasks == 1 else 's'}"
        tasks = f"PID {process.pid}" if process.pool else tasks
        leaks, trend = process.leaks, wording.process_trend(with_found_rates(state, process))
        status = trend if leaks and process.phase == "ready" else status
        if self.compact:
            figures += [status] if len(figures) == 1 else ["grows"] * leaks
        elif len(figures) == 1:
            figures.append(tasks)
        elif not leaks:
            status += f" · {tasks}"
        self.status.setText(status)
        restyle(self.status, "look", "" if leaks else "muted")
        restyle(self.figures if self.compact else self.status, "tone", "warn" if leaks else None)
        self.candidate.setText(what)
        self.figures.setText(" · ".join(figures))
        cpu = "" if process.cpu_percent is None else f", CPU {process.cpu_percent:.0f}%"
        about = f"PID {process.pid}{cpu}, {trend}"
        self.name.setToolTip(about)
        self.figures.setToolTip(tooltip(f"{about}\n{what}"))
        self._trend.refresh(process)

    def _ask_to_end(self) -> None:
        process, model = self._process, self._model
        if process is None or process.pool is None:
            return

        def end() -> None:
            if process.alive:  # its number may have gone to another while the question was open
                model.send(RestartWorkers(process.number, now=True, force=True))

        text = wording.end_worker_warning(process.pool)
        confirm(self.window(), f"End worker {process.number}?", text, "End it anyway", end)
