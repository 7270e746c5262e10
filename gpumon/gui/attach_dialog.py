"""The Attach dialog: gpumon's live runs, then the user's own processes, likely tuners first."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from PySide6.QtCore import QTimer, Signal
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

from gpumon.client import jobs, launch
from gpumon.client.feed import Feed
from gpumon.client.limits import parse_host_size
from gpumon.errors import InputError
from gpumon.gui.background import in_background
from gpumon.gui.gpu_poller import GpuPoller
from gpumon.gui.table import Column, Table
from gpumon.gui.widgets import Banner, button, label
from gpumon.records import LIVE_STATES, Limits, Request
from gpumon.runlog.folder import RunFolder, Summary
from gpumon.runlog.home import list_runs
from gpumon.units import format_size

_REFRESH_MS = 2000
_RANKS = {"Triton": 0, "tuner": 0, "PyTorch": 1, "Python": 2}
_Listing = tuple[list[tuple[RunFolder, Summary]], list[jobs.Attachable]]


@dataclass(frozen=True)
class _Row:
    name: str
    pid: int | None
    kind: str
    rss_bytes: int | None
    gpu_bytes: int | None
    command: str
    target: RunFolder | jobs.Attachable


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


def _list() -> _Listing:
    runs = [run for run in list_runs() if run[1].state in LIVE_STATES]
    return runs, jobs.attachable() if sys.platform == "linux" else []


class AttachDialog(QDialog):
    launched = Signal(object)
    """Carries the feed of the run to show."""

    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent, modal=True)
        self.setWindowTitle("Attach")
        self.resize(900, 560)
        self._listing: _Listing = ([], [])
        self._is_listing = self._is_starting = False
        self.search = QLineEdit(
            placeholderText="Search by name, command or PID", clearButtonEnabled=True
        )
        self.search.setAccessibleName("Search")
        self.table = Table("Runs and processes", _COLUMNS, "Looking…")
        self.log = QLineEdit(placeholderText="the file that the job's output goes to")
        self.max_total = QLineEdit(placeholderText="what the machine allows")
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
        self._lay_out()
        self.attach.setDefault(True)
        self._gpus = GpuPoller(self)
        self._gpus.changed.connect(self._show)
        self.search.textChanged.connect(self._show)
        self.table.selectionModel().selectionChanged.connect(self._show_choice)
        self.table.doubleClicked.connect(self._attach)
        timer = QTimer(self, interval=_REFRESH_MS)
        timer.timeout.connect(self._refresh)
        timer.start()
        self._refresh()
        self._show_choice()

    def _lay_out(self) -> None:
        grid = QGridLayout(self._options)
        grid.setContentsMargins(0, 0, 0, 0)
        fields: list[tuple[int, int, str, QWidget]] = [
            (0, 0, "&Log", self.log),
            (1, 0, "&Max total", self.max_total),
            (1, 2, "At &that limit", self.on_limit),
        ]
        for row, column, name, field in fields:
            caption = label(name)
            caption.setBuddy(field)
            field.setAccessibleName(name.replace("&", ""))
            grid.addWidget(caption, row, column)
            grid.addWidget(field, row, column + 1, 1, 1 if row else 2)
        grid.addWidget(button("Browse…", self._browse), 0, 3)
        buttons = QHBoxLayout()
        buttons.addWidget(
            label("Attaching only reads. The job is not restarted or changed.", "muted"), 1
        )
        buttons.addWidget(button("Cancel", self.reject))
        buttons.addWidget(self.attach)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(20, 20, 20, 16)
        layout.setSpacing(10)
        for widget in (self.search, self.table, self._options, self.problem):
            layout.addWidget(widget, int(widget is self.table))
        layout.addLayout(buttons)

    def _browse(self) -> None:
        if name := QFileDialog.getOpenFileName(self, "Choose the job's log", self.log.text())[0]:
            self.log.setText(name)

    def _refresh(self) -> None:
        if not self._is_listing:
            self._is_listing = True
            in_background(self, _list, self._take, self.problem.say)

    def _take(self, listing: _Listing) -> None:
        self._is_listing, self._listing = False, listing
        self.table.when_empty = "Nothing matches."
        self._show()

    def _rows(self) -> list[_Row]:
        runs, processes = self._listing
        by_pid = [reading.by_pid or {} for reading in self._gpus.readings]

        def rank(process: jobs.Attachable) -> tuple[Any, ...]:
            uses_gpu = any(pid in each for each in by_pid for pid in process.family)
            return (
                process.role != "main",
                not uses_gpu,
                _RANKS.get(process.hint, 3),
                -process.rss_bytes.bit_length(),
                process.pid,
            )

        rows = [
            _Row(
                summary.name or folder.name,
                summary.pid,
                "live run",
                None,
                None,
                folder.meta.id,
                folder,
            )
            for folder, summary in runs
        ]
        for each in sorted(processes, key=rank):
            gpu_bytes = sum(sizes.get(pid) or 0 for sizes in by_pid for pid in each.family)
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
            rows, identity=lambda row: (row.pid, getattr(row.target, "start_ticks", 0))
        )
        if rows and words and self.table.selected() is None:
            self.table.selectRow(0)
        self._show_choice()

    def _show_choice(self) -> None:
        row = self.table.selected()
        self.attach.setEnabled(row is not None and not self._is_starting)
        self._options.setEnabled(row is None or isinstance(row.target, jobs.Attachable))

    def _attach(self) -> None:
        row = self.table.selected()
        if row is None or self._is_starting:
            return
        if isinstance(target := row.target, RunFolder):
            self._finish(Feed(target))
            return
        log, size, on_limit = (
            self.log.text().strip(),
            self.max_total.text(),
            self.on_limit.currentData(),
        )

        def start() -> Feed:
            limits = Limits(max_total_bytes=parse_host_size(size))
            if on_limit != "alert" and not limits.max_total_bytes:
                raise InputError("Give a Max total at which to act.")
            job = jobs.describe_process(
                target.pid, target.start_ticks, [Path(log).expanduser()] if log else []
            )
            job = msgspec.structs.replace(job, on_limit=on_limit)
            return launch.start_run(Request(None, "", str(Path.cwd()), limits=limits, job=job)).feed

        self._is_starting = True
        self._show_choice()
        in_background(self, start, self._finish, self._refuse)

    def _refuse(self, problem: str) -> None:
        self._is_starting = False
        self._show_choice()
        self.problem.say(problem)

    def _finish(self, feed: Feed) -> None:
        self.launched.emit(feed)
        self.accept()
