"""Checking that a candidate computes its reference, and did not merely inherit the right values."""

import contextlib
import copy
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gpumon.spec import Case
from gpumon.worker.compare import compare, is_array, is_tensor, rounding_of

_ROOM_FOR_COPIES = 3
_INTEGER_POISON = 113
_PATTERN = (69, -115, 23, -46, 115, 2, -92)  # which sorting, clamping or scaling would change


class Wrong(Exception):
    """The output is not the reference's."""


def _is_tight(tensor: Any) -> bool:
    """Whether a copy on its GPU could be why the candidate does not fit."""
    if not tensor.is_cuda:
        return False
    cuda, device = sys.modules["torch"].cuda, tensor.device
    cached_bytes = cuda.memory_reserved(device) - cuda.memory_allocated(device)
    size_bytes = tensor.numel() * tensor.element_size()
    return bool(cuda.mem_get_info(device)[0] + cached_bytes < _ROOM_FOR_COPIES * size_bytes)


def _snapshot(value: Any) -> Any:
    if is_tensor(value):
        return value.detach().cpu() if _is_tight(value) else value.detach().clone()
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_snapshot(item) for item in value]
    return copy.copy(value) if is_array(value) or isinstance(value, bytearray) else value


def _buffers(value: Any) -> Iterator[Any]:
    """The parts of an output that can be overwritten."""
    if is_tensor(value) or isinstance(value, bytearray):
        yield value
    elif is_array(value):
        if value.flags.writeable:
            yield value
    elif isinstance(value, list) and all(isinstance(item, int | float) for item in value):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _buffers(item)


def _fill(buffer: Any, content: Any) -> None:
    """Set a buffer to a number, or to a snapshot of itself."""
    number = isinstance(content, int | float)
    with contextlib.suppress(RuntimeError, TypeError, ValueError):  # as a broadcast view refuses
        if is_tensor(buffer):
            with sys.modules["torch"].inference_mode():
                buffer.copy_(buffer.new_full((), content) if number else content)
        elif is_array(buffer):
            buffer[...] = content
        else:
            buffer[:] = [content] * len(buffer) if number else content


def _poison(buffer: Any) -> None:
    holds_nan = isinstance(buffer, list) or (hasattr(buffer, "dtype") and rounding_of(buffer))
    _fill(buffer, math.nan if holds_nan else _INTEGER_POISON)


def _scramble(buffer: Any) -> None:
    size = math.prod(buffer.shape) if hasattr(buffer, "shape") else len(buffer)
    repeats = size // len(_PATTERN) + 1
    if is_tensor(buffer):
        pattern = sys.modules["torch"].tensor(_PATTERN, device=buffer.device).to(buffer.dtype)
        _fill(buffer, pattern.repeat(repeats)[:size].reshape(buffer.shape))
    elif is_array(buffer):
        numpy = sys.modules["numpy"]
        _fill(buffer, numpy.resize(numpy.array(_PATTERN).astype(buffer.dtype), buffer.shape))
    else:
        _fill(buffer, [abs(value) for value in _PATTERN * repeats][:size])


def _first_output(case: Case, call: Callable[[], Any]) -> tuple[Any, Any]:
    """The output, once found right, and the reference's own value."""
    assert case.reference is not None
    reference = case.reference()  # first, since a kernel may work in place
    if reference is None:
        raise TypeError("reference() returned None: it must return the right output")
    expected = _snapshot(reference)
    output = call()
    problem = compare(output, expected, case)
    for buffer in _buffers(expected):  # leave no right answer in freed memory
        _poison(buffer)
    if problem:
        raise Wrong(problem)
    return output, reference


def check(case: Case, first_call: Callable[[], Any], set_up_again: Callable[[], Case]) -> None:
    """Make the case's first call, and raise ``Wrong`` unless it computes the reference.

    The right values may be left over from an earlier candidate, in a shared buffer or in memory
    that the allocator handed out again. So spoil them, let go, and see whether they come back.
    """
    output, _reference = _first_output(case, first_call)  # held, or torch.empty() could inherit it
    if next(_buffers(output), None) is None:
        return
    right = _snapshot(output)
    try:
        # Zeros are for a kernel that adds to its output, or writes only a part of it.
        for spoil in (_poison, lambda buffer: _fill(buffer, 0)):
            list(map(spoil, _buffers(output)))
            del output
            output = case.run()
            if not (problem := compare(output, right, case)):
                return
        if not _reads_its_output(case, output, right, set_up_again):
            raise Wrong(f"The output is stale: right once, but not after it was cleared. {problem}")
    finally:
        list(map(_poison, _buffers(right)))


def _reads_its_output(
    case: Case, output: Any, right: Any, set_up_again: Callable[[], Case]
) -> bool:
    """Whether spoiling failed only because an output is an input too, or is worked on in place."""
    assert case.reference is not None
    buffers, saved = list(_buffers(output)), list(_buffers(right))

    def restore() -> None:
        for buffer, values in zip(buffers, saved, strict=False):
            _fill(buffer, values)

    try:
        restore()
        baseline, inputs, in_place = _snapshot(case.reference()), 0, []
        for buffer in buffers:
            restore()
            _scramble(buffer)
            scrambled = _snapshot(buffer)
            if compare(case.reference(), baseline, case):
                inputs += 1
            elif compare(case.run(), right, case):
                if not compare(buffer, scrambled, case):  # run() does not touch it at all
                    return False
                in_place.append(buffer)
        if in_place:  # or only half written: a new set-up starts the one afresh, not the other
            restore()
            list(map(_poison, in_place))
            again = set_up_again()
            _first_output(again, again.run)
        return bool(inputs or in_place)
    except Wrong:
        return False
    finally:
        restore()
