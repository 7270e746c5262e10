"""This machine's runs, as a table that keeps itself current while it is in view."""

import time
from pathlib import Path

import msgspec
from PySide6.QtCore import QTimer, Signal

from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.pacing import Sight, is_seen
from gpumon.gui.kit.table import Table
from gpumon.gui.kit.widgets import STATE_TONES
from gpumon.runlog.contents import size_on_disk
from gpumon.runlog.listing import ListedRun, listed_runs
from gpumon.units import format_date, format_duration, format_size
from gpumon.views.columns import Column

_EVERY_S = 1.0
_SHARE = 0.01
"""Of the time, however many runs there are and however slow their file system is."""
_COLUMNS: list[Column[ListedRun]] = [
    Column("Name", lambda run: run.name),
    Column("State", lambda run: run.standing, tone=lambda run: STATE_TONES.get(run.standing)),
    Column("Trials", lambda run: run.progress, lambda run: run.done),
    Column("Duration", lambda run: format_duration(run.duration_s), lambda run: run.duration_s),
    Column("Started", lambda run: format_date(run.created_unix_s), lambda run: run.created_unix_s),
    Column(
        "Size", lambda run: format_size(run.size_bytes), lambda run: run.size_bytes, help="On disk"
    ),
    Column("Id", lambda run: run.id, tone=lambda run: "muted"),
    Column("Note", lambda run: " ".join(run.note.split()), optional=True),
]


class RunList(Table[ListedRun]):
    listed = Signal()

    def __init__(self, when_none: str, leave_out: str = "") -> None:
        super().__init__("Runs", _COLUMNS, "Looking…")
        self._when_none, self._leave_out = when_none, leave_out
        self._is_listing = self._is_outdated = False
        self._runs: list[ListedRun] | None = None
        self._sized: dict[ListedRun, ListedRun] = {}
        self.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 14)
        self._next = QTimer(self, singleShot=True)
        self._next.timeout.connect(self.list_again)
        Sight(self, lambda _: self.list_again())

    def list_again(self) -> None:
        self._is_outdated = self._is_listing
        if is_seen(self) and not self._is_listing:
            self._is_listing = True
            in_background(self, self._list, self._take, self._fail, discard=lambda _: None)

    def _list(self) -> tuple[list[ListedRun], float]:
        """On a thread. A run is sized again only when its row changes."""
        began_s = time.monotonic()
        runs = [run for run in listed_runs(sizes=False) if run.path != self._leave_out]
        cost_s = time.monotonic() - began_s
        self._sized = {
            run: self._sized.get(run)
            or msgspec.structs.replace(run, size_bytes=size_on_disk(Path(run.path)))
            for run in runs
        }
        return [*self._sized.values()], cost_s

    def _take(self, listing: tuple[list[ListedRun], float]) -> None:
        runs, cost_s = listing
        self._is_listing, self.when_empty = False, self._when_none
        self._next.start(
            0 if self._is_outdated else round(1000 * min(15, max(_EVERY_S, cost_s / _SHARE)))
        )
        if runs != self._runs:
            was_empty, self._runs = not self._runs, runs
            self.replace(runs, identity=lambda run: run.path)
            if was_empty and runs:
                self.select(self.rows[0])
            self.listed.emit()

    def _fail(self, problem: str) -> None:
        self._take(([], 1))
        self.when_empty = problem
