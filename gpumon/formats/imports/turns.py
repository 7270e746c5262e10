"""Which GPU each row is of, where they take turns and no column says so."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import NamedTuple

from gpumon.formats.imports.reading import Reading
from gpumon.formats.imports.rows import Cells

_FIRST_ROWS = 400
_MOST_GPUS = 16
_PAUSE = 3  # times the gaps within a burst
_LONGEST_BURST_GAP_S = 0.5
ONE_READING_S = 0.05
_LIKENESS = 0.2


class GpuLine(NamedTuple):
    time_s: float | None
    headers: int
    """How many came before it."""
    cells: Cells
    figures: dict[str, float | None]


def in_turns(rows: Iterator[GpuLine], reading: Reading) -> Iterator[tuple[str, GpuLine]]:
    """A header or a pause begins the round again, so one lost row does not swap the cards."""
    if not (first := list(itertools.islice(rows, _FIRST_ROWS))):
        return
    counts, is_timed = range(2, min(len(first), _MOST_GPUS) + 1), first[0].time_s is not None
    gaps_s = [abs((b.time_s or 0) - (a.time_s or 0)) for a, b in itertools.pairwise(first)]
    count, pause_s = next(((n, s) for n in counts if (s := _pause_s(gaps_s, n))), (0, 0.0))
    count = count or _rows_a_header(first, is_timed) or _period(first, counts, is_timed)
    if count > 1 or not is_timed:
        reading.note(
            f"there is no index or uuid column, so the rows are taken as those of {count} GPU(s), "
            "in turn."
        )
    turn, last = -1, first[0]
    for row in itertools.chain(first, rows):
        has_paused = pause_s and abs((row.time_s or 0) - (last.time_s or 0)) > pause_s
        turn, last = 0 if has_paused or row.headers > last.headers else (turn + 1) % count, row
        yield str(turn), row


def rows_a_reading(times_s: Sequence[float], values: Sequence[float], ratio: float = _PAUSE) -> int:
    """Of one column. Without a pause between rounds, it may be one curve that rises and falls."""
    gaps_s = [late - early for early, late in itertools.pairwise(times_s[:_FIRST_ROWS])]
    counts = (n for n in range(2, _MOST_GPUS + 1) if not any(gaps_s) or _pause_s(gaps_s, n, ratio))
    return next((n for n in counts if _comes_round(values[:_FIRST_ROWS], n)), 1)


def _comes_round(values: Sequence[float], count: int) -> bool:
    def change(lag: int) -> float:
        return fmean(abs(a - b) for a, b in zip(values, values[lag:], strict=False))

    return 3 * count <= len(values) and change(count) < _LIKENESS * change(1)


def _pause_s(gaps_s: list[float], count: int, ratio: float = _PAUSE) -> float:
    """If the rows come in bursts of this many, a time that only the gaps between bursts exceed."""
    if len(gaps_s) < count:
        return 0
    *_, within_s, between_s = sorted(median(gaps_s[at::count]) for at in range(count))
    is_burst = between_s > ratio * within_s and within_s < _LONGEST_BURST_GAP_S
    return (within_s + between_s) / 2 if is_burst else 0


def _rows_a_header(rows: list[GpuLine], is_timed: bool) -> int:
    """Not where the header came again because `-l` was restarted."""
    lengths = list(Counter(row.headers for row in rows).values())
    count, times = Counter(lengths).most_common(1)[0]
    is_loop = count <= _MOST_GPUS and times >= max(2 + is_timed, len(lengths) / 2)
    return count if is_loop else 0


def _period(rows: list[GpuLine], counts: range, is_timed: bool) -> int:
    """After how many rows the models come round again, or else the readings do."""
    models = [(row.cells.get("name"), row.cells.get("memory.total")) for row in rows]
    rounds = (n for n in (1, *counts) if 2 * n <= len(rows) or not is_timed)
    if (count := next((n for n in rounds if models[n:] == models[:-n]), 1)) > 1:
        return count
    times_s = [row.time_s or 0 for row in rows]
    if is_timed and len(rows) <= _MOST_GPUS and max(times_s) - min(times_s) < ONE_READING_S:
        return len(rows)
    curves = ([row.figures.get(metric) or 0 for row in rows] for metric in rows[0].figures)
    values = next((each for each in curves if len(set(each)) > 1), [])
    return rows_a_reading(times_s, values, ratio=0)  # many GPUs may take the whole interval
