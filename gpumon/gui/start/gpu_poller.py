"""This machine's GPUs, read for a widget while it is in view."""

import sys

from PySide6.QtCore import QObject, QTimer, Signal
from PySide6.QtWidgets import QWidget

from gpumon.gui.kit.pacing import Sight
from gpumon.sensors.gpu_sampler import VENDORS
from gpumon.sensors.gpu_source import GpuSource
from gpumon.sensors.readings import GpuReading

_POLL_MS = 200
_POLLS_A_READING = 5


class GpuPoller(QObject):
    changed = Signal()

    def __init__(self, widget: QWidget) -> None:
        super().__init__(widget)
        self.sources = [GpuSource(vendor) for vendor in VENDORS if sys.platform == "linux"]
        self._latest: dict[str, GpuReading] = {}
        self._polls = 0
        self._timer = QTimer(self, interval=_POLL_MS)
        self._timer.timeout.connect(self._poll)
        Sight(widget, self._on_sight)

    @property
    def readings(self) -> list[GpuReading]:
        uuids = (uuid for source in self.sources for uuid in source.gpus)
        return [self._latest[uuid] for uuid in uuids if uuid in self._latest]

    def _on_sight(self, is_seen: bool) -> None:
        if is_seen:
            self._polls = 0
            self._timer.start()
        else:
            self._timer.stop()
            for source in self.sources:
                source.close()

    def _poll(self) -> None:
        is_due, self._polls = self._polls % _POLLS_A_READING == 0, self._polls + 1
        answers = [each.receive() or (each.ask() if is_due else None) for each in self.sources]
        for answer in filter(None, answers):
            self._latest.update({reading.gpu.uuid: reading for reading in answer.readings})
        if all(source.is_absent for source in self.sources):
            self._timer.stop()
        if any(answers) or not self._timer.isActive():
            self.changed.emit()
