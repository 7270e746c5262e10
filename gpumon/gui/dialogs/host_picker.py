"""Choosing the machine that a dialog acts on: this machine, or a host that ssh reaches."""

from collections.abc import Callable

from PySide6.QtCore import QEvent, QObject, QSignalBlocker, QStringListModel, Qt, Signal
from PySide6.QtGui import QFocusEvent, QKeyEvent
from PySide6.QtWidgets import QComboBox, QCompleter, QDialog, QLineEdit, QPushButton, QWidget

from gpumon.errors import GpumonError
from gpumon.gui.dialogs.form_dialog import FormDialog
from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.layouts import FLUSH, hbox
from gpumon.gui.kit.widgets import ComboBox, button, label, pressed_key, stretched, tooltip
from gpumon.launch.machine import Facts, Machine
from gpumon.sources.remote import hosts
from gpumon.sources.remote.ssh import GpumonMissing

HERE = "This machine"
_ENTER = (Qt.Key.Key_Return, Qt.Key.Key_Enter)


class _HostBox(ComboBox):
    """~/.ssh/config is read only once the user turns to it."""

    chosen = Signal()
    """From the open list. Stepping past a host with an arrow must not log in to it."""

    def __init__(self, offers_here: bool) -> None:
        super().__init__(editable=True, insertPolicy=QComboBox.InsertPolicy.NoInsert)
        self._is_stepping = False
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setMinimumContentsLength(12)
        self.setCompleter(QCompleter(self.model(), self))
        self.addItems([HERE] * offers_here)
        self.clearEditText()
        self.setAccessibleName("Host")
        self.setToolTip("A name that ssh knows, or USER@NAME.")
        if editor := self.lineEdit():
            advice = "a name that ssh knows"
            editor.setPlaceholderText(f"this machine, or {advice}" if offers_here else advice)
        self.activated.connect(self._choose)

    def focusInEvent(self, event: QFocusEvent) -> None:
        if new := [name for name in hosts.known_hosts() if self.findText(name) < 0]:
            with QSignalBlocker(self):
                typed = self.currentText()
                self.addItems(new)
                self.setEditText(typed)
        super().focusInEvent(event)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        self._is_stepping = event.key() not in _ENTER
        super().keyPressEvent(event)
        self._is_stepping = False

    def _choose(self) -> None:
        if self.currentText() == HERE:
            self.clearEditText()
        elif not self._is_stepping:
            self.chosen.emit()


class HostPicker(QWidget):
    changed = Signal()
    """``machine`` is another, or none."""
    failed = Signal(str)

    def __init__(self, dialog: QDialog, offers_here: bool) -> None:
        super().__init__(dialog)
        self.machine: Machine | None = None
        """None from when a host is named until it has answered."""
        self.facts: Facts | None = None
        self._offers_here = offers_here
        self._pending: Machine | None = None
        self._waiting: Callable[[], object] | None = None
        self.host = _HostBox(offers_here)
        self.command = QLineEdit(placeholderText=hosts.DEFAULT_COMMAND)
        self.command.setAccessibleName("The command for gpumon there")
        self.command.setToolTip(
            tooltip(
                "What runs gpumon on that host, such as ~/venv/bin/gpumon or "
                f"docker exec -i NAME gpumon. Once it works, it is kept in {hosts.hosts_file()}."
            )
        )
        self._caption = label("gpumon there")
        self._caption.setBuddy(self.command)
        self.connect_button = button("Connect", self.reach)
        self.connect_button.setAutoDefault(False)
        self.connect_button.setMinimumWidth(
            self.fontMetrics().horizontalAdvance("Connecting…") + 30
        )
        parts = (self.host, self._caption, self.command, self.connect_button)
        layout = hbox(*parts, of=self, margins=FLUSH)
        layout.setStretchFactor(self.host, 2)
        layout.setStretchFactor(self.command, 3)
        self.setFocusProxy(self.host)
        for field in (self.host, self.command, self.connect_button):
            field.installEventFilter(self)
        self.host.editTextChanged.connect(self._name_changed)
        self.host.chosen.connect(self.reach)
        self.command.textEdited.connect(self._forget)
        dialog.finished.connect(self._let_go)
        self._name_changed()

    @property
    def name(self) -> str:
        """Empty for this machine."""
        text = self.host.currentText().strip().removesuffix(":")
        return "" if text == HERE else text

    @property
    def advice(self) -> str:
        """For a list that the machine has yet to fill."""
        if self.machine:
            return "Looking…"
        if self._pending:
            return f"Connecting to {self.name}…"
        return f"Connect to {self.name} to see it." if self.name else "Name a host."

    def memory_bytes(self) -> int | None:
        return self.facts.memory_bytes if self.facts else None

    def when_reached(self, action: Callable[[], object]) -> None:
        """At once, or else after connecting, if that works."""
        if self.machine:
            action()
        else:
            self._waiting = action
            self.reach()

    def reach(self) -> None:
        from gpumon.launch.remote_machine import RemoteMachine

        if self.machine or self._pending:
            return
        name, command = self.name, self.command.text().strip() or hosts.DEFAULT_COMMAND
        try:
            self._pending = machine = RemoteMachine(name, command)
        except GpumonError as error:
            self._waiting = None
            self.failed.emit(str(error) if name else "Name a host.")
            return

        def log_in() -> Facts | GpumonMissing:
            try:
                facts = machine.facts()
            except GpumonMissing as error:
                return error
            hosts.remember(name, command)
            return facts

        def arrive(answer: Facts | GpumonMissing) -> None:
            if machine is not self._pending:
                return
            if isinstance(answer, GpumonMissing):
                fail(str(GpumonMissing(answer.where, "say above what runs it there.")))
                self.command.setFocus()
                return
            self.machine, self.facts, self._pending = machine, answer, None
            action, self._waiting = self._waiting, None
            self._show()
            if action:
                action()

        def fail(problem: str) -> None:
            if machine is self._pending:
                self._forget()
                self.failed.emit(problem)

        in_background(self, log_in, arrive, fail, discard=lambda _: None)
        self._show()

    def serve_paths(self, field: QLineEdit, browse: QPushButton | None = None) -> None:
        """A file dialog shows only this machine, so another's paths are completed as typed."""
        paths = QStringListModel(field)
        completer = QCompleter(paths, field)

        def offer(typed: str, found: list[str]) -> None:
            if field.text() == typed and field.hasFocus():
                paths.setStringList([each for each in found if each != typed])
                completer.setCompletionPrefix(typed)
                completer.complete()

        def ask(typed: str) -> None:
            if (machine := self.machine) and machine.name and typed:
                field.setCompleter(completer)
                work, done = lambda: machine.paths_like(typed), lambda found: offer(typed, found)
                in_background(self, work, done, lambda _: None, discard=lambda _: None)

        def show() -> None:
            paths.setStringList([])
            if browse:
                browse.setEnabled(not self.name)
                browse.setToolTip("Type the host's path, and it is completed." if self.name else "")

        field.textEdited.connect(ask)
        self.changed.connect(show)
        show()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        """Enter here connects, and must not also start something."""
        if pressed_key(event) in _ENTER and self.name:
            self.reach()
            return True
        return False

    def _name_changed(self) -> None:
        try:
            command = hosts.command_for(self.name) if self.name else ""
        except GpumonError as error:
            command = ""
            self.failed.emit(str(error))
        self.command.setText("" if command == hosts.DEFAULT_COMMAND else command)
        self.command.setCursorPosition(0)
        self._forget()

    def _forget(self) -> None:
        self._let_go()
        if self._offers_here and not self.name:
            self.machine = Machine()
            self.facts = self.machine.facts()
        self._show()

    def _let_go(self) -> None:
        for machine in filter(None, (self.machine, self._pending)):
            machine.close()
        self.machine = self.facts = self._pending = self._waiting = None

    def _show(self) -> None:
        for widget in (self._caption, self.command, self.connect_button):
            widget.setVisible(bool(self.name) or not self._offers_here)
        is_due = self.machine is None and self._pending is None
        self.connect_button.setText(
            "Connect" if is_due else "Connected" if self.machine else "Connecting…"
        )
        self.connect_button.setEnabled(is_due)
        self.changed.emit()


class HostDialog(FormDialog):
    """A dialog whose verb acts on the chosen machine, after connecting to it if need be."""

    def __init__(self, parent: QWidget, title: str, verb: str, offers_here: bool = True) -> None:
        super().__init__(parent, title, verb)
        self.picker = HostPicker(self, offers_here)
        self.picker.changed.connect(lambda: self.problem.say(None))
        self.picker.failed.connect(self._refuse)

    def _submit(self) -> None:
        if self.verb.isEnabled():
            self.picker.when_reached(super()._submit)

    @property
    def _machine(self) -> Machine:
        assert self.picker.machine
        return self.picker.machine

    def _with_browse(self, field: QWidget, what: str, ask: Callable[[str], str]) -> QWidget:
        """For a field that holds a path. ``ask`` gets that path, and returns the user's choice."""
        editor = field.lineEdit() if isinstance(field, QComboBox) else field
        assert isinstance(editor, QLineEdit)
        made = button("Browse…", lambda: editor.setText(ask(editor.text()) or editor.text()))
        made.setAccessibleName(f"Browse for {what}")
        self.picker.serve_paths(editor, made)
        return stretched(field, made)
