"""What a worker knows of its own memory: PyTorch's allocator, and each candidate's footprint.

It never initialises CUDA, and never resets the allocator's peaks, which the spec may be using.
"""

import _thread
import contextlib
import ctypes
import sys
import time
from collections.abc import Callable
from pathlib import Path

from gpumon.protocol import metrics
from gpumon.sensors.files import field, read_bytes
from gpumon.units import MIB
from gpumon.worker.channel import Json
from gpumon.worker.native import loaded_library

_BYTES = {
    metrics.ALLOCATED: "allocated_bytes",
    metrics.ACTIVE: "active_bytes",
    metrics.RESERVED: "reserved_bytes",
    metrics.INACTIVE_SPLIT: "inactive_split_bytes",
}
_COUNTS = {metrics.RETRIES: "num_alloc_retries", metrics.OOMS: "num_ooms"}
_PEAK = "peak"
_STATUS = "/proc/self/status"
_TRIM_EVERY_BYTES = 8 * MIB


def read_allocators() -> dict[int, Json]:
    """By PyTorch's device number, for each GPU on which this process has ever held memory."""
    found = {}
    with contextlib.suppress(Exception):  # a half-imported torch, or a poisoned context
        cuda = sys.modules["torch"].cuda
        for ordinal in range(cuda.device_count() if cuda.is_initialized() else 0):
            stats = cuda.memory_stats_as_nested_dict(ordinal)
            if not stats["reserved_bytes"]["all"]["peak"]:
                continue
            figures = {name: stats[key]["all"]["current"] for name, key in _BYTES.items()}
            figures |= {name: stats[key] for name, key in _COUNTS.items()}
            if cuda.get_allocator_backend() != "native":  # it leaves these at 0
                figures |= dict.fromkeys((metrics.INACTIVE_SPLIT, *_COUNTS))
            found[ordinal] = {**figures, _PEAK: stats["allocated_bytes"]["all"]["peak"]}
    return found


def count_ooms() -> int:
    """How often the allocator has raised, whoever caught that."""
    return sum(figures[metrics.OOMS] or 0 for figures in read_allocators().values())


def _total(allocators: dict[int, Json], name: str) -> int:
    return sum(figures[name] for figures in allocators.values())


def _without_peak(figures: Json) -> Json:
    return {name: figures[name] for name in metrics.OF_ALLOCATORS}


def _private_bytes() -> int:
    return field(read_bytes(_STATUS), b"RssAnon:") or 0


class MemoryWatch:
    def __init__(self, send: Callable[[dict[int, Json]], None], interval_s: float) -> None:
        self._send, self._interval_s = send, interval_s
        self._is_sampling = False
        self._is_first = True
        self._rss_before: int | None = None
        self._knows_peak = False
        self._before: dict[int, Json] = {}
        self._most_seen_bytes = 0
        self._trimmed_to_bytes = _private_bytes()

    def look(self) -> dict[int, Json]:
        """Report the allocator now, and from now on at every interval."""
        allocators = read_allocators()
        if allocators:
            held_bytes = _total(allocators, metrics.ALLOCATED)
            self._most_seen_bytes = max(self._most_seen_bytes, held_bytes)
            self._send({ordinal: _without_peak(each) for ordinal, each in allocators.items()})
            if not self._is_sampling:  # a worker that uses no GPU never has a second thread
                self._is_sampling = True
                _thread.start_new_thread(self._sample, ())
        return allocators

    def begin(self) -> None:
        try:
            Path("/proc/self/clear_refs").write_bytes(b"5")  # resets only the peak RSS
            self._knows_peak = True
        except OSError:
            self._knows_peak = False
        self._rss_before = field(read_bytes(_STATUS), b"VmRSS:")
        self._before, self._most_seen_bytes = read_allocators(), 0

    def end(self) -> Json:
        """The footprint since ``begin``."""
        status, before, after = read_bytes(_STATUS), self._before, self.look()
        if trimmed_bytes := self._trim(field(status, b"RssAnon:") or 0):
            status = read_bytes(_STATUS)
        rss_bytes, peak_rss_bytes = field(status, b"VmRSS:"), field(status, b"VmHWM:")
        footprint: Json = {"first": self._is_first, "trimmed_bytes": trimmed_bytes}
        self._is_first = False
        if self._rss_before and rss_bytes is not None:
            footprint["left_bytes"] = rss_bytes - self._rss_before
            if self._knows_peak and peak_rss_bytes is not None:
                footprint["peak_bytes"] = max(0, peak_rss_bytes - self._rss_before)
        if after:
            held_bytes = _total(before, metrics.ALLOCATED)
            # The allocator's peak is for the worker's whole life. Unless this candidate set a new
            # one, its own is only known to be at least the most that was seen.
            peak_bytes = _total(after, _PEAK)
            exact = peak_bytes > _total(before, _PEAK) or self._most_seen_bytes == peak_bytes
            most_bytes = peak_bytes if exact else self._most_seen_bytes
            footprint["gpu_left_bytes"] = left_bytes = _total(after, metrics.ALLOCATED) - held_bytes
            reserved_bytes = _total(after, metrics.RESERVED) - _total(before, metrics.RESERVED)
            footprint["gpu_cache_left_bytes"] = reserved_bytes - left_bytes
            footprint["gpu_peak_bytes"] = max(0, most_bytes - held_bytes)
            footprint["gpu_peak_exact"] = exact and len(after) == 1
        return footprint

    def _trim(self, private_bytes: int) -> int | None:
        """Give back the heap that malloc keeps though it is free, so that no restart is needed."""
        self._trimmed_to_bytes = min(self._trimmed_to_bytes, private_bytes)
        if private_bytes < self._trimmed_to_bytes + _TRIM_EVERY_BYTES:
            return None
        with contextlib.suppress(AttributeError):  # only glibc has it
            loaded_library().malloc_trim(ctypes.c_size_t(0))
        self._trimmed_to_bytes = _private_bytes()
        return max(0, private_bytes - self._trimmed_to_bytes) or None

    def _sample(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                time.sleep(self._interval_s)
                self.look()
