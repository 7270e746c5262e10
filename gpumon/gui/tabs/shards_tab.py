"""The table of a merged run's parts, each of which can be opened alone."""

from PySide6.QtCore import Signal

from gpumon.gui.kit.table import LiveTable
from gpumon.gui.model.run_model import RunModel
from gpumon.state.parts import Part
from gpumon.views import parts


class ShardsTab(LiveTable[Part]):
    opened = Signal(str)
    """With what opens one part alone."""

    def __init__(self, model: RunModel) -> None:
        super().__init__(
            "Parts of this run",
            parts.COLUMNS,
            "No part has started.",
            lambda: list(model.state.parts),
            lambda part: part.label,
        )
        self.setToolTip("Double-click a row, or press Enter, to open it with its workers.")
        self.activated.connect(self._open)

    def _open(self) -> None:
        if (part := self.selected()) and part.place:
            self.opened.emit(part.place)
