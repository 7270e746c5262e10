"""A log's entries as a run's events. A file that is opened and a live job both come this way."""

import math
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from gpumon.formats.tuner_logs.entries import Entry, LoggedTrial
from gpumon.protocol.events import Notice, Step, Trial
from gpumon.protocol.records import Candidate, Outcome

_REPEATED_RUNS = (
    "run(s) of kernels that are repeated. Kept: each kernel's first 100, then fewer and fewer, "
    "and each new best"
)
_FREE_RUNS = 100
_MAX_KERNELS = 10_000


class LogRecorder:
    """What it keeps depends on the entries alone, and never on how fast they come."""

    def __init__(self, ids: Iterator[int]) -> None:
        self.left_out = Counter[str]()
        """How many entries have no trial, by what they are."""
        self._ids = ids
        self._runs: dict[str, tuple[int, float]] = {}  # by kernel: how many, and the best time

    def event(
        self, entry: Entry, time_s: float, source: str = "log", pid: int | None = None
    ) -> Trial | Step | Notice | None:
        if isinstance(entry, Step):
            return replace(entry, time_s=time_s)
        if entry.left_out:
            self.left_out[what := entry.error or ""] += entry.left_out
            is_news = entry.is_candidate and self.left_out[what] == entry.left_out
            return Notice(time_s, "dropped", f"No trial stands for {what}.") if is_news else None
        if not (entry.is_candidate or self._keeps(entry)):
            self.left_out[_REPEATED_RUNS] += 1
            return None
        candidate = Candidate(next(self._ids), entry.kernel, entry.shape, entry.config)
        outcome = Outcome(entry.status, entry.time_ms, error=entry.error)
        return Trial(time_s, candidate, outcome, "measured", source, pid)

    def _keeps(self, run: LoggedTrial) -> bool:
        """A training loop runs the same kernels millions of times."""
        kernel, time_ms = f"{run.kernel} {run.shape}", run.time_ms or math.inf
        before, best_ms = self._runs.pop(kernel, (0, math.inf))
        count = before + 1
        self._runs[kernel] = count, min(time_ms, best_ms)
        if len(self._runs) > _MAX_KERNELS:  # the kernel that has not run for longest is forgotten
            del self._runs[next(iter(self._runs))]
        # One run in 100 up to the 10,000th, one in 1,000 up to the 100,000th, and so on.
        stride = max(_FREE_RUNS, 10 ** (len(str(count)) - 2))
        return count <= _FREE_RUNS or count % stride == 0 or time_ms < best_ms
