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
from gpumon.protocol.records import LIVE_STATES
from gpumon.state.findings import notice_of_part
from gpumon.state.merging.merger import Piece, retold
from gpumon.state.merging.timeline import Clock
from gpumon.state.run import RunState, notice_of


def merged_events(
    merged: RunState, parts: Sequence[tuple[Piece, Clock, Iterable[Event]]]
) -> Iterator[Event]:
    """The run begins, is planned and ends once. A part's own starts and ends become notices."""
    if merged.starts:
        yield replace(merged.starts[0], pid=None)
    if merged.plan:
        yield replace(merged.plan, time_s=0)
    if merged.gpus_found:
        yield merged.gpus_found
    time_s = merged.time_s
    streams = (_Retelling(merged, piece, clock).of(events) for piece, clock, events in parts)
    for event in heapq.merge(*streams, key=lambda each: each.time_s):
        time_s = max(time_s, event.time_s)
        yield event
    if not merged.is_live:
        yield replace(merged.status, time_s=time_s)


class _Retelling:
    def __init__(self, merged: RunState, piece: Piece, clock: Clock) -> None:
        self._merged, self._piece, self._clock = merged, piece, clock
        self._alive: dict[str, None] = {}
        self._keys: dict[tuple[str, str], str | None] = {}

    def of(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if isinstance(event, Found):
                keeps_series = (event.kind, event.series) in self._merged.findings
                yield retold(event, self._piece, self._clock, keeps_series)
            else:
                yield from self._retell(replace(event, time_s=self._clock.of(event.time_s)))

    def _retell(self, event: Event) -> Iterator[Event]:
        piece = self._piece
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
                self._alive[source := piece.source(event.source)] = None
                yield replace(event, source=source, owner=event.owner and piece.source(event.owner))
            case ProcessEnded():
                self._alive.pop(source := piece.source(event.source), None)
                yield replace(event, source=source)
            case Began() | StateChanged() | Notice():
                is_end = isinstance(event, StateChanged) and event.state not in LIVE_STATES
                if is_end or isinstance(event, Began):
                    yield from (ProcessEnded(event.time_s, each) for each in self._alive)
                    self._alive = {}
                if notice := notice_of(event):
                    yield notice_of_part(notice, piece.title)
            case Step() | LimitsChanged() | JobEnded() | LaterEvent():
                yield event
            case Planned() | GpusFound() | SegmentBegan():
                pass
            case Found():
                yield event
            case _:
                yield replace(event, source=piece.source(event.source))

    def _key(self, metric: str, key: str) -> str | None:
        """None for a card that the part may not use."""
        if metric in metrics.OF_GPUS:
            is_known = self._piece.state and key in self._piece.state.gpus
            return key if key in self._merged.gpus or not is_known else None
        if metric == metrics.TRACE:
            return key if key in self._merged.host else f"{self._piece.label}: {key}"
        return self._piece.source(key)
