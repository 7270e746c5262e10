"""What a sweep's candidates usually take at their height."""

from collections import deque

from gpumon.protocol.records import Footprint

_RECENT_TRIALS = 16


class _Recent:
    def __init__(self) -> None:
        self._peaks: deque[int] = deque(maxlen=_RECENT_TRIALS)
        self.bytes = 0

    def add(self, peak_bytes: int) -> None:
        """The second highest counts, so that one monster does not hold the pool down."""
        self._peaks.append(peak_bytes)
        self.bytes = sorted(self._peaks)[-2 if len(self._peaks) > 3 else -1]


class Peaks:
    def __init__(self) -> None:
        self.usual, self.first = _Recent(), _Recent()

    def add(self, footprint: Footprint) -> None:
        left_bytes = max(0, footprint.left_bytes or 0)
        peak_bytes = max(footprint.peak_bytes or 0, left_bytes)
        if footprint.first:  # what it left may be an import, which no later candidate pays for
            self.first.add(peak_bytes)
        if not footprint.first or peak_bytes - left_bytes > self.usual.bytes:
            self.usual.add(peak_bytes - left_bytes * footprint.first)
