"""The New run dialog."""

import contextlib
import functools
import shlex
from collections.abc import Callable
from typing import Any

import msgspec
from PySide6.QtWidgets import QComboBox, QFileDialog, QGridLayout, QLineEdit, QWidget

from gpumon import kernels
from gpumon.errors import InputError
from gpumon.gui.dialogs.form_dialog import ROOMY
from gpumon.gui.dialogs.host_picker import HostDialog
from gpumon.gui.kit.layouts import Spring
from gpumon.gui.kit.limit_fields import LimitFields, blaming
from gpumon.gui.kit.widgets import ComboBox, SpinBox, add_field, label, stretched
from gpumon.launch import starting
from gpumon.launch.jobs import split_command
from gpumon.launch.machine import Facts
from gpumon.protocol.limits import DEFAULT_TIMEOUT_S, LIMITS, Limits
from gpumon.protocol.records import Job, Request
from gpumon.runlog import hooks
from gpumon.runlog.home import home
from gpumon.units import format_duration, is_none, parse_count, parse_duration

_FILE, _COMMAND = "file", "command"
_DEVICES = {
    "auto": ("Automatic: the free GPUs, or else the CPU", ""),
    "cpu": ("CPU", ""),
    "cuda": ("GPUs", "all, or such as 0,1"),
    "interpreter": ("Triton's interpreter: checks results, needs no GPU", ""),
    "target": ("Compile only: needs no GPU", "cuda:90"),
}
_SEARCHES = {
    None: "The whole grid, or with a limit a random sample",
    "model": "Model: learns which to try, and stops by itself",
    "random": "Random order",
    "grid": "The grid's order",
}


def _add_heading(grid: QGridLayout, title: str, note: str) -> list[QWidget]:
    row, heading, remark = grid.rowCount(), label(title, "strong"), label(note, "muted")
    grid.setRowMinimumHeight(row, 6)
    grid.addWidget(heading, row + 1, 0)
    grid.addWidget(remark, row + 1, 1, 1, 3)
    return [heading, remark]


def _read_optional(field: QLineEdit, parse: Callable[[str], Any]) -> Any:
    with blaming(field):
        return None if is_none(field.text()) else parse(field.text())


def _split_names(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise InputError(f"Learn from: {error}.") from None


class NewRunDialog(HostDialog):
    def __init__(self, parent: QWidget, previous: Request | None = None, host: str = "") -> None:
        """The paths in ``previous`` are those of ``host``."""
        super().__init__(parent, "New run", "Start")
        self.setMinimumWidth(720)
        self._suggested = Facts("", [], None)
        self.kernels = ComboBox()
        self.kernels.addItem("The default for the machine", None)
        self.kernels.addItem("My own spec file", _FILE)
        self.kernels.addItem("My own command: an unmodified script", _COMMAND)
        for name, description in kernels.BUILT_IN.items():
            self.kernels.addItem(f"{name}: {description}", name)
        self._hint = label(
            "A Triton matmul if PyTorch sees a GPU, or else a few minutes of CPU kernels.", "muted"
        )
        self.spec = QLineEdit(placeholderText="A Python file with @gpumon.kernel functions")
        self._spec_row = self._with_browse(self.spec, "a spec", self._browse_spec)
        self.spec.setAccessibleName("Spec file")
        self.command = QLineEdit(placeholderText="such as: env BEAM=2 python train.py")
        self.folder = QLineEdit()
        self.restarts = SpinBox(maximum=10**6)
        self.restarts.setToolTip(
            "Start it again when it crashes, passes the timeout or passes Max total. "
            "Finished candidates are not run again."
        )
        self.device = ComboBox()
        for value, (text, _) in _DEVICES.items():
            self.device.addItem(text, value)
        self.device_detail = QLineEdit()
        self.device_detail.setAccessibleName("Which GPUs, or which target")
        self.python = ComboBox(editable=True, minimumContentsLength=20)
        self.python.setSizeAdjustPolicy(
            QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon
        )
        if editor := self.python.lineEdit():
            editor.setPlaceholderText("gpumon's own")
        self.python.setToolTip(
            "Workers run in this Python or environment. It need not have gpumon."
        )
        self.limits = LimitFields(LIMITS, "sweep", self.picker.memory_bytes)
        self.limits.show(Limits(timeout_s=DEFAULT_TIMEOUT_S))
        self.on_alert = QLineEdit(placeholderText="a shell command")
        self.on_end = QLineEdit(placeholderText="a shell command")
        self.on_end.setToolTip(
            "It runs however the run ends, with GPUMON_CAUSE and GPUMON_MESSAGE."
        )
        self.on_alert.setToolTip(
            "It runs for each alarm, with GPUMON_KIND, GPUMON_MESSAGE and others."
        )
        self.search = ComboBox()
        for search, text in _SEARCHES.items():
            self.search.addItem(text, search)
        self.warm_start = QLineEdit(placeholderText="earlier runs, of any GPU")
        self.warm_start.setToolTip("The model starts from these. Quote a path that has spaces.")
        self.trials = QLineEdit(placeholderText="no limit")
        self.budget = QLineEdit(placeholderText="no limit, or such as 2h")
        self.trials.setToolTip("Try at most this many candidates.")
        self.budget.setToolTip("Try candidates for this long.")
        self.reuse = QLineEdit(placeholderText="an earlier run's id or folder")
        self.reuse.setToolTip("What it measured on the same code and device is not run again.")
        self._arrange()
        self.kernels.currentIndexChanged.connect(self._show_details)
        self.kernels.activated.connect(self._suit_timeout)
        self.device.currentIndexChanged.connect(self._show_details)
        self.device.currentIndexChanged.connect(self.device_detail.clear)
        self.picker.changed.connect(self._change_machine)
        if host:
            self.picker.host.setEditText(host)
        self._change_machine()
        if previous:
            self._fill(previous)
        self._show_details()
        self.kernels.setFocus()

    @property
    def _is_job(self) -> bool:
        return bool(self.kernels.currentData() == _COMMAND)

    def _change_machine(self) -> None:
        """What was suggested for one machine is withdrawn. What the user typed stays."""
        old, new = self._suggested, self.picker.facts or Facts("", [], None)
        self._suggested, python = new, self.python.currentText()
        if self.folder.text() in ("", old.cwd):
            self.folder.setText(new.cwd)
        self.python.clear()
        self.python.addItems(new.pythons)
        if python not in ("", *old.pythons[:1]):
            self.python.setCurrentText(python)

    def _arrange(self) -> None:
        grid = QGridLayout()
        grid.setHorizontalSpacing(12)
        grid.setVerticalSpacing(8)
        python_row = self._with_browse(self.python, "a Python", self._browse_python)
        folder_row = self._with_browse(self.folder, "a folder", self._browse_folder)
        add = functools.partial(add_field, grid)
        add(0, 0, "&Host", self.picker.host, self.picker)
        add(1, 0, "Ru&n", self.kernels, self.kernels)
        grid.addWidget(self._hint, 2, 1, 1, 3)
        grid.addWidget(self._spec_row, 3, 1, 1, 3)
        self._of_sweeps = add(
            4, 0, "&Device", self.device, stretched(self.device, self.device_detail)
        )
        self._of_sweeps += add(5, 0, "&Python", self.python, python_row)
        self._of_jobs = add(6, 0, "&Command", self.command, self.command)
        self._of_jobs += add(7, 0, "&Folder", self.folder, folder_row)
        _add_heading(grid, "Limits", "These can be changed while the run is going.")
        self.limits.add_to(grid)
        self._of_sweeps += _add_heading(grid, "Search", "Which candidates are tried, and how many.")
        row = grid.rowCount()
        self._of_jobs += add(row, 0, "R&estarts", self.restarts)
        self._of_sweeps += add(row + 1, 0, "Strateg&y", self.search, self.search)
        self._of_sweeps += add(row + 2, 0, "&Trials", self.trials)
        self._of_sweeps += add(row + 2, 2, "&Budget", self.budget)
        self._of_sweeps += add(row + 3, 0, "Reu&se", self.reuse)
        self._of_sweeps += add(row + 3, 2, "&Learn from", self.warm_start)
        grid.setRowMinimumHeight(row + 4, 6)
        add(row + 5, 0, "On &alert", self.on_alert)
        add(row + 5, 2, "On en&d", self.on_end)
        grid.setColumnStretch(1, 1)
        grid.setColumnStretch(3, 1)
        self._lay_out(grid, Spring(), spacing=14, margins=ROOMY)

    def _fill(self, request: Request) -> None:
        if request.job:
            self.kernels.setCurrentIndex(self.kernels.findData(_COMMAND))
            self.command.setText("" if "***" in request.job.command else request.job.command)
            self.folder.setText(request.cwd)
            self.restarts.setValue(request.job.restarts)
        if request.spec is not None:
            built_in = request.spec in kernels.BUILT_IN
            self.kernels.setCurrentIndex(self.kernels.findData(request.spec if built_in else _FILE))
            self.spec.setText("" if built_in else request.spec)
        device, _, ordinals = request.device.partition(":")
        self.device.setCurrentIndex(self.device.findData("target" if request.target else device))
        self.device_detail.setText(request.target or ordinals)
        self.python.setCurrentText(request.python or self.python.currentText())
        self.limits.show(request.limits)
        with contextlib.suppress(InputError):  # only a host can look up what it has set aside
            hooked = request if self.picker.name else hooks.restored(request, home())
            self.on_alert.setText(hooked.on_alert or "")
            self.on_end.setText(hooked.on_end or "")
        self.search.setCurrentIndex(list(_SEARCHES).index(request.search))
        self.warm_start.setText(shlex.join(request.warm_start))
        self.reuse.setText(request.reuse or "")
        self.trials.setText(str(request.trials or ""))
        self.budget.setText(format_duration(request.budget_s) if request.budget_s else "")

    def _show_details(self) -> None:
        self._hint.setVisible(self.kernels.currentData() is None)
        self._spec_row.setVisible(self.kernels.currentData() == _FILE)
        for widget in (*self._of_sweeps, *self._of_jobs):
            widget.setVisible(self._is_job == (widget in self._of_jobs))
        self.limits.suit("wrapped" if self._is_job else "sweep")
        placeholder = _DEVICES[self.device.currentData()][1]
        self.device_detail.setPlaceholderText(placeholder)
        self.device_detail.setVisible(bool(placeholder))

    def _suit_timeout(self) -> None:
        """A sweep has one by default, and a job has none."""
        self.limits.fields["timeout_s"].show_value(None if self._is_job else DEFAULT_TIMEOUT_S)

    def _browse_spec(self, was: str) -> str:
        return QFileDialog.getOpenFileName(self, "Choose a spec", was, "Python (*.py)")[0]

    def _browse_python(self, _was: str) -> str:
        # A folder, since a file dialog follows a virtual environment's link out of it.
        return QFileDialog.getExistingDirectory(self, "Choose a Python environment")

    def _browse_folder(self, was: str) -> str:
        return QFileDialog.getExistingDirectory(self, "Choose where it runs", was)

    def _act(self) -> None:
        """Fields are checked from the top down."""
        command = split_command(self.command.text()) if self._is_job else []
        request = self._machine.check(self._job() if self._is_job else self._sweep(), command)
        limits = Limits(**self.limits.values())
        on_alert, on_end = (each.text().strip() or None for each in (self.on_alert, self.on_end))
        request = msgspec.structs.replace(request, limits=limits, on_alert=on_alert, on_end=on_end)
        self._begin(functools.partial(self._machine.start, request, command))

    def _job(self) -> Request:
        job = Job("", "", restarts=self.restarts.value())
        return Request(None, "", self.folder.text().strip(), job=job, kind="wrapped")

    def _sweep(self) -> Request:
        spec = self.kernels.currentData()
        if spec == _FILE and not (spec := self.spec.text().strip()):
            self.spec.setFocus()
            raise InputError("Choose a spec file.")
        device, detail, target = self.device.currentData(), self.device_detail.text().strip(), None
        if device == "target":
            device, target = "auto", detail or self.device_detail.placeholderText()
        elif device == "cuda" and detail not in ("", "all"):
            device = f"cuda:{detail}"
        device, target = starting.check_device(device, target)
        return Request(
            spec=spec,
            python=self.python.currentText().strip(),
            cwd="",
            device=device,
            target=target,
            trials=_read_optional(self.trials, parse_count),
            budget_s=_read_optional(self.budget, parse_duration),
            reuse=self.reuse.text().strip() or None,
            search=self.search.currentData(),
            warm_start=_read_optional(self.warm_start, _split_names) or (),
        )
