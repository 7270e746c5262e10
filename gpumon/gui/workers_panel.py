"""The live limits, and a row for each worker."""

import bisect
import math
from collections.abc import Callable
from typing import Any

from PySide6.QtCore import QPointF, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import (
    QFrame,
    QGridLayout,
    QHBoxLayout,
    QLineEdit,
    QMenu,
    QScrollArea,
    QSpinBox,
    QToolButton,
    QVBoxLayout,
    QWidget,
)

from gpumon.analysis.present import ProcessState, worker_series
from gpumon.analysis.series import Series
from gpumon.analysis.state import RunState
from gpumon.client.limits import parse_count, parse_host_size
from gpumon.errors import InputError
from gpumon.gui import theme
from gpumon.gui.run_model import RunModel
from gpumon.gui.widgets import ElidedLabel, label, tool_button
from gpumon.protocol import RestartWorkers, SetLimits, TrialStarted
from gpumon.records import MAX_WORKERS
from gpumon.units import format_duration, format_kernel, format_size

_TREND_S = 60.0


def _restart_button(model: RunModel, text: str, number: int | None) -> QToolButton:
    made = tool_button(text, lambda: model.send(RestartWorkers(number)))
    made.setToolTip("Restart when the candidate in hand ends. The arrow offers to restart now.")
    made.setAccessibleName(f"Restart worker {number}" if number else "Restart all workers")
    menu = QMenu(made)
    menu.addAction("After the candidate", lambda: model.send(RestartWorkers(number)))
    menu.addAction(
        "Now, and try its candidate again", lambda: model.send(RestartWorkers(number, True))
    )
    made.setMenu(menu)
    made.setPopupMode(QToolButton.ToolButtonPopupMode.MenuButtonPopup)
    return made


class _Trend(QWidget):
    """A worker's RSS over the last minute, in its colour on the plot."""

    def __init__(self, state: RunState, number: int) -> None:
        super().__init__()
        self._state, self._number = state, number
        self.setFixedSize(72, 18)
        self.setToolTip("RSS over the last minute")

    def paintEvent(self, event: QPaintEvent) -> None:
        series = self._state.host.get(worker_series(self._number), Series())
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
        painter.drawPolyline(
            [
                QPointF(
                    (time_s - start_s) / _TREND_S * (self.width() - 1),
                    1 + (high - value) / span * (self.height() - 2),
                )
                for time_s, value in known
            ]
        )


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
    def __init__(self, model: RunModel, number: int) -> None:
        super().__init__()
        self._model = model
        self.setProperty("look", "row")
        self.name = label(worker_series(number), "strong")
        self.status, self.candidate = ElidedLabel("muted"), ElidedLabel("muted")
        self.figures = ElidedLabel()
        self.restart = _restart_button(model, "Restart", number)
        self._trend = _Trend(model.state, number)
        top, bottom = QHBoxLayout(), QHBoxLayout()
        top.setSpacing(6)
        for widget in (_Swatch(number), self.name, self.status, self.restart):
            top.addWidget(widget, int(widget is self.status))
        bottom.addWidget(self.figures, 1)
        bottom.addWidget(self._trend)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(10, 7, 10, 7)
        layout.setSpacing(2)
        layout.addLayout(top)
        layout.addWidget(self.candidate)
        layout.addLayout(bottom)

    def refresh(self, process: ProcessState) -> None:
        state, doing = self._model.state, process.doing
        if doing is None:
            status, what = ("starting" if process.phase == "starting" else "idle"), "–"
        else:
            verb = "restart pending" if process.phase == "retiring" else "busy"
            status = f"{verb} · {format_duration(max(0, round(self._model.now_s - doing.time_s)))}"
            if isinstance(doing, TrialStarted):
                candidate = doing.candidate
                what = format_kernel(candidate.kernel, {**candidate.config, **candidate.shape})
            else:
                what = f"finalists of {format_kernel(doing.kernel, doing.shape)}"
        figures = [f"RSS {format_size(process.rss_bytes)}"]
        gpu = state.gpus.get(process.gpu or "")
        if process.gpu or process.gpu_bytes:
            figures.append(f"GPU{f' {gpu.index}:' if gpu else ''} {format_size(process.gpu_bytes)}")
        figures.append(f"{process.tasks:,} task{'' if process.tasks == 1 else 's'}")
        self.name.setToolTip(f"PID {process.pid}")
        self.status.setText(status)
        self.candidate.setText(what)
        self.figures.setText(" · ".join(figures))
        self._trend.update()


class WorkersPanel(QFrame):
    def __init__(self, model: RunModel) -> None:
        super().__init__()
        self._model = model
        self.setProperty("look", "card")
        self.setMinimumWidth(300)
        self.rows: dict[int, WorkerRow] = {}
        self._limits_shown: object = None
        self.count = QSpinBox(minimum=1, maximum=MAX_WORKERS)
        self.count.setKeyboardTracking(False)
        self.count.valueChanged.connect(lambda count: model.send(SetLimits(workers=count)))
        self.max_rss = self._limit_field("max_rss_bytes", parse_host_size)
        self.max_rss.setToolTip("Replace a worker that is over this size, such as 8G. Press Enter.")
        self.max_tasks = self._limit_field("max_tasks", parse_count)
        self.max_tasks.setToolTip("Replace a worker after this many candidates. Press Enter.")
        limits = QGridLayout()
        limits.setContentsMargins(10, 0, 10, 4)
        limits.setVerticalSpacing(2)
        fields = {"Count": self.count, "Max RSS": self.max_rss, "Max tasks": self.max_tasks}
        for column, (name, field) in enumerate(fields.items()):
            field.setAccessibleName(name)
            limits.addWidget(label(name, "muted"), 0, column)
            limits.addWidget(field, 1, column)
            limits.setColumnStretch(column, 1)
        self.restart_all = _restart_button(model, "Restart all", None)
        top = QHBoxLayout()
        top.setContentsMargins(10, 0, 10, 0)
        top.addWidget(label("Workers", "strong"), 1)
        top.addWidget(self.restart_all)
        content = QWidget()
        self._list = QVBoxLayout(content)
        self._list.setContentsMargins(0, 0, 0, 0)
        self._list.setSpacing(0)
        self._list.addStretch()
        scroll = QScrollArea(widgetResizable=True)
        scroll.setWidget(content)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 6, 0, 2)
        layout.setSpacing(4)
        layout.addLayout(top)
        layout.addLayout(limits)
        layout.addWidget(scroll, 1)
        model.failed.connect(self._show_limits)

    def refresh(self) -> None:
        state = self._model.state
        if state.limits != self._limits_shown:
            self._show_limits()
        workers = state.workers
        for number, process in workers.items():
            if number not in self.rows:
                self.rows[number] = WorkerRow(self._model, number)
                self._list.insertWidget(sorted(self.rows).index(number), self.rows[number])
            self.rows[number].refresh(process)
        for number in self.rows.keys() - workers.keys():
            if number > (state.limits.workers or 0):  # any other is only between two processes
                row = self.rows.pop(number)
                self._list.removeWidget(row)
                row.deleteLater()

    def _limit_field(self, name: str, parse: Callable[[str], Any]) -> QLineEdit:
        field = QLineEdit(placeholderText="no limit")

        def apply() -> None:
            if not field.isModified():
                return
            field.setModified(False)
            try:
                self._model.send(SetLimits(**{name: parse(field.text())}))
            except InputError as error:
                self._model.failed.emit(str(error))

        field.editingFinished.connect(apply)
        return field

    def _show_limits(self) -> None:
        """What is in force, except in a field that the user is in the middle of."""
        limits = self._limits_shown = self._model.state.limits
        if self.count.value() != limits.workers:
            self.count.blockSignals(True)
            self.count.setValue(limits.workers or 1)
            self.count.blockSignals(False)
        for field, text in (
            (self.max_rss, format_size(limits.max_rss_bytes) if limits.max_rss_bytes else ""),
            (self.max_tasks, str(limits.max_tasks or "")),
        ):
            if not field.isModified():
                field.setText(text)
