"""Export: what, in which format, and of how much of the run; then its progress."""

import os
import re
import threading
from pathlib import Path

from PySide6.QtCore import QTimer, Signal
from PySide6.QtWidgets import (
    QComboBox,
    QDialog,
    QDialogButtonBox,
    QFileDialog,
    QFormLayout,
    QHBoxLayout,
    QLineEdit,
    QProgressBar,
    QVBoxLayout,
    QWidget,
)

from gpumon.errors import GpumonError
from gpumon.formats.exports.export import FORMATS, PICTURE, export, outcome, replacing
from gpumon.formats.exports.stretch import Stretch
from gpumon.formats.exports.tables import TABLES
from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.widgets import Banner, button, confirm, label
from gpumon.gui.pictures import png_of
from gpumon.runlog.source import Source
from gpumon.units import format_clock

_CHOICES = {each.ending: (each.title, each.about) for each in FORMATS if each.holds}
_CHOICES |= {name: (f"Table of {name}", each.about) for name, each in TABLES.items()}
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


class ExportDialog(QDialog):
    exported = Signal(str)
    """What was written, as a sentence."""

    def __init__(
        self, parent: QWidget, source: Source, name: str, stretch: Stretch | None, plots: QWidget
    ) -> None:
        super().__init__(parent)
        self.setWindowTitle("Export")
        self.setMinimumWidth(620)
        self._source, self._stretch, self._plots = source, stretch, plots
        self._progress: _Progress | None = None
        self._confirmed: Path | None = None
        self.what, self.format, self.span = QComboBox(), QComboBox(), QComboBox()
        for key, (title, _) in _CHOICES.items():
            self.what.addItem(title, key)
        self.format.addItems(list(_FORMATS))
        self.span.addItem("The whole run")
        if stretch:
            self.span.addItem(f"The selection, {' to '.join(map(format_clock, stretch))}")
            self.span.setCurrentIndex(1)
        else:
            self.span.setToolTip("To export a part, first drag across a plot with Shift held.")
        stem = re.sub(r"[^\w.+-]+", "-", name).strip("-.")[:80] or "run"
        folder = Path.home() if Path.cwd().parent == Path.cwd() else Path.cwd()
        self.file = QLineEdit(str(folder / stem))
        self.file.setAccessibleName("File")
        self._suffix = ""
        self._about = label(look="muted")
        self._browse = button("&Browse…", self._choose_file)
        self._browse.setAutoDefault(False)
        self.problem = Banner()
        self.bar = QProgressBar(textVisible=False)
        self.bar.setAccessibleName("Progress")
        self.bar.hide()
        self.save = button("Export", self._check, "primary")
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Cancel)
        buttons.addButton(self.save, QDialogButtonBox.ButtonRole.ActionRole)
        buttons.rejected.connect(self.reject)
        self._lay_out(buttons)
        self.save.setDefault(True)
        self._timer = QTimer(self, interval=100)
        self._timer.timeout.connect(self._show_progress)
        self.what.currentIndexChanged.connect(self._follow_choice)
        self.format.currentIndexChanged.connect(self._follow_choice)
        self.finished.connect(self.deleteLater)
        self._follow_choice()

    def reject(self) -> None:
        if self._progress:
            self._progress.cancelled.set()
        super().reject()

    def _lay_out(self, buttons: QWidget) -> None:
        self._fields = QWidget()
        self._form = form = QFormLayout(self._fields)
        form.setContentsMargins(0, 0, 0, 0)
        row, file_label = QHBoxLayout(), label("F&ile")
        row.addWidget(self.file, 1)
        row.addWidget(self._browse)
        file_label.setBuddy(self.file)
        form.addRow("&What", self.what)
        form.addRow("", self._about)
        form.addRow("&Format", self.format)
        form.addRow("&Time", self.span)
        form.addRow(file_label, row)
        layout, last = QVBoxLayout(self), QHBoxLayout()
        layout.addWidget(self._fields)
        layout.addWidget(self.problem)
        layout.addStretch()
        last.addWidget(self.bar, 1)
        last.addWidget(buttons)
        layout.addLayout(last)

    @property
    def _ending(self) -> str:
        key: str = self.what.currentData()
        return key if key.startswith(".") else _FORMATS[self.format.currentText()]

    def _follow_choice(self) -> None:
        key, stem = self.what.currentData(), self.file.text().strip()
        self._about.setText(_CHOICES[key][1])
        self._form.setRowVisible(self.format, key in TABLES)
        self._form.setRowVisible(self.span, key != PICTURE)
        if stem.endswith(self._suffix):
            stem = stem.removesuffix(self._suffix)
        else:
            stem = _ANY_ENDING.sub("", stem)
        self._suffix = key if key == self._ending else f"-{key}{self._ending}"
        self.file.setText(stem + self._suffix)

    def _choose_file(self) -> None:
        kind = f"{self.what.currentText()} (*{self._ending})"
        if name := QFileDialog.getSaveFileName(self, "Export to", self.file.text(), kind)[0]:
            self.file.setText(name)
            self._confirmed = Path(name)

    def _check(self) -> None:
        name = self.file.text().strip()
        if not name or "\0" in name:
            self.problem.say("Give the file a name.")
            return
        name += "" if name.lower().endswith(self._ending) else self._ending
        path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 - it never raises
        if path != self._confirmed and os.path.lexists(path):
            text = f"{path.name} already exists. Replace it?"
            confirm(self, "Export", text, "Replace", lambda: self._start(path))
        else:
            self._start(path)

    def _start(self, path: Path) -> None:
        source, table = self._source, self.what.currentData()
        stretch = self._stretch if self.span.currentIndex() else None
        image = self._plots.grab().toImage() if self._ending == PICTURE else None
        self._progress = progress = _Progress()
        self.destroyed.connect(progress.cancelled.set)

        def write() -> str:
            if image is None:
                rows = export(source, table, path, stretch, progress)
                losses = [f"gpumon {each}" for each in source.damage.warnings]
                return ". ".join([outcome(table, path, rows), " ".join(losses)]).removesuffix(". ")
            with replacing(path) as file:
                file.write(png_of(image))
            return outcome(table, path, 0)

        self._set_busy(True)
        in_background(self, write, self._on_written, self._on_failed)

    def _set_busy(self, busy: bool) -> None:
        self._fields.setEnabled(not busy)
        self.save.setEnabled(not busy)
        self.bar.setVisible(busy)
        self.problem.say(None)
        self._timer.start() if busy else self._timer.stop()

    def _show_progress(self) -> None:
        share = self._progress.share if self._progress else None
        self.bar.setRange(0, 0 if share is None else _STEPS)
        self.bar.setValue(round((share or 0) * _STEPS))

    def _on_written(self, message: str) -> None:
        self.exported.emit(message)
        self.accept()

    def _on_failed(self, message: str) -> None:
        self._set_busy(False)
        self.file.setFocus()  # or Enter would press Cancel, which took the focus meanwhile
        self.save.setDefault(True)
        self.problem.say(message)
