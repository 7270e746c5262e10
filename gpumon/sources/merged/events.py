"""Several parts' events as those of one run, in order of time."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from msgspec.structs import replace

from gpumon.protocol import events, metrics
from gpumon.protocol.events import Event
from gpumon.state.findings import notice_of_part
from gpumon.state.header import is_break
from gpumon.state.inspections import inspected_in_part
from gpumon.state.log import notice_of
from gpumon.state.merging.merger import placed_finding
from gpumon.state.placement import Placement
from gpumon.state.run import RunState

_Reading = TypeVar("_Reading")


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
    streams = (_Retelling(merged, place, own).of(stream) for place, own, stream in parts)
    for event in heapq.merge(*streams, key=lambda each: each.time_s):
        time_s = max(time_s, event.time_s)
        yield event
    if not merged.is_live:
        yield replace(merged.status, time_s=time_s)


class _Retelling:
    def __init__(self, merged: RunState, place: Placement, own: RunState) -> None:
        self._merged, self._place, self._own = merged, place, own
        self._alive: dict[str, None] = {}

    def of(self, stream: Iterable[Event]) -> Iterator[Event]:
        place = self._place
        for own in stream:
            event = place.clock.shifted(own)
            if source := getattr(event, "source", ""):
                event = replace(event, source=place.source(source))
            if is_break(event):
                yield from (events.ProcessEnded(event.time_s, each) for each in self._alive)
                self._alive = {}
            match event:
                case events.Sample():
                    yield replace(event, values=self._renamed(event.values))
                case events.Judged():
                    yield replace(event, verdicts=self._renamed(event.verdicts))
                case events.Found():
                    yield placed_finding(event, place, event.key in self._merged.findings)
                case events.Inspected():
                    yield inspected_in_part(event, place.title)
                case events.ProcessStarted():
                    self._alive[event.source] = None
                    yield replace(event, owner=event.owner and place.source(event.owner))
                case events.ProcessEnded():
                    self._alive.pop(event.source, None)
                    yield event
                case events.Began() | events.StateChanged() | events.Notice():
                    if notice := notice_of(event):
                        yield notice_of_part(notice, place.title)
                case events.Planned() | events.GpusFound() | events.SegmentBegan():
                    pass
                case _:
                    yield event

    def _renamed(self, values: dict[str, dict[str, _Reading]]) -> dict[str, dict[str, _Reading]]:
        return {
            metric: {new: value for key, value in each.items() if (new := self._key(metric, key))}
            for metric, each in values.items()
        }

    def _key(self, metric: str, key: str) -> str | None:
        """None for a card that the part may not use."""
        if metric in metrics.OF_GPUS:
            is_known = key in self._own.gpus.cards
            return key if key in self._merged.gpus.cards or not is_known else None
        if metric == metrics.TRACE:
            is_unique = key in self._merged.curves.of(metrics.RSS)
            return key if is_unique else f"{self._place.label}: {key}"
        return self._place.source(key)
