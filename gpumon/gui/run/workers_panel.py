"""The live limits, and a row for each worker."""

import itertools
from collections.abc import Callable
from typing import Any

from msgspec import UNSET
from PySide6.QtCore import Qt
from PySide6.QtWidgets import (
    QCheckBox,
    QFrame,
    QGridLayout,
    QHBoxLayout,
    QLineEdit,
    QScrollArea,
    QSpinBox,
    QVBoxLayout,
    QWidget,
)

from gpumon.errors import InputError
from gpumon.gui.kit.widgets import ElidedLabel, label, restyle
from gpumon.gui.model.glance import takes_commands
from gpumon.gui.model.run_model import RunModel
from gpumon.gui.run.worker_row import WorkerRow, is_busy, restart_button
from gpumon.launch.limits import parse_count, parse_gpu_size, parse_size_of
from gpumon.protocol.commands import SetLimits
from gpumon.protocol.limits import MAX_WORKERS
from gpumon.state.present import ProcessState
from gpumon.units import format_size
from gpumon.views import wording

_COMPACT_ABOVE = 4
_OF_PARTS = (
    "These limits are for each part of the run. Open one, from its table below, to see its workers."
)


class WorkersPanel(QFrame):
    def __init__(self, model: RunModel) -> None:
        super().__init__()
        self._model = model
        self.setProperty("look", "card")
        self.setMinimumWidth(300)
        self.rows: dict[int, WorkerRow] = {}
        self._limits_shown: object = None
        self._most = 0
        self.count = QSpinBox(minimum=1, maximum=MAX_WORKERS)
        self.count.setKeyboardTracking(False)
        self.count.valueChanged.connect(lambda count: model.send(SetLimits(workers=count or UNSET)))
        self.max_rss = self._limit_field("max_rss_bytes", self._parse_size)
        self.max_rss.setToolTip("Replace a worker that is over this size, such as 8G. Press Enter.")
        self.max_tasks = self._limit_field("max_tasks", parse_count)
        self.max_tasks.setToolTip("Replace a worker after this many candidates. Press Enter.")
        self.max_gpu = self._limit_field("max_gpu_memory", parse_gpu_size)
        self.max_gpu.setToolTip("Replace a worker with more GPU memory, such as 80%. Press Enter.")
        self.max_total = self._limit_field("max_total_bytes", self._parse_size)
        self.max_total.setPlaceholderText("all")
        self.max_total.setToolTip("Host memory for the whole job, such as 64G. Press Enter.")
        self.guard = QCheckBox("Guard")
        self.guard.setToolTip("Recycle workers and shrink the pool near Max total, or a full GPU.")
        self.guard.clicked.connect(lambda on: model.send(SetLimits(guard=on)))
        self.held_back = label("", "error", wrap=True)
        self.held_back.setContentsMargins(10, 0, 10, 0)
        limits = QGridLayout()
        limits.setContentsMargins(10, 0, 10, 4)
        limits.setVerticalSpacing(2)
        fields = {"Count": self.count, "Max RSS": self.max_rss, "Max tasks": self.max_tasks}
        fields |= {"Max GPU": self.max_gpu, "Max total": self.max_total}
        for index, (name, field) in enumerate(fields.items()):
            row, column = divmod(index, 3)
            field.setAccessibleName(name)
            field.setProperty("look", "small")
            limits.addWidget(label(name, "muted"), 2 * row, column)
            limits.addWidget(field, 2 * row + 1, column)
            limits.setColumnStretch(column, 1)
        limits.addWidget(self.guard, 3, 2)
        self.restart_all = restart_button(model, "Restart all", None)
        top = QHBoxLayout()
        top.setContentsMargins(10, 0, 10, 0)
        top.addWidget(label("Workers", "strong"))
        self.tally = ElidedLabel("muted")
        top.addWidget(self.tally, 1)
        top.addWidget(self.restart_all)
        content = QWidget()
        self._list = QVBoxLayout(content)
        self._list.setContentsMargins(0, 0, 0, 0)
        self._list.setSpacing(0)
        scroll = QScrollArea(widgetResizable=True)
        scroll.setWidget(content)
        scroll.setAccessibleName("Workers")
        scroll.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 6, 0, 2)
        layout.setSpacing(4)
        layout.addLayout(top)
        layout.addLayout(limits)
        layout.addWidget(self.held_back)
        layout.addWidget(scroll, 1)
        scroll.verticalScrollBar().valueChanged.connect(self.refresh)
        model.failed.connect(self._show_limits)
        kind = model.state.request.kind
        self.empty = label("", "muted", wrap=True)
        self.empty.setContentsMargins(10, 4, 10, 4)
        self._list.addWidget(self.empty)
        self._list.addStretch(1)
        if kind != "sweep":
            self.count.setMinimum(0)
            self.count.setSpecialValueText("its own")
            self.count.setToolTip("For tinygrad and Inductor, from the next Restart job.")
        for widget in (
            self.count,
            self.max_rss,
            self.max_tasks,
            self.max_gpu,
            self.guard,
            self.restart_all,
        ):
            if kind == "attached":
                widget.setEnabled(False)
                widget.setToolTip(wording.ONLY_WRAPPED)

    def refresh(self) -> None:
        state = self._model.state
        self.setEnabled(takes_commands(self._model))
        if state.limits != self._limits_shown:
            self._show_limits()
        workers, allowed = {} if state.parts else state.workers, state.allowed_workers
        job = state.request.job
        self._most = max(self._most, len(workers)) if job else state.limits.workers or 0
        compact = self._most > _COMPACT_ABOVE
        self._show_tally([*workers.values()] if compact else [])
        self.empty.setText(_OF_PARTS if state.parts else "The job has no workers just now.")
        self.empty.setVisible(bool(state.parts) or (job is not None and not workers))
        self.held_back.setText(f"There is room for {allowed} just now.")
        self.held_back.setVisible(allowed is not None)
        for number, row in list(self.rows.items()):
            # An empty seat within the pool's size is only between two processes.
            size = 0 if job else self._most if allowed is None else allowed
            is_gone = number not in workers and (number > size or len(workers) >= size)
            if is_gone or row.compact != compact:
                self._list.removeWidget(self.rows.pop(number))
                row.deleteLater()
        has_grown = False
        for number, process in workers.items():
            is_new = number not in self.rows
            if is_new:
                self.rows[number] = WorkerRow(self._model, number, compact)
                self._list.insertWidget(sorted(self.rows).index(number), self.rows[number])
                has_grown = True
            if is_new or not compact or not self.rows[number].visibleRegion().isEmpty():
                self.rows[number].refresh(process)
        if has_grown:
            self._order_tabs()

    def _show_tally(self, workers: list[ProcessState]) -> None:
        """Most rows of a large pool are out of view."""
        leaking = sum(each.leaks for each in workers)
        busy = f"{sum(map(is_busy, workers))} busy" if workers else ""
        self.tally.setText(f"{leaking} leak{'s' * (leaking == 1)} · {busy}" if leaking else busy)
        restyle(self.tally, "look", "error" if leaking else "muted")

    def _order_tabs(self) -> None:
        """A widget that is made late is last in the window's order, wherever it lies."""
        controls: list[QWidget] = [self.restart_all, self.count, self.max_rss, self.max_tasks]
        controls += [self.max_gpu, self.max_total, self.guard]
        for _, row in sorted(self.rows.items()):
            controls += [row.restart, row.end]
        for before, after in itertools.pairwise(controls):
            self.setTabOrder(before, after)

    def _parse_size(self, text: str) -> int | None:
        """A percentage is of the run's machine, which need not be this one."""
        began = self._model.state.began
        return parse_size_of(text, began.memory_bytes if began else None)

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
            self.count.setValue(limits.workers or 0)
            self.count.blockSignals(False)
        self.guard.setChecked(limits.guard and self._model.state.request.kind != "attached")
        for field, text in (
            (self.max_rss, format_size(limits.max_rss_bytes) if limits.max_rss_bytes else ""),
            (self.max_tasks, str(limits.max_tasks or "")),
            (self.max_gpu, wording.size(limits.max_gpu_memory) if limits.max_gpu_memory else ""),
            (self.max_total, format_size(limits.max_total_bytes) if limits.max_total_bytes else ""),
        ):
            if not field.isModified():
                field.setText(text)
