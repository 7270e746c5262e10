"""Which kernels and config values leave memory behind, and which need the most at once."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from gpumon.protocol.events import Trial
from gpumon.protocol.records import Footprint
from gpumon.units import format_kernel

_Row = tuple[int, ...]
_MAX_VALUES = 64
"""A parameter with more values than this is an index, and no cause."""


@dataclass
class Cause:
    """The trials of a kernel, or those of them that have one value of one parameter."""

    kernel: str
    values: dict[str, Any]
    trials: int = 0
    counted: int = 0
    """Those that count towards what was left: not a worker's first, and not one that died."""
    left_bytes: int = 0
    peak_bytes: int = 0
    peaks_bytes: int = 0
    """The sum of its trials' peaks, on the host and the GPU."""
    gpu_left_bytes: int | None = None
    gpu_peak_bytes: int | None = None
    split: int = 0
    """The trials in the next two sums. An earlier release's overview has only their total."""
    host_peaks_bytes: int = 0
    gpu_peaks_bytes: int = 0

    @property
    def label(self) -> str:
        return format_kernel(self.kernel, self.values)

    @property
    def left_bytes_per_trial(self) -> float | None:
        return self.left_bytes / self.counted if self.counted else None

    @property
    def gpu_left_bytes_per_trial(self) -> float | None:
        known = self.counted and self.gpu_left_bytes is not None
        return (self.gpu_left_bytes or 0) / self.counted if known else None

    @property
    def mean_peak_bytes(self) -> float | None:
        """On the host."""
        if not self.gpu_peak_bytes:
            return self.peaks_bytes / self.trials
        return self.host_peaks_bytes / self.split if self.split else None

    @property
    def mean_gpu_peak_bytes(self) -> float | None:
        known = self.split and self.gpu_peak_bytes is not None
        return self.gpu_peaks_bytes / self.split if known else None

    def merge(self, other: "Cause") -> None:
        self.trials += other.trials
        self.counted += other.counted
        self.left_bytes += other.left_bytes
        self.peaks_bytes += other.peaks_bytes
        self.split += other.split
        self.host_peaks_bytes += other.host_peaks_bytes
        self.gpu_peaks_bytes += other.gpu_peaks_bytes
        self.peak_bytes = max(self.peak_bytes, other.peak_bytes)
        if other.gpu_left_bytes is not None:
            self.gpu_left_bytes = (self.gpu_left_bytes or 0) + other.gpu_left_bytes
        if other.gpu_peak_bytes is not None:
            self.gpu_peak_bytes = max(self.gpu_peak_bytes or 0, other.gpu_peak_bytes)

    def add(self, rows: list[_Row]) -> None:
        peaks, gpu_peaks, has_gpu_peak, counted, left, gpu_left, has_gpu_left = zip(
            *rows, strict=True
        )
        self.trials += len(rows)
        self.peak_bytes = max(self.peak_bytes, *peaks)
        self.peaks_bytes += sum(peaks) + sum(gpu_peaks)
        self.split += len(rows)
        self.host_peaks_bytes += sum(peaks)
        self.gpu_peaks_bytes += sum(gpu_peaks)
        self.counted += sum(counted)
        self.left_bytes += sum(left)
        if any(has_gpu_peak):
            self.gpu_peak_bytes = max(self.gpu_peak_bytes or 0, *gpu_peaks)
        if any(has_gpu_left):
            self.gpu_left_bytes = (self.gpu_left_bytes or 0) + sum(gpu_left)


def _row(memory: Footprint) -> _Row:
    """As numbers that add up, since a trial counts towards a cause for each of its parameters."""
    counts = memory.left_bytes is not None and not memory.first
    return (
        *(memory.peak_bytes or 0, memory.gpu_peak_bytes or 0, memory.gpu_peak_bytes is not None),
        *(counts, counts * (memory.left_bytes or 0), counts * (memory.gpu_left_bytes or 0)),
        counts and memory.gpu_left_bytes is not None,
    )


@dataclass
class Causes:
    kernels: dict[str, Cause] = field(default_factory=dict)
    parameters: dict[str, dict[str, dict[str, Cause]]] = field(default_factory=dict)
    """By kernel, parameter and value."""
    trimmed_bytes: int = 0

    def add(self, trials: Iterable[Trial]) -> "Causes":
        of_kernels: defaultdict[str, list[_Row]] = defaultdict(list)
        of_values: dict[tuple[str, str, str], tuple[Any, list[_Row]]] = {}
        for trial in trials:
            if trial.outcome.footprint is None:
                continue
            self.trimmed_bytes += trial.outcome.footprint.trimmed_bytes or 0
            candidate, row = trial.candidate, _row(trial.outcome.footprint)
            of_kernels[kernel := candidate.kernel].append(row)
            for name, value in (*candidate.config.items(), *candidate.shape.items()):
                if (key := (kernel, name, repr(value))) in of_values:
                    of_values[key][1].append(row)
                else:
                    of_values[key] = value, [row]
        for kernel, rows in of_kernels.items():
            self.kernels.setdefault(kernel, Cause(kernel, {})).add(rows)
        for (kernel, name, text), (value, rows) in of_values.items():
            by_value = self.parameters.setdefault(kernel, {}).setdefault(name, {})
            if len(by_value) <= _MAX_VALUES:
                by_value.setdefault(text, Cause(kernel, {name: value})).add(rows)
        return self

    @classmethod
    def merge(cls, parts: Iterable["Causes"]) -> "Causes":
        merged = cls()
        for own in parts:
            merged.trimmed_bytes += own.trimmed_bytes
            for kernel, cause in own.kernels.items():
                merged.kernels.setdefault(kernel, Cause(kernel, {})).merge(cause)
                named = merged.parameters.setdefault(kernel, {})
                for name, by_value in own.parameters.get(kernel, {}).items():
                    sums = named.setdefault(name, {})
                    for text, each in by_value.items():
                        sums.setdefault(text, Cause(kernel, each.values)).merge(each)
        return merged

    def ranked(self, by_peak: bool = False) -> list[Cause]:
        """By what one trial leaves behind on the host and the GPU, or by its mean peak.

        The highest peak would not do: every value of the one worst config shares it.
        """
        causes = list(self.kernels.values())
        for by_value in (each for named in self.parameters.values() for each in named.values()):
            causes += by_value.values() if 1 < len(by_value) <= _MAX_VALUES else ()

        def size(cause: Cause) -> tuple[float, float]:
            left = (cause.left_bytes_per_trial or 0) + (cause.gpu_left_bytes_per_trial or 0)
            peak = cause.peaks_bytes / cause.trials
            return (peak, left) if by_peak else (left, peak)

        return sorted(causes, key=size, reverse=True)
