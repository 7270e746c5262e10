"""A field for each limit, made from the table of limits."""

import contextlib
from collections.abc import Iterator
from typing import Any

from PySide6.QtCore import QSignalBlocker, Signal
from PySide6.QtWidgets import QCheckBox, QGridLayout, QLineEdit, QWidget

from gpumon.errors import InputError
from gpumon.gui.kit.widgets import SpinBox, add_field, tooltip
from gpumon.protocol.limits import (
    MAX_WORKERS,
    HostMemory,
    Limit,
    Limits,
    RunKind,
    Switch,
    WorkerCount,
)
from gpumon.views import wording


@contextlib.contextmanager
def blaming(field: QWidget) -> Iterator[None]:
    """An error in the user's input names this field, and gives it the keyboard."""
    try:
        yield
    except InputError as error:
        field.setFocus()
        raise InputError(f"{field.accessibleName()}: {error}") from None


class TextField(QLineEdit):
    edited = Signal()

    def __init__(self, limit: Limit, memory: HostMemory) -> None:
        super().__init__(placeholderText=limit.hint)
        self._limit, self._memory = limit, memory
        self.editingFinished.connect(self._finish)

    def _finish(self) -> None:
        if self.isModified():
            self.edited.emit()

    def read(self) -> Any:
        return self._limit.parse(self.text(), self._memory)

    def show_value(self, value: Any) -> None:
        """What the user has typed stays."""
        if not self.isModified():
            self.setText(self._limit.format(value) if value else "")


class CountField(SpinBox):
    edited = Signal()

    def __init__(self, limit: Limit) -> None:
        super().__init__(maximum=MAX_WORKERS)
        self.setSpecialValueText(limit.hint)
        self.valueChanged.connect(self.edited)

    def read(self) -> int | None:
        return self.value() or None

    def show_value(self, value: Any) -> None:
        if self.read() != value:
            with QSignalBlocker(self):
                self.setValue(value or 0)


class SwitchField(QCheckBox):
    edited = Signal()

    def __init__(self, limit: Limit) -> None:
        super().__init__(f"{limit.label}: {limit.hint}")
        self.clicked.connect(self.edited)

    def read(self) -> bool:
        return self.isChecked()

    def show_value(self, value: Any) -> None:
        self.setChecked(bool(value))


def _field_for(limit: Limit, memory: HostMemory) -> TextField | CountField | SwitchField:
    if isinstance(limit, Switch):
        return SwitchField(limit)
    return CountField(limit) if isinstance(limit, WorkerCount) else TextField(limit, memory)


class LimitFields:
    def __init__(self, limits: dict[str, Limit], kind: RunKind, memory: HostMemory) -> None:
        self._limits = limits
        self.fields = {name: _field_for(limit, memory) for name, limit in limits.items()}
        self.suit(kind)

    def suit(self, kind: RunKind) -> None:
        """Say what each limit does in this kind of run, and disable those that do not apply."""
        self._taken = [name for name, limit in self._limits.items() if kind in limit.kinds]
        refusal = wording.limit_refusal(kind)
        for name, field in self.fields.items():
            field.setEnabled(applies := name in self._taken)
            field.setToolTip(tooltip(self._limits[name].help(kind) if applies else refusal))

    def add_to(self, grid: QGridLayout) -> None:
        """For a dialog: two fields to a row, and a whole row for a switch."""
        row = column = 0
        for name, field in self.fields.items():
            if isinstance(field, SwitchField):
                grid.addWidget(field, grid.rowCount(), 1, 1, 3)
                column = 0
            else:
                row = row if column else grid.rowCount()
                add_field(grid, row, column, self._limits[name].label, field)
                column = 2 - column

    def values(self) -> dict[str, Any]:
        values = {}
        for name in self._taken:
            with blaming(self.fields[name]):
                values[name] = self.fields[name].read()
        return values

    def show(self, limits: Limits) -> None:
        for name, field in self.fields.items():
            field.show_value(getattr(limits, name) if name in self._taken else None)
