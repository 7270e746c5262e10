"""One clock for several parts. Like a run's own, it counts the seconds in which any was live."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpumon.protocol.events import Began
from gpumon.state.run import RunState
from gpumon.state.thinning import Floats

_LEAST_GAP_S = 60.0


@dataclass(frozen=True)
class Stint:
    """The life of one of a part's backends, from ``start_s`` on the part's own clock."""

    start_s: float
    shift_s: float
    host: str


@dataclass(frozen=True)
class Clock:
    """From a part's own times to the merged ones."""

    stints: tuple[Stint, ...] = ()

    def stint_at(self, time_s: float) -> Stint:
        if len(self.stints) < 2:
            return self.stints[0] if self.stints else Stint(0, 0, "")
        after = bisect.bisect_right(self.stints, time_s, key=lambda stint: stint.start_s)
        return self.stints[max(0, after - 1)]

    def of(self, time_s: float) -> float:
        return round(time_s + self.stint_at(time_s).shift_s, 6)

    def indices(self, times_s: Floats) -> NDArray[np.intp]:
        starts_s = [stint.start_s for stint in self.stints]
        return np.maximum(np.searchsorted(starts_s, times_s, side="right") - 1, 0)

    def of_all(self, times_s: Floats) -> Floats:
        shifts_s = np.array([stint.shift_s for stint in self.stints] or [0.0])
        merged_s: Floats = times_s + shifts_s[self.indices(times_s) if len(shifts_s) > 1 else 0]
        return merged_s

    def back(self, merged_s: float) -> float:
        """A time between two stints is the start of the second."""
        own_s = merged_s - self.stint_at(0).shift_s
        for stint in self.stints[1:]:
            if own_s > stint.start_s:
                own_s = max(stint.start_s, merged_s - stint.shift_s)
        return own_s


class Alignment:
    """Lines parts up by their wall clocks. What has been placed never moves."""

    def __init__(self) -> None:
        self.clocks: dict[str, Clock] = {}
        self.starts: list[Began] = []
        """Where the merged clock started, and where it went on after standing still."""

    def place(self, states: Mapping[str, RunState]) -> None:
        waiting = []
        for key, state in states.items():
            starts = state.starts or ([state.began] if state.began else [])
            placed = len(self.clocks.setdefault(key, Clock()).stints)
            unix_s = -np.inf
            for number in range(placed, len(starts)):
                unix_s = max(unix_s, starts[number].unix_s)  # in order, whatever the clocks say
                waiting.append((unix_s, number, key, starts))
        for _, number, key, starts in sorted(waiting, key=lambda each: each[:3]):
            self._place(key, starts[number], states)

    def _place(self, key: str, began: Began, states: Mapping[str, RunState]) -> None:
        stints = self.clocks[key].stints
        earliest_s = began.time_s + (stints[-1].shift_s if stints else 0)
        start_s = earliest_s
        if self.starts:
            last = self.starts[-1]
            start_s = max(earliest_s, last.time_s + began.unix_s - last.unix_s)
            end_s = max(self._end_s(each, state) for each, state in states.items())
            if start_s > end_s + max(_LEAST_GAP_S, 2 * states[key].request.interval_s):
                start_s = max(earliest_s, end_s)
                self.starts.append(msgspec.structs.replace(began, time_s=start_s))
        else:
            self.starts.append(began)
        stint = Stint(began.time_s, start_s - began.time_s, began.host)
        self.clocks[key] = Clock((*stints, stint))

    def _end_s(self, key: str, state: RunState) -> float:
        """Of the stints that have been placed."""
        if not (stints := self.clocks[key].stints):
            return 0.0
        later = state.starts[len(stints) : len(stints) + 1]
        return (later[0].time_s if later else state.time_s) + stints[-1].shift_s
