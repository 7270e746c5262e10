"""The findings that a live watcher would have had, for events that were recorded without one."""

from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from gpumon.findings.judge import Judge
from gpumon.findings.log import FindingLog
from gpumon.findings.lookups import Lookups
from gpumon.protocol.events import Event, Planned, Sample, Step, Trial
from gpumon.protocol.records import Request
from gpumon.state.findings import Findings

_MIN_PAUSE_S = 0.4  # as in a backend


def with_findings(
    events: Iterable[Event], request: Request, kinds: Collection[str]
) -> Iterator[Event]:
    """Only samples and steps are judged, and only for the kinds that their file can show."""
    judge, recorded, next_s = Judge(request, Lookups()), list[Event](), 0.0
    log = FindingLog(
        lambda: judge.current.time_s, recorded.append, Findings(), current=judge.current
    )
    # Until there is a plan, no GPU is judged.
    judge.apply(Planned(0, "", "", "", "", "measured", [], 0, False, {}))

    def news(is_last: bool) -> Iterator[Event]:
        if verdicts := judge.news(is_last):
            yield verdicts
        log.update((replace(f, remedy=None) for f in judge.findings() if f.kind in kinds), is_last)
        yield from recorded
        recorded.clear()

    for event in events:
        yield event
        if isinstance(event, Trial):  # they tell nothing without their processes, and are many
            judge.current.time_s = event.time_s
            continue
        judge.apply(event)
        if isinstance(event, Step) or (isinstance(event, Sample) and event.time_s >= next_s):
            next_s = event.time_s + _MIN_PAUSE_S
            yield from news(is_last=False)
    yield from news(is_last=True)
