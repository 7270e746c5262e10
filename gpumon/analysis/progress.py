"""How long a sweep has worked, and how long it has left."""

from collections import deque

from gpumon.protocol import Began, Event, StateChanged, Trial

_RECENT_TRIALS = 200
_MIN_TRIALS = 3


class WorkClock:
    """Counts the time for which a run was running, not paused."""

    def __init__(self) -> None:
        self._before_s = 0.0
        self._since_s: float | None = None
        self._recent_s: deque[float] = deque(maxlen=_RECENT_TRIALS)

    def apply(self, event: Event) -> None:
        if isinstance(event, Trial):
            self._recent_s.append(self.worked_s(event.time_s))
        elif isinstance(event, Began | StateChanged):
            self._before_s = self.worked_s(event.time_s)
            running = isinstance(event, Began) or event.state == "running"
            self._since_s = event.time_s if running else None

    def worked_s(self, now_s: float) -> float:
        return self._before_s + (0 if self._since_s is None else now_s - self._since_s)

    def left_s(self, now_s: float, trials_left: int, budget_s: float | None) -> float | None:
        """At the pace of the recent trials, or None while that is unknown."""
        worked_s, recent_s = self.worked_s(now_s), self._recent_s
        estimates = [] if budget_s is None else [max(0.0, budget_s - worked_s)]
        if len(recent_s) >= _MIN_TRIALS:
            estimates.append(trials_left * (worked_s - recent_s[0]) / (len(recent_s) - 1))
        return min(estimates, default=None)
