"""What gpumon did in a run, summed up from its notices."""

from collections import defaultdict
from collections.abc import Iterator

from gpumon.protocol.events import Notice
from gpumon.state.log import Log
from gpumon.units import format_size

_DEEDS = {
    "restart_job": "Started the job again {} times",
    "limit": "Paused the job {} times",
    "restart": "Restarted workers {} times",
    "kill": "Killed {} workers",
    "crash": "Carried on after {} workers died",
    "shrink": "Shrank the pool {} times",
    "replay": "Answered finished candidates from the log after {} restarts",
    "tuned": "Tuned {} of the job's launches in its own workers",
    "resume": "Resumed {} times",
}


def deeds(log: Log) -> Iterator[tuple[str, Notice]]:
    """A sentence for each kind, and its latest notice."""
    of_kinds = defaultdict(list)
    for notice in log.notices:
        if notice.kind in _DEEDS:
            of_kinds[notice.kind].append(notice)
    at_least = "at least " * (log.notice_count > len(log.notices))
    for kind in filter(of_kinds.__contains__, _DEEDS):
        *earlier, last = of_kinds[kind]
        text = _DEEDS[kind].format(f"{at_least}{len(earlier) + 1:,}")
        if freed_bytes := sum(each.freed_bytes or 0 for each in of_kinds[kind]):
            text += f", which freed {at_least}{format_size(freed_bytes)}"
        yield f"{text}." if earlier else last.message, last
