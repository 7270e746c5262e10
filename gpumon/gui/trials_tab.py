"""Every trial, with a filter, and the details of the selected one."""

from collections.abc import Callable
from pathlib import Path

from PySide6.QtWidgets import QFileDialog, QHBoxLayout, QLineEdit, QSplitter, QVBoxLayout, QWidget

from gpumon.analysis import wording
from gpumon.analysis.winners import gb_per_s, tflops
from gpumon.formats.export import write_text
from gpumon.formats.snippets import reproducer
from gpumon.gui.background import in_background
from gpumon.gui.run_model import RunModel
from gpumon.gui.table import Column, Table
from gpumon.gui.widgets import label, text_view, tool_button
from gpumon.protocol import Trial
from gpumon.units import (
    format_clock,
    format_kernel,
    format_ms,
    format_rate,
    format_size,
    format_values,
)

_Row = tuple[int, Trial]


def _column(
    header: str,
    text: Callable[[Trial], str],
    number: Callable[[Trial], float | None] | None = None,
    optional: bool = False,
) -> Column[_Row]:
    by_row = (lambda row: number(row[1])) if number else None
    return Column(header, lambda row: text(row[1]), by_row, optional=optional)


def _figure(
    header: str, number: Callable[[Trial], float | None], show: Callable[[float], str]
) -> Column[_Row]:
    def text(trial: Trial) -> str:
        value = number(trial)
        return "" if value is None else show(value)

    return _column(header, text, number, optional=True)


def _need(name: str) -> Callable[[Trial], float | None]:
    return lambda trial: getattr(trial.outcome.resources, name, None)


def _memory(name: str) -> Callable[[Trial], float | None]:
    return lambda trial: getattr(trial.outcome.footprint, name, None)


def _gpu_peak(trial: Trial) -> str:
    footprint = trial.outcome.footprint
    if footprint is None or footprint.gpu_peak_bytes is None:
        return ""
    return ("" if footprint.gpu_peak_exact else "≥ ") + format_size(footprint.gpu_peak_bytes)


_COLUMNS: list[Column[_Row]] = [
    Column("Trial", lambda row: f"{row[0]:,}", lambda row: row[0]),
    _column("At", lambda trial: format_clock(trial.time_s), lambda trial: trial.time_s),
    _column("Kernel", lambda trial: trial.candidate.kernel),
    Column(
        "Status",
        lambda row: wording.status_label(row[1].outcome.status),
        tone=lambda row: None if row[1].outcome.status == "ok" else "bad",
    ),
    _column("Time", wording.trial_time, lambda trial: trial.outcome.time_ms),
    _figure("±", lambda t: wording.spread(t.outcome.spread_ms, t.outcome.time_ms), "{:.1%}".format),
    _column("Shape", lambda trial: format_values(trial.candidate.shape), optional=True),
    _column("Config", lambda trial: format_values(trial.candidate.config)),
    _figure("TFLOPS", lambda trial: tflops(trial, trial.outcome.time_ms), format_rate),
    _figure("GB/s", lambda trial: gb_per_s(trial, trial.outcome.time_ms), format_rate),
    _figure("Compile", lambda trial: trial.outcome.compile_ms, format_ms),
    _figure("Registers", _need("registers"), str),
    _figure("Spills", _need("spill_bytes"), format_size),
    _figure("Shared", _need("shared_bytes"), format_size),
    _figure("Left", _memory("left_bytes"), format_size),
    _figure("Peak", _memory("peak_bytes"), format_size),
    _figure("GPU left", _memory("gpu_left_bytes"), format_size),
    _column("GPU peak", _gpu_peak, _memory("gpu_peak_bytes"), optional=True),
    _figure("Worker", lambda trial: trial.worker, str),
    _column("Error", wording.first_line),
]


def _details(trial: Trial) -> str:
    candidate, outcome = trial.candidate, trial.outcome
    time = wording.trial_time(trial)
    if outcome.repeats and trial.timing == "measured":
        time += f", the median of {outcome.repeats:,}"
        time += "; cut short as clearly slower than the best" if outcome.cut_short else ""
    facts = {
        "Error": outcome.error,
        "Kernel": format_kernel(candidate.kernel, candidate.shape),
        "Config": format_values(candidate.config),
        "Time": time if outcome.status == "ok" else None,
        "Checked": "against the reference" if outcome.checked else "no",
        "Worker": f"{trial.worker or 'main'} (PID {trial.pid})",
        "GPU": trial.gpu,
        "Slowed": trial.throttled,
    }
    parts = ["\n".join(f"{name + ':':9}{value}" for name, value in facts.items() if value)]
    for title, text in (("Python stack", outcome.stack), ("Last lines on stderr", outcome.stderr)):
        if text:
            parts.append(f"{title}:\n{text.rstrip()}")
    return "\n\n".join(parts)


class TrialsTab(QSplitter):
    def __init__(self, model: RunModel) -> None:
        super().__init__(childrenCollapsible=False)
        self._model = model
        self._seen = 0
        self._stretch: tuple[float, float] | None = None
        self.table = Table("Trials", _COLUMNS, "No trials.")
        self.filter = QLineEdit(placeholderText="Filter trials", clearButtonEnabled=True)
        self.filter.setAccessibleName("Filter trials")
        self.filter.setFixedWidth(260)
        self.filter.setProperty("look", "small")
        self.filter.textChanged.connect(self._refilter)
        self.details = text_view()
        self._title = label(look="strong")
        self.save_button = tool_button("Save reproducer…", self._choose_reproducer)
        self.save_button.setEnabled(model.state.request.job is None)
        self._pane = QWidget()
        top = QHBoxLayout()
        top.addWidget(self._title, 1)
        top.addWidget(self.save_button)
        top.addWidget(tool_button("Close", self.table.clearSelection))
        layout = QVBoxLayout(self._pane)
        layout.setContentsMargins(4, 4, 0, 0)
        layout.setSpacing(4)
        layout.addLayout(top)
        layout.addWidget(self.details)
        self.addWidget(self.table)
        self.addWidget(self._pane)
        self.setSizes([620, 380])
        self._pane.hide()
        self.table.selectionModel().selectionChanged.connect(self._show_details)

    def refresh(self) -> None:
        self.table.append(self._take_matching())

    def choose(self, stretch: tuple[float, float] | None) -> None:
        self._stretch = stretch
        self._refilter()

    def select(self, number: int) -> None:
        self.filter.clear()
        self.refresh()
        for index, row in enumerate(self.table.rows):
            if row[0] == number:
                self.table.selectRow(index)

    def save_reproducer(self, path: Path) -> None:
        state, row = self._model.state, self.table.selected()
        if row and state.plan:
            script = reproducer(state.request, state.plan, row[1])
            in_background(
                self,
                lambda: write_text(path, script),
                lambda _: self._model.answered.emit(f"Saved {path}"),
                self._model.failed.emit,
            )

    def _take_matching(self) -> list[_Row]:
        trials, words = self._model.state.trials, self.filter.text().lower().split()
        rows = [
            (n + 1, trials[n]) for n in self._model.state.trials_during(self._stretch, self._seen)
        ]
        self._seen = len(trials)

        def matches(trial: Trial) -> bool:
            candidate, outcome = trial.candidate, trial.outcome
            values = format_values(candidate.shape), format_values(candidate.config)
            text = " ".join(
                (
                    candidate.kernel,
                    *values,
                    outcome.status,
                    outcome.error or "",
                    "throttled" if trial.throttled else "",
                )
            ).lower()
            return all(word in text for word in words)

        return [row for row in rows if matches(row[1])] if words else rows

    def _refilter(self) -> None:
        self._seen = 0
        self.table.when_empty = (
            "No trial matches." if self.filter.text() or self._stretch else "No trials."
        )
        self.table.replace(self._take_matching(), identity=lambda row: row[0])
        self._show_details()

    def _show_details(self) -> None:
        row = self.table.selected()
        self._pane.setVisible(row is not None)
        if row:
            self._title.setText(f"Trial {row[0]:,}: {wording.status_label(row[1].outcome.status)}")
            self.details.setPlainText(_details(row[1]))

    def _choose_reproducer(self) -> None:
        if row := self.table.selected():
            name, _ = QFileDialog.getSaveFileName(
                self,
                "Save a script that runs only this trial",
                f"trial_{row[0]}.py",
                "Python (*.py)",
            )
            if name:
                self.save_reproducer(Path(name))
