"""The top of a run's tab: its name, state, progress and main buttons."""

from PySide6.QtWidgets import QHBoxLayout, QMenu, QProgressBar, QVBoxLayout, QWidget

from gpumon.analysis import wording
from gpumon.gui.run_model import RunModel
from gpumon.gui.widgets import STATE_TONES, ElidedLabel, button, confirm, label, restyle
from gpumon.protocol import Continue, Pause, RestartJob, Stop
from gpumon.units import format_duration

_STEPS = 1000


class RunHeader(QWidget):
    def __init__(self, model: RunModel) -> None:
        super().__init__()
        self._model = model
        self._name = ElidedLabel("title")
        self.state = label()
        self.state.setProperty("pill", "plain")
        self.summary = ElidedLabel("muted")
        self.pause = button("Pause", self._pause_or_continue)
        self._job = model.state.request.job
        self.stop = button("Stop…" if self._job else "Stop", self._stop)
        self.stop.setToolTip("End the job." if self._job else "End the run now. It can be resumed.")
        self.detach = button("Detach", lambda: model.send(Stop()))
        self.detach.setToolTip("Stop watching. The job goes on.")
        self.restart_job = button("Restart job", lambda: model.send(RestartJob()))
        self.restart_job.setEnabled(model.state.request.kind == "wrapped")
        self.restart_job.setToolTip(
            "Start it again. Finished candidates are answered from this run's log."
            if self.restart_job.isEnabled()
            else wording.ONLY_WRAPPED
        )
        self.resume = button("Resume", look="primary")
        self.resume.setToolTip("Continue the sweep, without repeating a finished candidate.")
        self.export_menu = QMenu(self)
        export = button("Export", look="menu")
        export.setMenu(self.export_menu)
        self._progress = QProgressBar(textVisible=False, maximum=_STEPS)
        row = QHBoxLayout()
        row.setSpacing(8)
        row.addWidget(self._name)
        pill = QVBoxLayout()
        pill.addStretch()
        pill.addWidget(self.state)
        pill.addStretch()
        row.addLayout(pill)
        row.addWidget(self.summary, 1)
        for each in (self.pause, self.restart_job, self.detach, self.stop, self.resume, export):
            row.addWidget(each)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addLayout(row)
        layout.addWidget(self._progress)

    def refresh(self) -> None:
        model, state = self._model, self._model.state
        plan = state.plan
        self._name.setText(model.name)
        shown = "loading" if model.loading else state.state
        self.state.setText(shown)
        restyle(self.state, "pill", STATE_TONES.get(shown, "plain"))
        parts = [
            format_duration(round(model.now_s)),
            wording.count_done(state),
            wording.outlook(state),
            plan.device_name if plan and state.request.kind != "wrapped" else "",
            self._job.command if self._job else "",
        ]
        self.summary.setText("  ·  ".join(filter(None, parts)))
        self._progress.setValue(round(_STEPS * state.share_done()))
        self.pause.setText("Continue" if state.state == "paused" else "Pause")
        self.pause.setVisible(model.is_live)
        self.stop.setVisible(model.is_live)
        for each in (self.detach, self.restart_job):
            each.setVisible(model.is_live and self._job is not None)
        self._progress.setVisible(self._job is None)
        is_unfinished = model.ended and state.state != "finished" and not model.read_error
        self.resume.setVisible(
            is_unfinished and self._job is None and bool(model.source.own_folder)
        )
        self.resume.setText("Resume" if plan else "Try again")

    def _stop(self) -> None:
        if self._job is None:
            self._model.send(Stop())
            return
        text = (
            f"{self._job.name} and every process that it started will be asked to end, and killed "
            "after 10 s. What it has not saved is lost."
        )
        confirm(
            self,
            "Stop the job?",
            text,
            "Stop the job",
            lambda: self._model.send(Stop(end_job=True)),
        )

    def _pause_or_continue(self) -> None:
        self._model.send(Continue() if self._model.state.state == "paused" else Pause())
