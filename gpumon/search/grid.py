"""Every candidate, in the order in which workers list them."""

import zlib
from collections import deque
from dataclasses import dataclass

from gpumon.protocol.records import Candidate
from gpumon.search.strategy import List, Listed, Strategy, Told

BATCH = 256


@dataclass(frozen=True)
class Shard:
    """Which candidates are whose. It depends on nothing but their order, so every node agrees."""

    index: int = 0
    count: int = 1

    def has(self, ordinal: int) -> bool:
        """``ordinal`` counts the candidates that pass ``where``, from 0.

        Each ``count`` in a row go one to a shard. The deal starts at another shard each time, or
        one could get only the candidates with one value of the last parameter, or of one kernel.
        """
        deal, place = divmod(ordinal, self.count)
        return (place + zlib.crc32(b"%d" % deal) // 7) % self.count == self.index

    def share_of(self, total: int) -> int:
        deals, rest = divmod(total, self.count)
        return deals + sum(map(self.has, range(total - rest, total)))


class GridSearch(Strategy):
    """It is the random search too: given a seed, workers list the space in a shuffled order."""

    def __init__(self, max_trials: int | None, shard: Shard | None = None) -> None:
        """``max_trials`` is of the whole sweep, so its shards together try the same sample."""
        self._max_trials, self._shard = max_trials, shard or Shard()
        self._queue: deque[Candidate] = deque()
        self._next: List | None = List(0, BATCH)
        self._listed = 0
        self._finished_earlier: set[int] = set()

    def ask(self) -> Candidate | List | None:
        if self._queue:
            self.left = self.left and self.left - 1
            return self._queue.popleft()
        task, self._next = self._next, None
        return task

    def offer(self, listed: Listed) -> list[Candidate]:
        others = []
        room = None if self._max_trials is None else self._max_trials - self._listed
        for candidate in listed.candidates[:room]:
            if candidate.id in self._finished_earlier:
                self._finished_earlier.remove(candidate.id)
            elif self._shard.has(self._listed):
                self._queue.append(candidate)
            else:
                others.append(candidate)
            self._listed, self.has_found_any = self._listed + 1, True
        if listed.position is None and (room is None or len(listed.candidates) <= room):
            self.left, self.end = len(self._queue), "exhausted"
        elif listed.position is None or self._listed == self._max_trials:
            self.left, self.end = len(self._queue), "trials"
        else:
            self._next = List(listed.position, BATCH)
        return others

    def tell(self, told: Told) -> None:
        if not self._listed:
            self._finished_earlier.add(told.candidate.id)
