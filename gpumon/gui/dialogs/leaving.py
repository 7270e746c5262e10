"""What becomes of a live run when its tab closes, or when it is stopped."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from PySide6.QtWidgets import QMessageBox, QWidget

from gpumon.gui.kit.widgets import question
from gpumon.protocol.commands import Stop
from gpumon.runlog.parts import is_live

if TYPE_CHECKING:  # the start page has no run to read
    from gpumon.gui.model.run_model import RunModel


def may_leave(parent: QWidget, models: list["RunModel"]) -> bool:
    """Ask what is to become of any live runs. False if the user changes their mind."""
    live = [each for each in models if each.takes_commands or (each.loading and _is_held(each))]
    if not live:
        return True
    one = len(live) == 1
    attached = [model.state.request.kind == "attached" for model in live]
    text = (
        f"{', '.join(model.name for model in live)} {'is' if one else 'are'} still running.\n\n"
        "A run goes on without the window. The start page leads back to it."
    )
    text += " A job that was attached to goes on either way." if any(attached) else ""
    if any(model.state.request.kind == "wrapped" for model in live):
        text += " Stopping a job ends it, and what it has not saved is lost."
    title = "Keep the run going?" if one else "Keep the runs going?"
    verb = "&Detach" if all(attached) else "&Stop it" if one else "&Stop them"

    def stop() -> None:
        for model in live:
            model.send(Stop(end_job=model.state.request.kind == "wrapped"))

    box = question(parent, title, text, {"&Keep running": lambda: None}, {verb: stop})
    roles: list[QMessageBox.ButtonRole] = []
    box.buttonClicked.connect(lambda chosen: roles.append(box.buttonRole(chosen)))
    box.exec()
    return any(role != QMessageBox.ButtonRole.RejectRole for role in roles)


def stop_sweep(parent: QWidget, model: "RunModel") -> None:
    if not model.state.lacks_finals:
        model.send(Stop())
        return
    text = (
        "The fastest candidates have been timed only once, and one timing can be lucky. "
        "Either way, the sweep can be resumed."
    )
    answers: dict[str, Callable[[], object]] = {
        "&Time the finalists, then stop": lambda: model.send(Stop(after_finals=True)),
        "Stop &now": lambda: model.send(Stop()),
    }
    question(parent, "Time the finalists first?", text, answers, {}).open()


def _is_held(model: "RunModel") -> bool:
    folder = model.source.own_folder
    return folder is not None and is_live(folder)
