"""Trials as they are plotted: a dot each, and the best so far of each kernel and shape."""

import bisect
import functools
import math
import sys
import zlib
from array import array
from dataclasses import dataclass, field

from gpumon.protocol.events import Trial
from gpumon.protocol.records import Candidate
from gpumon.state.series import Numbers, check_lengths
from gpumon.state.winners import Group, group_key

UNTIMED = -1
"""In place of a kernel: the trial worked, but its log gives no time."""
LEAST_MS = 1e-7


def height_of(trial: Trial) -> float:
    outcome = trial.outcome
    time_ms = outcome.compile_ms if trial.timing == "compile_only" else outcome.time_ms
    is_timed = outcome.status == "ok" and time_ms is not None
    return math.log10(max(time_ms or 0, LEAST_MS)) if is_timed else math.nan


@functools.lru_cache(4096)
def tag_of(key: str) -> float:
    """A number for a ``group_key``, which is the same in every shard and on every host."""
    text = key.encode(errors="replace")
    return zlib.crc32(text) << 16 | zlib.adler32(text) & 0xFFFF


def tag_for(member: Candidate | Group) -> float:
    return tag_of(group_key(member.kernel, member.shape))


@dataclass
class Dots:
    """In order of time. A height is log10 of the milliseconds, or NaN for a failure."""

    times_s: Numbers = field(default_factory=lambda: array("d"))
    heights: Numbers = field(default_factory=lambda: array("d"))
    kernels: Numbers = field(default_factory=lambda: array("d"))
    """Indices of ``Trials.kernels``."""
    numbers: Numbers = field(default_factory=lambda: array("d"))
    tags: Numbers = field(default_factory=lambda: array("d"))
    """Of each one's kernel and shape. 0 in a state that an earlier release packed."""

    def __post_init__(self) -> None:
        self.tags = self.tags or array("d", [0]) * len(self.times_s)
        check_lengths(*self.columns)

    @property
    def columns(self) -> tuple[Numbers, ...]:
        return self.times_s, self.heights, self.kernels, self.numbers, self.tags

    def numbers_around(self, start_s: float, end_s: float) -> range:
        """Trial numbers that take in all those of a stretch, however many dots were thinned out."""
        before, after = (
            bisect.bisect_left(self.times_s, start_s),
            bisect.bisect(self.times_s, end_s),
        )
        first = int(self.numbers[before - 1]) if before else 1
        return range(first, int(self.numbers[after]) if after < len(self.numbers) else sys.maxsize)

    def add(self, trial: Trial, kernel: int, number: int) -> None:
        height = height_of(trial)
        self.times_s.append(trial.time_s)
        self.heights.append(height)
        self.kernels.append(
            UNTIMED if math.isnan(height) and trial.outcome.status == "ok" else kernel
        )
        self.numbers.append(number)
        self.tags.append(tag_for(trial.candidate))

    def revised(self, trials: dict[int, Trial]) -> "Dots":
        """A copy, in which these trials, by their numbers, are drawn as they are now."""
        dots = Dots(*(column[:] for column in self.columns))
        for number, trial in trials.items():
            place = bisect.bisect_left(self.numbers, number)
            if place < len(self.numbers) and self.numbers[place] == number:
                dots.heights[place] = height_of(trial)
        return dots


Staircase = list[tuple[float, float]]


def descend(steps: Staircase, time_s: float, height: float) -> None:
    """Extend a best-so-far line to a new trial."""
    here = (time_s, height)
    if steps:
        steps[-1] = (time_s, steps[-1][1])
    if not steps or height < steps[-1][1]:
        steps += (here, here)
