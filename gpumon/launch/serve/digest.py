"""On the far side: a run cut down to what a link should carry, and the detail that this omits."""

import math
import threading
import time
from collections.abc import Iterator

import msgspec

from gpumon.runlog.packing import pack
from gpumon.runlog.source import Batch, Source
from gpumon.sources.remote.wire import News
from gpumon.state.curves import BUCKETS, Closeup, Curves
from gpumon.state.run import RunState
from gpumon.state.series import bucket_for

STATE_BYTES = 3_300_000
"""Base64 adds a third, which ssh's compression takes off again unless the user has a master."""
_LATER_STATE_BYTES, _STATES_BYTES_PER_S, _LEAST_PAUSE_S = 1_000_000, 100_000, 2.0
"""For shards, which have only whole states to offer."""
_LEAST_BUCKETS = 256
_KEPT_TRIALS = 500
_RAW_SHARE = 1 / 1000
"""The end of a run stays as it is, for a viewer that follows it: ten minutes of a week."""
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
    state.trials.causes()
    points = sum(len(series.values) for _, _, series in state.curves)
    is_hopeless = points > most_bytes // 4 or len(state.trials.latest) > most_bytes // 50
    if not is_hopeless and len(packed := pack(state)) <= most_bytes:
        return packed
    until_s = max(state.curves.thinned_until_s, state.time_s * (1 - _RAW_SHARE))
    state.trim(until_s, state.done - _KEPT_TRIALS)
    state.segment_began = until_s, state.trials.forgotten  # the next thinning must not end sooner
    buckets = BUCKETS
    while True:
        state.curves = state.curves.rounded(_MANTISSA_BITS, until_s)
        if len(packed := pack(state)) <= most_bytes or (buckets := buckets // 2) < _LEAST_BUCKETS:
            return packed
        state.curves.trim(bucket_for(until_s, buckets), until_s)


class Detail:
    """Closeups of any stretch. A source's own are only of what it has itself thinned out."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._state: RunState | None = None
        self._lock = threading.Lock()

    def closeup(self, start_s: float, end_s: float, kernels: list[str]) -> Closeup:
        closeup = self._source.closeup(start_s, end_s, kernels)
        if closeup is None or closeup.end_s < end_s:
            from gpumon.state.summing import renumbered

            state, curves = self._up_to(end_s), closeup or Curves()
            after_s = math.nextafter(closeup.end_s, math.inf) if closeup else start_s
            recent = state.curves.cut(after_s, end_s, margin=1)
            recent.dots = renumbered(recent.dots, state.trials.places_in(kernels))
            recent.bucket_s *= after_s < recent.thinned_until_s
            curves.extend(recent)
            closeup = Closeup.of_stretch(curves, start_s, max(start_s, min(end_s, state.time_s)))
        return closeup.rounded(_MANTISSA_BITS)

    def _up_to(self, time_s: float) -> RunState:
        with self._lock:
            if self._state is None or (self._state.is_live and self._state.time_s < time_s):
                self._state = self._source.snapshot()
            return self._state
