"""One curve's points."""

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

    def __post_init__(self) -> None:
        check_lengths(self.times_s, self.values)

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
        peak = max(filter(math.isfinite, self.values), default=None)
        return None if peak is None else int(peak)

    def at(self, time_s: float) -> float | None:
        """The latest value by then, unless there is a gap."""
        index = bisect.bisect_right(self.times_s, time_s) - 1
        return None if index < 0 or math.isnan(self.values[index]) else self.values[index]

    def cut(self, start_s: float, end_s: float, margin: int = 0) -> "Series":
        """The points of a stretch, and ``margin`` more on either side."""
        span = span_of(self.times_s, start_s, end_s, margin)
        return Series(self.times_s[span], self.values[span])

    def spliced(self, detail: "Series") -> "Series":
        return Series(*splice((self.times_s, self.values), (detail.times_s, detail.values)))


def bucket_for(span_s: float, most: int) -> float:
    """A power of two, so that thinning again later keeps to the same edges."""
    return 2.0 ** math.ceil(math.log2(max(span_s, 1e-3) / most))


def check_lengths(*columns: Sequence[object]) -> None:
    """A stored state may have come from anywhere."""
    if len(set(map(len, columns))) > 1:
        raise ValueError("its columns differ in length")


def span_of(times_s: Numbers, start_s: float, end_s: float, margin: int = 0) -> slice:
    first, stop = bisect.bisect_left(times_s, start_s), bisect.bisect_right(times_s, end_s)
    return slice(max(0, first - margin), stop + margin)


def splice(own: Sequence[Numbers], detail: Sequence[Numbers]) -> list[Numbers]:
    """Copies of some columns, with a stretch of them replaced. The first of each is its times."""
    span = span_of(own[0], detail[0][0], detail[0][-1]) if detail[0] else slice(0, 0)
    pairs = zip(own, detail, strict=True)
    return [old[: span.start] + new + old[span.stop :] for old, new in pairs]
