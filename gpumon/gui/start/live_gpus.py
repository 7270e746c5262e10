"""This machine's GPUs on the start page."""

from PySide6.QtWidgets import QVBoxLayout, QWidget

from gpumon.gui.kit.gpu_table import GpuRow, gpu_table
from gpumon.gui.kit.widgets import label, restyle
from gpumon.gui.start.gpu_poller import GpuPoller
from gpumon.state.gpus import gpu_label

_MAX_ROWS = 8
_LOOKING = "Looking for GPUs…"


class LiveGpus(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.table = gpu_table(of_a_run=False, when_empty="")
        self.table.hide()
        self.note = label(_LOOKING, "muted", wrap=True)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(label("This machine's GPUs", "strong"))
        layout.addWidget(self.table)
        layout.addWidget(self.note)
        self._poller = GpuPoller(self)
        self._poller.changed.connect(self._show)

    def _show(self) -> None:
        sources, readings = self._poller.sources, self._poller.readings
        mixed = sum(bool(source.gpus) for source in sources) > 1
        rows = [GpuRow(gpu_label(each.gpu, mixed), each.gpu, {**each.values}) for each in readings]
        self.table.replace(rows, identity=lambda row: row.gpu.uuid)
        self.table.setVisible(bool(rows))
        self.table.fit_height(min(len(rows), _MAX_ROWS))
        answers = [source.latest for source in sources if source.latest]
        problems = [problem for answer in answers for problem in answer.problems]
        text = " ".join(f"{each}." for each in problems or filter(None, (a.note for a in answers)))
        if not rows and not text:
            text = (
                _LOOKING if len(answers) < len(sources) else "None found. Sweeps will use the CPU."
            )
        self.note.setText(text)
        self.note.setVisible(bool(text))
        restyle(self.note, "look", "error" if problems else "muted")
