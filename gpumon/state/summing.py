"""Several parts' curves and dots as one, on one clock."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gpumon.protocol import metrics
from gpumon.state.dots import UNTIMED, Dots, Staircase, descend
from gpumon.state.placement import Clock, Placed, Placement
from gpumon.state.processes import TOTAL
from gpumon.state.series import Series
from gpumon.state.thinning import Floats, numbers

Curve = tuple[Floats, Floats]
_ByMetric = Mapping[str, Mapping[str, Series]]


def merged_series(parts: Placed[_ByMetric]) -> dict[str, dict[str, Series]]:
    """What the parts hold adds up. A card's own readings do not, since parts may share a card."""
    curves: defaultdict[str, dict[str, list[Curve]]] = defaultdict(dict)
    names = Counter(name for _, own in parts for name in own.get(metrics.RSS, ()))
    for place, own in parts:
        for name, curve in _host_curves(place, own.get(metrics.RSS, {}), names):
            curves[metrics.RSS].setdefault(name, []).append(curve)
        for metric, by_source in own.items():
            for uuid in filter(by_source.__contains__, place.gpus if metric != metrics.RSS else ()):
                curves[metric].setdefault(uuid, []).append(_shifted(by_source[uuid], place.clock))
    merged = {}
    for metric, each in curves.items():
        combine = _joined if metric in metrics.OF_GPUS and metric != metrics.GPU_JOB else added
        merged[metric] = {name: Series(*map(numbers, combine(own))) for name, own in each.items()}
    return merged


def _host_curves(
    place: Placement, own: Mapping[str, Series], names: Counter[str]
) -> Iterator[tuple[str, Curve]]:
    if place.kind == "source":  # side by side: they may well be of the same memory
        for name, series in own.items():
            name = name if names[name] == 1 else f"{place.label}: {name}"
            yield name, _shifted(series, place.clock)
    elif TOTAL in own:
        yield TOTAL, (total := _shifted(own[TOTAL], place.clock))
        yield from _by_host(place, total) if place.kind == "shard" else [(place.title, total)]


def _shifted(series: Series, clock: Clock) -> Curve:
    return clock.of_all(np.array(series.times_s)), np.array(series.values)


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


def _joined(curves: Sequence[Curve]) -> Curve:
    """Several parts' readings of one card. A gap is one only where all have it."""
    if len(curves) == 1:
        return curves[0]
    times_s, values = (np.concatenate(column) for column in zip(*curves, strict=True))
    sum_times_s, sums = added(curves)
    kept = ~np.isnan(values) | np.isin(times_s, sum_times_s[np.isnan(sums)])
    order = np.argsort(times_s[kept], kind="stable")
    return times_s[kept][order], values[kept][order]


def _by_host(place: Placement, total: Curve) -> list[tuple[str, Curve]]:
    """A shard that was requeued may have lived on several."""
    hosts = [stint.host or place.label for stint in place.clock.stints] or [place.label]
    if len(set(hosts)) == 1:
        return [(hosts[0], total)]
    starts_s = [stint.start_s + stint.shift_s for stint in place.clock.stints[1:]]
    edges = np.searchsorted(total[0], starts_s, side="right")
    pieces = zip(hosts, np.split(total[0], edges), np.split(total[1], edges), strict=True)
    return [(host, (times_s, values)) for host, times_s, values in pieces if len(times_s)]


def renumbered(dots: Dots, kernel_numbers: Sequence[int]) -> Dots:
    """With other numbers for their kernels, which are given in the order of their own."""
    own = np.array(dots.kernels).astype(np.intp)
    lookup = np.array([*kernel_numbers, UNTIMED], np.float64)
    kernels = lookup[np.where((own < 0) | (own > len(kernel_numbers)), -1, own)]
    return Dots(dots.times_s, dots.heights, numbers(kernels), dots.numbers, dots.tags)


def merged_dots(parts: Placed[Dots]) -> Dots:
    if not parts:
        return Dots()
    rows = []
    for place, dots in parts:
        own = renumbered(dots, place.kernel_numbers)
        times_s, heights, kernels, own_numbers, tags = map(np.array, own.columns)
        kept = (own_numbers >= 1) & (own_numbers <= len(place.trial_numbers))
        trials = place.trial_numbers[own_numbers[kept].astype(np.intp) - 1]
        times_s = place.clock.of_all(times_s[kept])
        rows.append((times_s, heights[kept], kernels[kept], trials, tags[kept]))
    columns = [np.concatenate(column) for column in zip(*rows, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    return Dots(*(numbers(column[order]) for column in columns))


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
