"""Checking an output against its reference: tensors, arrays, numbers, and nests of them."""

import cmath
import contextlib
import copy
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gpumon.spec import Case

_DEFAULT_RTOL = {"float64": 1e-6, "complex128": 1e-6, "float16": 1e-2, "bfloat16": 3e-2}
_FLOAT32_RTOL = 1e-4
_TF32_RTOL = 1e-2  # GPUs multiply float32 matrices with a 10-bit mantissa unless told otherwise
_FLOAT8_RTOL = 0.15
_INTEGER_POISON = 113


class Wrong(Exception):
    """The output is not the reference's."""


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)


def _snapshot(value: Any) -> Any:
    if _is_tensor(value):
        return value.detach().clone()
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_snapshot(item) for item in value]
    return copy.copy(value) if _is_array(value) or isinstance(value, bytearray) else value


def compare(actual: Any, expected: Any, case: Case, where: str = "output") -> str | None:
    """What is wrong with ``actual``, if anything."""
    if actual is None and expected is not None:
        return f"{where} is None: run() must return its result to be checked"
    if any(_is_tensor(value) or _is_array(value) for value in (actual, expected)):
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
        whole = isinstance(actual, int) and isinstance(expected, int)
        rtol = case.rtol if case.rtol is not None else 0 if whole else _DEFAULT_RTOL["float64"]
        atol = case.atol if case.atol is not None else 0 if whole else 1e-12
        with contextlib.suppress(OverflowError):
            right = cmath.isfinite(expected) and abs(actual - expected) <= atol + rtol * abs(
                expected
            )
    return None if right else f"{where} is {actual!r:.80}, not {expected!r:.80}"


def _default_rtol(value: Any) -> float:
    dtype = str(value.dtype).removeprefix("torch.")
    if "float" not in dtype and "complex" not in dtype:
        return 0.0
    if dtype.startswith("float8"):
        return _FLOAT8_RTOL
    return _DEFAULT_RTOL.get(dtype, _TF32_RTOL if getattr(value, "is_cuda", 0) else _FLOAT32_RTOL)


def _compare_arrays(actual: Any, expected: Any, case: Case, where: str) -> str | None:
    tensor = next(filter(_is_tensor, (actual, expected)), None)
    library = sys.modules["numpy" if tensor is None else "torch"]
    try:
        if tensor is None:
            actual, expected = library.asarray(actual), library.asarray(expected)
        else:
            actual = library.as_tensor(actual, device=tensor.device).detach()
            expected = library.as_tensor(expected, device=tensor.device).detach()
    except (TypeError, ValueError):
        return f"{where} is a {type(actual).__name__}, not a {type(expected).__name__}"
    if tuple(actual.shape) != tuple(expected.shape):
        return f"{where} has the shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    default_rtol = max(_default_rtol(actual), _default_rtol(expected))
    rtol = default_rtol if case.rtol is None else case.rtol
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    atol = case.atol or 0.0
    if not (default_rtol or rtol or atol):
        wrong = actual != expected
    else:
        actual, expected = _widen(actual, library), _widen(expected, library)
        with _quietly(library):
            finite = library.isfinite(expected)
            magnitude = library.nan_to_num(abs(expected), nan=0.0, posinf=0.0)
            if case.atol is None and len(magnitude):
                # Rounding errors follow the size of the typical value, not of each one. A cap at
                # the median keeps a few huge values, such as a mask's, from excusing all the rest.
                typical = float(library.median(magnitude[:: len(magnitude) // 9973 + 1]))
                mean = float(magnitude.mean())
                atol = rtol * 1.5 * (min(mean, 10 * typical) if typical else mean)
            close = finite & (abs(actual - expected) <= atol + rtol * magnitude)
            wrong = ~(close | (actual == expected))
    count = int(wrong.sum())
    if not count:
        return None
    mine, theirs = actual[wrong][:1].tolist()[0], expected[wrong][:1].tolist()[0]
    shown = ".6g" if isinstance(mine, float) and isinstance(theirs, float) else ""
    return (
        f"{count:,} of {len(wrong):,} values of {where} are wrong, such as {mine:{shown}} "
        f"for {theirs:{shown}} (rtol {rtol:.3g}, atol {atol:.3g})"
    )


def _widen(values: Any, library: Any) -> Any:
    dtype = str(values.dtype)
    if "complex" in dtype or "float32" in dtype:
        return values
    wide = library.float32 if "float" in dtype and "float64" not in dtype else library.float64
    return values.to(wide) if _is_tensor(values) else values.astype(wide)


def _quietly(library: Any) -> Any:
    return (
        library.errstate(all="ignore") if hasattr(library, "errstate") else contextlib.nullcontext()
    )


def _buffers(value: Any, values: Any = None) -> Iterator[tuple[Any, Any]]:
    """Each part of an output that can be overwritten, beside the same part of a snapshot."""
    if (
        _is_tensor(value)
        or _is_array(value)
        or (isinstance(value, list) and all(isinstance(item, int | float) for item in value))
    ):
        yield value, values
    elif isinstance(value, Mapping | list | tuple):
        for key in value.keys() if isinstance(value, Mapping) else range(len(value)):
            yield from _buffers(value[key], None if values is None else values[key])


def _overwrite(output: Any, content: Callable[[Any, Any], Any], values: Any = None) -> None:
    for buffer, saved in _buffers(output, values):
        new = content(buffer, saved)
        # Read-only arrays and broadcast views refuse, and no kernel can have written those.
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            if _is_tensor(buffer):
                with sys.modules["torch"].inference_mode():
                    buffer.copy_(new if _is_tensor(new) else buffer.new_full((), new))
            elif isinstance(buffer, list):
                buffer[:] = new if isinstance(new, list) else [new] * len(buffer)
            else:
                buffer[...] = new


def _poison(buffer: Any, _: Any) -> float:
    return math.nan if isinstance(buffer, list) or _default_rtol(buffer) else _INTEGER_POISON


def check(case: Case, first_call: Callable[[], Any]) -> None:
    """Make the case's first call, and raise ``Wrong`` unless it computes the reference."""
    assert case.reference is not None
    reference = case.reference()  # first, since a kernel may work in place
    expected = _snapshot(reference)  # `reference` stays alive: torch.empty() must not inherit it
    output = first_call()
    if problem := compare(output, expected, case):
        raise Wrong(problem)
    if not any(_buffers(output)):
        return
    # The right values may be left over from an earlier candidate, in a shared buffer or in memory
    # that the allocator handed out again. So spoil them, let go, and see whether they come back.
    # Zeros are for a kernel that adds to its output, or writes only a part of it.
    right = _snapshot(output)
    for spoil in (_poison, lambda *_: 0):
        _overwrite(output, spoil)
        del output
        output = case.run()
        if not (problem := compare(output, right, case)):
            return
    output_is_input = compare(case.reference(), right, case) is not None
    with contextlib.suppress(LookupError, TypeError):  # a later output may have another form
        _overwrite(output, lambda _, saved: saved, right)
    if not output_is_input:
        raise Wrong(f"The output is stale: right once, but not after it was cleared. {problem}")
