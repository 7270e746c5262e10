"""Several parts' curves and dots, on one clock and no finer than a plot can show."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpumon.state import thinning
from gpumon.state.dots import Dots, Staircase, descend
from gpumon.state.merging.timeline import Clock
from gpumon.state.packing import Closeup
from gpumon.state.parts import PartKind
from gpumon.state.present import TOTAL
from gpumon.state.series import Series, splice
from gpumon.state.thinning import Floats

Sets = dict[str, dict[str, Series]]
Curve = tuple[Floats, Floats]
_MAX_DOTS = 20_000


@dataclass(frozen=True)
class Drawn:
    """What one part has to plot, on its own clock."""

    label: str
    kind: PartKind
    clock: Clock
    sets: Mapping[str, Mapping[str, Series]]
    """As in ``RunState.series_sets``."""
    gpus: Sequence[str]
    """Those that it may use."""


def cut(series: Series, clock: Clock, stretch: tuple[float, float] | None = None) -> Curve:
    times_s, values = clock.of_all(np.array(series.times_s)), np.array(series.values)
    if stretch is None:
        return times_s, values
    first, last = np.searchsorted(times_s, stretch)
    span = slice(max(0, first - 1), last + 1)
    return times_s[span], values[span]


def added(curves: Sequence[Curve]) -> Curve:
    """Each holds its value until its next point. Where all have a gap, so has the sum."""
    if len(curves) == 1:
        return curves[0]
    times_s = np.concatenate([times for times, _ in curves])
    steps = np.concatenate([np.diff(np.nan_to_num(v), prepend=0) for _, v in curves])
    comings = np.concatenate([np.diff(~np.isnan(v) * 1, prepend=0) for _, v in curves])
    order = np.argsort(times_s, kind="stable")
    times_s = times_s[order]
    sums = np.where(np.cumsum(comings[order]) > 0, np.cumsum(steps[order]), np.nan)
    is_last = np.diff(times_s, append=np.inf) > 0
    return times_s[is_last], sums[is_last]


def _series(curve: Curve, bucket_s: float) -> Series:
    times_s, values = curve
    if len(times_s) and len(times_s) > 2 * (times_s[-1] - times_s[0]) / bucket_s:
        kept = thinning.extremes(times_s, values, bucket_s)
        times_s, values = times_s[kept], values[kept]
    return Series(thinning.numbers(times_s), thinning.numbers(values))


def _by_host(part: Drawn, total: Curve) -> list[tuple[str, Curve]]:
    """A shard that was requeued may have lived on several."""
    hosts = [stint.host or part.label for stint in part.clock.stints] or [part.label]
    if len(set(hosts)) == 1:
        return [(hosts[0], total)]
    starts_s = [stint.start_s + stint.shift_s for stint in part.clock.stints[1:]]
    edges = np.searchsorted(total[0], starts_s, side="right")
    pieces = zip(hosts, np.split(total[0], edges), np.split(total[1], edges), strict=True)
    return [(host, (times_s, values)) for host, times_s, values in pieces if len(times_s)]


def _host_curves(
    parts: Sequence[Drawn], stretch: tuple[float, float] | None
) -> dict[str, list[Curve]]:
    curves: defaultdict[str, list[Curve]] = defaultdict(list)
    names = Counter(name for part in parts for name in part.sets.get("host", ()))
    for part in parts:
        own = part.sets.get("host", {})
        if part.kind == "source":  # side by side: they may well be of the same memory
            for name, series in own.items():
                name = name if names[name] == 1 else f"{part.label}: {name}"
                curves[name].append(cut(series, part.clock, stretch))
        elif TOTAL in own:
            curves[TOTAL].append(total := cut(own[TOTAL], part.clock, stretch))
            named = [(part.label.capitalize(), total)]
            for name, curve in _by_host(part, total) if part.kind == "shard" else named:
                curves[name].append(curve)
    return curves


def merged_sets(
    parts: Sequence[Drawn], bucket_s: float, stretch: tuple[float, float] | None = None
) -> Sets:
    sums: defaultdict[str, dict[str, list[Curve]]] = defaultdict(dict)
    sums["host"] = _host_curves(parts, stretch)
    readings: defaultdict[str, list[Curve]] = defaultdict(list)
    for part in parts:
        for uuid in part.gpus:
            if series := part.sets.get("gpus", {}).get(uuid):
                readings[uuid].append(cut(series, part.clock, stretch))
            if series := part.sets.get("job", {}).get(uuid):
                sums["job"].setdefault(uuid, []).append(cut(series, part.clock, stretch))
            for metric, series in part.sets.get(f"bands of {uuid}", {}).items():
                band = sums[f"bands of {uuid}"].setdefault(metric, [])
                band.append(cut(series, part.clock, stretch))
    sets = {
        group: {name: _series(added(curves), bucket_s) for name, curves in each.items()}
        for group, each in sums.items()
    }
    sets["gpus"] = {key: _series(_joined(each), bucket_s) for key, each in readings.items()}
    return sets


def _joined(curves: Sequence[Curve]) -> Curve:
    """Several parts' readings of one card. A gap is one only where all have it."""
    if len(curves) == 1:
        return curves[0]
    times_s, values = (np.concatenate(column) for column in zip(*curves, strict=True))
    sum_times_s, sums = added(curves)
    kept = ~np.isnan(values) | np.isin(times_s, sum_times_s[np.isnan(sums)])
    order = np.argsort(times_s[kept], kind="stable")
    return times_s[kept][order], values[kept][order]


def spliced(
    sets: Mapping[str, Mapping[str, Series]], dots: Dots, finer: Closeup | None
) -> tuple[Sets, Dots]:
    """A copy of a part's curves and dots, with a stretch of them in finer detail."""
    copied: Sets = {}
    for group, each in sets.items():
        for name, series in each.items():
            found = finer.series.get(group, {}).get(name) if finer else None
            detail = (found.times_s, found.values) if found else None
            columns = splice((series.times_s, series.values), detail)
            copied.setdefault(group, {})[name] = Series(*columns)
    return copied, Dots(*splice(dots.columns, finer.dots.columns if finer else None))


def renumbered(
    dots: Dots, clock: Clock, kernels: Sequence[int], numbers: NDArray[np.int64]
) -> list[Floats]:
    """``kernels`` and ``numbers`` are the merged ones, in the order of the part's own."""
    times_s, heights, own_kernels, own_numbers = (np.array(each) for each in dots.columns)
    kept = (own_numbers >= 1) & (own_numbers <= len(numbers)) & (own_kernels < len(kernels))
    lookup = np.array([*kernels, -1], np.float64)  # the last is for UNTIMED
    return [
        clock.of_all(times_s[kept]),
        heights[kept],
        lookup[np.maximum(own_kernels[kept], -1).astype(np.intp)],
        numbers[own_numbers[kept].astype(np.intp) - 1].astype(np.float64),
    ]


def merged_dots(
    parts: Sequence[list[Floats]], bucket_s: float, stretch: tuple[float, float] | None = None
) -> Dots:
    if not parts:
        return Dots()
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    if stretch:
        order = order[(columns[0][order] >= stretch[0]) & (columns[0][order] <= stretch[1])]
    dots = Dots(*(thinning.numbers(column[order]) for column in columns))
    return thinning.thinned_dots(dots, 4 * bucket_s) if len(order) > _MAX_DOTS else dots


def lowest(staircases: Sequence[tuple[Staircase, Clock]]) -> Staircase:
    times_s = np.concatenate([clock.of_all(np.array(steps)[:, 0]) for steps, clock in staircases])
    order = np.argsort(times_s, kind="stable")
    heights = np.array([height for steps, _ in staircases for _, height in steps])[order]
    is_step = np.diff(np.fmin.accumulate(heights), prepend=np.inf) < 0
    is_step[-1] = True
    merged: Staircase = []
    for time_s, height in zip(
        times_s[order][is_step].tolist(), heights[is_step].tolist(), strict=True
    ):
        descend(merged, time_s, height)
    return merged
