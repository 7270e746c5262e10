"""Naming a run, noting something about it, deleting it, and choosing one to compare it with."""

import functools
from collections.abc import Callable, Sequence

from PySide6.QtWidgets import QFormLayout, QLineEdit, QPlainTextEdit, QWidget

from gpumon.errors import InputError
from gpumon.gui import opening
from gpumon.gui.dialogs.form_dialog import FormDialog
from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.layouts import hbox
from gpumon.gui.kit.widgets import button, confirm, label, message_box
from gpumon.gui.start.run_list import RunList
from gpumon.runlog import about, labels
from gpumon.runlog.contents import size_on_disk
from gpumon.runlog.deletion import check_deletable, delete_run
from gpumon.runlog.home import find_run
from gpumon.runlog.source import Origin
from gpumon.units import format_size


class LabelDialog(FormDialog):
    """Submits the run's new origin."""

    def __init__(self, parent: QWidget, place: str) -> None:
        super().__init__(parent, "Name and note", "Save")
        self.resize(520, 260)
        self._place = place
        self.name = QLineEdit(maxLength=labels.MAX_NAME, placeholderText="its spec's or script's")
        self.note = QPlainTextEdit(tabChangesFocus=True, placeholderText="what this run was for")
        form = QFormLayout()
        form.addRow("&Name", self.name)
        form.addRow("No&te", self.note)
        self._lay_out(form, self.problem)
        self._set_busy(True)
        in_background(self, lambda: labels.label_of(find_run(place)), self._fill, self.problem.say)

    def _fill(self, was: labels.Label) -> None:
        self.name.setText(self.name.text() or was.name)
        self.name.selectAll()
        self.note.setPlainText(was.note)
        self._set_busy(False)

    def _act(self) -> None:
        place, name, note = self._place, self.name.text(), self.note.toPlainText()

        def save() -> Origin:
            labels.annotate(folder := find_run(place), name, note)
            return about.origin_of(folder)

        self._begin(save)


def ask_to_delete(
    parent: QWidget, runs: Sequence[tuple[str, str]], on_deleted: Callable[[list[str], str], object]
) -> None:
    """Each run is a name and a place. ``on_deleted`` gets the places that went, and a sentence."""
    what = f"“{runs[0][0]}”" if len(runs) == 1 else f"these {len(runs)} runs"

    def measure() -> int:
        folders = [find_run(place) for _, place in runs]
        for folder in folders:
            check_deletable(folder)
        return sum(size_on_disk(folder.path) for folder in folders)

    def delete() -> tuple[list[str], list[str]]:
        gone, remarks = [], []
        for _, place in runs:
            try:
                if not delete_run(find_run(place)):
                    remarks.append(f"{place} holds other files of yours, which stay.")
                gone.append(place)
            except InputError as error:
                remarks.append(str(error))
        return gone, remarks

    def finish(outcome: tuple[list[str], list[str]]) -> None:
        gone, remarks = outcome
        on_deleted(gone, f"Deleted {len(gone)} run{'s' * (len(gone) != 1)}.")
        if remarks:
            complain("\n".join(remarks[:10]))

    def complain(problem: str) -> None:
        message_box(parent, "Delete", problem).open()

    def ask(size_bytes: int) -> None:
        text = f"Delete {what}? That frees {format_size(size_bytes)}, and cannot be undone."
        begin = functools.partial(in_background, parent, delete, finish, complain)
        confirm(parent, "Delete", text, "Delete", begin)

    in_background(parent, measure, ask, complain)


class BaselineDialog(FormDialog):
    """Submits the name of the run to compare with."""

    def __init__(self, parent: QWidget, name: str, place: str) -> None:
        super().__init__(parent, "Compare", "Compare")
        self.resize(860, 440)
        self.runs = RunList("There is no other run on this machine.", leave_out=place)
        self.other = QLineEdit(placeholderText="or a file, a run's folder or HOST:RUN")
        self.other.setAccessibleName("Another file, folder or host's run")
        heading = label(f"Compare {name[:60]} with:", "strong")
        other = hbox(self.other, button("File…", self._browse), grow=self.other)
        self._lay_out(heading, self.runs, other, grow=self.runs)
        self.runs.doubleClicked.connect(self._submit)
        self.runs.clicked.connect(self.other.clear)
        self.runs.selectionModel().selectionChanged.connect(self._update_verb)
        self.other.textChanged.connect(self._update_verb)
        self._update_verb()

    def _name(self) -> str:
        return self.other.text().strip() or next((run.path for run in self.runs.all_selected()), "")

    def _is_complete(self) -> bool:
        return bool(self._name())

    def _browse(self) -> None:
        if names := opening.ask_files(self):
            self.other.setText(names[0])

    def _act(self) -> None:
        self._finish(self._name())
