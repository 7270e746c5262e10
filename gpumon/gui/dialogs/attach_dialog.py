"""The Attach dialog: gpumon's live runs, then the user's own processes, likely tuners first."""

import contextlib
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PySide6.QtCore import QEvent, QObject, Qt, QTimer, Signal
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import (
    QComboBox,
    QDialog,
    QFileDialog,
    QGridLayout,
    QHBoxLayout,
    QLineEdit,
    QVBoxLayout,
    QWidget,
)

from gpumon.errors import GpumonError, InputError
from gpumon.gui.dialogs.host_picker import HostPicker
from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.limit_fields import LimitFields
from gpumon.gui.kit.table import Column, Table
from gpumon.gui.kit.widgets import Banner, add_field, button, label, stretched
from gpumon.launch import jobs
from gpumon.launch.machine import Machine, Survey
from gpumon.protocol.limits import limits_of
from gpumon.protocol.records import Attachment
from gpumon.runlog.listing import ListedRun
from gpumon.runlog.source import Source
from gpumon.units import format_size

_POLL_MS = 100
_RETRY_S = 2.0
_RANKS = {"Triton": 0, "tuner": 0, "PyTorch": 1, "Python": 2}
_NOTHING = Survey([], [], {})


@dataclass(frozen=True)
class _Row:
    name: str
    pid: int | None
    kind: str
    rss_bytes: int | None
    gpu_bytes: int | None
    command: str
    target: ListedRun | jobs.Attachable


_COLUMNS: list[Column[_Row]] = [
    Column("Name", lambda row: row.name[:28]),
    Column("PID", lambda row: str(row.pid or ""), lambda row: row.pid),
    Column(
        "Kind", lambda row: row.kind, tone=lambda row: "good" if row.kind == "live run" else None
    ),
    Column(
        "Memory",
        lambda row: format_size(row.rss_bytes),
        lambda row: row.rss_bytes,
        help="The RSS of the process and its workers, summed",
    ),
    Column(
        "GPU memory",
        lambda row: format_size(row.gpu_bytes),
        lambda row: row.gpu_bytes,
        optional=True,
    ),
    Column("Command", lambda row: row.command, tone=lambda row: "muted"),
]


class _Surveyor:
    """Reads a machine's surveys on a thread, until it is stopped."""

    def __init__(self, machine: Machine) -> None:
        self.news = queue.Queue[Survey | str](4)
        self.stopped = threading.Event()
        threading.Thread(target=self._read, args=[machine], daemon=True).start()

    def _read(self, machine: Machine) -> None:
        while not self.stopped.is_set():
            try:
                with contextlib.closing(machine.surveys()) as surveys:
                    for survey in surveys:
                        if self.stopped.is_set():
                            return
                        if survey:
                            self._tell(survey)
            except GpumonError as error:
                self._tell(str(error))
            self.stopped.wait(_RETRY_S)

    def _tell(self, news: Survey | str) -> None:
        with contextlib.suppress(queue.Full):  # another is never far behind
            self.news.put_nowait(news)


class AttachDialog(QDialog):
    launched = Signal(object)
    """Carries the source of the run to show."""

    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent, modal=True)
        self.setWindowTitle("Attach")
        self.resize(900, 560)
        self._survey, self._is_starting = _NOTHING, False
        self._surveyor: _Surveyor | None = None
        self.picker = HostPicker(self)
        self.search = QLineEdit(placeholderText="by name, command or PID", clearButtonEnabled=True)
        self.table = Table("Runs and processes", _COLUMNS, "Looking…")
        self.log = QLineEdit(placeholderText="the file that the job's output goes to")
        self.limits = LimitFields(limits_of("attached"), "attached", self._host_memory)
        self.on_limit = QComboBox()
        for value, text in (
            ("alert", "only alert"),
            ("pause", "pause the job"),
            ("stop", "stop the job"),
        ):
            self.on_limit.addItem(text, value)
        self.problem = Banner()
        self.attach = button("Attach", self._attach, "primary")
        self._options = QWidget()
        self._browse_button = button("Browse…", self._browse)
        self._browse_button.setAccessibleName("Browse for the log")
        self._lay_out()
        self.attach.setDefault(True)
        self.picker.serve_paths(self.log, self._browse_button)
        self.picker.changed.connect(self._change_machine)
        self.picker.failed.connect(self.problem.say)
        self.finished.connect(self._stop_surveying)
        self.search.installEventFilter(self)
        self.search.textChanged.connect(self._show)
        self.table.selectionModel().selectionChanged.connect(self._show_choice)
        self.table.doubleClicked.connect(self._attach)
        timer = QTimer(self, interval=_POLL_MS)
        timer.timeout.connect(self._refresh)
        timer.start()
        self._change_machine()
        self.search.setFocus()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        """The arrows choose a row while the search has the keyboard."""
        is_arrow = isinstance(event, QKeyEvent) and event.key() in (Qt.Key.Key_Up, Qt.Key.Key_Down)
        if is_arrow and isinstance(event, QKeyEvent) and event.type() == QEvent.Type.KeyPress:
            row = self.table.currentIndex().row() if self.table.selected() else -1
            self.table.selectRow(max(0, row + (1 if event.key() == Qt.Key.Key_Down else -1)))
            return True
        return False

    def _lay_out(self) -> None:
        grid = QGridLayout(self._options)
        grid.setContentsMargins(0, 0, 0, 0)
        add_field(grid, 0, 0, "&Log", self.log, stretched(self.log, self._browse_button))
        self.limits.add_to(grid)
        add_field(grid, 1, 2, "At &that limit", self.on_limit)
        top = QGridLayout()
        top.setVerticalSpacing(10)
        add_field(top, 0, 0, "&Host", self.picker.host, self.picker)
        add_field(top, 1, 0, "&Search", self.search)
        buttons = QHBoxLayout()
        buttons.addWidget(
            label("Attaching only reads. The job is not restarted or changed.", "muted"), 1
        )
        buttons.addWidget(button("Cancel", self.reject))
        buttons.addWidget(self.attach)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(20, 20, 20, 16)
        layout.setSpacing(10)
        layout.addLayout(top)
        for widget in (self.table, self._options, self.problem):
            layout.addWidget(widget, int(widget is self.table))
        layout.addLayout(buttons)

    def _host_memory(self) -> int | None:
        return self.picker.facts.memory_bytes if self.picker.facts else None

    def _browse(self) -> None:
        if name := QFileDialog.getOpenFileName(self, "Choose the job's log", self.log.text())[0]:
            self.log.setText(name)

    def _stop_surveying(self) -> None:
        if self._surveyor:
            self._surveyor.stopped.set()
        self._surveyor = None

    def _change_machine(self) -> None:
        self._stop_surveying()
        if machine := self.picker.machine:
            self._surveyor = surveyor = _Surveyor(machine)
            self.destroyed.connect(lambda: surveyor.stopped.set())
        self.problem.say(None)
        self._take(_NOTHING, "Looking…" if machine else self.picker.advice)

    def _refresh(self) -> None:
        while self._surveyor and not self._surveyor.news.empty():
            if isinstance(news := self._surveyor.news.get(), str):
                self._take(_NOTHING, news)
            else:
                self._take(news, "Nothing matches.")

    def _take(self, survey: Survey, when_empty: str) -> None:
        self._survey, self.table.when_empty = survey, when_empty
        self._show()

    def _rows(self) -> list[_Row]:
        by_pid = self._survey.gpu_bytes

        def rank(process: jobs.Attachable) -> tuple[Any, ...]:
            uses_gpu = any(pid in by_pid for pid in process.family)
            return (
                process.role != "main",
                not uses_gpu,
                _RANKS.get(process.hint, 3),
                -process.rss_bytes.bit_length(),
                process.pid,
            )

        rows = [
            _Row(run.name, run.backend_pid, "live run", None, None, run.id, run)
            for run in self._survey.runs
        ]
        for each in sorted(self._survey.processes, key=rank):
            gpu_bytes = sum(by_pid.get(pid, 0) for pid in each.family)
            kind = each.hint if each.role == "main" else each.role
            rows.append(
                _Row(
                    each.name, each.pid, kind, each.rss_bytes, gpu_bytes or None, each.command, each
                )
            )
        return rows

    def _show(self) -> None:
        words = self.search.text().lower().split()
        rows = [
            row
            for row in self._rows()
            if all(
                word in f"{row.name} {row.pid} {row.kind} {row.command}".lower() for word in words
            )
        ]
        self.table.replace(
            rows, identity=lambda row: (row.pid, getattr(row.target, "start_ticks", row.command))
        )
        if rows and words and self.table.selected() is None:
            self.table.selectRow(0)
        self._show_choice()

    def _show_choice(self) -> None:
        row = self.table.selected()
        self.attach.setEnabled(row is not None and not self._is_starting)
        self._options.setEnabled(row is None or isinstance(row.target, jobs.Attachable))

    def _attach(self) -> None:
        row, machine, facts = self.table.selected(), self.picker.machine, self.picker.facts
        if row is None or machine is None or facts is None or self._is_starting:
            return
        try:
            start = self._starter(machine, row.target)
        except InputError as error:
            self._refuse(str(error))
            return
        self._is_starting = True
        self._show_choice()
        in_background(self, start, self._finish, self._refuse)

    def _starter(
        self, machine: Machine, target: ListedRun | jobs.Attachable
    ) -> Callable[[], Source]:
        if isinstance(target, ListedRun):
            return lambda: machine.open(target.path)
        log, on_limit = self.log.text().strip(), self.on_limit.currentData()
        chosen = Attachment(
            target.pid, target.start_ticks, log, on_limit=on_limit, **self.limits.values()
        )
        if on_limit != "alert" and not chosen.max_total_bytes:
            raise InputError("Give a Max total at which to act.")
        return lambda: machine.attach(chosen)

    def _refuse(self, problem: str) -> None:
        self._is_starting = False
        self._show_choice()
        self.problem.say(problem)

    def _finish(self, source: Source) -> None:
        self.launched.emit(source)
        self.accept()
