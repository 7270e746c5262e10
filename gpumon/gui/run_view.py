"""One run's tab."""

import functools
from pathlib import Path

from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QFileDialog, QSplitter, QVBoxLayout, QWidget

from gpumon.analysis import wording
from gpumon.formats.export import export
from gpumon.formats.tables import TABLES
from gpumon.gui.background import in_background
from gpumon.gui.findings_view import FindingsBanner
from gpumon.gui.results import Results
from gpumon.gui.run_header import RunHeader
from gpumon.gui.run_model import RunModel
from gpumon.gui.timeline import Timeline
from gpumon.gui.widgets import Banner, button
from gpumon.gui.workers_panel import WorkersPanel

_REDRAW_EVERY_MS = 80
_EXPORT_FILTERS = {"CSV (*.csv)": ".csv", "JSON Lines (*.jsonl)": ".jsonl"}


class RunView(QWidget):
    resume_asked = Signal(bool)
    """Carries whether changes to the spec, device or libraries are allowed."""
    edit_asked = Signal()

    def __init__(self, model: RunModel) -> None:
        super().__init__()
        self.model = model
        model.setParent(self)
        self._stale = False
        self.header = RunHeader(model)
        self.header.resume.clicked.connect(lambda: self.resume_asked.emit(False))
        for table in TABLES:
            choose = functools.partial(self.choose_export, table)
            self.header.export_menu.addAction(f"{table.capitalize()}…", choose)
        self.edit_button = button("Change settings…", self.edit_asked.emit)
        self.anyway_button = button("Resume anyway", lambda: self.resume_asked.emit(True))
        self.banner = Banner(self.edit_button, self.anyway_button)
        self.refusal = Banner(button("Dismiss", lambda: self.refusal.say(None)))
        self.timeline = Timeline(model.state)
        self.workers = WorkersPanel(model)
        self.results = Results(model)
        self.timeline.times.trial_clicked.connect(self.results.show_trial)
        self.timeline.stretch_chosen.connect(self.results.show_stretch)
        self.results.stretch_cleared.connect(self.timeline.clear_stretch)
        self.findings = FindingsBanner(model)
        self.findings.all_asked.connect(
            lambda: self.results.setCurrentWidget(self.results.findings)
        )
        across = QSplitter(childrenCollapsible=False, handleWidth=8)
        across.addWidget(self.timeline)
        across.addWidget(self.workers)
        across.setStretchFactor(0, 1)
        across.setSizes([900, 330])
        down = QSplitter(Qt.Orientation.Vertical, childrenCollapsible=False, handleWidth=4)
        down.addWidget(across)
        down.addWidget(self.results)
        down.setSizes([720, 280])
        self.results.steps_began.connect(lambda: down.setSizes([550, 450]))
        layout = QVBoxLayout(self)
        layout.setContentsMargins(12, 8, 12, 0)
        layout.setSpacing(8)
        for widget in (self.header, self.banner, self.refusal, self.findings, down):
            layout.addWidget(widget, int(widget is down))
        self._cooldown = QTimer(self, singleShot=True, interval=_REDRAW_EVERY_MS)
        self._cooldown.timeout.connect(self._redraw_if_stale)
        clock = QTimer(self, interval=500)
        clock.timeout.connect(self._tick)
        clock.start()
        model.changed.connect(self._on_changed)
        model.failed.connect(self.refusal.say)
        model.answered.connect(self.refusal.hide)

    def choose_export(self, table: str) -> None:
        name, chosen = QFileDialog.getSaveFileName(
            self, f"Export {table}", f"{self.model.name}-{table}", ";;".join(_EXPORT_FILTERS)
        )
        if name:
            known = Path(name).suffix.lower() in _EXPORT_FILTERS.values()
            path = Path(name if known else name + _EXPORT_FILTERS.get(chosen, ".csv"))
            if not known and path.exists():  # the dialog asked about the name as it was typed
                self.model.failed.emit(f"{path} exists. To replace it, choose it by its full name.")
            else:
                self.export(table, path)

    def export(self, table: str, path: Path) -> None:
        source = self.model.source
        in_background(
            self,
            lambda: export(source, table, path),
            lambda rows: self.model.answered.emit(f"Wrote {rows:,} rows to {path}"),
            self.model.failed.emit,
        )

    def showEvent(self, event: QShowEvent) -> None:
        self._on_changed()

    def _on_changed(self) -> None:
        self._stale = True
        if not self._cooldown.isActive():
            self._redraw_if_stale()

    def _is_seen(self) -> bool:
        return self.isVisible() and not self.window().isMinimized()

    def _redraw_if_stale(self) -> None:
        if self._stale and self._is_seen():
            self._stale = False
            self._refresh_banner()
            self.workers.setVisible(self.model.is_live)
            for part in (self.header, self.findings, self.timeline, self.workers, self.results):
                part.refresh()
            self._cooldown.start()

    def _tick(self) -> None:
        if self.model.is_live and self._is_seen():
            self.header.refresh()
            self.workers.refresh()

    def _refresh_banner(self) -> None:
        model, state = self.model, self.model.state
        reason = None if model.loading or state.state == "running" else state.status.reason
        lines = [
            model.read_error or reason,
            wording.caveat(state.plan),
            model.link,
            *(warning[:1].upper() + warning[1:] for warning in model.source.damage.warnings[:3]),
        ]
        grave = model.read_error or (reason and state.state in ("failed", "interrupted"))
        self.banner.say("\n".join(filter(None, lines)), "bad" if grave else "warn")
        self.edit_button.setVisible(
            model.ended and state.state == "failed" and state.request.kind != "attached"
        )
        self.anyway_button.setVisible(model.ended and "--allow-changes" in (reason or ""))
