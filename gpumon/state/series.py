"""The curves that samples make: one for each seat in the pool, kind of helper, and GPU."""

import bisect
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    Numbers = array[float]
else:
    Numbers = array


@dataclass(eq=False, slots=True)
class Series:
    """Values over time. NaN is a gap."""

    times_s: Numbers = field(default_factory=lambda: array("d"))
    values: Numbers = field(default_factory=lambda: array("d"))

    def add(self, time_s: float, value: float | None) -> None:
        if value is None:
            if not self.values or math.isnan(self.values[-1]):
                return
            value = math.nan
        self.times_s.append(time_s)
        self.values.append(value)

    @property
    def last(self) -> float | None:
        return self.values[-1] if self.values and not math.isnan(self.values[-1]) else None

    @property
    def peak(self) -> int | None:
        return max((int(value) for value in self.values if not math.isnan(value)), default=None)


def splice(own: Sequence[Numbers], detail: Sequence[Numbers] | None) -> list[Numbers]:
    """Copies of some columns, with a stretch of them replaced. The first of each is its times."""
    if not detail or not detail[0]:
        return [column[:] for column in own]
    first = bisect.bisect_left(own[0], detail[0][0])
    last = bisect.bisect_right(own[0], detail[0][-1])
    return [old[:first] + new + old[last:] for old, new in zip(own, detail, strict=True)]


class SeriesSet(dict[str, Series]):
    def add_one(self, name: str, time_s: float, value: float | None) -> None:
        if name not in self:
            self[name] = Series()
        self[name].add(time_s, value)

    def add(self, time_s: float, values: dict[str, float | None]) -> None:
        """Add one reading of every series. Those without a value get a gap."""
        for name in values:
            if name not in self:
                self[name] = Series()
        for name, series in self.items():
            series.add(time_s, values.get(name))
