"""The top of a run's tab: its name, state, progress and main buttons."""

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QProgressBar, QWidget

from gpumon.gui.dialogs.leaving import stop_sweep
from gpumon.gui.kit.layouts import FLUSH, hbox, vbox
from gpumon.gui.kit.steady import Steady
from gpumon.gui.kit.widgets import ElidedLabel, button, confirm, label, restyle
from gpumon.gui.model import glance
from gpumon.gui.model.run_model import RunModel
from gpumon.protocol.commands import Continue, Pause, RestartJob, Stop
from gpumon.views import wording

_STEPS = 1000


class RunHeader(QWidget):
    rearranged = Signal()
    """A button has come or gone."""

    def __init__(self, model: RunModel) -> None:
        super().__init__()
        self._model, self._steady = model, Steady(self)
        self._name = ElidedLabel("title")
        self.state = label()
        self.state.setProperty("pill", "plain")
        self.summary = ElidedLabel("muted")
        self.pause = button("Pause", self._pause_or_continue)
        self.pause.setMinimumWidth(self.fontMetrics().horizontalAdvance("Continue") + 32)
        self._job = model.state.request.job
        self.stop = button("Stop…" if self._job else "Stop", self._stop)
        self.stop.setToolTip("End the job." if self._job else "End the run. It can be resumed.")
        self.detach = button("Detach", lambda: model.send(Stop()))
        self.detach.setToolTip("Stop watching. The job goes on.")
        self.restart_job = button("Restart job…", lambda: model.send(RestartJob()))
        self.restart_job.setToolTip(
            "End the job, and run its whole command again."
            if model.state.request.kind == "wrapped"
            else wording.ONLY_WRAPPED
        )
        self.resume = button("Resume", look="primary")
        self.resume.setToolTip("Continue the sweep, without repeating a finished candidate.")
        self.compare = button("Compare…")
        self.compare.setToolTip("Compare this run's times and memory with another's.")
        self.export = button("Export…")
        self.export.setToolTip("Save a report, an archive, a table, a trace or the plots.")
        self.note = ElidedLabel("muted")
        self._progress = QProgressBar(textVisible=False, maximum=_STEPS)
        self._progress.setAccessibleName("Progress")
        policy = self._progress.sizePolicy()
        policy.setRetainSizeWhenHidden(model.state.request.job is None)
        self._progress.setSizePolicy(policy)
        self._steering = self.pause, self.restart_job, self.detach, self.stop
        buttons = (*self._steering, self.resume, self.compare, self.export)
        row = hbox(self._name, self.state, self.summary, *buttons, grow=self.summary, spacing=8)
        row.setAlignment(self.state, Qt.AlignmentFlag.AlignVCenter)
        vbox(row, self.note, self._progress, of=self, spacing=4, margins=FLUSH)
        for each in (*self._steering, self.resume):
            each.hide()

    def refresh(self) -> None:
        model, state = self._model, self._model.state
        origin, shown = model.source.origin, model.standing
        self._name.setText(model.name)
        self.state.setText(shown)
        restyle(self.state, "pill", glance.Glance.of(model).tone)
        self.summary.setText("  ·  ".join(filter(None, model.progress())))
        self.note.setText(origin.note)
        self.note.setVisible(bool(origin.note))
        self._progress.setValue(round(_STEPS * state.share_done()))
        is_sweep = self._job is None and not model.is_log
        self._progress.setVisible(is_sweep and shown != "finished")
        self.pause.setText("Continue" if state.state == "paused" else "Pause")
        for each in self._steering:
            is_safe = each is not self.restart_job or state.request.kind == "wrapped"
            each.setEnabled(model.takes_commands and is_safe)
        for each in (self.export, self.compare):
            each.setEnabled(not model.loading and not model.is_cut_off)
        self._steady.run(self._arrange)

    def _arrange(self) -> None:
        model, is_job = self._model, self._job is not None
        wanted = {
            **dict.fromkeys((self.pause, self.stop), model.is_live),
            **dict.fromkeys((self.restart_job, self.detach), model.is_live and is_job),
            self.compare: not (model.is_live and is_job),  # the menu still has it
            self.resume: glance.can_resume(model),
        }
        self.resume.setText("Resume" if model.state.plan else "Try again")
        if any(each.isHidden() == is_wanted for each, is_wanted in wanted.items()):
            for each, is_wanted in wanted.items():
                each.setVisible(is_wanted)
            self.rearranged.emit()

    def _stop(self) -> None:
        if self._job is None:
            stop_sweep(self, self._model)
            return
        text = (
            f"{self._job.name} and every process that it started will be asked to end, and killed "
            "after 10 s. What it has not saved is lost."
        )
        end_job = Stop(end_job=True)
        confirm(self, "Stop the job?", text, "Stop the job", lambda: self._model.send(end_job))

    def _pause_or_continue(self) -> None:
        self._model.send(Continue() if self._model.state.state == "paused" else Pause())
