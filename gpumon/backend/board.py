"""Where findings are posted. Each is announced once, and recorded again only when it is news."""

from collections.abc import Callable

import msgspec

from gpumon.backend.recorder import Recorder
from gpumon.findings.replay import announcement
from gpumon.protocol.events import Found, withdrawn
from gpumon.protocol.records import FindingKind
from gpumon.state.findings import Finding, Findings

_MIN_UPDATE_S = 2.0
_MAX_UPDATE_S = 30.0
_MOVED = 0.25


class Board:
    def __init__(
        self, recorder: Recorder, earlier: Findings, alert: Callable[[Found], None]
    ) -> None:
        self._recorder, self._findings, self._alert = recorder, earlier, alert

    def post(self, found: Found, is_last: bool = False) -> None:
        known = self._findings.get((found.kind, found.series))
        found = msgspec.structs.replace(found, time_s=self._recorder.now())
        if known and not _is_news(known, found, is_last):
            return
        self._findings.apply(found)
        self._recorder.record(found)
        if known is None:
            self._recorder.record(announcement(found))
            self._alert(found)

    def withdraw(self, kind: FindingKind, series: str) -> None:
        known = self._findings.get((kind, series))
        if known and known.found.active:
            self.post(withdrawn(known.found))

    def replace(
        self, kinds: tuple[FindingKind, ...], current: list[Found], is_last: bool = False
    ) -> None:
        """Post these, and withdraw every other finding of these kinds."""
        holding = {(found.kind, found.series) for found in current}
        for found in current:
            self.post(found, is_last)
        for finding in list(self._findings.values()):
            if finding.found.kind in kinds and finding.key not in holding:
                self.withdraw(finding.found.kind, finding.found.series)


def _is_news(known: Finding, found: Found, is_last: bool) -> bool:
    """Figures move all the time. The older a finding is, the less often that matters."""
    before, age_s = known.found, found.time_s - known.found.time_s
    if msgspec.structs.replace(found, time_s=before.time_s) == before:
        return False
    was_s, now_s = known.limit_in_s, Finding(0, found).limit_in_s
    if is_last or not (before.active and found.active) or (was_s is None) != (now_s is None):
        return True
    pause_s = min(_MAX_UPDATE_S, (found.time_s - known.first_alert_s) / 20)
    if was_s is not None and now_s is not None:
        has_moved = abs(was_s - age_s - now_s) > _MOVED * max(was_s, now_s)
        pause_s = 0 if has_moved else min(pause_s, now_s / 20)
    return age_s >= max(_MIN_UPDATE_S, pause_s)
