"""Each cap that is set, and its state as it was measured."""

from dataclasses import dataclass

from gpumon.protocol.limits import CAPS, LIMITS
from gpumon.state.caps import CapState
from gpumon.state.header import Header
from gpumon.views.columns import Column, Grid

_STATES: dict[CapState, tuple[str, str]] = {
    "idle": ("muted", "Nothing reached it."),
    "held": ("good", "gpumon acted, and that worked."),
    "exceeded": ("bad", "gpumon acted, and that was not enough."),
    "unenforced": ("bad", "A process was over it that gpumon could not act on."),
}


@dataclass(frozen=True)
class CapRow:
    name: str
    label: str
    option: str
    state: CapState
    acted: int
    tone: str
    meaning: str

    @property
    def phrase(self) -> str:
        return f"{self.label}: {self.state}" + f" ({self.acted:,}×)" * bool(self.acted)


def rows(state: Header) -> list[CapRow]:
    """A cap that has been lifted is left out."""
    found = []
    for name, value in state.limits.caps.items():
        if cap := state.caps.known.get(name):
            limit = LIMITS[CAPS[name]]
            label, option = limit.label.replace("&", ""), f"{limit.option} {limit.format(value)}"
            found.append(CapRow(name, label, option, cap.state, cap.acted, *_STATES[cap.state]))
    return found


def table(state: Header) -> Grid[CapRow]:
    columns: list[Column[CapRow]] = [
        Column("Cap", lambda cap: cap.option),
        Column("State", lambda cap: cap.state, tone=lambda cap: cap.tone),
        Column("Acted", lambda cap: f"{cap.acted:,}", lambda cap: cap.acted),
        Column("Meaning", lambda cap: cap.meaning, long="prose"),
    ]
    return Grid(columns, rows(state))
