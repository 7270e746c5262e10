"""Curves of memory that are held whole, so that they can be sorted and judged."""

import itertools
from array import array
from collections.abc import Sequence

from gpumon.formats.imports.reading import Reading

_LEAST_RUN_ROWS = 10


def sorted_by_time(
    reading: Reading, lines: Sequence[float], times_s: Sequence[float], *columns: Sequence[float]
) -> list[Sequence[float]]:
    """The times, and then each column. A table that holds two runs is refused."""
    falls = [row for row in range(1, len(times_s)) if times_s[row] < times_s[row - 1]]
    if not falls:
        return [times_s, *columns]
    if len(falls) * _LEAST_RUN_ROWS <= len(times_s):  # else they are in no order at all
        for row, end in itertools.pairwise([*falls, len(times_s)]):
            repeated = sum(times_s[0] <= time_s < times_s[row - 1] for time_s in times_s[row:end])
            if repeated >= _LEAST_RUN_ROWS:
                cause = "time starts again here, as if a second run were appended."
                raise reading.text.error(int(lines[row]), f"{cause} Split the file.")
    order = sorted(range(len(times_s)), key=times_s.__getitem__)
    return [array("d", map(each.__getitem__, order)) for each in (times_s, *columns)]
