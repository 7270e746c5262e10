"""What the dialogs share: a line for what is wrong, and one verb that works in the background."""

from collections.abc import Callable
from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QDialog, QWidget

from gpumon.errors import InputError
from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.banner import BannerSlot, Problem
from gpumon.gui.kit.layouts import Part, hbox, vbox
from gpumon.gui.kit.widgets import button

ROOMY = (20, 20, 20, 16)


class FormDialog(QDialog):
    submitted = Signal(object)
    """Carries what the verb made, such as the source of a run."""

    def __init__(self, parent: QWidget, title: str, verb: str) -> None:
        super().__init__(parent, modal=True)
        self.setWindowTitle(title)
        self.problem = Problem()
        self.verb = button(verb, self._submit, "primary")
        self._is_busy = False
        self.finished.connect(self.deleteLater)

    def _lay_out(self, *parts: Part, note: QWidget | None = None, **options: Any) -> None:
        """The parts go above the buttons. The note goes beside them, until there is a problem."""
        slot = BannerSlot(note or QWidget(), self.problem)
        buttons = hbox(slot, button("Cancel", self.reject), self.verb, grow=slot)
        vbox(*parts, buttons, of=self, **options)
        self.verb.setDefault(True)

    def _is_complete(self) -> bool:
        return True

    def _act(self) -> None:
        """Check the fields, raising ``InputError``, and begin the work."""
        raise NotImplementedError

    def _update_verb(self) -> None:
        self.verb.setEnabled(self._is_complete() and not self._is_busy)

    def _set_busy(self, is_busy: bool) -> None:
        self._is_busy = is_busy
        self._update_verb()

    def _submit(self) -> None:
        try:
            if self.verb.isEnabled():
                self._act()
        except InputError as error:
            self._refuse(str(error))

    def _begin(
        self, work: Callable[[], object], discard: Callable[[Any], object] | None = None
    ) -> None:
        self._set_busy(True)
        in_background(self, work, self._finish, self._refuse, discard)

    def _refuse(self, problem: str) -> None:
        self._set_busy(False)
        self.problem.say(problem)

    def _finish(self, result: object) -> None:
        self.submitted.emit(result)
        self.accept()
