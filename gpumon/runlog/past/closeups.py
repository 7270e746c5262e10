"""Detail on demand: a stretch of a long run, from the segments that it touches."""

import copy
import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpumon.runlog.damage import Damage
from gpumon.runlog.past.overview import Index, read_index
from gpumon.runlog.past.sealed import read_table
from gpumon.runlog.reader import EventReader
from gpumon.runlog.segments import Segment
from gpumon.state import thinning
from gpumon.state.dots import LEAST_MS, UNTIMED, Dots
from gpumon.state.packing import Closeup, PackedState, pack, unpack
from gpumon.state.present import Present
from gpumon.state.run import BUCKETS, RunState
from gpumon.state.series import Series

_Sets = dict[str, dict[str, Series]]
_SEGMENT_BUCKETS = 256
_RAW_UP_TO_SEGMENTS = 4
_MANTISSA_BITS = 10
_SEGMENTS_AT_ONCE = 16
_MAX_DOTS = 20_000


@dataclass
class _Curves:
    bucket_s: float
    series: _Sets


@dataclass
class _CurvesFile(_Curves):
    """Like the overview, it only saves time."""

    outset: PackedState
    """Who was alive when the segment began, which its samples do not say."""


def outset_of(state: RunState) -> PackedState:
    outset = RunState(state.request)
    present = vars(Present(state.request))
    vars(outset).update(copy.deepcopy({name: getattr(state, name) for name in present}))
    outset.processes, outset.causes_counted = outset.alive, outset.done
    return PackedState.of(outset)


def pack_curves(outset: PackedState, state: RunState) -> bytes:
    """What ``state`` has gained since ``outset``, no finer than a plot needs it."""
    start_s, bucket_s = outset.time_s, (state.time_s - outset.time_s) / _SEGMENT_BUCKETS
    bucket_s = max(bucket_s, 1e-3)
    grain_s = thinning.bucket_for(bucket_s, 4)

    def reduced(series: Series) -> Series:
        times_s, values = np.array(series.times_s), np.array(series.values)
        times_s, values = times_s[times_s > start_s], values[times_s > start_s]
        kept = thinning.extremes(times_s, values, bucket_s)
        fractions, exponents = np.frexp(values[kept])
        rounded = np.ldexp(np.rint(np.ldexp(fractions, _MANTISSA_BITS)), exponents - _MANTISSA_BITS)
        return Series(*map(thinning.numbers, (np.ceil(times_s[kept] / grain_s) * grain_s, rounded)))

    sets = {
        group: {name: reduced(series) for name, series in each.items()}
        for group, each in state.series_sets().items()
    }
    return pack(_CurvesFile(bucket_s, sets, outset))


def _stored(segment: Segment) -> _Curves:
    return unpack(segment.curves.read_bytes(), _Curves)


def _add_series(closeup: Closeup, parts: list[_Curves]) -> None:
    """Each lot is thinned as it comes, so that half a week needs no more room than an hour."""
    span = closeup.start_s, closeup.end_s
    coarse_s = max(closeup.end_s - closeup.start_s, 1e-3) / BUCKETS
    closeup.bucket_s = max(closeup.bucket_s, *(part.bucket_s for part in parts))
    stretches: dict[tuple[str, str], list[Series]] = {}
    for part in parts:
        for group, named in part.series.items():
            for name, series in named.items():
                stretches.setdefault((group, name), []).append(series)
    for (group, name), each in stretches.items():
        if not (new := thinning.joined(each, *span)).values:
            continue
        # Where there are over three points a bucket.
        if len(new.values) > 3 * (1 + (new.times_s[-1] - new.times_s[0]) / coarse_s):
            new, closeup.bucket_s = thinning.thinned(new, coarse_s), max(closeup.bucket_s, coarse_s)
        whole = closeup.series.setdefault(group, {}).setdefault(name, Series())
        whole.times_s += new.times_s
        whole.values += new.values


def _add_dots(closeup: Closeup, dots: Dots) -> None:
    for column, more in zip(closeup.dots.columns, dots.columns, strict=True):
        column += more
    if len(closeup.dots.times_s) > _MAX_DOTS:
        coarse_s = (closeup.end_s - closeup.start_s) / BUCKETS
        closeup.dots = thinning.thinned_dots(closeup.dots, 4 * coarse_s)
        closeup.bucket_s = max(closeup.bucket_s, coarse_s)


class Closeups:
    def __init__(self, run: Path, damage: Damage) -> None:
        self._run, self._damage = run, damage
        self._index = Index([])
        self._raw = functools.lru_cache(_RAW_UP_TO_SEGMENTS + 1)(self._replay)

    def of(self, start_s: float, end_s: float, kernels: list[str]) -> Closeup | None:
        touched = [
            each
            for each in self._index_to(end_s).segments
            if each.start_s <= end_s and each.end_s >= start_s
        ]
        if not touched:
            return None
        segments = [Segment(self._run, each.first, each.end) for each in touched]
        closeup = Closeup(start_s, min(end_s, touched[-1].end_s), 0, {}, Dots())
        try:
            for first in range(0, len(segments), _SEGMENTS_AT_ONCE):
                some = segments[first : first + _SEGMENTS_AT_ONCE]
                is_raw = len(segments) <= _RAW_UP_TO_SEGMENTS
                _add_series(closeup, [(self._raw if is_raw else _stored)(each) for each in some])
                _add_dots(closeup, self._dots(some, start_s, end_s, kernels))
        except (OSError, ValueError):
            return None
        return closeup

    def _index_to(self, time_s: float) -> Index:
        if not self._index.segments or self._index.segments[-1].end_s < time_s:
            self._index = read_index(self._run)
        return self._index

    def _replay(self, segment: Segment) -> _Curves:
        state = unpack(segment.curves.read_bytes(), _CurvesFile).outset.state()
        reader = EventReader(self._run, segment.first, self._damage, trials=False)
        for events in reader.batches_of(segment):
            for event in events:
                state.apply(event)
        return _Curves(0, {group: dict(each) for group, each in state.series_sets().items()})

    def _dots(
        self, segments: list[Segment], start_s: float, end_s: float, kernels: list[str]
    ) -> Dots:
        names = ("time_s", "time_ms", "compile_ms", "timing", "status", "kernel", "trial")
        table = pa.concat_tables(read_table(s, "trials", self._damage, names) for s in segments)
        first, last = np.searchsorted(table["time_s"].to_numpy(), (start_s, end_s))
        table = table.slice(first, last - first)
        compiled, is_ok = pc.equal(table["timing"], "compile_only"), pc.equal(table["status"], "ok")
        times_ms = pc.if_else(compiled, table["compile_ms"], table["time_ms"]).to_numpy()
        is_ok = is_ok.to_numpy()
        heights = np.where(is_ok, np.log10(np.maximum(times_ms, LEAST_MS)), np.nan)
        kernel_of = pc.index_in(table["kernel"], pa.array(kernels, pa.string())).fill_null(0)
        kernel_of = np.where(is_ok & np.isnan(times_ms), UNTIMED, kernel_of.to_numpy())
        columns = (table["time_s"].to_numpy(), heights, kernel_of, table["trial"].to_numpy())
        return Dots(*map(thinning.numbers, columns))
