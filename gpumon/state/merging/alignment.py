"""One clock for several parts. Like a run's own, it counts the seconds in which any was live."""

import math
from collections.abc import Mapping

import msgspec

from gpumon.protocol.events import Began
from gpumon.state.header import Header
from gpumon.state.placement import Clock, Stint

_LEAST_GAP_S = 60.0


class Alignment:
    """Lines parts up by their wall clocks. What has been placed never moves."""

    def __init__(self) -> None:
        self.clocks: dict[str, Clock] = {}
        self.starts: list[Began] = []
        """Where the merged clock started, and where it went on after standing still."""

    def place(self, states: Mapping[str, Header]) -> None:
        waiting = []
        for key, state in states.items():
            starts = state.starts
            placed = len(self.clocks.setdefault(key, Clock()).stints)
            unix_s = -math.inf
            for number in range(placed, len(starts)):
                unix_s = max(unix_s, starts[number].unix_s)  # in order, whatever the clocks say
                waiting.append((unix_s, number, key, starts))
        for _, number, key, starts in sorted(waiting, key=lambda each: each[:3]):
            self._place(key, starts[number], states)

    def _place(self, key: str, began: Began, states: Mapping[str, Header]) -> None:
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

    def _end_s(self, key: str, state: Header) -> float:
        """Of the stints that have been placed."""
        if not (stints := self.clocks[key].stints):
            return 0.0
        later = state.starts[len(stints) : len(stints) + 1]
        return (later[0].time_s if later else state.time_s) + stints[-1].shift_s
