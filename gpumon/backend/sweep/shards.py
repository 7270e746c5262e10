"""Which candidates are whose. It depends on nothing but their order, so every node agrees."""

import zlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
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
