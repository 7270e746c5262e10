"""A merged run's parts: how each shard, rank or source stands, and where."""

from collections.abc import Callable

from PySide6.QtCore import Signal

from gpumon.gui.kit.table import Column, Table
from gpumon.gui.model.run_model import RunModel
from gpumon.state.parts import Part
from gpumon.units import format_duration
from gpumon.views import wording

_TONES = {
    "failed": "bad",
    "interrupted": "warn",
    "paused": "warn",
    "queued": "muted",
    "absent": "muted",
}


def _cell(header: str) -> Callable[[Part], str]:
    place = wording.PART_HEADERS.index(header)
    return lambda part: wording.part_cells(part)[place]


def _share(amount: int | None, whole: int | None) -> float | None:
    return amount / whole if amount and whole else None


class ShardsTab(Table[Part]):
    opened = Signal(str)
    """With what opens one part alone."""

    def __init__(self, model: RunModel) -> None:
        columns: list[Column[Part]] = [
            Column("Part", _cell("Part"), lambda part: part.index),
            Column("State", _cell("State"), tone=lambda part: _TONES.get(part.state)),
            Column("Host", _cell("Host"), optional=True),
            Column(
                "Trials",
                _cell("Trials"),
                lambda p: p.done,
                optional=True,
                bar=lambda p: _share(p.done, p.total),
            ),
            Column(
                "Failed", _cell("Failed"), lambda part: part.failed, lambda _: "bad", optional=True
            ),
            Column(
                "Left",
                lambda part: format_duration(max(1, round(part.left_s))) if part.left_s else "",
                lambda part: part.left_s,
                optional=True,
            ),
            Column(
                "Memory",
                _cell("Memory"),
                lambda part: part.total_bytes,
                optional=True,
                bar=lambda part: _share(part.total_bytes, part.limit_bytes),
            ),
            Column("Peak", _cell("Peak"), lambda part: part.peak_total_bytes, optional=True),
            Column(
                "Limit",
                _cell("Limit"),
                lambda part: part.limit_bytes,
                optional=True,
                help="The tightest of its job's cgroup, its machine and --max-total.",
            ),
            Column("Device", _cell("Device"), optional=True),
            Column("Detail", _cell("Detail"), tone=lambda _: "muted"),
        ]
        super().__init__("Parts of this run", columns, "No part has started.")
        self._run = model
        self._parts: list[Part] = []
        self.setToolTip("Double-click a row, or press Enter, to open it with its workers.")
        self.activated.connect(self._open)

    def refresh(self) -> None:
        if self._run.state.parts != self._parts:
            self._parts = self._run.state.parts
            self.replace(self._parts, lambda part: part.label)

    def _open(self) -> None:
        if (part := self.selected()) and part.place:
            self.opened.emit(part.place)
