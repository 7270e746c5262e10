"""This machine's GPUs on the start page. Their samplers run only while it is in view."""

import sys

from PySide6.QtCore import QTimer
from PySide6.QtGui import QHideEvent, QShowEvent
from PySide6.QtWidgets import QVBoxLayout, QWidget

from gpumon.analysis.present import gpu_label
from gpumon.gui.gpu_table import GpuRow, gpu_table
from gpumon.gui.widgets import label, restyle
from gpumon.sensors.gpu_sampler import VENDORS
from gpumon.sensors.gpu_source import GpuSource

_POLL_MS = 200
_POLLS_A_READING = 5
_MAX_ROWS = 8


class LiveGpus(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._sources = [GpuSource(vendor) for vendor in VENDORS if sys.platform == "linux"]
        self._rows: dict[str, GpuRow] = {}
        self._polls = 0
        self.table = gpu_table(of_a_run=False, when_empty="")
        self.table.hide()
        self.note = label("Looking for GPUs…", "muted", wrap=True)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(label("This machine's GPUs", "strong"))
        layout.addWidget(self.table)
        layout.addWidget(self.note)
        self._timer = QTimer(self, interval=_POLL_MS)
        self._timer.timeout.connect(self._poll)

    def showEvent(self, event: QShowEvent) -> None:
        self._polls = 0
        self._timer.start()

    def hideEvent(self, event: QHideEvent) -> None:
        self._timer.stop()
        for source in self._sources:
            source.close()

    def _poll(self) -> None:
        is_due, self._polls = self._polls % _POLLS_A_READING == 0, self._polls + 1
        answers = [each.receive() or (each.ask() if is_due else None) for each in self._sources]
        if any(answers):
            mixed = sum(bool(source.gpus) for source in self._sources) > 1
            for reading in (each for answer in answers if answer for each in answer.readings):
                gpu = reading.gpu
                self._rows[gpu.uuid] = GpuRow(gpu_label(gpu, mixed), gpu, {**reading.values})
            self._show()
        if all(source.is_absent for source in self._sources):
            self._timer.stop()
            self._show()

    def _show(self) -> None:
        uuids = (uuid for source in self._sources for uuid in source.gpus)
        rows = [self._rows[uuid] for uuid in uuids if uuid in self._rows]
        self.table.replace(rows, identity=lambda row: row.gpu.uuid)
        self.table.setVisible(bool(rows))
        self.table.fit_height(min(len(rows), _MAX_ROWS))
        answers = [source.latest for source in self._sources if source.latest]
        problems = [problem for answer in answers for problem in answer.problems]
        notes = problems or [answer.note for answer in answers if answer.note]
        if not rows and not notes:
            looking = len(answers) < len(self._sources)
            notes = ["Looking for GPUs…" if looking else "None found. Sweeps will run on the CPU"]
        self.note.setText(" ".join(note if "…" in note else f"{note}." for note in notes))
        self.note.setVisible(bool(notes))
        restyle(self.note, "look", "error" if problems else "muted")
