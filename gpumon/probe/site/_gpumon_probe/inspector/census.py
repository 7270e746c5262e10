"""How many objects there are of each type, and how many tensors of each sort.

None of the job's code runs for it: types are told apart by their ``id``, and read through ``type``
itself. Each walk is one call into C, so no other thread finds a half-made object held by us.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import json
import math
import sys
from collections.abc import Callable, Iterator
from itertools import chain, compress, filterfalse, tee
from typing import Any

_MAX_OBJECTS = 4_000_000
_NAME, _MODULE = (vars(type)[name].__get__ for name in ("__qualname__", "__module__"))
_SOLE_OWNER = 5  # its container, our list of what that holds, tee, compress and getrefcount
_TENSOR_FIELDS = ("name", "shape", "dtype", "device", "holds_graph", "bytes")
_count = vars(collections)["_count_elements"]


def _tracked(is_wanted: Callable[[int], bool] = bool) -> Iterator[Any]:
    """By the ``id`` of their type. The collector's list is made and emptied within the walk."""
    held: list[list[Any]] = []
    fill, empty = map(held.append, map(gc.get_objects, [None])), map(list.clear, held)
    types = map(id, map(type, chain.from_iterable(held)))
    wanted = compress(chain.from_iterable(held), map(is_wanted, types))
    return chain(filter(None, fill), wanted, filter(None, empty))


def _untracked() -> Iterator[Any]:
    """Such as bytes and arrays, which the collector knows only as what others hold.

    Those that are held twice are left out, since telling them apart would take much memory.
    No module is asked: before Python 3.12.6, ``_asyncio`` answers with freed objects (gh-122695).
    """
    held = chain.from_iterable(map(gc.get_referents, _tracked(id(type(sys)).__ne__)))
    objects, again = tee(filterfalse(gc.is_tracked, held))
    return compress(objects, map(_SOLE_OWNER.__ge__, map(sys.getrefcount, again)))


def instances(kinds: list[type]) -> list[Any]:
    return list(_tracked(set(map(id, kinds)).__contains__))


def _names() -> dict[int, str]:
    names, unseen = {}, [object]
    while unseen:
        if id(kind := unseen.pop()) not in names:
            names[id(kind)] = _NAME(kind)
            with contextlib.suppress(AttributeError):
                if type(module := _MODULE(kind)) is str and module not in ("builtins", "__main__"):
                    names[id(kind)] = f"{module}.{_NAME(kind)}"
            unseen += type.__subclasses__(kind)
    return names


def _tensors(torch: Any) -> Iterator[tuple[Any, ...]]:
    """A subclass may be the job's code, so it is counted only as a type."""
    tensors = instances([torch.Tensor, torch.nn.Parameter])
    with torch._C.DisableTorchFunction():
        while tensors:
            each = tensors.pop()
            with contextlib.suppress(RuntimeError):  # a nested one has no shape
                sort = (tuple(each.shape), str(each.dtype), str(each.device), not each.is_leaf)
                yield ("torch.Tensor", *sort, math.prod(each.shape) * each.element_size())


def take() -> dict[str, int] | None:
    """By the fields of a ``CensusRow``, as JSON. None if it would hold the process up for long."""
    if sys.getallocatedblocks() > _MAX_OBJECTS:
        return None
    counts: dict[int, int] = {}
    _count(counts, map(id, map(type, chain(_tracked(), _untracked()))))
    names, census = _names(), collections.Counter[str]()
    for kind, count in counts.items():
        census[json.dumps({"name": names.get(kind, "?")})] += count
    if hasattr(torch := sys.modules.get("torch"), "nn"):
        del census[json.dumps({"name": "torch.Tensor"})]
        for sort, count in collections.Counter(_tensors(torch)).items():
            census[json.dumps(dict(zip(_TENSOR_FIELDS, sort)))] = count
    return census
