"""The question before a job is started again."""

from collections.abc import Callable

from PySide6.QtWidgets import QWidget

from gpumon.gui.kit.widgets import confirm
from gpumon.state.run import RunState


def confirm_restart(parent: QWidget, name: str, state: RunState, go: Callable[[], object]) -> None:
    lost = (
        f"{name} and every process that it started will be ended. What it has not saved is lost, "
        "and the whole command runs again from its start, with all its side effects."
    )
    kept = "No candidate has finished, so none of its work carries over."
    if state.done:
        kept = (
            f"This run keeps its {state.done:,} finished candidate{'s' * (state.done != 1)}. "
            "The job is spared timing again only those that gpumon's probe recorded."
        )
    confirm(parent, "Restart the job?", f"{lost}\n\n{kept}", "Restart the job", go)
