"""Export: what, in which format, and of how much of the run; then its progress."""

import os
import re
import threading
from pathlib import Path

from PySide6.QtCore import QTimer, Signal
from PySide6.QtWidgets import (
    QCheckBox,
    QFileDialog,
    QFormLayout,
    QLineEdit,
    QProgressBar,
    QWidget,
)

from gpumon.errors import GpumonError, InputError
from gpumon.formats.exports.destination import check_is_no_input, replacing
from gpumon.formats.exports.export import ARCHIVE, FORMATS, MODULE, PICTURE, export, outcome
from gpumon.formats.exports.stretch import Stretch
from gpumon.formats.exports.tables import TABLES
from gpumon.gui.dialogs.form_dialog import ROOMY, FormDialog
from gpumon.gui.kit.layouts import FLUSH, Spring, hbox
from gpumon.gui.kit.widgets import ComboBox, button, confirm, label
from gpumon.gui.pictures import png_of
from gpumon.runlog.damage import as_sentence
from gpumon.runlog.source import Source
from gpumon.units import format_clock

_CHOICES = {each.ending: (each.title, each.about) for each in FORMATS if each.holds}
_CHOICES |= {n: (f"Table of {n.replace('best', 'winners')}", t.about) for n, t in TABLES.items()}
"""By a whole run's ending, or a table's name."""
_FORMATS = {each.title: each.ending for each in FORMATS if not each.holds}
_ANY_ENDING = re.compile("|".join(f"{re.escape(each.ending)}$" for each in FORMATS), re.IGNORECASE)
_STEPS = 1000


class _Progress:
    """Shared with the exporting thread, which must not touch a widget."""

    def __init__(self) -> None:
        self.share: float | None = None
        self.cancelled = threading.Event()

    def __call__(self, share: float | None) -> None:
        self.share = share
        if self.cancelled.is_set():
            raise GpumonError("Cancelled.")


class ExportDialog(FormDialog):
    """Submits what was written, as a sentence."""

    plots_wanted = Signal()

    def __init__(
        self, parent: QWidget, source: Source, name: str, stretch: Stretch | None, plots: QWidget
    ) -> None:
        super().__init__(parent, "Export", "Export")
        self.setMinimumWidth(720)
        self._source, self._stretch, self._plots = source, stretch, plots
        self._progress = _Progress()
        self._confirmed: Path | None = None
        self.what, self.format, self.span = ComboBox(), ComboBox(), ComboBox()
        for key, (title, _) in _CHOICES.items():
            self.what.addItem(title, key)
        self.format.addItems(list(_FORMATS))
        self.with_output = QCheckBox("Include what the job or the workers &printed")
        self.with_output.setToolTip("It may hold private data that gpumon cannot recognise.")
        self.span.addItem("The whole run")
        if stretch:
            self.span.addItem(f"The selection, {' to '.join(map(format_clock, stretch))}")
            self.span.setCurrentIndex(1)
        else:
            self.span.setToolTip("To export a part, first drag across a plot with Shift held.")
        stem = re.sub(r"[^\w.+-]+", "-", name.removesuffix(".py")).strip("-.")[:80] or "run"
        folder = Path.home() if Path.cwd().parent == Path.cwd() else Path.cwd()
        self.file = QLineEdit(str(folder / stem))
        self.file.setAccessibleName("File")
        self._suffix = ""
        self._about = label(look="muted")
        self.bar = QProgressBar(textVisible=False)
        self.bar.setAccessibleName("Progress")
        self.bar.hide()
        self._arrange()
        self._timer = QTimer(self, interval=100)
        self._timer.timeout.connect(self._show_progress)
        self.what.currentIndexChanged.connect(self._follow_choice)
        self.format.currentIndexChanged.connect(self._follow_choice)
        self.rejected.connect(self._progress.cancelled.set)
        self.destroyed.connect(self._progress.cancelled.set)
        self._follow_choice()

    def _arrange(self) -> None:
        self._fields = QWidget()
        self._form = form = QFormLayout(self._fields)
        form.setContentsMargins(0, 0, 0, 0)
        browse = button("&Browse…", self._choose_file)
        browse.setAutoDefault(False)
        file_label = label("F&ile")
        file_label.setBuddy(self.file)
        form.addRow("&What", self.what)
        form.addRow("", self._about)
        form.addRow("", self.with_output)
        form.addRow("&Format", self.format)
        form.addRow("&Time", self.span)
        form.addRow(file_label, hbox(self.file, browse, grow=self.file))
        progress = QWidget()
        hbox(self.bar, of=progress, margins=FLUSH)
        self._lay_out(self._fields, Spring(), note=progress, spacing=14, margins=ROOMY)

    @property
    def _ending(self) -> str:
        key: str = self.what.currentData()
        return key if key.startswith(".") else _FORMATS[self.format.currentText()]

    def _follow_choice(self) -> None:
        key, stem = self.what.currentData(), self.file.text().strip()
        self._about.setText(_CHOICES[key][1])
        self._form.setRowVisible(self.format, key in TABLES)
        self._form.setRowVisible(self.with_output, key == ARCHIVE)
        self._form.setRowVisible(self.span, key != PICTURE)
        if key == PICTURE:
            self.plots_wanted.emit()
        if stem.endswith(self._suffix):
            stem = stem.removesuffix(self._suffix)
        else:
            stem = _ANY_ENDING.sub("", stem)
        self._suffix = key if key == self._ending else f"-{key}{self._ending}"
        self._suffix = f"_winners{key}" if key == MODULE else self._suffix
        self.file.setText(stem + self._suffix)

    def _choose_file(self) -> None:
        kind = f"{self.what.currentText()} (*{self._ending})"
        if name := QFileDialog.getSaveFileName(self, "Export to", self.file.text(), kind)[0]:
            self.file.setText(name)
            self._confirmed = Path(name)

    def _act(self) -> None:
        name = self.file.text().strip()
        if not name or "\0" in name:
            raise InputError("Give the file a name.")
        name += "" if name.lower().endswith(self._ending) else self._ending
        path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 - it never raises
        check_is_no_input(path, self._source)
        if path != self._confirmed and os.path.lexists(path):
            text = f"{path.name} already exists. Replace it?"
            confirm(self, "Export", text, "Replace", lambda: self._start(path))
        else:
            self._start(path)

    def _start(self, path: Path) -> None:
        source, table = self._source, self.what.currentData()
        stretch = self._stretch if self.span.currentIndex() else None
        image = self._plots.grab().toImage() if self._ending == PICTURE else None
        progress, with_output = self._progress, self.with_output.isChecked()

        def write() -> str:
            if image is None:
                rows = export(source, table, path, stretch, progress, with_output=with_output)
                if losses := "\n".join(map(as_sentence, source.damage.losses[-3:])):
                    done = outcome(table, path, rows)
                    raise GpumonError(f"{done}, but the run is damaged.\n{losses}")
                return outcome(table, path, rows)
            with replacing(path) as file:
                file.write(png_of(image))
            return outcome(table, path, 0)

        self._begin(write)

    def _set_busy(self, is_busy: bool) -> None:
        super()._set_busy(is_busy)
        self._fields.setEnabled(not is_busy)
        self.bar.setVisible(is_busy)
        self.problem.say(None)
        self._timer.start() if is_busy else self._timer.stop()

    def _show_progress(self) -> None:
        share = self._progress.share
        self.bar.setRange(0, 0 if share is None else _STEPS)
        self.bar.setValue(round((share or 0) * _STEPS))

    def _refuse(self, problem: str) -> None:
        super()._refuse(problem)
        self.file.setFocus()  # or Enter would press Cancel, which took the focus meanwhile
        self.verb.setDefault(True)
