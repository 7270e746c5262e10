"""What ssh asks, in a dialog. It is a process of its own, so the answer goes only to ssh."""

import os
import sys
from pathlib import Path

from PySide6.QtWidgets import QDialog, QLineEdit

from gpumon.gui.dialogs.form_dialog import ROOMY
from gpumon.gui.kit.layouts import Spring, hbox, vbox
from gpumon.gui.kit.widgets import button, label
from gpumon.sources.remote.no_answer import give_up
from gpumon.units import printable

_MAX_PROMPT = 2000


class LoginPrompt(QDialog):
    """``kind`` is ssh's own hint: ``confirm`` needs only a yes, and ``none`` no answer at all."""

    def __init__(self, prompt: str, kind: str = "") -> None:
        super().__init__()
        self.kind = kind
        self.setWindowTitle("ssh – gpumon")
        text = printable(prompt[-_MAX_PROMPT:]).strip() or "Password or passphrase:"
        self._is_question = kind == "confirm" or "(yes/no" in text
        self.question = label(text, wrap=True)
        self.secret = QLineEdit(echoMode=QLineEdit.EchoMode.Password)
        self.secret.setAccessibleName(text)
        self.agree = button("&Yes" if self._is_question else "Log in", self.accept, "primary")
        self.refuse = button("&No" if self._is_question else "Cancel", self.reject)
        buttons = hbox(Spring(), self.refuse, self.agree)
        vbox(self.question, self.secret, buttons, of=self, spacing=12, margins=ROOMY)
        self.secret.setVisible(not self._is_question and kind != "none")
        self.agree.setVisible(kind != "none")
        # Enter must not trust a host's key.
        (self.refuse if self._is_question else self.agree).setDefault(True)
        (self.refuse if self._is_question else self.secret).setFocus()
        width = 680 if self._is_question else 440
        self.resize(width, self.heightForWidth(width))

    @property
    def answer(self) -> str:
        return "yes" if self._is_question else self.secret.text()


def ask(prompt: str, cancelled: Path) -> int:
    from gpumon.gui.app import create_application

    application = create_application()
    dialog = LoginPrompt(prompt, os.environ.get("SSH_ASKPASS_PROMPT", ""))
    is_answered = dialog.exec()
    application.quit()
    if is_answered:
        sys.stdout.buffer.write(f"{dialog.answer}\n".encode())
    elif dialog.kind != "none":
        give_up(cancelled)
    return int(not is_answered)


if __name__ == "__main__":
    sys.exit(ask(" ".join(sys.argv[2:]), Path(sys.argv[1])))
