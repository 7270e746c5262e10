"""What becomes of a live run when its tab closes."""

from PySide6.QtWidgets import QMessageBox, QWidget

from gpumon.gui.kit.widgets import message_box, restyle
from gpumon.gui.model.glance import takes_commands
from gpumon.gui.model.run_model import RunModel
from gpumon.protocol.commands import Stop
from gpumon.runlog.parts import is_live


def may_leave(parent: QWidget, models: list[RunModel]) -> bool:
    """Ask what is to become of any live runs. False if the user changes their mind."""
    live = [each for each in models if takes_commands(each) or (each.loading and _is_held(each))]
    if not live:
        return True
    one = len(live) == 1
    box = message_box(
        parent,
        "Keep the run going?" if one else "Keep the runs going?",
        f"{', '.join(model.name for model in live)} {'is' if one else 'are'} still running.\n\n"
        "A run goes on without the window. The start page leads back to it."
        + (
            " A job that was attached to goes on either way."
            if any(model.state.request.kind == "attached" for model in live)
            else ""
        ),
    )
    keep = box.addButton("&Keep running", QMessageBox.ButtonRole.AcceptRole)
    only_watched = all(model.state.request.kind == "attached" for model in live)
    stop = box.addButton(
        "&Detach" if only_watched else "&Stop it" if one else "&Stop them",
        QMessageBox.ButtonRole.DestructiveRole,
    )
    box.setEscapeButton(box.addButton("Cancel", QMessageBox.ButtonRole.RejectRole))
    restyle(keep, "look", "primary")
    box.setDefaultButton(keep)
    chosen: list[object] = []
    box.buttonClicked.connect(chosen.append)
    box.exec()
    if stop in chosen:
        for model in live:
            model.send(Stop(end_job=model.state.request.kind == "wrapped"))
    return keep in chosen or stop in chosen


def _is_held(model: RunModel) -> bool:
    folder = model.source.own_folder
    return folder is not None and is_live(folder)
