"""The tabs under the plots: results, findings, memory, events and output."""

import json
from collections.abc import Callable

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QApplication, QHBoxLayout, QTabWidget, QWidget

from gpumon.analysis import wording
from gpumon.analysis.winners import Group, Winner, gb_per_s, tflops
from gpumon.formats.report import winner_row
from gpumon.formats.snippets import triton_configs
from gpumon.gui.findings_view import FindingsTab
from gpumon.gui.gpu_table import gpu_table
from gpumon.gui.memory_tabs import CausesTable, gpu_rows, process_rows, process_table
from gpumon.gui.run_model import RunModel
from gpumon.gui.steps_tab import StepsTab
from gpumon.gui.table import Column, Table
from gpumon.gui.trials_tab import TrialsTab
from gpumon.gui.widgets import text_view, tool_button
from gpumon.protocol import Notice
from gpumon.units import format_clock

_BestRow = tuple[Group, Winner | None, list[str]]
_BAD_KINDS = ("kill", "crash", "fail", "start_failed", "interrupt", "alert_failed")
_MAX_OUTPUT_LINES = 10_000
_WINNER_NUMBERS: dict[str, Callable[[Winner], float | None]] = {
    "Time": lambda winner: winner.time_ms,
    "±": lambda winner: wording.spread(winner.spread_ms, winner.time_ms),
    "TFLOPS": lambda winner: tflops(winner.trial, winner.time_ms),
    "GB/s": lambda winner: gb_per_s(winner.trial, winner.time_ms),
    "vs ref": lambda winner: winner.speedup,
}
_WINNER_HELP = {
    "Time": "The median time of one call",
    "±": "Half the interquartile range",
    "vs ref": "How many times faster than the spec's reference",
    "Verdict": "At the end of a sweep, its fastest candidates are timed again, in turns",
}


def _best_column(index: int, header: str) -> Column[_BestRow]:
    number = _WINNER_NUMBERS.get(header)

    def text(row: _BestRow) -> str:
        _, winner, cells = row
        others = wording.tied_configs(winner) if winner and header == "Verdict" else ""
        return f"{cells[index]}: {others}" if others else cells[index]

    return Column(
        header,
        text,
        number=(lambda row: number(row[1]) if row[1] else None) if number else None,
        optional=header in ("Shape", "TFLOPS", "GB/s", "vs ref"),
        help=_WINNER_HELP.get(header, ""),
    )


_EVENT_COLUMNS: list[Column[Notice]] = [
    Column("At", lambda notice: format_clock(notice.time_s), lambda notice: notice.time_s),
    Column(
        "Kind",
        lambda notice: wording.status_label(notice.kind),
        tone=lambda notice: "bad" if notice.kind in _BAD_KINDS or notice.series else None,
    ),
    Column("What happened", lambda notice: notice.message),
]


class Results(QTabWidget):
    stretch_cleared = Signal()
    steps_began = Signal()
    """The job prints steps and no trials, so Steps has come to the front."""

    def __init__(self, model: RunModel) -> None:
        super().__init__()
        self._model = model
        self._best_cells: list[list[str]] = []
        self._outputs_shown = 0
        columns = [_best_column(n, header) for n, header in enumerate(wording.WINNER_HEADERS)]
        self.best = Table("Best", columns, "The best config of each kernel and shape will be here.")
        self.trials = TrialsTab(model)
        self.events = Table("Events", _EVENT_COLUMNS, "")
        self.output = text_view("What the job prints will be here.")
        self.output.setMaximumBlockCount(_MAX_OUTPUT_LINES)
        self.steps = StepsTab(model.state)
        self.findings = FindingsTab(model)
        self.causes = CausesTable(model.state)
        self.processes = process_table()
        self.gpus = gpu_table(of_a_run=True, when_empty="")
        pages = {
            "Best": self.best,
            "Trials": self.trials,
            "Steps": self.steps,
            "Findings": self.findings,
            "Causes": self.causes,
            "Processes": self.processes,
            "GPUs": self.gpus,
            "Events": self.events,
            "Output": self.output,
        }
        for name, page in pages.items():
            self.addTab(page, name)
        self.stretch_button = tool_button("", self.stretch_cleared.emit)
        self.stretch_button.setToolTip("Only this stretch is listed. Press to list the whole run.")
        self._has_stretch = False
        self._memory_shown: tuple[QWidget, float, bool] | None = None
        corner = QWidget()
        layout = QHBoxLayout(corner)
        layout.setContentsMargins(0, 0, 0, 3)
        self.copy_buttons = [
            tool_button("Copy as triton.Config", self._copy_triton),
            tool_button("Copy as JSON", self._copy_json),
        ]
        for widget in (*self.copy_buttons, self.stretch_button, self.trials.filter):
            layout.addWidget(widget)
        self.setCornerWidget(corner, Qt.Corner.TopRightCorner)
        self.currentChanged.connect(self.refresh)
        self.best.activated.connect(self._show_winner)

    def show_trial(self, number: int) -> None:
        self.stretch_cleared.emit()
        self.setCurrentWidget(self.trials)
        self.trials.select(number)

    def show_stretch(self, stretch: tuple[float, float] | None) -> None:
        if stretch or self._has_stretch:
            self._has_stretch = stretch is not None
            self.trials.choose(stretch)
            self.causes.choose(stretch)
        if stretch:
            self.stretch_button.setText(f"{' to '.join(map(format_clock, stretch))}  ×")
            if self.currentWidget() is not self.causes:
                self.setCurrentWidget(self.trials)
        self.refresh()

    def refresh(self) -> None:
        """Only the tab in view is brought up to date."""
        state, page = self._model.state, self.currentWidget()
        for tab, text in (
            (self.trials, f"Trials  {state.done:,}"),
            (self.findings, f"Findings  {len(state.findings):,}"),
            (self.events, f"Events  {len(state.notices):,}"),
        ):
            self.setTabText(self.indexOf(tab), text)
        wanted: dict[QWidget, object] = {
            self.gpus: state.gpus,
            self.steps: state.steps,
            self.causes: not state.request.job,
        }
        for extra, is_wanted in wanted.items():
            if self.isTabVisible(self.indexOf(extra)) != bool(is_wanted):
                self.setTabVisible(self.indexOf(extra), bool(is_wanted))
                if extra is self.steps and is_wanted and not state.trials:
                    self.setCurrentWidget(page := self.steps)
                    self.steps_began.emit()
        self.stretch_button.setVisible(self._has_stretch and page in (self.trials, self.causes))
        self.trials.filter.setVisible(page is self.trials)
        for copy_button in self.copy_buttons:
            copy_button.setVisible(page is self.best)
        if page is self.best:
            self._refresh_best()
        elif isinstance(page, TrialsTab | StepsTab | FindingsTab | CausesTable):
            page.refresh()
        elif page in (self.processes, self.gpus):
            self._refresh_memory(page)
        elif page is self.events:
            self.events.append(state.notices[len(self.events.rows) :])
        else:
            self._refresh_output()

    def _refresh_best(self) -> None:
        groups, plan = self._model.state.groups.values(), self._model.state.plan
        rows = [(group, group.winner(), wording.winner_cells(group, plan)) for group in groups]
        if [row[2] for row in rows] != self._best_cells:
            self._best_cells = [row[2] for row in rows]
            self.best.replace(rows, identity=lambda row: row[0])
        for copy_button in self.copy_buttons:
            copy_button.setEnabled(any(winner for _, winner, _ in rows))

    def _refresh_memory(self, page: QWidget) -> None:
        state = self._model.state
        shown = (page, state.time_s // 0.5, self._model.is_live)
        if shown != self._memory_shown:
            self._memory_shown = shown
            if page is self.gpus:
                self.gpus.replace(gpu_rows(state), identity=lambda row: row.gpu.uuid)
            else:
                self.processes.replace(process_rows(state), identity=lambda row: row.source)

    def _refresh_output(self) -> None:
        state = self._model.state
        unseen = min(state.output_count - self._outputs_shown, len(state.outputs))
        self._outputs_shown = state.output_count
        lines = [
            f"{format_clock(output.time_s)} {who}: {line}"
            for who, output in list(state.outputs)[len(state.outputs) - unseen :]
            for line in output.text.splitlines()
        ]
        if lines:
            self.output.appendPlainText("\n".join(lines[-_MAX_OUTPUT_LINES:]))

    def _show_winner(self) -> None:
        if (row := self.best.selected()) and row[1]:
            self.show_trial(self._model.state.trials.index(row[1].trial) + 1)

    def _copy_triton(self) -> None:
        QApplication.clipboard().setText(triton_configs(self._model.state.winners()) + "\n")
        self._model.answered.emit("Copied the winners.")

    def _copy_json(self) -> None:
        rows = [winner_row(winner) for winner in self._model.state.winners()]
        QApplication.clipboard().setText(json.dumps(rows, indent=2))
        self._model.answered.emit("Copied the winners.")
