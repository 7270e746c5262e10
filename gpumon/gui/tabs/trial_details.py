"""All that is known of one trial, and a script that runs it alone."""

from pathlib import Path

from PySide6.QtWidgets import QApplication, QFileDialog, QHBoxLayout, QVBoxLayout, QWidget

from gpumon.formats.exports.export import write_text
from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.widgets import label, text_view, tool_button
from gpumon.gui.model.run_model import RunModel
from gpumon.protocol.events import Trial
from gpumon.protocol.records import Footprint, Resources
from gpumon.state.run import RunState
from gpumon.state.winners import gb_per_s, group_key, tflops
from gpumon.units import format_kernel, format_ms, format_rate, format_size, format_values
from gpumon.views import wording
from gpumon.views.snippets import reproducer


def _listed(*parts: tuple[object, str]) -> str:
    """Each phrase whose value is known."""
    return ", ".join(text for value, text in parts if value is not None)


def _against_best(trial: Trial, state: RunState) -> str | None:
    device = state.device_of(trial) if state.request.job else None
    group = state.trials.groups.get(
        group_key(trial.candidate.kernel, trial.candidate.shape, device)
    )
    winner, time_ms = group and group.winner(), trial.outcome.time_ms
    if not winner or not winner.time_ms or not time_ms or trial.timing != "measured":
        return None
    if winner.trial.candidate == trial.candidate:
        return "the best of its kernel and shape"
    return f"{time_ms / winner.time_ms:.2f} times the best, {format_ms(winner.time_ms)}"


def describe(trial: Trial, state: RunState) -> str:
    candidate, outcome = trial.candidate, trial.outcome
    needs, memory = outcome.resources or Resources(), outcome.footprint or Footprint()
    time, spread = wording.trial_time(trial), wording.spread(outcome.spread_ms, outcome.time_ms)
    if outcome.repeats and trial.timing == "measured":
        time += f", the median of {outcome.repeats:,}"
        time += "; cut short as clearly slower than the best" if outcome.cut_short else ""
    rates = tflops(trial, outcome.time_ms), gb_per_s(trial, outcome.time_ms)
    at_least = "" if memory.gpu_peak_exact else "at least "
    facts = {
        "Error": outcome.error,
        "Kernel": format_kernel(candidate.kernel, candidate.shape),
        "Config": format_values(candidate.config),
        "Time": time if outcome.status == "ok" else None,
        "Spread": spread and f"±{spread:.1%}: the middle half spans {format_ms(outcome.spread_ms)}",
        "Rank": _against_best(trial, state),
        "Rate": _listed(
            (rates[0], f"{format_rate(rates[0])} TFLOPS"),
            (rates[1], f"{format_rate(rates[1])} GB/s"),
        ),
        "Compile": outcome.compile_ms and format_ms(outcome.compile_ms),
        "Needs": _listed(
            (needs.registers, f"{needs.registers} registers"),
            (needs.spill_bytes, f"{format_size(needs.spill_bytes)} spilled"),
            (needs.shared_bytes, f"{format_size(needs.shared_bytes)} shared"),
        ),
        "Memory": _listed(
            (memory.peak_bytes, f"peak {format_size(memory.peak_bytes)}"),
            (memory.left_bytes, f"left {format_size(memory.left_bytes)}"),
            (memory.gpu_peak_bytes, f"GPU peak {at_least}{format_size(memory.gpu_peak_bytes)}"),
            (memory.gpu_left_bytes, f"GPU left {format_size(memory.gpu_left_bytes)}"),
        ),
        "Checked": "against the reference" if outcome.checked else "no",
        "Worker": trial.pid and f"{trial.worker or 'main'} (PID {trial.pid})",
        "GPU": trial.gpu,
        "Slowed": trial.throttled,
        "Shared": trial.contended and "another program used the GPU while it was timed",
    }
    parts = ["\n".join(f"{name + ':':9}{value}" for name, value in facts.items() if value)]
    for title, text in (("Python stack", outcome.stack), ("Last lines on stderr", outcome.stderr)):
        if text:
            parts.append(f"{title}:\n{text.rstrip()}")
    return "\n\n".join(parts)


class TrialDetails(QWidget):
    def __init__(self, model: RunModel) -> None:
        super().__init__()
        self._model = model
        self.text = text_view("Reading the trial…")
        self.text.setAccessibleName("The selected trial")
        self.text.setTabChangesFocus(True)
        self._title = label(look="strong")
        self.save_button = tool_button("Save reproducer…", self._choose_reproducer)
        top = QHBoxLayout()
        top.addWidget(self._title, 1)
        top.addWidget(tool_button("Copy", self._copy))
        top.addWidget(self.save_button)
        top.addWidget(tool_button("Close", lambda: model.select_trial(None)))
        layout = QVBoxLayout(self)
        layout.setContentsMargins(4, 4, 0, 0)
        layout.setSpacing(4)
        layout.addLayout(top)
        layout.addWidget(self.text)
        model.trial_selected.connect(self._show)
        self.hide()

    def save_reproducer(self, path: Path) -> None:
        model, state = self._model, self._model.state
        if model.selected_trial and state.plan:
            script = reproducer(state.request, state.plan, model.selected_trial)
            in_background(
                self,
                lambda: write_text(path, script),
                lambda _: model.answered.emit(f"Saved {path}"),
                model.failed.emit,
            )

    def _show(self) -> None:
        state, number, trial = (
            self._model.state,
            self._model.selected_number,
            self._model.selected_trial,
        )
        self.setVisible(number is not None)
        status = f": {wording.status_label(trial.outcome.status)}" if trial else ""
        self._title.setText(f"Trial {number or 0:,}{status}")
        self.text.setPlainText(describe(trial, state) if trial else "")
        is_sweep = state.request.job is None and state.plan is not None
        self.save_button.setEnabled(is_sweep and trial is not None)
        self.save_button.setToolTip(
            "A script that runs only this trial" if is_sweep else "Only a sweep's trials run alone."
        )

    def _copy(self) -> None:
        QApplication.clipboard().setText(self.text.toPlainText())
        self._model.answered.emit("Copied the trial.")

    def _choose_reproducer(self) -> None:
        name, _ = QFileDialog.getSaveFileName(
            self,
            "Save a script that runs only this trial",
            f"trial_{self._model.selected_number}.py",
            "Python (*.py)",
        )
        if name:
            self.save_reproducer(Path(name))
