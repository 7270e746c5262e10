"""A run's latest inspections, and the one that is under way."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from gpumon.protocol.events import Began, Event, Inspected, InspectionStarted, StateChanged
from gpumon.protocol.records import LIVE_STATES
from gpumon.state.placement import Placed

_KEPT = 8


def inspected_in_part(event: Inspected, title: str) -> Inspected:
    return replace(event, inspection=replace(event.inspection, part=title))


@dataclass(eq=False)
class Inspections:
    latest: list[Inspected] = field(default_factory=list)
    """Oldest first."""
    count: int = 0
    running: InspectionStarted | None = None

    def apply(self, event: Event) -> None:
        if isinstance(event, InspectionStarted):
            self.running = event
        elif isinstance(event, Inspected):
            self.latest.append(event)
            self.count, self.running = self.count + 1, None
            self.trim()
        elif isinstance(event, Began) or (
            isinstance(event, StateChanged) and event.state not in LIVE_STATES
        ):
            self.running = None

    def trim(self) -> None:
        """Those that found nothing go first, but for the newest."""
        while len(self.latest) > _KEPT:
            self.latest.remove(min(self.latest[:-1], key=lambda e: bool(e.inspection.sites)))

    @classmethod
    def merge(cls, placed: Placed["Inspections"]) -> "Inspections":
        merged = cls()
        for place, own in placed:
            merged.latest += (
                inspected_in_part(place.clock.shifted(each), place.title) for each in own.latest
            )
            merged.count += own.count
            if own.running:
                merged.running = place.clock.shifted(own.running)
        merged.latest.sort(key=lambda each: each.time_s)
        merged.trim()
        return merged
