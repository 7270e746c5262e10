"""The dialog that opens a run on another host."""

import functools

from PySide6.QtWidgets import QGridLayout, QLineEdit, QWidget

from gpumon.gui.dialogs.form_dialog import ROOMY
from gpumon.gui.dialogs.host_picker import HostDialog
from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.table import Table
from gpumon.gui.kit.widgets import add_field
from gpumon.runlog.listing import ListedRun
from gpumon.views.run_list import COLUMNS


class HostRunsDialog(HostDialog):
    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent, "Open on another host", "Open", offers_here=False)
        self.resize(980, 500)
        self.table = Table("The host's runs", COLUMNS, "")
        self.path = QLineEdit(placeholderText="or a run folder, archive or log on that host")
        grid = QGridLayout()
        grid.setVerticalSpacing(10)
        add_field(grid, 0, 0, "&Host", self.picker.host, self.picker)
        grid.addWidget(self.table, 1, 0, 1, 2)
        add_field(grid, 2, 0, "&Path", self.path)
        self._lay_out(grid, grow=grid, spacing=10, margins=ROOMY)
        self.picker.serve_paths(self.path)
        self.picker.changed.connect(self._list)
        self.path.textEdited.connect(self.table.clearSelection)
        self.path.textChanged.connect(self._update_verb)
        self.table.selectionModel().selectionChanged.connect(self._update_verb)
        self.table.doubleClicked.connect(self._submit)
        self._list()
        self.picker.setFocus()

    def _list(self) -> None:
        machine = self.picker.machine

        def take(runs: list[ListedRun]) -> None:
            if machine is self.picker.machine:
                self._fill(runs, f"{self.picker.name} has no runs yet.")
                if runs and not self.path.text():
                    self.table.selectRow(0)
                    self.table.setFocus()

        self._fill([], self.picker.advice)
        if machine:
            in_background(self, machine.runs, take, self.problem.say, discard=lambda _: None)

    def _fill(self, runs: list[ListedRun], when_empty: str) -> None:
        self.table.when_empty = when_empty
        self.table.replace(runs, identity=lambda run: run.path)
        self._update_verb()

    @property
    def _chosen(self) -> str:
        run = self.table.selected()
        return run.path if run else self.path.text().strip()

    def _is_complete(self) -> bool:
        return bool(self._chosen)

    def _act(self) -> None:
        self._begin(functools.partial(self._machine.open, self._chosen), lambda late: late.close())
