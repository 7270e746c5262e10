"""A run's findings: each as it last stood, and when it was first raised."""

from collections import UserDict
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from gpumon.protocol.endings import RunEnding
from gpumon.protocol.events import Began, Event, Found, Notice, withdrawn


def died(ending: RunEnding, time_s: float = 0) -> Found:
    """The one finding that a viewer may have to raise itself, since the backend cannot."""
    facts = {"form": "died", "ending": msgspec.json.decode(msgspec.json.encode(ending))}
    return Found(time_s, "died", "Run", facts=facts, level="alarm", alarm_s=time_s, alerts=1)


def of_part(found: Found, title: str) -> Found:
    """A shard's or rank's finding, as the whole run has it."""
    remedy = found.remedy and replace(found.remedy, worker=None)  # every shard has that worker
    return replace(found, part=f"{title}: {found.part}" if found.part else title, remedy=remedy)


def notice_of_part(notice: Notice, title: str) -> Notice:
    return replace(notice, message=f"{title}: {notice.message}")


@dataclass
class Finding:
    first_alert_s: float
    found: Found

    @property
    def key(self) -> tuple[str, str]:
        return self.found.key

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


class Findings(UserDict[tuple[str, str], Finding]):
    def apply(self, event: Event) -> None:
        if isinstance(event, Found):
            self.setdefault(event.key, Finding(event.time_s, event)).found = event
        elif isinstance(event, Began):  # a new backend judges new processes
            for finding in self.values():
                finding.found = withdrawn(finding.found)
