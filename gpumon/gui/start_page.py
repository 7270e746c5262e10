"""The first tab: New run, Attach, Open, this machine's GPUs, and the live and recent runs."""

from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtGui import QIcon, QShowEvent
from PySide6.QtWidgets import QHBoxLayout, QLabel, QVBoxLayout, QWidget

from gpumon.gui import theme
from gpumon.gui.background import in_background
from gpumon.gui.live_gpus import LiveGpus
from gpumon.gui.table import Column, Table
from gpumon.gui.widgets import STATE_TONES, button, label
from gpumon.runlog.folder import RunFolder, Summary
from gpumon.runlog.home import list_runs
from gpumon.units import format_date, format_duration

_Run = tuple[RunFolder, Summary]
_COLUMNS: list[Column[_Run]] = [
    Column("Name", lambda run: run[1].name or run[0].name),
    Column("State", lambda run: run[1].state, tone=lambda run: STATE_TONES.get(run[1].state)),
    Column("Trials", lambda run: run[1].progress, lambda run: run[1].done),
    Column(
        "Duration", lambda run: format_duration(run[1].duration_s), lambda run: run[1].duration_s
    ),
    Column(
        "Started",
        lambda run: format_date(run[0].meta.created_unix_s),
        lambda run: run[0].meta.created_unix_s,
    ),
    Column("Id", lambda run: run[0].meta.id, tone=lambda run: "muted"),
]


class StartPage(QWidget):
    run_chosen = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self._listing = False
        self._listed: list[_Run] = []
        self.new_run = button("New run", look="primary")
        self.attach = button("Attach…")
        self.attach.setToolTip("Watch a job that is already running")
        self.open = button("Open…")
        self.open.setToolTip("Open a run's folder")
        self.runs = Table("Runs", _COLUMNS, "No runs yet. Press New run to start one.")
        self.runs.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 16)
        self.runs.viewport().setCursor(Qt.CursorShape.PointingHandCursor)
        self.runs.clicked.connect(self._choose)
        self.runs.activated.connect(self._choose)
        logo = QLabel()
        logo.setPixmap(QIcon(str(theme.RESOURCES / "icon.svg")).pixmap(72, 72))
        words = QVBoxLayout()
        words.setSpacing(0)
        words.addWidget(label("gpumon", "heading"))
        words.addWidget(label("Tune kernels, watch their memory, restart what leaks.", "muted"))
        top = QHBoxLayout()
        top.setSpacing(14)
        top.addWidget(logo)
        top.addLayout(words, 1)
        for each in (self.new_run, self.attach, self.open):
            each.setMinimumSize(110, 38)
            top.addWidget(each)
        column = QWidget()
        column.setMaximumWidth(960)
        inner = QVBoxLayout(column)
        inner.addLayout(top)
        inner.addSpacing(16)
        self.gpus = LiveGpus()
        inner.addWidget(self.gpus)
        inner.addSpacing(12)
        inner.addWidget(label("Live and recent runs", "strong"))
        inner.addWidget(self.runs, 1)
        layout = QHBoxLayout(self)
        layout.setContentsMargins(24, 28, 24, 12)
        layout.addWidget(column)
        timer = QTimer(self, interval=1000)
        timer.timeout.connect(self._list)
        timer.start()

    def showEvent(self, event: QShowEvent) -> None:
        self._list()

    def _list(self) -> None:
        if self.isVisible() and not self._listing:
            self._listing = True
            in_background(self, list_runs, self._show, lambda _: self._show([]))

    def _show(self, runs: list[_Run]) -> None:
        self._listing = False
        if runs != self._listed:
            self._listed = runs
            self.runs.replace(runs, identity=lambda run: run[0].path)

    def _choose(self) -> None:
        if run := self.runs.selected():
            self.run_chosen.emit(run[0])
