"""Where a run came from: its note, its place, and what it ran on."""

from PySide6.QtWidgets import QApplication

from gpumon.gui.kit.table import LiveTable
from gpumon.gui.model.run_model import RunModel
from gpumon.units import format_moment
from gpumon.views import caps
from gpumon.views.columns import Column

_Fact = tuple[str, str]


def facts(model: RunModel) -> list[_Fact]:
    origin, state = model.source.origin, model.state
    job, began = state.request.job, state.began
    rows = {
        "Note": origin.note,
        "Place": origin.place,
        "Id": origin.id,
        "Started": origin.created_unix_s and format_moment(origin.created_unix_s),
        "Host": began and began.host,
        "Command": job and job.command,
        "Spec": state.request.spec,
        "Python": state.request.python,
        "Device": state.plan and state.plan.device_name,
        "Caps": " · ".join(cap.phrase for cap in caps.rows(state)),
    }
    titles = {name.lower(): name for name in rows}
    rows |= {titles.get(name.lower(), name): value for name, value in origin.provenance.items()}
    known = [(name, str(value)) for name, value in rows.items() if value]
    return known + [("Warning", each) for each in model.source.damage.warnings]


class AboutTab(LiveTable[_Fact]):
    def __init__(self, model: RunModel) -> None:
        columns: list[Column[_Fact]] = [
            Column("What", lambda fact: fact[0], tone=lambda _: "muted"),
            Column("Value", lambda fact: fact[1]),
        ]
        super().__init__("About this run", columns, "", lambda: facts(model))
        self._run = model
        self.horizontalHeader().hide()

    def copy(self) -> None:
        QApplication.clipboard().setText("".join(f"{name}: {text}\n" for name, text in self.rows))
        self._run.answered.emit("Copied.")
