"""What an ``lru_cache`` holds, and whether a caller could have altered that."""

from __future__ import annotations

import enum
import functools
import gc
import sys
from typing import Any

from . import user_code, uses

Memo = functools._lru_cache_wrapper

_SCALARS = (int, float, complex, bool, str, bytes, range, type(None))
_IMMUTABLE_MODULES = ("datetime", "fractions", "pathlib", "uuid", "re", "zoneinfo")
_MAX_DEPTH = 20


def results(memo: Any) -> list[Any]:
    """Only the collector can see them: in the memo's dict, or in its list if it has a bound."""
    held, info = gc.get_referents(memo), memo.cache_info()
    if info.maxsize is None:
        return [*next(each for each in held if type(each) is dict).values()]
    own = ("_lru_cache_wrapper", "_lru_list_elem")
    pairs = [each for each in held if type(each) is not type or each.__name__ not in own]
    return pairs[1 : 2 * info.currsize : 2]


def is_librarys(memo: Any) -> bool:
    """Unlike ``functools.cache(sqlite3.connect)``, which is the user's."""
    own = getattr(sys.modules.get(memo.__module__), "__dict__", {})
    return not user_code.is_users(own) and any(each is memo for each in own.values())


def is_immutable(value: Any, depth: int = 0) -> bool:
    kind: Any = type(value)
    if kind in _SCALARS:
        return True
    numpy = sys.modules.get("numpy")
    if numpy and kind is numpy.ndarray:
        if value.flags.writeable or value.dtype.hasobject:
            return False
        parts = [value.base]
    elif issubclass(kind, (tuple, frozenset)) and not hasattr(value, "__dict__"):
        parts = value
    elif getattr(vars(kind).get("__dataclass_params__"), "frozen", False):
        names = {*kind.__dataclass_fields__, *getattr(value, "__dict__", ())}
        parts = [getattr(value, name, None) for name in names]
    else:
        module = str(kind.__module__).partition(".")[0]
        is_number = module in ("numpy", "decimal") and hasattr(kind, "__round__")
        is_known = is_number or module in _IMMUTABLE_MODULES
        return (is_known and kind.__hash__ is not None) or issubclass(kind, enum.Enum)
    return depth < _MAX_DEPTH and all(is_immutable(each, depth + 1) for each in parts)


def is_unaltered(value: Any, used: set[str]) -> bool:
    """By these uses. A part of an array may be a view, and an object's methods may do anything."""
    kind: Any = type(value)
    if kind in (list, set, bytearray, dict):
        parts = () if kind is bytearray else value.values() if kind is dict else value
        return used <= {uses.LOOK, uses.ELEMENT, uses.PART} and all(map(is_immutable, parts))
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None) and not value.dtype.hasobject:
        has_scalars = value.ndim == 1 and not value.dtype.names
        return used <= ({uses.LOOK, uses.ELEMENT} if has_scalars else {uses.LOOK})
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        return used <= {uses.LOOK} and not value.requires_grad
    return is_immutable(value)
