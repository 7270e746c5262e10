"""Records findings, live or in a replay: each is announced once, and updated when that is news."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from gpumon.findings.kinds import in_words
from gpumon.protocol.events import Event, Found, Notice, withdrawn
from gpumon.state.findings import Finding, Findings

_MIN_UPDATE_S = 2.0
_MAX_UPDATE_S = 30.0
_MOVED = 0.25


def announcement(found: Found) -> Notice:
    """A finding's row among the events."""
    reason = found.kind.replace("_", " ")
    return Notice(found.time_s, found.kind, in_words(found).message, reason, series=found.series)


class FindingLog:
    def __init__(
        self,
        now: Callable[[], float],
        record: Callable[[Event], None],
        earlier: Findings,
        alert: Callable[[Found], None] = lambda _: None,
    ) -> None:
        self._now, self._record, self._findings, self._alert = now, record, earlier, alert
        self._holding: dict[tuple[str, str], Found] = {}

    def post(self, found: Found, is_last: bool = False) -> None:
        known, found = self._findings.get(found.key), replace(found, time_s=self._now())
        if known and not _is_news(known, found, is_last):
            return
        self._findings.apply(found)
        self._record(found)
        if known is None:
            self._record(announcement(found))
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


def _is_news(known: Finding, found: Found, is_last: bool) -> bool:
    """Figures move all the time. The older a finding is, the less often that matters."""
    before, age_s = known.found, found.time_s - known.found.time_s
    if replace(found, time_s=before.time_s) == before:
        return False
    was_s, now_s = known.limit_in_s, Finding(0, found).limit_in_s
    if is_last or not (before.active and found.active) or (was_s is None) != (now_s is None):
        return True
    pause_s = min(_MAX_UPDATE_S, (found.time_s - known.first_alert_s) / 20)
    if was_s is not None and now_s is not None:
        has_moved = abs(was_s - age_s - now_s) > _MOVED * max(was_s, now_s)
        pause_s = 0 if has_moved else min(pause_s, now_s / 20)
    return age_s >= max(_MIN_UPDATE_S, pause_s)
