"""Small values that a pickle carries to a successor faithfully."""

from __future__ import annotations

import collections
import itertools
import sys
from typing import Any

from .fingerprint import is_array, is_generator, name_of

MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_SEQUENCES = (list, set, bytearray, collections.deque)
_SCALARS = (int, float, complex, bool, str, bytes, range, type(None))
_FROZEN = ("datetime.", "decimal.Decimal", "fractions.Fraction", "pathlib.", "uuid.UUID")
_FACTORIES = (None, int, float, str, list, set, dict)
_MAX_BYTES = 1 << 20


def is_frozen(value: Any) -> bool:
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return len(value) < 1000 and all(map(is_frozen, value))
    if kind in _SCALARS or name_of(kind).startswith(_FROZEN):
        return True
    return issubclass(kind, getattr(sys.modules.get("numpy"), "number", ()))


def can_refill(value: Any) -> bool:
    return type(value) in (*MAPPINGS, *_SEQUENCES) or is_generator(value) or is_array(value)


def _parts(value: Any) -> list[tuple[Any, int]]:
    """Each, with how many references it has."""
    parts = [*value, *value.values()] if isinstance(value, dict) else [*value]
    return [(part, sys.getrefcount(part)) for part in parts]


_SOLE = _parts([[]])[0][1]


def _is_rebuilt_alike(members: set[Any]) -> bool:
    """A set's order depends on what has been in it."""
    copy = set(iter(members))
    return [*copy] == [*members] and sys.getsizeof(copy) == sys.getsizeof(members)


class Budget:
    """What one handover may carry. More than this is what the cap is there to free."""

    def __init__(self) -> None:
        self._left_bytes = _MAX_BYTES

    def allows(self, value: Any) -> bool:
        before_bytes = self._left_bytes
        if not (is_allowed := self._take(value, 0)):
            self._left_bytes = before_bytes
        return is_allowed

    def _take(self, value: Any, depth: int) -> bool:
        kind = type(value)
        if is_generator(value):
            return name_of(kind).startswith(("random.", "numpy.", "torch."))
        is_leaf = kind in (bytearray, itertools.count) or is_frozen(value)
        if name_of(kind) == "numpy.ndarray":
            is_leaf = value.base is None and not value.dtype.hasobject
        is_container = kind in (tuple, frozenset, *MAPPINGS, *_SEQUENCES) and kind is not bytearray
        if not is_leaf and not is_container:
            return False
        self._left_bytes -= sys.getsizeof(value)
        if self._left_bytes < 0 or depth > 20:
            return False
        if depth and (
            kind is itertools.count or getattr(value, "default_factory", None) not in _FACTORIES
        ):
            return False
        if kind is set and not _is_rebuilt_alike(value):
            return False
        # A part that something else holds would be parted from it by the copy.
        return not is_container or all(
            (references <= _SOLE or is_frozen(part)) and self._take(part, depth + 1)
            for part, references in _parts(value)
        )


class _Count:
    """Python 3.14 cannot pickle an ``itertools.count``."""

    def __init__(self, count: Any) -> None:
        self._spelled = repr(count)

    def __reduce__(self) -> tuple[Any, ...]:
        import ast

        return itertools.count, ast.literal_eval(self._spelled[5:-1] + ",)")


def portable(value: Any) -> Any:
    return _Count(value) if type(value) is itertools.count else value


def contents(value: Any) -> Any:
    if not is_generator(value):
        return value if is_array(value) else (dict if isinstance(value, dict) else list)(value)
    if hasattr(value, "bit_generator"):
        return value.bit_generator.state, _spawned(value)
    if hasattr(value, "getstate"):
        return value.getstate()
    state = value.get_state()
    return state if isinstance(state, (tuple, dict)) else bytes(state.tolist())


def _spawned(generator: Any) -> int:
    seeds = getattr(generator.bit_generator, "seed_seq", None)
    return getattr(seeds, "n_children_spawned", 0)


def refill(value: Any, new: Any) -> None:
    """Give it the ``contents`` of another, in place, so that all who hold it see them."""
    if is_array(value):
        value[...] = new
    elif not is_generator(value):
        value.clear()
        (value.update if isinstance(value, (dict, set)) else value.extend)(new)
    elif hasattr(value, "bit_generator"):
        value.bit_generator.state = new[0]
        if new[1] > _spawned(value):
            value.bit_generator.seed_seq.spawn(new[1] - _spawned(value))
    elif hasattr(value, "setstate"):
        value.setstate(new)
    elif isinstance(new, bytes):
        torch = sys.modules["torch"]
        value.set_state(torch.frombuffer(bytearray(new), dtype=torch.uint8))
    else:
        value.set_state(new)
