"""Timing on a GPU through PyTorch: between events, or in a graph where launches would dominate."""

import contextlib
import statistics
import time
import warnings
from collections.abc import Iterator
from typing import Any

from gpumon.worker.stopwatches import Run, Stopwatch, by_clock, gpu_wait, in_order

_MIN_FLUSH_BYTES = 256 << 20
_PROBES = 3
_TINY_MS = 0.01  # a pair of events adds a few microseconds of its own
_SHORT_MS = 1.0
_ESCAPED_MS = 0.05  # waiting for an idle GPU takes about a fifth of this
_GRAPH_CALLS = 100
_EMPTY_MS = 0.00025  # no kernel is this quick


class CudaStopwatches:
    """Making this creates the GPU's context, and a buffer that is larger than the L2 cache."""

    def __init__(self, torch: Any) -> None:
        self._cuda = torch.cuda
        cache_bytes = getattr(self._cuda.get_device_properties(0), "L2_cache_size", 0)
        words = max(_MIN_FLUSH_BYTES, 2 * cache_bytes) // 4
        self._flush: Run = torch.empty(words, dtype=torch.int32, device="cuda").zero_
        self._capture_stream = self._cuda.Stream()
        self.is_spoiled = False
        """A capture broke off, which can leave PyTorch's allocator and generator in it for good."""

    def choose(self, run: Run, reset: Run | None, method: str | None) -> Stopwatch:
        """By ``method`` if that can time this function, so that several are timed alike."""
        before, wait = in_order(reset, self._flush), in_order(self._cuda.synchronize, gpu_wait())
        waited = by_clock(run, before, wait)
        if method == waited.method or self._escapes(in_order(reset, wait, run), wait):
            return waited
        events = self._by_events(run, before)
        if reset or method == events.method:  # a graph cannot leave `reset` out of its time
            return events
        time_ms, is_starved = self._probe(run)
        is_forced = method == "cuda_graph" or time_ms < _TINY_MS
        graph = self._by_graph(run) if time_ms < _SHORT_MS and (is_forced or is_starved) else None
        if graph is None:
            return events
        graph_ms = min(graph.take(_PROBES))
        if graph_ms < _EMPTY_MS:  # it launches nothing on PyTorch's stream
            return waited
        return graph if is_forced or graph_ms < time_ms / 2 else events

    def _event(self) -> Any:
        return self._cuda.Event(enable_timing=True)

    def _escapes(self, run: Run, wait: Run) -> bool:
        """Whether the GPU is still busy after the stream is done, where events would not see it."""
        for _ in range(_PROBES):  # once could be the scheduler
            run()
            self._cuda.current_stream().synchronize()
            began = time.perf_counter()
            wait()
            if (time.perf_counter() - began) * 1000 < _ESCAPED_MS:
                return False
        return True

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
        """None for a function that cannot be captured, such as one that waits for the GPU."""
        graph = self._cuda.CUDAGraph()
        self._cuda.synchronize()
        with self._cuda.stream(self._capture_stream), warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            with self._warning_of_waits():  # it also sets up what each stream needs once
                run()
            waits = any("called a synchronizing" in str(each.message) for each in said)
            is_captured = not waits and self._capture(graph, run)
        self._cuda.synchronize()
        if not is_captured:
            return None
        replays = self._by_events(graph.replay, self._flush)
        return Stopwatch("cuda_graph", lambda n: [ms / _GRAPH_CALLS for ms in replays.take(n)])

    def _capture(self, graph: Any, run: Run) -> bool:
        try:
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for _ in range(_GRAPH_CALLS):
                    run()
            finally:
                graph.capture_end()
        except Exception:
            self.is_spoiled = True
            return False
        return True

    @contextlib.contextmanager
    def _warning_of_waits(self) -> Iterator[None]:
        mode = self._cuda.get_sync_debug_mode()
        self._cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            self._cuda.set_sync_debug_mode(mode)
