"""On the far side: a run cut down to what a link should carry, and the detail that this omits."""

import bisect
import math
import threading
import time
from collections.abc import Iterator

import msgspec

from gpumon.runlog.source import Batch, Source
from gpumon.sources.remote.wire import News
from gpumon.state.dots import Dots
from gpumon.state.packing import Closeup, PackedState, pack
from gpumon.state.run import BUCKETS, RunState
from gpumon.state.series import Series

STATE_BYTES = 3_300_000
"""Base64 adds a third, which ssh's compression takes off again unless the user has a master."""
_LATER_STATE_BYTES, _STATES_BYTES_PER_S, _LEAST_PAUSE_S = 1_000_000, 100_000, 2.0
"""For shards, which have only whole states to offer."""
_LEAST_BUCKETS = 256
_KEPT_TRIALS = 500
_RAW_SHARE = 1 / 1000
"""The end of a run stays as it is, for a viewer that follows it: ten minutes of a week."""
_MAX_DOTS = 20_000
_MANTISSA_BITS = 12
_PATIENCE_S = 3.0


def news_of(source: Source, cursor: int | None) -> Iterator[News | bytes | None]:
    """None stands for a moment with nothing to send."""
    held = RunState(source.request) if cursor is None else None
    is_first = held is not None
    told, last = None, Batch(cursor=cursor or 0)
    due_s, heard_s = 0.0, time.monotonic()
    for last in source.batches(cursor):
        now_s = time.monotonic()
        heard_s = now_s if last.events or last.state else heard_s
        current = last.current or now_s - heard_s > _PATIENCE_S
        if held is None and last.state is None:
            if last.events or told != (current, last.link):
                events = [msgspec.Raw(msgspec.json.encode(each)) for each in last.events]
                told = (current, last.link)
                yield News(last.cursor, current, events, link=last.link)
            else:
                yield None
            continue
        held = held or RunState(source.request)
        last.apply_to(held)
        if (current or not is_first) and now_s >= due_s:
            packed = fitted(held, STATE_BYTES if is_first else _LATER_STATE_BYTES)
            held, is_first, told = None, False, (current, last.link)
            due_s = now_s + max(_LEAST_PAUSE_S, len(packed) / _STATES_BYTES_PER_S)
            yield News(last.cursor, current, has_state=True, link=last.link)
            yield packed
        else:
            yield None
    if held is not None:
        yield News(last.cursor, last.current, has_state=True)
        yield fitted(held, STATE_BYTES)


def fitted(state: RunState, most_bytes: int) -> bytes:
    """Packed, and first thinned in place if it is too large. No spike is lost."""
    state.causes()
    points = sum(len(one.values) for each in state.series_sets().values() for one in each.values())
    is_hopeless = points > most_bytes // 4 or len(state.trials) > most_bytes // 50
    if not is_hopeless and len(packed := pack(PackedState.of(state))) <= most_bytes:
        return packed
    from gpumon.state import thinning

    until_s = max(state.thinned_until_s, state.time_s * (1 - _RAW_SHARE))
    state.forget(until_s, max(0, state.done - _KEPT_TRIALS))
    state.segment_began = until_s, state.forgotten  # the next thinning must not end sooner
    buckets = BUCKETS
    while True:
        for each in state.series_sets().values():
            each |= {name: _rounded(one, state.bucket_s, until_s) for name, one in each.items()}
        packed = pack(PackedState.of(state))
        if len(packed) <= most_bytes or (buckets := buckets // 2) < _LEAST_BUCKETS:
            return packed
        state.bucket_s *= 2
        for each in state.series_sets().values():
            each |= {name: thinning.thinned(each[name], state.bucket_s, until_s) for name in each}
        state.dots = thinning.thinned_dots(state.dots, 4 * state.bucket_s, until_s)


def _rounded(series: Series, bucket_s: float, until_s: float = math.inf) -> Series:
    """Digits that no plot shows are most of a thinned series' size. Its peak and end stay exact."""
    import numpy as np

    from gpumon.state.thinning import bucket_for, numbers

    if len(series.values) < _LEAST_BUCKETS:
        return series
    times_s, values = np.array(series.times_s), np.array(series.values)
    fractions, exponents = np.frexp(values)
    rounded = np.ldexp(np.trunc(np.ldexp(fractions, _MANTISSA_BITS)), exponents - _MANTISSA_BITS)
    is_exact = (values == np.fmax.reduce(values)) | (times_s > until_s)
    is_exact[-1] = True
    grain_s = bucket_for(bucket_s, 4)
    old = slice(0, min(len(times_s) - 1, int(np.searchsorted(times_s, until_s))))
    times_s[old] = np.maximum(times_s[old] // grain_s * grain_s, times_s[0])
    return Series(numbers(times_s), numbers(np.where(is_exact, values, rounded)))


class Detail:
    """Closeups of any stretch. A source's own are only of what it has itself thinned out."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._state: RunState | None = None
        self._lock = threading.Lock()

    def closeup(self, start_s: float, end_s: float, kernels: list[str]) -> Closeup:
        from gpumon.state import thinning

        old = self._source.closeup(start_s, end_s, kernels)
        parts = [old] if old else []
        if old is None or old.end_s < end_s:
            parts.append(self._recent(old.end_s if old else start_s, end_s, kernels, not old))
        end_s, bucket_s = parts[-1].end_s, max(part.bucket_s for part in parts)
        coarse_s = max(end_s - start_s, 1e-3) / BUCKETS
        sets: dict[str, dict[str, Series]] = {}
        for group, name in {(g, n) for part in parts for g in part.series for n in part.series[g]}:
            series = Series()
            for part in parts:
                _extend(series, part.series.get(group, {}).get(name, Series()))
            if len(series.values) > 2 * BUCKETS:
                series, bucket_s = thinning.thinned(series, coarse_s), max(bucket_s, coarse_s)
            sets.setdefault(group, {})[name] = series
        dots = Dots()
        for part in parts:
            for column, more in zip(dots.columns, part.dots.columns, strict=True):
                column.extend(more)
        if len(dots.times_s) > _MAX_DOTS:
            dots, bucket_s = thinning.thinned_dots(dots, 4 * coarse_s), max(bucket_s, coarse_s)
        if bucket_s:
            for each in sets.values():
                each |= {name: _rounded(one, bucket_s) for name, one in each.items()}
        return Closeup(start_s, end_s, bucket_s, sets, dots)

    def _recent(self, start_s: float, end_s: float, kernels: list[str], is_whole: bool) -> Closeup:
        from gpumon.state import thinning

        with self._lock:
            if self._state is None or (self._state.is_live and self._state.time_s < end_s):
                self._state = self._source.snapshot()
            state = self._state
        series = {
            group: {name: thinning.joined([one], start_s, end_s) for name, one in each.items()}
            for group, each in state.series_sets().items()
        }
        after_s = math.nextafter(start_s, -math.inf) if is_whole else start_s
        first, stop = (bisect.bisect_right(state.dots.times_s, each) for each in (after_s, end_s))
        dots = Dots(*(column[first:stop] for column in state.dots.columns))
        numbered = {name: index for index, name in enumerate(kernels)}
        theirs = {float(ours): numbered.get(name, 0) for name, ours in state.kernels.items()}
        for index, kernel in enumerate(dots.kernels):
            dots.kernels[index] = theirs.get(kernel, kernel)
        bucket_s = state.bucket_s if start_s < state.thinned_until_s else 0.0
        return Closeup(start_s, max(start_s, min(end_s, state.time_s)), bucket_s, series, dots)


def _extend(series: Series, later: Series) -> None:
    first = bisect.bisect_right(later.times_s, series.times_s[-1]) if series.times_s else 0
    series.times_s.extend(later.times_s[first:])
    series.values.extend(later.values[first:])
