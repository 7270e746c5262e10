"""The live limits, and a row for each worker."""

import functools
import itertools

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFrame, QGridLayout, QScrollArea, QWidget

from gpumon.errors import InputError
from gpumon.gui.kit.layouts import FLUSH, Spring, hbox, vbox
from gpumon.gui.kit.limit_fields import CountField, LimitFields, SwitchField, TextField
from gpumon.gui.kit.steady import Steady
from gpumon.gui.kit.widgets import ElidedLabel, label, restyle, tooltip
from gpumon.gui.model.run_model import RunModel
from gpumon.gui.run.worker_row import WorkerRow, restart_button
from gpumon.protocol.commands import SetLimits
from gpumon.protocol.limits import LIMITS, RunKind
from gpumon.state.processes import ProcessState
from gpumon.views import caps, wording
from gpumon.views.workers import is_busy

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
        kind = model.state.request.kind
        offered = {name: limit for name, limit in LIMITS.items() if limit.panel_hint}
        self.limits = LimitFields(offered, kind, self._host_memory)
        self.max_rss = self.limits.fields["max_rss_bytes"]
        self.held_back = label("", "error", wrap=True)
        self.held_back.setContentsMargins(10, 0, 10, 0)
        self.caps = label("", "muted", wrap=True)
        self.caps.setContentsMargins(10, 0, 10, 0)
        self.restart_all = restart_button(model, "Restart all", None)
        self.tally = ElidedLabel("muted")
        title = label("Workers", "strong")
        top = hbox(title, self.tally, self.restart_all, grow=self.tally, margins=(10, 0, 10, 0))
        self.empty = label("", "muted", wrap=True)
        self.empty.setContentsMargins(10, 4, 10, 4)
        content = QWidget()
        self._list = vbox(self.empty, Spring(1), of=content, spacing=0, margins=FLUSH)
        scroll = QScrollArea(widgetResizable=True)
        scroll.setWidget(content)
        scroll.setAccessibleName("Workers")
        scroll.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        parts = (top, self._lay_out_limits(kind), scroll, self.held_back, self.caps)
        self._steady = Steady(scroll)
        vbox(*parts, of=self, grow=scroll, spacing=4, margins=(0, 6, 0, 4))
        scroll.verticalScrollBar().valueChanged.connect(self.refresh)
        model.failed.connect(self._show_limits)
        if kind == "attached":
            self.restart_all.setEnabled(False)
            self.restart_all.setToolTip(wording.ONLY_WRAPPED)

    def _lay_out_limits(self, kind: RunKind) -> QGridLayout:
        """Three fields to a row, each under its caption."""
        grid = QGridLayout()
        grid.setContentsMargins(10, 0, 10, 4)
        grid.setVerticalSpacing(2)
        for index, (name, field) in enumerate(self.limits.fields.items()):
            row, column = divmod(index, 3)
            caption, hint = LIMITS[name].label.replace("&", ""), LIMITS[name].panel_hint or ""
            if isinstance(field, CountField):  # a live sweep always has a count
                caption = "Count"
                field.setKeyboardTracking(False)
                field.setMinimum(1 if kind == "sweep" else 0)
                field.setSpecialValueText("" if kind == "sweep" else hint)
            elif isinstance(field, TextField):
                field.setPlaceholderText(hint)
            if isinstance(field, SwitchField):
                field.setText(caption)
            else:
                field.setAccessibleName(caption)
                field.setProperty("look", "small")
                field.setFixedHeight(self.fontMetrics().height() + 10)
                grid.addWidget(label(caption, "muted"), 2 * row, column)
            field.edited.connect(functools.partial(self._send_limit, name))
            grid.addWidget(field, 2 * row + 1, column)
            grid.setColumnStretch(column, 1)
        return grid

    def refresh(self) -> None:
        state = self._model.state
        self.setEnabled(self._model.takes_commands)
        if state.limits != self._limits_shown:
            self._show_limits()
        workers, allowed = {} if state.parts else state.processes.workers, state.allowed_workers
        job = state.request.job
        self._most = max(self._most, len(workers)) if job else state.limits.workers or 0
        self._show_tally([*workers.values()] if self._most > _COMPACT_ABOVE else [])
        self.held_back.setText(f"There is room for {allowed} just now.")
        self.held_back.setVisible(allowed is not None)
        self._show_caps()
        for number, row in self.rows.items():
            if number in workers and not (row.compact and row.visibleRegion().isEmpty()):
                row.refresh(workers[number])
        self._steady.run(self._seat_workers)

    def _seat_workers(self) -> None:
        state, compact = self._model.state, self._most > _COMPACT_ABOVE
        workers, allowed = {} if state.parts else state.processes.workers, state.allowed_workers
        is_job = state.request.job is not None
        self.empty.setText(_OF_PARTS if state.parts else "The job has no workers just now.")
        self.empty.setVisible(bool(state.parts) or (is_job and not workers))
        for number, row in list(self.rows.items()):
            # An empty seat within the pool's size is only between two processes.
            size = 0 if is_job else self._most if allowed is None else allowed
            is_gone = number not in workers and (number > size or len(workers) >= size)
            if is_gone or row.compact != compact:
                self._list.removeWidget(self.rows.pop(number))
                row.deleteLater()
        if new := sorted(workers.keys() - self.rows.keys()):
            for number in new:
                self.rows[number] = row = WorkerRow(self._model, number, compact)
                self._list.insertWidget(sorted(self.rows).index(number), row)
                row.refresh(workers[number])
            self._order_tabs()

    def _show_caps(self) -> None:
        rows = caps.rows(self._model.state)
        self.caps.setText(" · ".join(cap.phrase for cap in rows))
        self.caps.setToolTip(tooltip("\n".join(f"{cap.option}: {cap.meaning}" for cap in rows)))
        self.caps.setVisible(bool(rows))
        restyle(self.caps, "look", "error" if any(cap.tone == "bad" for cap in rows) else "muted")

    def _show_tally(self, workers: list[ProcessState]) -> None:
        """Most rows of a large pool are out of view."""
        leaking = sum(each.leaks for each in workers)
        busy = f"{sum(map(is_busy, workers))} busy" if workers else ""
        self.tally.setText(f"{leaking} growing · {busy}" if leaking else busy)
        restyle(self.tally, "look", "" if leaking else "muted")

    def _order_tabs(self) -> None:
        """A widget that is made late is last in the window's order, wherever it lies."""
        controls: list[QWidget] = [self.restart_all, *self.limits.fields.values()]
        for _, row in sorted(self.rows.items()):
            controls += [row.restart, row.end]
        for before, after in itertools.pairwise(controls):
            self.setTabOrder(before, after)

    def _host_memory(self) -> int | None:
        """A percentage is of the run's machine, which need not be this one."""
        began = self._model.state.began
        return began.memory_bytes if began else None

    def _send_limit(self, name: str) -> None:
        field = self.limits.fields[name]
        if isinstance(field, TextField):
            field.setModified(False)
        try:
            if field.read() or not isinstance(field, CountField):  # a count cannot be lifted
                self._model.send(SetLimits(**{name: field.read()}))
        except InputError as error:
            self._model.failed.emit(str(error))

    def _show_limits(self) -> None:
        self._limits_shown = self._model.state.limits
        self.limits.show(self._model.state.limits)
