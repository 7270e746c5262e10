"""A run's findings: each as it last stood, and when it was first raised."""

from dataclasses import dataclass

from msgspec.structs import replace

from gpumon.protocol.events import Began, Event, Found, Notice, withdrawn

_GRAVEST_FIRST: tuple[str, ...] = (
    "oom_kill",
    "runaway",
    "stall",
    "leak",
    "pressure",
    "allocator_gap",
)
_GRAVEST_FIRST += ("gpu_refused", "sensor")
_SOON_S = 6 * 3600
_ENDING_S = 5.0


def of_part(found: Found, title: str) -> Found:
    """A shard's or rank's finding, as the whole run has it."""
    remedy = found.remedy and replace(found.remedy, worker=None)  # every shard has that seat
    return replace(found, message=f"{title}: {found.message}", remedy=remedy)


def notice_of_part(notice: Notice, title: str) -> Notice:
    return replace(notice, message=f"{title}: {notice.message}")


@dataclass
class Finding:
    first_alert_s: float
    found: Found

    @property
    def key(self) -> tuple[str, str]:
        return self.found.kind, self.found.series

    @property
    def limit_in_s(self) -> float | None:
        forecast = self.found.forecast if self.found.active else None
        return forecast.reached_in_s(forecast.bytes_per_s) if forecast else None

    @property
    def limit_range_s(self) -> tuple[float, float] | None:
        forecast = self.found.forecast if self.found.active else None
        if forecast is None:
            return None
        rates = (forecast.high_bytes_per_s, forecast.low_bytes_per_s)
        return forecast.reached_in_s(rates[0]), forecast.reached_in_s(rates[1])

    def matters(self, now_s: float, is_live: bool) -> bool:
        """It holds, or is a leak that ended only because its job did, and will be back with it."""
        lasted = self.found.kind == "leak" and now_s - self.found.time_s <= _ENDING_S
        return self.found.active or (lasted and not is_live)

    @property
    def is_grave(self) -> bool:
        soon = self.limit_in_s is not None and self.limit_in_s < _SOON_S
        return soon or self.found.kind in ("oom_kill", "runaway", "non_finite_loss")


class Findings(dict[tuple[str, str], Finding]):
    def apply(self, event: Event) -> None:
        if isinstance(event, Found):
            finding = Finding(event.time_s, event)
            self.setdefault(finding.key, finding).found = event
        elif isinstance(event, Began):  # a new backend judges new processes
            for finding in self.values():
                finding.found = withdrawn(finding.found)

    def by_urgency(self) -> list[Finding]:
        def rank(finding: Finding) -> tuple[bool, bool, int, float]:
            kind = finding.found.kind
            place = _GRAVEST_FIRST.index(kind) if kind in _GRAVEST_FIRST else len(_GRAVEST_FIRST)
            return not finding.found.active, not finding.is_grave, place, finding.first_alert_s

        return sorted(self.values(), key=rank)
