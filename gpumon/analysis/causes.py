"""Which kernels and config values leave memory behind, and which need the most at once."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from gpumon.protocol import Trial
from gpumon.units import format_kernel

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
    def mean_peak_bytes(self) -> float:
        return self.peaks_bytes / self.trials

    def add(self, trial: Trial) -> None:
        footprint = trial.outcome.footprint
        assert footprint
        self.trials += 1
        self.peak_bytes = max(self.peak_bytes, footprint.peak_bytes or 0)
        self.peaks_bytes += (footprint.peak_bytes or 0) + (footprint.gpu_peak_bytes or 0)
        if footprint.gpu_peak_bytes is not None:
            self.gpu_peak_bytes = max(self.gpu_peak_bytes or 0, footprint.gpu_peak_bytes)
        if footprint.left_bytes is not None and not footprint.first:
            self.counted += 1
            self.left_bytes += footprint.left_bytes
            if footprint.gpu_left_bytes is not None:
                self.gpu_left_bytes = (self.gpu_left_bytes or 0) + footprint.gpu_left_bytes


@dataclass
class Causes:
    kernels: dict[str, Cause] = field(default_factory=dict)
    parameters: dict[str, dict[str, dict[str, Cause]]] = field(default_factory=dict)
    """By kernel, parameter and value."""

    def add(self, trials: Iterable[Trial]) -> "Causes":
        for trial in trials:
            if trial.outcome.footprint is None:
                continue
            candidate, kernel = trial.candidate, trial.candidate.kernel
            if kernel not in self.kernels:
                self.kernels[kernel], self.parameters[kernel] = Cause(kernel, {}), {}
            self.kernels[kernel].add(trial)
            for name, value in (*candidate.config.items(), *candidate.shape.items()):
                by_value = self.parameters[kernel].setdefault(name, {})
                if len(by_value) <= _MAX_VALUES:
                    if (key := repr(value)) not in by_value:
                        by_value[key] = Cause(kernel, {name: value})
                    by_value[key].add(trial)
        return self

    def ranked(self, by_peak: bool = False) -> list[Cause]:
        """By what one trial leaves behind on the host and the GPU, or by its mean peak.

        The highest peak would not do: every value of the one worst config shares it.
        """
        causes = list(self.kernels.values())
        for by_value in (each for named in self.parameters.values() for each in named.values()):
            causes += by_value.values() if 1 < len(by_value) <= _MAX_VALUES else ()

        def size(cause: Cause) -> tuple[float, float]:
            left = (cause.left_bytes_per_trial or 0) + (cause.gpu_left_bytes_per_trial or 0)
            return (cause.mean_peak_bytes, left) if by_peak else (left, cause.mean_peak_bytes)

        return sorted(causes, key=size, reverse=True)
