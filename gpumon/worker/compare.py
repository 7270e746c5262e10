"""Comparing an output with its reference: tensors, arrays, numbers, and nests of them."""

import cmath
import contextlib
import math
import sys
from collections.abc import Mapping
from typing import Any

from gpumon.spec import Case

_DEFAULT_RTOL = {"float64": 1e-6, "complex128": 1e-6, "float16": 1e-2, "bfloat16": 3e-2}
_FLOAT32_RTOL = 1e-4
_TF32_RTOL = 1e-2  # GPUs multiply float32 matrices with a 10-bit mantissa unless told otherwise
_FLOAT8_RTOL = 0.15
_CHUNK = 1 << 22  # values compared at a time, so that checking needs little memory of its own
_SAMPLED = 5000


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)


def compare(actual: Any, expected: Any, case: Case, where: str = "output") -> str | None:
    """What is wrong with ``actual``, if anything."""
    if actual is None and expected is not None:
        return f"{where} is None: run() must return its result to be checked"
    if any(is_tensor(value) or is_array(value) for value in (actual, expected)):
        return _compare_arrays(actual, expected, case, where)
    if isinstance(expected, Mapping) and isinstance(actual, Mapping):
        if actual.keys() != expected.keys():
            return f"{where} has the keys {list(actual)}, not {list(expected)}"
        pairs = ((key, actual[key], expected[key]) for key in expected)
    elif isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
        if len(actual) != len(expected):
            return f"{where} has {len(actual)} items, not {len(expected)}"
        pairs = ((index, actual[index], item) for index, item in enumerate(expected))
    else:
        return _compare_scalars(actual, expected, case, where)
    problems = (compare(mine, theirs, case, f"{where}[{key!r}]") for key, mine, theirs in pairs)
    return next(filter(None, problems), None)


def _compare_scalars(actual: Any, expected: Any, case: Case, where: str) -> str | None:
    right = actual == expected
    if not right and all(isinstance(value, int | float | complex) for value in (actual, expected)):
        # A Python float is often a float32 sum that went through .item().
        whole = isinstance(actual, int) and isinstance(expected, int)
        rtol = case.rtol if case.rtol is not None else 0 if whole else _FLOAT32_RTOL
        atol = case.atol if case.atol is not None else 0 if whole else 1e-12
        with contextlib.suppress(OverflowError):
            allowed = atol + rtol * abs(expected)
            right = cmath.isfinite(expected) and abs(actual - expected) <= allowed
    return None if right else f"{where} is {actual!r:.80}, not {expected!r:.80}"


def default_rtol(value: Any) -> float:
    dtype = str(value.dtype).removeprefix("torch.")
    if "float" not in dtype and "complex" not in dtype:
        return 0.0
    if dtype.startswith("float8"):
        return _FLOAT8_RTOL
    return _DEFAULT_RTOL.get(dtype, _TF32_RTOL if getattr(value, "is_cuda", 0) else _FLOAT32_RTOL)


def _compare_arrays(actual: Any, expected: Any, case: Case, where: str) -> str | None:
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
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    type_rtol = max(default_rtol(actual), default_rtol(expected))
    rtol = type_rtol if case.rtol is None else case.rtol
    atol = case.atol if case.atol is not None else rtol and 1.5 * rtol * _typical(expected)
    count, example = 0, ""
    for start in range(0, len(expected), _CHUNK):
        mine, theirs = actual[start : start + _CHUNK], expected[start : start + _CHUNK]
        if tensor is not None:
            mine, theirs = mine.to(tensor.device), theirs.to(tensor.device)
        if type_rtol or rtol or atol:
            mine, theirs = _widen(mine, library), _widen(theirs, library)
            with library.errstate(all="ignore") if tensor is None else contextlib.nullcontext():
                close = library.isfinite(theirs) & (abs(mine - theirs) <= atol + rtol * abs(theirs))
            wrong = ~(close | (mine == theirs))
        else:
            wrong = mine != theirs
        count += int(wrong.sum())
        if count and not example:
            pair = (each[wrong][:1].tolist()[0] for each in (mine, theirs))
            example = " for ".join(f"{x:.6g}" if isinstance(x, float) else str(x) for x in pair)
    if not count:
        return None
    return (
        f"{count:,} of {len(expected):,} values of {where} are wrong, such as {example} "
        f"(rtol {rtol:.3g}, atol {atol:.3g})"
    )


def _typical(values: Any) -> float:
    """The magnitude that rounding errors follow.

    A mask's huge value must not excuse errors in all the rest. So each distinct value counts once,
    and the mean is held to ten times their first decile.
    """
    sample = values[:: len(values) // _SAMPLED | 1].tolist()
    sizes = sorted({abs(value) for value in sample if 0 < abs(value) < math.inf})
    return min(sum(sizes) / len(sizes), 10 * sizes[len(sizes) // 10]) if sizes else 0.0


def _widen(values: Any, library: Any) -> Any:
    dtype = str(values.dtype)
    if "complex" in dtype or "float32" in dtype:
        return values
    wide = library.float32 if "float" in dtype and "float64" not in dtype else library.float64
    return values.to(wide) if is_tensor(values) else values.astype(wide)
