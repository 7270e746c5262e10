"""What happened in a run: its findings and its events."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath

from msgspec.structs import replace

from gpumon.findings.kinds import (
    by_urgency,
    first_alarm_s,
    in_hindsight,
    is_alarm,
    kind_of,
    level_of,
    matters,
)
from gpumon.findings.log import announces_alarm
from gpumon.findings.words.facts import Wording
from gpumon.findings.words.leaks import roughly
from gpumon.legacy.sentences import forecast_in_past
from gpumon.protocol.events import Notice
from gpumon.protocol.limits import option_of
from gpumon.state.findings import Finding
from gpumon.state.processes import worker_series
from gpumon.state.run import RunState
from gpumon.units import format_clock, format_duration, format_ms, format_size
from gpumon.views import wording
from gpumon.views.columns import Column, Grid, figure

_UNITS: dict[str, Callable[[float], str]] = {
    "bytes": format_size,
    "s": format_duration,
    "ms": format_ms,
    "percent": "{:.0f}%".format,
}
NOTHING_FOUND = "Nothing found: no leak, stall or other trouble."
NONE_HOLDS = "No finding holds just now."
_INCIDENT_SHOWN_S = 60.0
_BAD_KINDS = ("kill", "crash", "fail", "start_failed", "interrupt", "alert_failed")


@dataclass
class ShownFinding(Finding):
    is_live: bool

    @property
    def kind(self) -> str:
        return "growth" if self.found.has_levelled else wording.status_label(self.found.kind)

    @property
    def level(self) -> str:
        return level_of(self.found)

    @property
    def when(self) -> str:
        alarm_s, since = first_alarm_s(self), f"from {format_clock(self.first_alert_s)}"
        when = f"{self.level} {since}"
        if alarm_s is not None and (alarm_s > self.first_alert_s or not is_alarm(self)):
            when = f"note {since}, alarm at {format_clock(alarm_s)}"
        return when + ("" if self.found.active else ", over")

    @property
    def words(self) -> Wording:
        return in_hindsight(self.found, self.is_live)

    @property
    def headline(self) -> str:
        """One short sentence, for a banner. It has the time that is left, if any is."""
        found, left_s = self.found, self.limit_in_s
        bare = replace(found, bytes_per_trial=None, sites=(), forecast=None)
        said = wording.first_sentence(in_hindsight(bare, self.is_live).message).removesuffix(".")
        if len(said) < 60 and found.sites and (site := found.sites[0]).line and site.share > 0.5:
            said += f", {site.share:.0%} of it at {PurePath(site.file).name}:{site.line}"
        if self.is_live and left_s is not None and not found.has_levelled:
            when = f"is about {roughly(left_s)} away" if left_s else "has been reached"
            said += f"; the limit {when}"
            said += ", but the sweep may end first" * bool(found.facts.get("sweep_ends_in_s"))
        return f"{said}."

    @property
    def gravity(self) -> str:
        """A forecast is no cause for alarm once the run is over."""
        if not is_alarm(self):
            return "note"
        return "bad" if self.is_live or not self.found.forecast else "warn"

    @property
    def tone(self) -> str | None:
        return (self.gravity if is_alarm(self) else None) if self.found.active else "muted"

    @property
    def evidence(self) -> str:
        known = self.found.evidence.items()
        listed = (_phrase(*each) for each in known if each[1] is not None and each[0] != "stacks")
        return " · ".join(listed)

    @property
    def stacks(self) -> str:
        return str(self.found.evidence.get("stacks") or "")


def _phrase(name: str, value: object) -> str:
    """``rss_bytes: 1024`` as ``RSS 1 KiB``."""
    stem, _, unit = name.rpartition("_")
    if name == "since_s" and isinstance(value, int | float):
        return f"since {format_clock(value)}"
    if isinstance(value, int | float) and unit in _UNITS:
        name, value = stem, _UNITS[unit](value)
    elif name == "cap":
        value = option_of(str(value))
    return f"{wording.status_label(name)} {value}"


def findings(state: RunState, is_live: bool) -> list[ShownFinding]:
    """The most urgent first."""
    ranked = by_urgency(state.findings)
    return [ShownFinding(each.first_alert_s, each.found, is_live) for each in ranked]


def pressing(state: RunState, is_live: bool) -> list[ShownFinding]:
    """Those for a banner: they matter now, or have just happened. The run's death has its own."""

    def is_pressing(each: ShownFinding) -> bool:
        is_fresh = is_live and state.time_s - each.first_alert_s < _INCIDENT_SHOWN_S
        is_incident = is_fresh and kind_of(each.found).is_incident
        return is_incident or matters(each, state.time_s, state.is_live)

    return [f for f in findings(state, is_live) if f.key != ("died", "Run") and is_pressing(f)]


def calm(state: RunState, is_live: bool) -> str:
    """For a banner's place, while there is none."""
    if state.findings:
        return f"Log > Findings lists {wording.counted(len(state.findings), 'finding')}."
    return f"No leak, stall or other trouble {'has been' if is_live else 'was'} found."


def _lasted(finding: ShownFinding) -> str:
    return ("holds" if finding.is_live else "to the end") if finding.found.active else "over"


FINDINGS: list[Column[ShownFinding]] = [
    figure("Since", lambda each: each.first_alert_s, format_clock),
    Column("Kind", lambda each: each.kind, tone=lambda each: each.tone),
    Column("Level", lambda each: each.level, tone=lambda each: each.tone),
    Column("State", _lasted, tone=lambda each: each.tone),
    Column("Finding", lambda each: each.words.message),
]
EVENTS: list[Column[Notice]] = [
    figure("At", lambda notice: notice.time_s, format_clock),
    Column(
        "Kind",
        lambda notice: wording.status_label(notice.kind),
        tone=lambda notice: "bad" if notice.kind in _BAD_KINDS or announces_alarm(notice) else None,
    ),
    Column(
        "What happened",
        lambda notice: notice.message,
        swatch=lambda notice: worker_series(notice.worker) if notice.worker else None,
    ),
]


def events(state: RunState) -> list[Notice]:
    return list(state.log.notices if state.is_live else map(in_past, state.log.notices))


def in_past(notice: Notice) -> Notice:
    """Once the run has ended, no row says what is going to happen."""
    return replace(notice, message=forecast_in_past(notice.message)) if notice.series else notice


def events_left_out(state: RunState, listed: int) -> str:
    return wording.left_out(state.log.notice_count - listed, "events", "events")


def last_events(state: RunState, most: int) -> Grid[Notice]:
    last = events(state)[-most:]
    return Grid(EVENTS, last, events_left_out(state, len(last)))
