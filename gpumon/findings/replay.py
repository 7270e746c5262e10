"""The findings that a live watcher would have had, for events that were recorded without one."""

from collections.abc import Collection, Iterable, Iterator

import msgspec

from gpumon.findings.judge import Judge
from gpumon.findings.lookups import Lookups
from gpumon.protocol.events import Event, Found, Notice, Planned, Sample, Step, Trial, withdrawn
from gpumon.protocol.records import FindingKind, Request

_MIN_PAUSE_S = 0.4  # as in a backend


def announcement(found: Found) -> Notice:
    """A finding's row among the events."""
    reason = found.kind.replace("_", " ")
    return Notice(found.time_s, found.kind, found.message, reason, series=found.series)


class _Replay:
    def __init__(self, request: Request, kinds: Collection[FindingKind]) -> None:
        self.judge, self._kinds = Judge(request, Lookups()), kinds
        self._known: dict[tuple[FindingKind, str], Found] = {}
        # Until there is a plan, no GPU is judged.
        self.judge.apply(Planned(0, "", "", "", "", "measured", [], 0, False, {}))

    def news(self, is_last: bool) -> Iterator[Event]:
        """A finding is told as it begins and ends, and as it last stood."""
        now_s, holding = self.judge.present.time_s, set()
        if verdicts := self.judge.news(is_last):
            yield verdicts
        for found in self.judge.findings():
            if found.kind in self._kinds:
                key = found.kind, found.series
                before = self._known.get(key)
                found = self._known[key] = msgspec.structs.replace(found, time_s=now_s, remedy=None)
                holding.add(key)
                if before is None or before.active != found.active or is_last:
                    yield found
                if before is None:
                    yield announcement(found)
        for key, found in self._known.items():
            if found.active and key not in holding:
                self._known[key] = withdrawn(msgspec.structs.replace(found, time_s=now_s))
                yield self._known[key]


def with_findings(
    events: Iterable[Event], request: Request, kinds: Collection[FindingKind]
) -> Iterator[Event]:
    """Only samples and steps are judged, and only for the kinds that their file can show."""
    replay, next_look_s = _Replay(request, kinds), 0.0
    for event in events:
        yield event
        if isinstance(event, Trial):  # they tell nothing without their processes, and are many
            replay.judge.present.time_s = event.time_s
            continue
        replay.judge.apply(event)
        if isinstance(event, Step) or (isinstance(event, Sample) and event.time_s >= next_look_s):
            next_look_s = event.time_s + _MIN_PAUSE_S
            yield from replay.news(is_last=False)
    yield from replay.news(is_last=True)
