"""Spelling out a Triton kernel, and all that it depends on, the same way in every process.

Triton's own ``cache_key`` leaves out heuristics, and an interpreted kernel has none.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

_PLAIN = (bool, int, float, str, bytes, type(None))
_BY_NAME = ("dtype", "pointer_type", "device")  # their repr says everything


def spell(value: Any) -> str | None:
    """A value in a tuning key or a config. None if equal spellings would prove nothing."""
    if type(value) in _PLAIN:
        return repr(value)
    if isinstance(value, (list, tuple)):
        items = [spell(item) for item in value]
        return None if None in items else repr(items)
    if type(value).__name__ == "constexpr":
        return spell(value.value)
    if isinstance(value, _PLAIN) or type(value).__name__ in _BY_NAME:
        return repr(value)
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        return repr(value)
    if any(kind.__name__ == "Enum" for kind in type(value).__mro__):
        return repr(value)
    return spell_kernel(value) if _is_code(value) else None


def spell_kernel(kernel: Any) -> str:
    return repr(list(_walk(kernel, set())))


def _is_code(value: Any) -> bool:
    is_tritons = type(value).__module__.startswith("triton.") and hasattr(value, "fn")
    return is_tritons or isinstance(value, FunctionType)


def _walk(value: Any, seen: set[int]) -> Iterator[object]:
    if not _is_code(value):
        yield spell(value) or type(value).__name__
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, FunctionType):
            yield from _walk_function(value, seen)
            return
        yield getattr(value, "src", None)  # a job may rewrite it
        for name, heuristic in getattr(value, "values", {}).items():
            yield name
            yield from _walk(heuristic, seen)
        yield from _walk(value.fn, seen)


def _walk_function(function: FunctionType, seen: set[int]) -> Iterator[object]:
    yield function.__qualname__
    if _is_library(function.__module__):  # its version stands for it
        return
    names: list[str] = []
    yield from _walk_code(function.__code__, names)
    yield {name: str(kind) for name, kind in function.__annotations__.items()}
    used = [*(function.__defaults__ or ())]
    used += [cell.cell_contents for cell in function.__closure__ or ()]
    used += [function.__globals__[name] for name in names if name in function.__globals__]
    opened: set[int] = set()
    for value in used:  # it grows with what the function takes from each module
        if not isinstance(value, ModuleType):
            yield from _walk(value, seen)
        elif not _is_library(value.__name__) and id(value) not in opened:
            opened.add(id(value))
            used += [vars(value)[name] for name in names if name in vars(value)]


def _walk_code(code: CodeType, names: list[str]) -> Iterator[object]:
    names += code.co_names
    yield code.co_code.hex(), code.co_names, code.co_varnames
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant, names)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in ("numpy", "torch", "triton")
