"""Comparing an output with another: tensors, arrays, numbers, and nests of them."""

import array
import cmath
import contextlib
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from types import SimpleNamespace
from typing import Any

from gpumon.spec import Case
from gpumon.worker import rounding
from gpumon.worker.rounding import Errors, Fault, Rounding

# By the start of a type's name, coarsest first. The number is the rtol that goes with an atol.
_TYPES = {
    "float8_e5": (rounding.FLOAT8_E5M2, 0.15),
    "float8": (rounding.FLOAT8_E4M3, 0.15),
    "bfloat16": (rounding.BFLOAT16, 3e-2),
    "float16": (rounding.FLOAT16, 1e-2),
    "complex32": (rounding.FLOAT16, 1e-2),
    "float32": (rounding.FLOAT32, 1e-4),
    "complex64": (rounding.FLOAT32, 1e-4),
    "float": (rounding.FLOAT64, 1e-6),
    "complex": (rounding.FLOAT64, 1e-6),
}
_FLOAT_RTOL = 1e-4  # a Python float is often a float32 sum that went through .item()
_TF32_RTOL = 1e-2
CHUNK = 1 << 20  # values handled at a time, so that checking needs little memory of its own
_SAMPLED = 5000


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)


def opened(value: Any) -> Any:
    """A record as a dict, a set as a list, and another library's array as NumPy's."""
    if is_array(value) and value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    if is_array(value) or is_tensor(value):
        return value
    for method in ("numpy", "__array__"):
        if hasattr(type(value), method):
            with contextlib.suppress(TypeError):  # CuPy will not leave its GPU unasked
                return getattr(value, method)()
    if is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name, None) for f in fields(value) if f.compare}
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if isinstance(value, array.array | memoryview):
        return value.tolist()
    if isinstance(value, set | frozenset) and set(map(type, value)) in ({int}, {str}):
        return sorted(value)
    return value


def _coarsest(*arrays: Any) -> str | None:
    names = tuple(str(each.dtype).removeprefix("torch.") for each in arrays)
    return next((kind for kind in _TYPES if any(name.startswith(kind) for name in names)), None)


def rounding_of(values: Any) -> Rounding | None:
    """None for a type that does not round, such as an integer."""
    kind = _coarsest(values)
    return _TYPES[kind][0] if kind else None


def compare(actual: Any, expected: Any, case: Case) -> str | None:
    """What is wrong with ``actual``, if anything."""
    return OutputComparison(case.rtol, case.atol).problem(actual, expected)


@dataclass(frozen=True)
class OutputComparison:
    rtol: float | None = None
    atol: float | None = None
    nan_matches_nan: bool = False
    any_precision: bool = False
    """Whether either side may have worked in 16 bits, whatever its type."""

    def problem(self, actual: Any, expected: Any, where: str = "output") -> str | None:
        actual, expected = opened(actual), opened(expected)
        if actual is None and expected is not None:
            return f"{where} is None: run() must return its result to be checked"
        if any(is_tensor(value) or is_array(value) for value in (actual, expected)):
            return self._of_arrays(actual, expected, where)
        if isinstance(expected, Mapping) and isinstance(actual, Mapping):
            if actual.keys() != expected.keys():
                return f"{where} has the keys {list(actual)}, not {list(expected)}"
            pairs = ((key, actual[key], expected[key]) for key in expected)
        elif isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
            if len(actual) != len(expected):
                return f"{where} has {len(actual)} items, not {len(expected)}"
            pairs = ((index, actual[index], item) for index, item in enumerate(expected))
        else:
            return self._of_scalars(actual, expected, where)
        problems = (self.problem(mine, theirs, f"{where}[{key!r}]") for key, mine, theirs in pairs)
        return next(filter(None, problems), None)

    def _of_scalars(self, actual: Any, expected: Any, where: str) -> str | None:
        pair, right = (actual, expected), actual == expected
        if not right and all(isinstance(value, int | float | complex) for value in pair):
            whole = all(isinstance(value, int) for value in pair)
            with contextlib.suppress(OverflowError):
                rtol = _rtol_by_bits(*pair) if self.any_precision else _FLOAT_RTOL
                rtol = self.rtol if self.rtol is not None else 0 if whole else rtol
                atol = self.atol if self.atol is not None else 0 if whole else 1e-12
                allowed = atol + rtol * abs(expected)
                right = cmath.isfinite(expected) and abs(actual - expected) <= allowed
                right |= self.nan_matches_nan and all(map(cmath.isnan, pair))
        return None if right else f"{where} is {actual!r:.80}, not {expected!r:.80}"

    def _of_arrays(self, actual: Any, expected: Any, where: str) -> str | None:
        tensor = next(filter(is_tensor, (actual, expected)), None)
        library = sys.modules["numpy" if tensor is None else "torch"]
        try:
            if tensor is None:
                actual, expected = library.asarray(actual), library.asarray(expected)
            else:
                actual, expected = (library.as_tensor(each).detach() for each in (actual, expected))
        except (TypeError, ValueError):
            return f"{where} is a {type(actual).__name__}, not a {type(expected).__name__}"
        if tuple(actual.shape) != tuple(expected.shape):
            return f"{where} has the shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
        size, count, example = math.prod(expected.shape), 0, ""
        if self.any_precision and size == 1 and _coarsest(actual, expected):
            if not self._of_scalars(actual.item(), expected.item(), where):
                return None
            return OutputComparison(self.rtol, self.atol).problem(actual, expected, where)
        with library.errstate(all="ignore") if tensor is None else contextlib.nullcontext():
            for fault, mine, theirs in self._faults(actual, expected, library):
                if fault.wrong is None and not count:
                    return f"{where} {fault.words}"
                if fault.wrong is not None:
                    count += int(fault.wrong.sum())
                    example = example or _example(mine[fault.wrong], theirs[fault.wrong])
        if not count:
            return None
        return f"{count:,} of {size:,} values of {where} are wrong, such as {example}"

    def _faults(self, actual: Any, expected: Any, library: Any) -> Iterator[tuple[Fault, Any, Any]]:
        """Each with the stretch of both arrays that it is in."""
        kind, sides = _coarsest(actual, expected), (actual, expected)
        on_gpu = next((each for each in sides if getattr(each, "is_cuda", False)), None)
        roundings, rtol = self._allowances(kind, on_gpu is not None, expected.ndim > 1)
        width = expected.shape[-1] if expected.ndim > 1 and expected.shape[-1] <= CHUNK else 0
        actual, expected = actual.reshape(-1), expected.reshape(-1)
        is_exact = not (kind or rtol or self.atol)
        typical = 0.0 if is_exact else _typical(expected)
        step = CHUNK - CHUNK % (width or 1)
        for start in range(0, len(expected), step):
            mine, theirs = actual[start : start + step], expected[start : start + step]
            if on_gpu is not None:
                mine, theirs = mine.to(on_gpu.device), theirs.to(on_gpu.device)
            if kind and kind.startswith("float8") and self.rtol is None:
                mine, theirs = _both_in_float8(mine, theirs)
            if not is_exact:
                mine, theirs = widen(mine, library), widen(theirs, library)
            differs = mine != theirs
            if self.nan_matches_nan:
                differs &= (mine == mine) | (theirs == theirs)
            if not int(differs.sum()):
                continue
            if roundings and self.atol is None:  # the usual case, for a fraction of the work
                small = roundings[0].bias / 4 * (abs(theirs) + typical)
                if bool((abs(mine - theirs) < small).all()):
                    continue
            wrong = differs
            if not is_exact:
                is_close = library.isfinite(mine) & library.isfinite(theirs)
                if self.rtol is not None or self.atol is not None:
                    atol = 1.5 * rtol * typical if self.atol is None else self.atol
                    is_close &= abs(mine - theirs) <= atol + rtol * abs(theirs)
                wrong = differs & ~is_close
            if int(wrong.sum()):
                yield Fault(wrong=wrong), mine, theirs
            elif roundings:
                finite = (library.where(is_close, each, 0) for each in (mine, theirs))
                excused = max(roundings[0].tiny, self.atol or 0)
                errors = Errors(next(finite), next(finite), typical, width, excused, library)
                judge = errors.fault if self.atol is None else errors.bias_beyond
                if (fault := judge(roundings[0])) and all(map(judge, roundings[1:])):
                    yield fault, mine, theirs

    def _allowances(
        self, kind: str | None, on_gpu: bool, is_matrix: bool
    ) -> tuple[list[Rounding], float]:
        """The roundings, of which one must explain the errors, and the rtol in force."""
        if self.rtol is not None or kind is None:
            return [], self.rtol or 0.0
        own, rtol = _TYPES[kind]
        roundings = [own]
        if own is rounding.FLOAT32 and on_gpu:
            roundings, rtol = [rounding.TF32_ON_GPU], _TF32_RTOL
        elif own is rounding.FLOAT32 and is_matrix:
            roundings.append(rounding.TF32_ON_CPU)
        return roundings + [rounding.ANY_PRECISION] * self.any_precision, rtol


ALIKE = OutputComparison(nan_matches_nan=True)
"""For two outputs of which neither is a reference."""


def _rtol_by_bits(*numbers: complex) -> float:
    """A number that 8 or 11 bits can hold has probably been through bfloat16 or float16."""
    mantissas = [math.frexp(abs(each))[0] for each in numbers]
    if all((each * 2**8).is_integer() for each in mantissas):
        return 0.014
    return 0.005 if any((each * 2**11).is_integer() for each in mantissas) else 0.001


def _example(mine: Any, theirs: Any) -> str:
    pair = (each[:1].tolist()[0] for each in (mine, theirs))
    return " for ".join(f"{x:.6g}" if isinstance(x, float) else str(x) for x in pair)


def _both_in_float8(*sides: Any) -> list[Any]:
    """Its steps are so wide that values which lie close together all round the same way."""
    dtype = next(each.dtype for each in sides if "float8" in str(each.dtype))
    return [each.to(dtype) if is_tensor(each) else each.astype(dtype) for each in sides]


def _typical(values: Any) -> float:
    """The magnitude that rounding errors follow.

    A mask's huge value must not excuse errors in all the rest. So each distinct value counts once,
    and the mean is held to ten times their first decile.
    """
    sample = values[:: len(values) // _SAMPLED | 1].tolist()
    sizes = sorted({abs(value) for value in sample if 0 < abs(value) < math.inf})
    return min(sum(sizes) / len(sizes), 10 * sizes[len(sizes) // 10]) if sizes else 0.0


def widen(values: Any, library: Any) -> Any:
    dtype = str(values.dtype)
    if "complex" in dtype or "float32" in dtype:
        return values
    wide = library.float32 if "float" in dtype and "float64" not in dtype else library.float64
    return values.to(wide) if is_tensor(values) else values.astype(wide)
