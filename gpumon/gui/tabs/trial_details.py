"""All that is known of one trial, and a script that runs it alone."""

from pathlib import Path

from PySide6.QtWidgets import QApplication, QFileDialog, QWidget

from gpumon.formats.exports.cleaning import Cleaner
from gpumon.formats.exports.export import write_text
from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.layouts import hbox, vbox
from gpumon.gui.kit.widgets import label, text_view, tool_button
from gpumon.gui.model.run_model import RunModel
from gpumon.views import wording
from gpumon.views.snippets import reproducer
from gpumon.views.trials import describe


class TrialDetails(QWidget):
    def __init__(self, model: RunModel) -> None:
        super().__init__()
        self._model = model
        self.text = text_view("Reading the trial…", "The selected trial")
        self._title = label(look="strong")
        self.save_button = tool_button("Save reproducer…", self._choose_reproducer)
        close = tool_button("Close", lambda: model.select_trial(None))
        buttons = tool_button("Copy", self._copy), self.save_button, close
        top = hbox(self._title, *buttons, grow=self._title)
        vbox(top, self.text, of=self, spacing=4, margins=(4, 4, 0, 0))
        model.trial_selected.connect(self._show)
        self.hide()

    def save_reproducer(self, path: Path) -> None:
        model, state = self._model, self._model.state
        if model.selected_trial and state.plan:
            trial = Cleaner(state.request, model.source.origin).clean(model.selected_trial)
            script = reproducer(state.request, state.plan, trial)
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
        title = "Save a script that runs only this trial"
        suggested = f"trial_{self._model.selected_number}.py"
        name, _ = QFileDialog.getSaveFileName(self, title, suggested, "Python (*.py)")
        if name:
            self.save_reproducer(Path(name))
