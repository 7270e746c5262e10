"""Detail on demand: a stretch of a long run, from the segments that it touches."""

import copy
import dataclasses
import functools
import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpumon.runlog.damage import Damage
from gpumon.runlog.packing import pack, unpack
from gpumon.runlog.past.overview import Index, read_index
from gpumon.runlog.past.sealed import read_table
from gpumon.runlog.reader import FolderReader
from gpumon.runlog.segments import Segment
from gpumon.state import thinning
from gpumon.state.current import CurrentState
from gpumon.state.curves import BUCKETS, Closeup, Curves
from gpumon.state.dots import LEAST_MS, UNTIMED, Dots, tag_of
from gpumon.state.processes import Processes
from gpumon.state.run import RunState

_SEGMENT_BUCKETS = 256
_RAW_UP_TO_SEGMENTS = 4
_MANTISSA_BITS = 10
_SEGMENTS_AT_ONCE = 16


@dataclasses.dataclass(eq=False, kw_only=True)
class _CurvesFile(Curves):
    """Like the overview, it only saves time."""

    outset: CurrentState
    """Who was alive when the segment began, which its samples do not say."""


def outset_of(state: RunState) -> CurrentState:
    alive = copy.deepcopy(Processes(state.processes.alive))
    return CurrentState(state.request, state.time_s, done=state.done, processes=alive)


def pack_curves(outset: CurrentState, state: RunState) -> bytes:
    """What ``state`` has gained since ``outset``, no finer than a plot needs it."""
    gained = Curves(state.curves.series).cut(math.nextafter(outset.time_s, math.inf), math.inf)
    gained.trim(max((state.time_s - outset.time_s) / _SEGMENT_BUCKETS, 1e-3))
    series = gained.rounded(_MANTISSA_BITS).series
    return pack(_CurvesFile(series, bucket_s=gained.bucket_s, outset=outset))


def _stored(segment: Segment) -> Curves:
    return unpack(segment.curves.read_bytes(), Curves)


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
        end_s = min(end_s, touched[-1].end_s)
        closeup = Closeup(start_s=start_s, end_s=end_s)
        read = self._raw if len(segments) <= _RAW_UP_TO_SEGMENTS else _stored
        try:
            # Each lot is thinned as it comes, so that half a week needs no more room than an hour.
            for first in range(0, len(segments), _SEGMENTS_AT_ONCE):
                some, lot = segments[first : first + _SEGMENTS_AT_ONCE], Curves()
                for segment in some:
                    lot.extend(read(segment))
                lot.dots = self._dots(some, kernels)
                closeup.extend(Closeup.of_stretch(lot, start_s, end_s))
        except (OSError, ValueError):
            return None
        closeup.trim(max(end_s - start_s, 1e-3) / BUCKETS)
        return closeup

    def _index_to(self, time_s: float) -> Index:
        if not self._index.segments or self._index.segments[-1].end_s < time_s:
            self._index = read_index(self._run)
        return self._index

    def _replay(self, segment: Segment) -> Curves:
        now, curves = unpack(segment.curves.read_bytes(), _CurvesFile).outset, Curves()
        reader = FolderReader(self._run, segment.first, self._damage, trials=False)
        for events in reader.batches_of(segment):
            for event in events:
                now.apply(event)
                curves.apply(event, now)
        return curves

    def _dots(self, segments: list[Segment], kernels: list[str]) -> Dots:
        names = ("time_s", "time_ms", "compile_ms", "timing", "status", "kernel", "shape", "trial")
        table = pa.concat_tables(read_table(s, "trials", self._damage, names) for s in segments)
        compiled, is_ok = pc.equal(table["timing"], "compile_only"), pc.equal(table["status"], "ok")
        times_ms = pc.if_else(compiled, table["compile_ms"], table["time_ms"]).to_numpy()
        is_ok = is_ok.to_numpy()
        heights = np.where(is_ok, np.log10(np.maximum(times_ms, LEAST_MS)), np.nan)
        kernel_of = pc.index_in(table["kernel"], pa.array(kernels, pa.string())).fill_null(0)
        kernel_of = np.where(is_ok & np.isnan(times_ms), UNTIMED, kernel_of.to_numpy())
        keys = pc.binary_join_element_wise(table["kernel"], table["shape"], " ").fill_null("")
        coded = keys.combine_chunks().dictionary_encode()
        tags = np.array([*map(tag_of, coded.dictionary.to_pylist())])[coded.indices.to_numpy()]
        columns = (table["time_s"].to_numpy(), heights, kernel_of, table["trial"].to_numpy(), tags)
        return Dots(*map(thinning.numbers, columns))
