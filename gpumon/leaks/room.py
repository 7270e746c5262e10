"""When growth threatens the memory that it is in: the host's, a GPU's, or a column of a file.

Patience depends on the room that is left. Growth is a threat once it has used a third of the room
that it began with, which leaves a steady leak two thirds of its time. Where the limit is far, it
is a threat once it has lasted longer than a cache usually takes to fill.
"""

import itertools
import math
from bisect import bisect_left

from gpumon.leaks.growth import Leak
from gpumon.leaks.onset import material_bytes
from gpumon.protocol.records import Forecast

SHARE = 1 / 3
# Growth that speeds up has used about this much when half of its time is gone.
SHARE_IF_SPEEDING = 1 / 6
SHARE_IF_WARMING = 2 / 3
PATIENCE_S = 20 * 60.0
# Patience is longer once the limit is more than this many times as far off: about three days.
FAR_OFF = 200

_ENDS_FIRST = 0.8
_EXPLAINS = 0.5
_MIN_SPAN_S = 4.0
_MIN_SPEEDING_SPAN_S = 6.0
_SHORTER = 0.88
_LINGERS_S = 10.0
_RATE_MARGIN = 1.5
_MIN_POINTS = 256
# Memory that has surged and been freed this often is taken to rise and fall by design.
_CYCLES = 2


def has_lasted(age_s: float, left_s: float) -> bool:
    return age_s >= max(PATIENCE_S, left_s / FAR_OFF)


def may_end_first(left_s: float | None, forecast: Forecast | None, share: float = 1.25) -> bool:
    """Whether work that has so long left takes under this share of the time to the limit."""
    return bool(
        left_s and forecast and left_s < share * forecast.reached_in_s(forecast.bytes_per_s)
    )


def ends_first(left_s: float | None, forecast: Forecast | None) -> bool:
    return may_end_first(left_s, forecast, _ENDS_FIRST)


class RoomWatch:
    """Follows what one memory holds, against its limit."""

    def __init__(self) -> None:
        self.surge: Leak | None = None
        """Growth that is a threat by its size alone, however fast it is, or coarse its steps."""
        self.warm_s = -math.inf
        """When warm-up ended. Infinite while it goes on."""
        # The floor: from each time on, memory was never lower. What was freed leaves no trace.
        self._times_s: list[float] = []
        self._floors: list[float] = []
        self._most_points = _MIN_POINTS
        self._first_s = self._surged_s = self._limit_bytes = math.inf
        self._unfreed_bytes: float | None = None
        """Half way up the last surge, until memory falls below that."""
        self._cycles = 0
        self._peak_bytes = self._cycle_peak_bytes = 0.0

    def add(self, time_s: float, used_bytes: float, limit_bytes: float | None) -> None:
        """Take a sample. One that is older than the last, or is not a real size, is ignored."""
        times_s, floors = self._times_s, self._floors
        if (times_s and time_s < times_s[-1]) or not math.isfinite(time_s + used_bytes):
            return
        while floors and floors[-1] >= used_bytes:
            del times_s[-1], floors[-1]
        times_s.append(time_s)
        floors.append(used_bytes)
        self._first_s, self._limit_bytes = min(self._first_s, time_s), limit_bytes or math.inf
        if len(floors) > self._most_points:
            self._thin()
        self._follow_surge(time_s, used_bytes, limit_bytes)

    def kept_bytes(self, since_s: float) -> float:
        """How much has been taken since then, and not given back. 0 if it is only noise."""
        if not self._floors:
            return 0
        grown_bytes = self._floors[-1] - self._floor_at(since_s)
        noise_bytes = min(material_bytes(self._floors[-1]), self._limit_bytes / 16)
        return grown_bytes if grown_bytes >= noise_bytes else 0

    def held_bytes(self, since_s: float) -> float:
        """Of that, what has been held for the last quarter of the time, and so is no spike."""
        if not self._floors:
            return 0
        return self._floor_at((since_s + 3 * self._times_s[-1]) / 4) - self._floor_at(since_s)

    def fastest(self, leak: Leak | None) -> Leak | None:
        """The leak, unless there is a surge that it is too slow to account for."""
        is_explained = self.explains(leak.bytes_per_s if leak else 0)
        return self.surge if self.surge and not is_explained else leak

    def explains(self, bytes_per_s: float) -> bool:
        """Whether there is a surge, and leaks of this rate account for it."""
        return self.surge is not None and bytes_per_s >= _EXPLAINS * self.surge.bytes_per_s

    def is_threat(self, since_s: float, bytes_per_s: float, above_bytes: float = 0) -> bool:
        """Of a leak in this memory, whose spikes reach so far above what it holds now."""
        return self.explains(bytes_per_s) or self.has_outgrown(since_s, bytes_per_s, above_bytes)

    def has_outgrown(self, since_s: float, bytes_per_s: float, above_bytes: float) -> bool:
        """The same, by its growth since then alone."""
        if not self.kept_bytes(since_s):
            return False
        now_s = self._times_s[-1]
        if self._limit_bytes == math.inf:
            return has_lasted(now_s - since_s, 0)
        left_bytes = max(0, self._limit_bytes - self._floors[-1] - above_bytes)
        if has_lasted(now_s - since_s, left_bytes / max(bytes_per_s, 1e-9)):
            return True
        for start_s, share in ((max(since_s, self.warm_s), SHARE), (since_s, SHARE_IF_WARMING)):
            grown_bytes = min(bytes_per_s * (now_s - start_s), self.kept_bytes(start_s))
            if grown_bytes > 0 and grown_bytes >= share * (grown_bytes + left_bytes):
                return True
        return False

    def _floor_at(self, time_s: float) -> float:
        return self._floors[min(bisect_left(self._times_s, time_s), len(self._floors) - 1)]

    def _thin(self) -> None:
        """Drop points that are close together for their age."""
        times_s, kept = self._times_s, [0]
        for index in range(1, len(times_s) - 1):
            if times_s[index + 1] - times_s[kept[-1]] > (times_s[-1] - times_s[index]) / 64:
                kept.append(index)
        kept.append(len(times_s) - 1)
        self._times_s = [times_s[index] for index in kept]
        self._floors = [self._floors[index] for index in kept]
        self._most_points = max(_MIN_POINTS, 2 * len(kept))

    def _follow_surge(self, now_s: float, used_bytes: float, limit_bytes: float | None) -> None:
        self._peak_bytes = max(self._peak_bytes, used_bytes)
        if self._unfreed_bytes is not None and used_bytes < self._unfreed_bytes:
            self.surge = self._unfreed_bytes = None
            self._cycles += 1
            if self._cycles >= _CYCLES:
                self._cycle_peak_bytes = self._peak_bytes + material_bytes(self._peak_bytes)
        is_high = used_bytes > self._cycle_peak_bytes
        if limit_bytes and is_high and (surge := self._find_surge(now_s, limit_bytes)):
            self.surge, self._surged_s = surge, now_s
            self._unfreed_bytes = (self._floor_at(surge.since_s) + used_bytes) / 2
        elif now_s - self._surged_s > _LINGERS_S:
            self.surge = None

    def _find_surge(self, now_s: float, limit_bytes: float) -> Leak | None:
        """In the longest stretch up to now that has used enough room, and has the shape for it."""
        used_bytes, span_s = self._floors[-1], now_s - self._first_s
        while span_s >= _MIN_SPAN_S:
            start_s = now_s - span_s
            grown_bytes = self.kept_bytes(start_s)
            share = grown_bytes and grown_bytes / (grown_bytes + max(0, limit_bytes - used_bytes))
            if share < SHARE_IF_SPEEDING:
                break
            # Steps may pause, but the last of a few must not be old news when it is first told.
            is_fresh = used_bytes - self._floor_at(now_s - span_s / 4) > grown_bytes / 8
            is_warm = start_s >= self.warm_s or share >= SHARE_IF_WARMING
            if is_warm and (is_fresh or self.surge) and (rate := self._rate(span_s, share)):
                low, high = rate / _RATE_MARGIN, rate * _RATE_MARGIN
                return Leak(start_s, rate, low, high, used_bytes, used_bytes)
            span_s *= _SHORTER
        return None

    def _rate(self, span_s: float, share: float) -> float | None:
        """None unless it keeps its pace or speeds up smoothly, unlike a jump or a cache."""
        parts = 4 if share > 1 / 4 else 6  # the less it has used, the plainer its curve must be
        rises = self._rises(span_s, parts)
        is_speeding = all(0 < 1.1 * a <= b <= 3 * a for a, b in itertools.pairwise(rises))
        if is_speeding and span_s >= _MIN_SPEEDING_SPAN_S:
            return parts * rises[-1] / span_s
        rises = self._rises(span_s, 3)
        is_even = max(rises) <= 2 * min(rises) and rises[-1] >= 0.6 * rises[0] > 0
        return sum(rises) / span_s if is_even and share >= SHARE else None

    def _rises(self, span_s: float, parts: int) -> list[float]:
        ends_s = (self._times_s[-1] - span_s * part / parts for part in range(parts, -1, -1))
        return [later - each for each, later in itertools.pairwise(map(self._floor_at, ends_s))]
