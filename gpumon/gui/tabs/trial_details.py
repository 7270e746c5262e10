"""All that is known of one trial, and a script that runs it alone."""

from pathlib import Path

from PySide6.QtWidgets import QApplication, QFileDialog, QHBoxLayout, QVBoxLayout, QWidget

from gpumon.formats.exports.export import write_text
from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.widgets import label, text_view, tool_button
from gpumon.gui.model.run_model import RunModel
from gpumon.views import wording
from gpumon.views.snippets import reproducer
from gpumon.views.trials import describe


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
        model, state = self._model, self._model.state
        number, trial = model.selected_number, model.selected_trial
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
