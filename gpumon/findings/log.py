"""Records findings, live or in a replay, and decides when the user is told of one."""

import math
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from gpumon.findings.kinds import harm_in_s, in_words, is_said, level_of
from gpumon.findings.setup import fitted, setup_of
from gpumon.leaks.room import ends_first
from gpumon.protocol.events import Event, Found, Level, Notice, withdrawn
from gpumon.state.current import CurrentState
from gpumon.state.findings import Finding, Findings

_MIN_UPDATE_S = 2.0
_MAX_UPDATE_S = 30.0
_MOVED = 0.25
_JITTER = 0.15
_FIRST_PAUSE_S = 10.0
_MAX_PAUSE_S = 3600.0
_SHRUNK = 0.25
_MIN_REMINDER_S = 60.0


def announces_alarm(notice: Notice) -> bool:
    """An old run's findings were all announced so."""
    return notice.series is not None and notice.code in ("alarm", None)


def terminal_line(notice: Notice, found: Found | None = None) -> str | None:
    """For a notice that announces a finding. None for a note that is only listed."""
    if notice.code == "quiet":
        return None
    mark = "▲" if announces_alarm(notice) else "Note:"
    return f"{mark} {notice.message} {in_words(found).advice if found else ''}".strip()


class _Pacer:
    """Lets one finding alert again, but after a pause that doubles, so that it cannot flap."""

    def __init__(self) -> None:
        self.sent: Level | None = None
        """The level that it was last sent at, since it began or returned."""
        self._sent_s = {"note": -math.inf, "alarm": -math.inf}
        self._pause_s = {"note": _FIRST_PAUSE_S / 2, "alarm": _FIRST_PAUSE_S / 2}
        self._left_s = math.inf

    def is_due(self, found: Found) -> bool:
        """A yes counts as an alert. One that is held back goes later, if it still holds."""
        level, left_s = level_of(found), harm_in_s(found)
        since_s, pause_s = found.time_s - self._sent_s[level], self._pause_s[level]
        if (soonest_s := min(left_s, self._left_s)) < math.inf and level == "alarm":
            pause_s = max(pause_s, min(_MAX_PAUSE_S, soonest_s / 4))  # a slow leak can wait
        if self.sent == level == "alarm":
            # The host's limit is told of by the pressure finding, which every run has.
            forecast = found.forecast
            has_passed = left_s == 0 and not (forecast and not (forecast.gpu or forecast.metric))
            has_shrunk = 0 < left_s < _SHRUNK * self._left_s and since_s >= _MIN_REMINDER_S
            ends_in_s = found.facts.get("sweep_ends_in_s")
            has_shrunk &= not (isinstance(ends_in_s, float) and ends_first(ends_in_s, forecast))
            is_due = has_shrunk or (has_passed and self._left_s > 0)
        elif is_due := self.sent != level and since_s >= pause_s:
            is_forgotten = since_s > 2 * _MAX_PAUSE_S
            self._pause_s[level] = (
                _FIRST_PAUSE_S if is_forgotten else min(_MAX_PAUSE_S, 2 * self._pause_s[level])
            )
        if is_due:
            self.sent, self._sent_s[level], self._left_s = level, found.time_s, left_s
        return is_due


class FindingLog:
    def __init__(
        self,
        now: Callable[[], float],
        record: Callable[[Event], None],
        earlier: Findings,
        alert: Callable[[Found], None] = lambda _: None,
        current: CurrentState | None = None,
    ) -> None:
        self._now, self._record, self._findings, self._alert = now, record, earlier, alert
        self._current = current
        self._alerts_on_notes = current is not None and current.request.alert_on == "notes"
        self._holding: dict[tuple[str, str], Found] = {}
        self._pacers: dict[tuple[str, str], _Pacer] = {}

    def post(self, found: Found, is_last: bool = False) -> None:
        known = self._findings.get(found.key)
        before = known.found if known else None
        found = _following(before, replace(found, time_s=self._now()))
        found = fitted(found, setup_of(self._current), before) if self._current else found
        if before and before.active and found.active and not is_last:
            limit_bytes = self._current.limit_bytes if self._current else None
            found = _steadied(before, found, limit_bytes)
        pacer = self._pacers.setdefault(found.key, _Pacer())
        may_alert = found.level == "alarm" or self._alerts_on_notes
        is_sent = may_alert and (found.active or not known) and pacer.is_due(found)
        if not (found.active and may_alert):
            pacer.sent = None
        if known and not is_sent and not _is_news(known, found, is_last):
            return
        found = replace(found, alerts=found.alerts + is_sent)
        self._findings.apply(found)
        self._record(found)
        if is_sent or not known:
            self._record(_announcement(found, is_sent))
        if is_sent:
            self._alert(found)

    def withdraw(self, kind: str, series: str) -> None:
        if (known := self._findings.get((kind, series))) and known.found.active:
            self.post(withdrawn(known.found))

    def update(self, current: Iterable[Found], is_last: bool = False) -> None:
        """Post these, and withdraw those of the last update that are not among them."""
        before, self._holding = self._holding, {found.key: found for found in current}
        for found in self._holding.values():
            self.post(found, is_last)
        for key, found in before.items():
            if found.active and key not in self._holding:
                self.post(withdrawn(found))


def _announcement(found: Found, is_sent: bool) -> Notice:
    """A finding's row among the events."""
    code = found.level if is_sent or is_said(found) else "quiet"
    message, reason = in_words(found).message, found.kind.replace("_", " ")
    return Notice(found.time_s, found.kind, message, reason, series=found.series, code=code)


def _following(before: Found | None, found: Found) -> Found:
    """With its level and its history. An alarm stays one until it ends, or a cap holds it."""
    level = level_of(found)
    if before and before.active and before.level == "alarm":
        is_held = before.forecast and not found.forecast and found.active
        level = level if is_held else "alarm"
    alarm_s = before.alarm_s if before else None
    if alarm_s is None and level == "alarm":
        alarm_s = found.time_s
    return replace(found, level=level, alarm_s=alarm_s, alerts=before.alerts if before else 0)


def _is_near(was: float | None, now: float | None) -> bool:
    return was is not None and now is not None and abs(now - was) <= _JITTER * abs(was)


def _steadied(before: Found, found: Found, limit_bytes: int | None) -> Found:
    """Estimates jitter. Each keeps its last value until it has really moved, so it can be read."""
    for name in ("bytes_per_s", "bytes_per_trial"):
        if _is_near(getattr(before, name), getattr(found, name)):
            found = replace(found, **{name: getattr(before, name)})
    was, now = before.forecast, found.forecast
    if was is None or now is None:
        return found
    if _is_near(was.bytes_per_s, now.bytes_per_s):
        now = replace(was, level_bytes=now.level_bytes, limit_bytes=now.limit_bytes)
    has_room_held = _is_near(was.limit_bytes - now.level_bytes, now.limit_bytes - now.level_bytes)
    if has_room_held and now.limit_bytes != limit_bytes:
        now = replace(now, limit_bytes=was.limit_bytes)  # other programs move it all the time
    return replace(found, forecast=now)


def _is_news(known: Finding, found: Found, is_last: bool) -> bool:
    """Figures move all the time. The older a finding is, the less often that matters."""
    before, age_s = known.found, found.time_s - known.found.time_s
    if replace(found, time_s=before.time_s) == before:
        return False
    was_s, now_s = known.limit_in_s, Finding(0, found).limit_in_s
    has_turned = found.level != before.level or (was_s is None) != (now_s is None)
    if is_last or has_turned or not (before.active and found.active):
        return True
    pause_s = min(_MAX_UPDATE_S, (found.time_s - known.first_alert_s) / 20)
    if was_s is not None and now_s is not None:
        has_moved = abs(was_s - age_s - now_s) > _MOVED * max(was_s, now_s)
        pause_s = 0 if has_moved else min(pause_s, now_s / 20)
    return age_s >= max(_MIN_UPDATE_S, pause_s)
