"""What each of a run's caps has done, and whether it was enough."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from gpumon.protocol.events import CapMeasured, Event, Notice

CapState = Literal["idle", "held", "exceeded", "unenforced"]


@dataclass
class Cap:
    acted: int = 0
    breach: str | None = None

    @property
    def state(self) -> CapState:
        if self.breach is None:
            return "held" if self.acted else "idle"
        return "exceeded" if self.breach == "beyond" and self.acted else "unenforced"

    @property
    def holds_workers(self) -> bool:
        return self.breach in (None, "outside")


@dataclass(eq=False)
class Caps:
    """Runs from before caps were measured have none."""

    known: dict[str, Cap] = field(default_factory=dict)

    def apply(self, event: Event) -> None:
        if isinstance(event, CapMeasured):
            self.known.setdefault(event.name, Cap()).breach = event.breach
        elif isinstance(event, Notice) and event.code in self.known:
            self.known[event.code].acted += 1

    def merge(self, parts: Iterable["Caps"]) -> None:
        for name, cap in (each for part in parts for each in part.known.items()):
            whole = self.known.setdefault(name, Cap())
            whole.acted += cap.acted
            whole.breach = (cap.breach or whole.breach) if whole.holds_workers else whole.breach
