"""What spoils a timing on one GPU: slowed clocks, or another program."""

import math
from typing import Generic, TypeVar

from gpumon.protocol import metrics
from gpumon.sensors.attribution import Shares, hides_another, lists_another
from gpumon.sensors.readings import GpuReading

_Value = TypeVar("_Value")
_READINGS_TO_BELIEVE = 3  # the total and the list are read at different instants


class _Spell(Generic[_Value]):
    """A condition counts from the reading that shows it until the first one that does not."""

    def __init__(self) -> None:
        self.now: _Value | None = None
        self._last: _Value | None = None
        self._ended_s = -math.inf

    def note(self, time_s: float, value: _Value | None) -> None:
        if self.now and not value:
            self._last, self._ended_s = self.now, time_s
        self.now = value

    def since(self, time_s: float) -> _Value | None:
        return self.now or (self._last if self._ended_s > time_s else self.now)


class Conditions:
    def __init__(self) -> None:
        self.throttle: _Spell[int] = _Spell()
        self.contended: _Spell[bool] = _Spell()
        self.used_bytes: float | None = None
        self.asked_s = 0.0
        self._hidden = _READINGS_TO_BELIEVE - 1  # at first, the job has nothing that could move

    def note(self, asked_s: float, reading: GpuReading, shares: Shares, contexts: int) -> None:
        self.asked_s, self.used_bytes = asked_s, reading.values.get(metrics.GPU_USED)
        self.throttle.note(asked_s, int(reading.values.get(metrics.GPU_THROTTLE) or 0))
        self._hidden = self._hidden + 1 if hides_another(reading, shares, contexts) else 0
        is_hidden = self._hidden >= _READINGS_TO_BELIEVE
        self.contended.note(asked_s, is_hidden or lists_another(reading, shares, contexts))
