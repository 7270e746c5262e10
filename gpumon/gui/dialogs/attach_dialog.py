"""The Attach dialog: gpumon's live runs, then the user's own processes, likely tuners first."""

import contextlib
import functools
import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

from PySide6.QtCore import QEvent, QObject, Qt, QTimer
from PySide6.QtWidgets import QFileDialog, QGridLayout, QLineEdit, QWidget

from gpumon.errors import GpumonError, InputError
from gpumon.gui.dialogs.form_dialog import ROOMY
from gpumon.gui.dialogs.host_picker import HostDialog
from gpumon.gui.kit.limit_fields import LimitFields
from gpumon.gui.kit.table import Table
from gpumon.gui.kit.widgets import ComboBox, add_field, label, pressed_key
from gpumon.launch import jobs
from gpumon.launch.machine import Machine, Survey
from gpumon.protocol.limits import limits_of
from gpumon.protocol.records import Attachment
from gpumon.runlog.listing import ListedRun
from gpumon.units import format_size
from gpumon.views.columns import Column

_POLL_MS = 100
_RETRY_S = 2.0
_RANKS = {"Triton": 0, "tuner": 0, "PyTorch": 1, "Python": 2}
_ON_LIMIT = {"alert": "only alert", "pause": "pause the job", "stop": "stop the job"}


@dataclass(frozen=True)
class _Row:
    name: str
    pid: int | None
    kind: str
    rss_bytes: int | None
    gpu_bytes: int | None
    command: str
    target: ListedRun | jobs.Attachable

    @property
    def is_run(self) -> bool:
        return isinstance(self.target, ListedRun)

    def mentions(self, word: str) -> bool:
        return word in f"{self.name} {self.pid} {self.kind} {self.command}".lower()


_COLUMNS: list[Column[_Row]] = [
    Column("Name", lambda row: row.name[:28]),
    Column("PID", lambda row: str(row.pid or ""), lambda row: row.pid),
    Column("Kind", lambda row: row.kind, tone=lambda row: "good" if row.is_run else None),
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


def _rows_of(survey: Survey) -> list[_Row]:
    def rank(process: jobs.Attachable) -> tuple[Any, ...]:
        uses_gpu = any(pid in survey.gpu_bytes for pid in process.family)
        return (
            process.role != "main",
            not uses_gpu,
            _RANKS.get(process.hint, 3),
            -process.rss_bytes.bit_length(),
            process.pid,
        )

    rows = [
        _Row(run.name, run.backend_pid, "live run", None, None, run.id, run) for run in survey.runs
    ]
    for each in sorted(survey.processes, key=rank):
        gpu_bytes = sum(survey.gpu_bytes.get(pid, 0) for pid in each.family) or None
        kind = each.hint if each.role == "main" else each.role
        rows.append(_Row(each.name, each.pid, kind, each.rss_bytes, gpu_bytes, each.command, each))
    return rows


def _survey(machine: Machine, news: deque[Survey | str], stopped: threading.Event) -> None:
    """On a thread. The news is the latest survey, or else why there is none."""
    while not stopped.is_set():
        try:
            with contextlib.closing(machine.surveys()) as surveys:
                for survey in surveys:
                    if stopped.is_set():
                        return
                    if survey:
                        news.append(survey)
        except GpumonError as error:
            news.append(str(error))
        stopped.wait(_RETRY_S)


class AttachDialog(HostDialog):
    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent, "Attach", "Attach")
        self.resize(900, 560)
        self._rows: list[_Row] = []
        self._stopped = threading.Event()
        self.search = QLineEdit(placeholderText="by name, command or PID", clearButtonEnabled=True)
        self.table = Table("Runs and processes", _COLUMNS, "")
        self.log = QLineEdit(placeholderText="the file that the job's output goes to")
        self.limits = LimitFields(limits_of("attached"), "attached", self.picker.memory_bytes)
        self.on_limit = ComboBox()
        for value, text in _ON_LIMIT.items():
            self.on_limit.addItem(text, value)
        self._options = QWidget()
        self._arrange()
        self.picker.changed.connect(self._change_machine)
        self.finished.connect(lambda: self._stopped.set())
        self.search.installEventFilter(self)
        self.search.textChanged.connect(self._show)
        self.table.selectionModel().selectionChanged.connect(self._show_choice)
        self.table.doubleClicked.connect(self._submit)
        timer = QTimer(self, interval=_POLL_MS)
        timer.timeout.connect(self._refresh)
        timer.start()
        self._change_machine()
        self.search.setFocus()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        """The arrows choose a row while the search has the keyboard."""
        if (key := pressed_key(event)) in (Qt.Key.Key_Up, Qt.Key.Key_Down):
            row = self.table.currentIndex().row() if self.table.selected() else -1
            self.table.selectRow(max(0, row + (1 if key == Qt.Key.Key_Down else -1)))
            return True
        return False

    def _arrange(self) -> None:
        grid = QGridLayout(self._options)
        grid.setContentsMargins(0, 0, 0, 0)
        add_field(
            grid, 0, 0, "&Log", self.log, self._with_browse(self.log, "the log", self._browse)
        )
        self.limits.add_to(grid)
        add_field(grid, 1, 2, "At &that limit", self.on_limit)
        top = QGridLayout()
        top.setVerticalSpacing(10)
        add_field(top, 0, 0, "&Host", self.picker.host, self.picker)
        add_field(top, 1, 0, "&Search", self.search)
        note = label("Attaching only reads. The job is not restarted or changed.", "muted")
        parts = (top, self.table, self._options)
        self._lay_out(*parts, note=note, grow=self.table, spacing=10, margins=ROOMY)

    def _browse(self, was: str) -> str:
        return QFileDialog.getOpenFileName(self, "Choose the job's log", was)[0]

    def _change_machine(self) -> None:
        self._stopped.set()
        self._stopped = stopped = threading.Event()
        self._news = deque[Survey | str]([self.picker.advice], maxlen=1)
        self._refresh()
        if machine := self.picker.machine:
            self.destroyed.connect(lambda: stopped.set())
            arguments = (machine, self._news, stopped)
            threading.Thread(target=_survey, args=arguments, daemon=True).start()

    def _refresh(self) -> None:
        if self._news:
            news = self._news.pop()
            self._rows = [] if isinstance(news, str) else _rows_of(news)
            self.table.when_empty = news if isinstance(news, str) else "Nothing matches."
            self._show()

    def _show(self) -> None:
        words = self.search.text().lower().split()
        rows = [row for row in self._rows if all(map(row.mentions, words))]
        self.table.replace(
            rows, identity=lambda row: (row.pid, getattr(row.target, "start_ticks", row.command))
        )
        if rows and words and self.table.selected() is None:
            self.table.selectRow(0)
        self._show_choice()

    def _show_choice(self) -> None:
        row = self.table.selected()
        self._update_verb()
        self._options.setEnabled(row is None or isinstance(row.target, jobs.Attachable))

    def _is_complete(self) -> bool:
        return self.table.selected() is not None

    def _act(self) -> None:
        target = self.table.all_selected()[0].target
        if isinstance(target, ListedRun):
            self._begin(functools.partial(self._machine.open, target.path))
            return
        log, on_limit = self.log.text().strip(), self.on_limit.currentData()
        chosen = Attachment(
            target.pid, target.start_ticks, log, on_limit=on_limit, **self.limits.values()
        )
        if on_limit != "alert" and not chosen.max_total_bytes:
            raise InputError("Give a Max total at which to act.")
        self._begin(functools.partial(self._machine.attach, chosen))
