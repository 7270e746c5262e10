"""Timing on a GPU through PyTorch: between events, or in a graph where launches would dominate."""

import contextlib
import math
import statistics
import time
import warnings
from typing import Any

from gpumon.worker.stopwatches import Run, Stopwatch, by_clock, gpu_wait, in_order

_MIN_FLUSH_BYTES = 256 << 20
_PROBES = 3
_TINY_MS = 0.01  # a pair of events adds a few microseconds of its own
_SHORT_MS = 1.0
_WARM_GAIN = 5  # the most that a warm L2 cache explains
_ESCAPED_MS, _ESCAPED_LEAD, _NAP_S = 0.03, 5, 0.001
_CAPTURE_MS = 5.0
_MIN_GRAPH_CALLS, _MAX_GRAPH_CALLS = 30, 100
_NO_KERNEL_MS = 0.0005  # none is this quick
_MAX_QUEUED = 900  # the driver's queue holds about a thousand launches


def _wall_ms(run: Run) -> float:
    began = time.perf_counter()
    run()
    return (time.perf_counter() - began) * 1000


class CudaStopwatches:
    """Making this creates the GPU's context, and a buffer that is larger than the L2 cache."""

    def __init__(self, torch: Any) -> None:
        self._cuda = torch.cuda
        cache_bytes = getattr(self._cuda.get_device_properties(0), "L2_cache_size", 0)
        words = max(_MIN_FLUSH_BYTES, 2 * cache_bytes) // 4
        self._flush: Run = torch.empty(words, dtype=torch.int32, device="cuda").zero_
        self._flush_ms = min(self._by_events(self._flush, self._flush).take(_PROBES))
        self._capture_stream = self._cuda.Stream()
        self.is_spoiled = False
        """A capture broke off, which can leave PyTorch's allocator and generator in it for good."""

    def choose(self, run: Run, reset: Run | None, method: str | None) -> Stopwatch:
        """By ``method`` if that can time this function, so that several are timed alike."""
        before, wait = in_order(reset, self._flush), in_order(self._cuda.synchronize, gpu_wait())
        events, waited = self._by_events(run, before), by_clock(run, before, wait)
        if self._escapes(in_order(reset, wait, run), wait):
            return waited
        if reset or method == events.method:  # a graph cannot leave `reset` out of its time
            return events
        time_ms, is_starved = self._probe(run)
        is_forced = method == "cuda_graph" or time_ms < _TINY_MS
        graph = self._by_graph(run) if time_ms < _SHORT_MS and (is_forced or is_starved) else None
        if graph is None:
            return events
        graph_ms = min(graph.take(_PROBES))
        if graph_ms < _NO_KERNEL_MS:  # whatever it launches is on a stream of its own
            return waited
        if not is_starved and graph_ms < (time_ms - _TINY_MS) / _WARM_GAIN:  # it lacks some work
            return events
        return graph if is_forced or graph_ms < time_ms / 2 else events

    def _event(self) -> Any:
        return self._cuda.Event(enable_timing=True)

    def _escapes(self, run: Run, wait: Run) -> bool:
        """Whether the GPU is still busy after the stream is done, where events would not see it.

        Any call is slow just after a sleep, so the wait is compared with one that follows a sleep
        too. The scheduler can tip one try either way, so the tries vote.
        """
        lead = 0
        while 0 <= lead < _ESCAPED_LEAD:
            run()
            self._cuda.current_stream().synchronize()
            waited_ms = _wall_ms(wait)
            time.sleep(_NAP_S)
            lead += 1 if waited_ms - _wall_ms(wait) >= _ESCAPED_MS else -1
        return lead > 0

    def _probe(self, run: Run) -> tuple[float, bool]:
        """A rough time, and whether the GPU sits idle in it while Python launches."""
        times_ms: list[float] = []
        starved = 0
        while len(times_ms) < _PROBES and min(times_ms, default=0) < 10 * _SHORT_MS:
            start, end = self._event(), self._event()
            self._flush()
            start.record()
            run()
            starved += start.query()
            end.record()
            self._cuda.synchronize()
            times_ms.append(start.elapsed_time(end))
        return statistics.median(times_ms), 2 * starved > _PROBES

    def _by_events(self, run: Run, before: Run) -> Stopwatch:
        def take(count: int) -> list[float]:
            pairs = [(self._event(), self._event()) for _ in range(count)]
            for start, end in pairs:
                before()  # the flush also keeps the GPU busy while Python launches the kernel
                start.record()
                run()
                end.record()
            self._cuda.synchronize()
            return [start.elapsed_time(end) for start, end in pairs]

        return Stopwatch("events", take)

    def _by_graph(self, run: Run) -> Stopwatch | None:
        """None unless all of the function's work can be captured.

        A launch that names the default stream, as many extensions' do, runs at once and is missing
        from the graph. So that stream is kept busy during the capture, and timed for any more work.
        """
        if (launch_ms := self._rehearse(run)) is None:
            return None
        calls = max(_MIN_GRAPH_CALLS, min(_MAX_GRAPH_CALLS, int(_CAPTURE_MS / launch_ms)))
        for attempt in range(1, _PROBES + 1):
            graph, start, end = self._cuda.CUDAGraph(), self._event(), self._event()
            self._cuda.empty_cache()  # a graph allocates from a pool of its own
            busy_ms = attempt * (_CAPTURE_MS + 2 * calls * launch_ms)
            for _ in range(min(_MAX_QUEUED, math.ceil(busy_ms / self._flush_ms))):
                self._flush()
            start.record()
            is_captured = self._capture(graph, run, calls)
            end.record()
            was_kept_busy = not start.query()
            self._cuda.synchronize()
            if is_captured and start.elapsed_time(end) < calls * _NO_KERNEL_MS:
                return self._by_replays(graph, calls)
            if was_kept_busy or not is_captured:
                break
        return None

    def _by_replays(self, graph: Any, calls: int) -> Stopwatch:
        replays = self._by_events(graph.replay, self._flush)
        return Stopwatch("cuda_graph", lambda count: [ms / calls for ms in replays.take(count)])

    def _rehearse(self, run: Run) -> float | None:
        """How long its launches take. None if it waits for the GPU, which would spoil a capture."""
        mode = self._cuda.get_sync_debug_mode()
        with self._cuda.stream(self._capture_stream), warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            self._cuda.set_sync_debug_mode("warn")
            try:  # the first call also sets up what each stream needs once
                launch_ms = min(_wall_ms(run), _wall_ms(run))
            finally:
                self._cuda.set_sync_debug_mode(mode)
        self._cuda.synchronize()
        return None if any("called a synchronizing" in str(e.message) for e in said) else launch_ms

    def _capture(self, graph: Any, run: Run, calls: int) -> bool:
        is_whole = False
        with self._cuda.stream(self._capture_stream), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the graph is empty
            try:
                graph.capture_begin(capture_error_mode="thread_local")
                with contextlib.suppress(Exception):
                    for _ in range(calls):
                        run()
                    is_whole = True
                graph.capture_end()
            except Exception:
                self.is_spoiled, is_whole = True, False
        return is_whole
