"""What happened in a run, and what its processes printed. Both are bounded, and counted."""

from collections import Counter
from dataclasses import dataclass, field

from gpumon.protocol.events import Began, Event, Notice, Output, StateChanged
from gpumon.state.findings import notice_of_part
from gpumon.state.placement import Placed
from gpumon.state.processes import Processes

MOST_NOTICES = 25_000
_KEPT_OUTPUTS = 2000
_STATE_NOTICES = {
    "running": ("continue", "Continued."),
    "paused": ("pause", "Paused."),
    "finished": ("finish", "Finished."),
    "stopped": ("stop", "Stopped."),
    "failed": ("fail", "Failed."),
    "interrupted": ("interrupt", "Interrupted."),
}


def notice_of(event: Event) -> Notice | None:
    """The row that an event has in the Events table, if any."""
    if isinstance(event, Notice):
        return event
    if isinstance(event, Began) and event.pid is not None:
        return Notice(event.time_s, "start", f"Backend {event.pid} started on {event.host}.")
    if isinstance(event, StateChanged):
        kind, message = _STATE_NOTICES[event.state]
        return Notice(event.time_s, kind, f"{message} {event.reason or ''}".strip(), event.state)
    return None


@dataclass(eq=False)
class Log:
    notices: list[Notice] = field(default_factory=list)
    notice_count: int = 0
    outputs: list[tuple[str, Output]] = field(default_factory=list)
    """The latest, each with who printed it."""
    output_count: int = 0

    def notices_after(self, count: int) -> list[Notice]:
        """Those that came since ``notice_count`` was ``count``."""
        return self.notices[count - self.notice_count :] if count < self.notice_count else []

    def apply(self, event: Event, processes: Processes) -> None:
        if isinstance(event, Output):
            process = processes.known.get(event.source)
            self._extend([], [(process.label if process else "job", event)])
        elif notice := notice_of(event):
            self._extend([notice], [])

    def trim(self) -> None:
        """Routine notices are thinned out first, evenly, and the latest are all kept."""
        del self.outputs[:-_KEPT_OUTPUTS]
        while len(self.notices) > MOST_NOTICES:
            old, latest = self.notices[: -MOST_NOTICES // 4], self.notices[-MOST_NOTICES // 4 :]
            routine, count = Counter(each.kind for each in old).most_common(1)[0]
            places = [n for n, each in enumerate(old) if each.kind == routine or count < 100]
            dropped = set(places[::2])
            self.notices = [each for n, each in enumerate(old) if n not in dropped] + latest

    def merge_news(self, parts: Placed["Log"], taken: dict[str, tuple[int, int]]) -> "Log":
        """Add what the parts have gained, so that this grows only at its end. Returns a copy.

        ``taken`` has the two counts of each part as of the last call.
        """
        notices, outputs = [], []
        for place, own in parts:
            notice_count, output_count = taken.get(place.key, (0, 0))
            taken[place.key] = own.notice_count, own.output_count
            new = own.notices_after(notice_count)
            notices += [notice_of_part(place.clock.shifted(each), place.title) for each in new]
            if output_count < own.output_count:
                outputs += [
                    (f"{place.label}, {who}", place.clock.shifted(each))
                    for who, each in own.outputs[output_count - own.output_count :]
                ]
        notices.sort(key=lambda notice: notice.time_s)
        self._extend(notices, sorted(outputs, key=lambda output: output[1].time_s))
        return Log(list(self.notices), self.notice_count, list(self.outputs), self.output_count)

    def _extend(self, notices: list[Notice], outputs: list[tuple[str, Output]]) -> None:
        self.notices += notices
        self.outputs += outputs
        self.notice_count += len(notices)
        self.output_count += len(outputs)
        self.trim()
