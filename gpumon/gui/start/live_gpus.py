"""This machine's GPUs on the start page, read while they are in view."""

import sys

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QWidget

from gpumon.gui.kit.layouts import FLUSH, vbox
from gpumon.gui.kit.pacing import Sight
from gpumon.gui.kit.table import Table
from gpumon.gui.kit.widgets import label, restyle
from gpumon.sensors.gpu_sampler import VENDORS
from gpumon.sensors.gpu_source import GpuSource
from gpumon.sensors.readings import GpuReading
from gpumon.state.gpus import gpu_label
from gpumon.views.gpus import OF_A_MACHINE, GpuRow

_MAX_ROWS = 8
_POLL_MS = 200
_POLLS_A_READING = 5
_LOOKING = "Looking for GPUs…"
_NONE = "None found. Sweeps will use the CPU."


class LiveGpus(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.table = Table("GPUs", OF_A_MACHINE, "")
        self.table.hide()
        self.note = label(_LOOKING, "muted", wrap=True)
        heading = label("This machine's GPUs", "strong")
        vbox(heading, self.table, self.note, of=self, margins=FLUSH)
        self._sources = [GpuSource(vendor) for vendor in VENDORS if sys.platform == "linux"]
        self._latest: dict[str, GpuReading] = {}
        self._polls = 0
        self._timer = QTimer(self, interval=_POLL_MS)
        self._timer.timeout.connect(self._poll)
        Sight(self, self._on_sight)

    def _on_sight(self, is_seen: bool) -> None:
        if is_seen:
            self._polls = 0
            self._timer.start()
        else:
            self._timer.stop()
            for source in self._sources:
                source.close()

    def _poll(self) -> None:
        is_due, self._polls = self._polls % _POLLS_A_READING == 0, self._polls + 1
        answers = [each.receive() or (each.ask() if is_due else None) for each in self._sources]
        for answer in filter(None, answers):
            self._latest.update({reading.gpu.uuid: reading for reading in answer.readings})
        if all(source.is_absent for source in self._sources):
            self._timer.stop()
        if any(answers) or not self._timer.isActive():
            self._show()

    def _show(self) -> None:
        sources = self._sources
        uuids = (uuid for source in sources for uuid in source.gpus)
        readings = [self._latest[uuid] for uuid in uuids if uuid in self._latest]
        mixed = sum(bool(source.gpus) for source in sources) > 1
        rows = [GpuRow(gpu_label(each.gpu, mixed), each.gpu, {**each.values}) for each in readings]
        self.table.replace(rows, identity=lambda row: row.gpu.uuid)
        self.table.setVisible(bool(rows))
        self.table.fit_height(min(len(rows), _MAX_ROWS))
        answers = [source.latest for source in sources if source.latest]
        problems = [problem for answer in answers for problem in answer.problems]
        text = " ".join(f"{each}." for each in problems or filter(None, (a.note for a in answers)))
        if not rows and not text:
            text = _LOOKING if len(answers) < len(sources) else _NONE
        self.note.setText(text)
        self.note.setVisible(bool(text))
        restyle(self.note, "look", "error" if problems else "muted")
