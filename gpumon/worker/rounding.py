"""Telling rounding from bugs. Rounding is small and scattered, and a bug is biased or local.

The arrays here are NumPy's or PyTorch's, and ``library`` is that module.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

_RUN = 16
"""So many neighbours share a scale, and are tested for a bias together."""
_MOST_LOCAL_SCALE = 30
_SINGLE_SIGMAS = 14
_LOCAL_SIGMAS = 7
_SHARED_SIGMAS = 5
_BIAS_SIGMAS = 3
_SAMPLED = 5000
_SIGMAS_A_MEDIAN = 1.48


@dataclass(frozen=True)
class Rounding:
    """What a type's rounding can explain, in shares of the values' magnitude."""

    bias: float
    """Of the whole output."""
    local_bias: float
    """Of a few neighbours, or of a column, beside the rest."""
    scatter: float
    """The root mean square of the errors."""
    single: float
    """One value's error, however small the others' are."""
    step: float = 0.0
    """What a lone value may add to the bias, as it has no others to average with."""
    tiny: float = 0.0
    """The step between subnormal numbers. This one is absolute."""
    least_scatter: float = 0.0
    """With less, this type was not at work, and explains nothing."""


FLOAT64 = Rounding(1e-6, 2.5e-6, 2.5e-6, 2.5e-6)
FLOAT32 = Rounding(1e-4, 2.5e-4, 2.5e-4, 2.5e-4, step=1.5e-4, tiny=2.0**-126)
FLOAT16 = Rounding(0.004, 0.008, 0.008, 0.012, step=0.004, tiny=2.0**-24)
BFLOAT16 = Rounding(0.01, 0.012, 0.02, 0.04, step=0.004, tiny=2.0**-126)
FLOAT8_E4M3 = Rounding(0.012, 0.13, 0.13, 0.3, step=0.125, tiny=2.0**-9)
FLOAT8_E5M2 = Rounding(0.012, 0.26, 0.26, 0.55, step=0.25, tiny=2.0**-16)
# Tensor cores multiply float32 with 10 bits of mantissa. Triton cuts the rest off, which makes
# each product 0.07% too small.
TF32_ON_GPU = Rounding(0.003, 0.005, 0.005, 0.01)
TF32_ON_CPU = Rounding(9e-4, 0.003, 0.002, 0.004, least_scatter=2e-6)
ANY_PRECISION = replace(BFLOAT16, bias=0.0015)
"""A config may choose to work in 16 bits, whatever the type of its output."""


@dataclass(frozen=True)
class Fault:
    words: str = ""
    """Follows the output's name, unless single values are at fault."""
    wrong: Any = None
    """Which values those are."""


class Errors:
    """Those of a stretch of finite values, each in shares of its scale.

    ``typical`` is the magnitude of the whole output. ``width`` is that of its rows, or 0.
    Errors up to ``excused`` are none.
    """

    def __init__(
        self, actual: Any, expected: Any, typical: float, width: int, excused: float, library: Any
    ) -> None:
        self._library, self._width, self._count = library, width, len(expected)
        error, expected = self._in_runs(actual - expected), self._in_runs(expected)
        if excused:
            error = library.where(abs(error) > excused, error * (1 - excused / abs(error)), 0)
        scale = self._scales(abs(expected), typical)
        share, weight = error / scale, expected / scale
        self._sizes = abs(share)
        self._leanings, self._weights = (share * weight.conj()).real, abs(weight) ** 2
        total_weight = max(1.0, float(self._weights.sum()))
        squares = float((self._sizes**2).sum())
        self._bias = float(self._leanings.sum()) / total_weight
        self._offset = float(share.sum().real) / self._count
        self._scatter = math.sqrt(squares / self._count)
        self._unbiased = math.sqrt(max(0.0, squares / total_weight - self._bias * self._bias))

    def fault(self, rounding: Rounding) -> Fault | None:
        if self._unbiased < rounding.least_scatter:
            return Fault("is off by more than rounding explains")
        most = max(rounding.single, _SINGLE_SIGMAS * min(self._scatter, rounding.scatter))
        wrong = ~(self._sizes <= most)
        if wrong.any():
            return Fault(wrong=wrong.reshape(-1)[: self._count])
        if self._scatter > rounding.scatter and abs(self._bias) < self._scatter / 2:
            return Fault(f"is off by {_percent(self._scatter)} on average")
        return self.bias_beyond(rounding)

    def bias_beyond(self, rounding: Rounding) -> Fault | None:
        chance = _BIAS_SIGMAS * min(self._unbiased, rounding.scatter) / math.sqrt(self._count)
        most = rounding.bias + rounding.step / self._count + chance
        if abs(self._bias) > most:
            return Fault(f"is {_leaning(self._bias)} on average")
        if abs(self._offset) > most:
            return Fault(f"is shifted by {_percent(self._offset)} of its magnitude")
        groups = [("some neighbouring values", self._leanings.sum(1), self._weights.sum(1))]
        if self._width and self._count >= _RUN * self._width:
            rows = (each.reshape(-1)[: self._count] for each in (self._leanings, self._weights))
            leanings, weights = (each.reshape(-1, self._width).sum(0) for each in rows)
            groups.append(("a column", leanings, weights))
        # Neighbours share errors too, such as that of a softmax's largest term.
        some = self._sizes.reshape(-1)[: self._count : self._count // _SAMPLED | 1]
        shared = _SHARED_SIGMAS * _SIGMAS_A_MEDIAN * float(self._library.median(some))
        for where, leanings, weights in groups:
            is_telling = weights > _RUN / 4
            if len(biases := leanings[is_telling] / weights[is_telling] - self._bias):
                sigma = _SIGMAS_A_MEDIAN * float(self._library.median(abs(biases)))
                worst = float(biases[abs(biases).argmax()])
                if abs(worst) > max(rounding.local_bias, _LOCAL_SIGMAS * sigma, shared):
                    return Fault(f"is {_leaning(worst + self._bias)} in {where}")
        return None

    def _in_runs(self, values: Any) -> Any:
        if missing := -len(values) % _RUN:
            values = self._library.concatenate([values, *[values[:1] * 0] * missing])
        return values.reshape(-1, _RUN)

    def _scales(self, sizes: Any, typical: float) -> Any:
        """A value near zero is what cancellation left of ones as large as its neighbours.

        The largest of those does not count, since it may be a mask's constant.
        """
        library = self._library
        others = library.where(sizes < library.amax(sizes, 1)[:, None], sizes, 0)
        local = others.sum(1) / (others > 0).sum(1).clip(1, None)
        least = typical or 1e-30
        return library.maximum(sizes, local.clip(least, _MOST_LOCAL_SCALE * least)[:, None])


def _percent(share: float) -> str:
    return f"{abs(share) * 100:.2g}%"


def _leaning(bias: float) -> str:
    return f"{_percent(bias)} too {'large' if bias > 0 else 'small'}"
