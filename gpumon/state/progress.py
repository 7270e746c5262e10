"""How long a sweep has worked, and how long it has left."""

from dataclasses import dataclass, field

from gpumon.protocol.events import Began, Event, Stalled, StateChanged, Trial

_RECENT_TRIALS = 200
_MIN_TRIALS = 3


@dataclass
class WorkClock:
    """Counts the time for which a run was running, neither paused nor standing still."""

    before_s: float = 0.0
    since_s: float | None = None
    recent_s: list[float] = field(default_factory=list)

    def apply(self, event: Event) -> None:
        if isinstance(event, Trial) and not event.reused:
            self.recent_s.append(self.worked_s(event.time_s))
            del self.recent_s[:-_RECENT_TRIALS]
        elif isinstance(event, Began | StateChanged):
            self.before_s = self.worked_s(event.time_s)
            running = isinstance(event, Began) or event.state == "running"
            self.since_s = event.time_s if running else None
        elif isinstance(event, Stalled) and self.since_s is not None:
            self.since_s = min(event.time_s, self.since_s + event.duration_s)

    def worked_s(self, now_s: float) -> float:
        return self.before_s + (0 if self.since_s is None else now_s - self.since_s)

    def left_s(self, now_s: float, trials_left: int | None, budget_s: float | None) -> float | None:
        """At the pace of the recent trials, or None while that is unknown."""
        worked_s, recent_s = self.worked_s(now_s), self.recent_s
        estimates = [] if budget_s is None else [max(0.0, budget_s - worked_s)]
        if trials_left is not None and len(recent_s) >= _MIN_TRIALS:
            estimates.append(trials_left * (worked_s - recent_s[0]) / (len(recent_s) - 1))
        return min(estimates, default=None)
