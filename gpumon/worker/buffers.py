"""Copying and overwriting the tensors, arrays and lists in an output."""

import contextlib
import copy
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from gpumon.worker.compare import is_array, is_tensor, opened, rounding_of
from gpumon.worker.native import loaded_library

_ROOM_FOR_COPIES = 3
_INTEGER_POISON = 113
_M_PERTURB = -6
NAN_BYTE = 0xFF
_PATTERN = (69, -115, 23, -46, 115, 2, -92)  # which sorting, clamping or scaling would change


@contextlib.contextmanager
def fresh_memory_holding(byte: int) -> Iterator[None]:
    """What malloc hands out otherwise may hold an earlier candidate's output, on the same inputs.

    The allocators that cache, as PyTorch's does on a GPU, give back the block that was freed last.
    """
    mallopt = loaded_library().mallopt
    mallopt(_M_PERTURB, 0x100 | (byte ^ 0xFF))
    try:
        yield
    finally:
        mallopt(_M_PERTURB, 0)


def library_of(values: Any) -> Any:
    return sys.modules["torch" if is_tensor(values) else "numpy"]


def is_tight(tensor: Any) -> bool:
    """Whether a copy on its GPU could be why the candidate does not fit."""
    if not tensor.is_cuda:
        return False
    cuda, device = sys.modules["torch"].cuda, tensor.device
    cached_bytes = cuda.memory_reserved(device) - cuda.memory_allocated(device)
    size_bytes = tensor.numel() * tensor.element_size()
    return bool(cuda.mem_get_info(device)[0] + cached_bytes < _ROOM_FOR_COPIES * size_bytes)


def snapshot(value: Any) -> Any:
    if is_tensor(value):
        return value.detach().cpu() if is_tight(value) else value.detach().clone()
    if isinstance(value := opened(value), Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [snapshot(item) for item in value]
    return copy.copy(value) if is_array(value) or isinstance(value, bytearray) else value


def buffers_in(value: Any) -> Iterator[Any]:
    """The parts of an output that can be overwritten."""
    if is_tensor(value) or isinstance(value, bytearray):
        yield value
    elif is_array(value):
        if value.flags.writeable:
            yield value
    elif isinstance(value, list) and all(isinstance(item, int | float) for item in value):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from buffers_in(item)
    elif isinstance(value := opened(value), Mapping):
        yield from buffers_in(tuple(value.values()))


def fill(buffer: Any, content: Any) -> None:
    """Set a buffer to a number, or to a snapshot of itself."""
    number = isinstance(content, int | float)
    with contextlib.suppress(RuntimeError, TypeError, ValueError):  # as a broadcast view refuses
        if is_tensor(buffer):
            with sys.modules["torch"].inference_mode():  # `data`, or autograd would see a change
                buffer.data.copy_(buffer.new_full((), content) if number else content)
        elif is_array(buffer):
            buffer[...] = content
        else:
            buffer[:] = [content] * len(buffer) if number else content


def poison(buffer: Any) -> None:
    holds_nan = isinstance(buffer, list) or (hasattr(buffer, "dtype") and rounding_of(buffer))
    fill(buffer, math.nan if holds_nan else _INTEGER_POISON)


def scramble(buffer: Any) -> None:
    size = math.prod(buffer.shape) if hasattr(buffer, "shape") else len(buffer)
    repeats = size // len(_PATTERN) + 1
    if is_tensor(buffer):
        pattern = sys.modules["torch"].tensor(_PATTERN, device=buffer.device).to(buffer.dtype)
        fill(buffer, pattern.repeat(repeats)[:size].reshape(buffer.shape))
    elif is_array(buffer):
        numpy = sys.modules["numpy"]
        fill(buffer, numpy.resize(numpy.array(_PATTERN).astype(buffer.dtype), buffer.shape))
    else:
        fill(buffer, [abs(value) for value in _PATTERN * repeats][:size])
