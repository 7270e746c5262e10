"""Several parts' events as those of one run, in order of time."""

import heapq
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from gpumon.protocol import metrics
from gpumon.protocol.events import (
    Began,
    Event,
    Found,
    GpusFound,
    JobEnded,
    Judged,
    LaterEvent,
    LimitsChanged,
    Notice,
    Planned,
    ProcessEnded,
    ProcessStarted,
    Sample,
    SegmentBegan,
    StateChanged,
    Step,
)
from gpumon.state.findings import notice_of_part
from gpumon.state.header import is_break
from gpumon.state.log import notice_of
from gpumon.state.merging.merger import placed_finding
from gpumon.state.placement import Placement
from gpumon.state.run import RunState


def merged_events(
    merged: RunState, parts: Sequence[tuple[Placement, RunState, Iterable[Event]]]
) -> Iterator[Event]:
    """The run begins, is planned and ends once. A part's own starts and ends become notices."""
    if merged.starts:
        yield replace(merged.starts[0], pid=None)
    if merged.plan:
        yield replace(merged.plan, time_s=0)
    if merged.gpus.found:
        yield merged.gpus.found
    time_s = merged.time_s
    streams = (_Retelling(merged, place, own).of(events) for place, own, events in parts)
    for event in heapq.merge(*streams, key=lambda each: each.time_s):
        time_s = max(time_s, event.time_s)
        yield event
    if not merged.is_live:
        yield replace(merged.status, time_s=time_s)


class _Retelling:
    def __init__(self, merged: RunState, place: Placement, own: RunState) -> None:
        self._merged, self._place, self._own = merged, place, own
        self._alive: dict[str, None] = {}
        self._keys: dict[tuple[str, str], str | None] = {}

    def of(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if isinstance(event, Found):
                keeps_series = (event.kind, event.series) in self._merged.findings
                yield placed_finding(event, self._place, keeps_series)
            else:
                yield from self._retell(self._place.clock.shifted(event))

    def _retell(self, event: Event) -> Iterator[Event]:
        place = self._place
        match event:
            case Sample():
                values = {
                    metric: {new: v for key, v in each.items() if (new := self._key(metric, key))}
                    for metric, each in event.values.items()
                }
                yield replace(event, values=values)
            case Judged():
                verdicts = {
                    metric: {new: v for key, v in each.items() if (new := self._key(metric, key))}
                    for metric, each in event.verdicts.items()
                }
                yield replace(event, verdicts=verdicts)
            case ProcessStarted():
                self._alive[source := place.source(event.source)] = None
                yield replace(event, source=source, owner=event.owner and place.source(event.owner))
            case ProcessEnded():
                self._alive.pop(source := place.source(event.source), None)
                yield replace(event, source=source)
            case Began() | StateChanged() | Notice():
                if is_break(event):
                    yield from (ProcessEnded(event.time_s, each) for each in self._alive)
                    self._alive = {}
                if notice := notice_of(event):
                    yield notice_of_part(notice, place.title)
            case Step() | LimitsChanged() | JobEnded() | LaterEvent():
                yield event
            case Planned() | GpusFound() | SegmentBegan():
                pass
            case Found():
                yield event
            case _:
                yield replace(event, source=place.source(event.source))

    def _key(self, metric: str, key: str) -> str | None:
        """None for a card that the part may not use."""
        if metric in metrics.OF_GPUS:
            is_known = key in self._own.gpus.cards
            return key if key in self._merged.gpus.cards or not is_known else None
        if metric == metrics.TRACE:
            return (
                key if key in self._merged.curves.of(metrics.RSS) else f"{self._place.label}: {key}"
            )
        return self._place.source(key)
