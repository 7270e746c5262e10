"""The dialog that opens a run on another host."""

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QDialog, QGridLayout, QHBoxLayout, QLineEdit, QVBoxLayout, QWidget

from gpumon.gui.dialogs.host_picker import HostPicker
from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.table import Column, Table
from gpumon.gui.kit.widgets import STATE_TONES, Banner, button, label
from gpumon.runlog.listing import ListedRun
from gpumon.runlog.source import Source
from gpumon.units import format_date, format_duration

_COLUMNS: list[Column[ListedRun]] = [
    Column("Name", lambda run: run.name[:40]),
    Column("State", lambda run: run.state, tone=lambda run: STATE_TONES.get(run.state)),
    Column("Trials", lambda run: run.progress, lambda run: run.done),
    Column("Started", lambda run: format_date(run.created_unix_s), lambda run: run.created_unix_s),
    Column("Duration", lambda run: format_duration(run.duration_s), lambda run: run.duration_s),
    Column("Id", lambda run: run.id, tone=lambda run: "muted"),
]


class HostRunsDialog(QDialog):
    launched = Signal(object)
    """Carries the source to show."""

    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent, modal=True)
        self.setWindowTitle("Open on another host")
        self.resize(820, 500)
        self._is_opening = False
        self.picker = HostPicker(self, offers_here=False)
        self.table = Table("The host's runs", _COLUMNS, "")
        self.path = QLineEdit(placeholderText="or a run folder, archive or log on that host")
        self.path.setAccessibleName("Path")
        self.problem = Banner()
        self.open_button = button("Open", self._open, "primary")
        self._lay_out()
        self.open_button.setDefault(True)
        self.picker.serve_paths(self.path)
        self.picker.changed.connect(self._list)
        self.picker.failed.connect(self.problem.say)
        self.path.textEdited.connect(self.table.clearSelection)
        self.path.textChanged.connect(self._show_choice)
        self.table.selectionModel().selectionChanged.connect(self._show_choice)
        self.table.doubleClicked.connect(self._open)
        self._list()
        self.picker.setFocus()

    def _lay_out(self) -> None:
        grid = QGridLayout()
        grid.setVerticalSpacing(10)
        for row, name, field in ((0, "&Host", self.picker), (2, "&Path", self.path)):
            caption = label(name)
            caption.setBuddy(field.focusProxy() or field)
            grid.addWidget(caption, row, 0)
            grid.addWidget(field, row, 1)
            if not row:
                grid.addWidget(self.table, 1, 0, 1, 2)
        buttons = QHBoxLayout()
        buttons.addStretch()
        buttons.addWidget(button("Cancel", self.reject))
        buttons.addWidget(self.open_button)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(20, 20, 20, 16)
        layout.setSpacing(10)
        layout.addLayout(grid, 1)
        layout.addWidget(self.problem)
        layout.addLayout(buttons)

    def _list(self) -> None:
        machine = self.picker.machine

        def take(runs: list[ListedRun]) -> None:
            if machine is self.picker.machine:
                self._fill(runs, f"{self.picker.name} has no runs yet.")
                if runs and not self.path.text():
                    self.table.selectRow(0)
                    self.table.setFocus()

        self.problem.say(None)
        self._fill([], "Looking…" if machine else self.picker.advice)
        if machine:
            in_background(self, machine.runs, take, self.problem.say, discard=lambda _: None)

    def _fill(self, runs: list[ListedRun], when_empty: str) -> None:
        self.table.when_empty = when_empty
        self.table.replace(runs, identity=lambda run: run.path)
        self._show_choice()

    @property
    def _chosen(self) -> str:
        run = self.table.selected()
        return run.path if run else self.path.text().strip()

    def _show_choice(self) -> None:
        self.open_button.setEnabled(bool(self._chosen) and not self._is_opening)

    def _open(self) -> None:
        if self._chosen and not self._is_opening:
            self.picker.when_reached(self._open_there)

    def _open_there(self) -> None:
        machine, name = self.picker.machine, self._chosen
        assert machine
        self._is_opening = True
        self._show_choice()
        in_background(
            self, lambda: machine.open(name), self._finish, self._refuse, lambda late: late.close()
        )

    def _refuse(self, problem: str) -> None:
        self._is_opening = False
        self._show_choice()
        self.problem.say(problem)

    def _finish(self, source: Source) -> None:
        self.launched.emit(source)
        self.accept()
