"""Telling what a call writes from what was there before, where there is no reference.

What was there may be garbage, or the right values from an earlier candidate. So fill an output with
a mark, and see how much of that is left after another call.
"""

import contextlib
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from gpumon.spec import Case
from gpumon.worker.buffers import (
    NAN_BYTE,
    fill,
    fresh_memory_holding,
    is_tight,
    library_of,
    snapshot,
)
from gpumon.worker.compare import ALIKE, is_array, is_tensor, rounding_of
from gpumon.worker.observed import Observed
from gpumon.worker.sketch import Parts, form_of, parts_of

_MAX_COPIED_BYTES, _MAX_GPU_SHARE = 256 << 20, 1 / 32


def written_output(
    case: Case, first_call: Callable[[], Any], any_size: bool = False
) -> tuple[Parts, bool]:
    """The first call's output, with zeros wherever ``run`` writes nothing, and whether it writes.

    ``run`` must include the case's ``reset``.
    """
    first = parts_of(first_call())
    if isinstance(case, Observed):
        return case.output(), True
    places = [place for place, part in first.items() if _may_mark(part)]
    if not places or not (any_size or sum(_share_of_limit(first[each]) for each in places) <= 1):
        return first, True
    floats = [place for place in places if rounding_of(first[place])]
    whole = [place for place in places if place not in floats]  # they may be indices, as zero is
    kept = snapshot(first)
    writes = _writes(case, first, kept, floats, math.nan) | _writes(case, first, kept, whole, 0)
    is_rewritten = True
    for place, (unwritten, renewed) in writes.items():
        if renewed is not None and unwritten.all():  # or it is its own input
            is_rewritten = False
            continue
        if renewed is not None:  # nothing right for the next candidate, but any input as it was
            fill(first[place], _zeroed(kept[place], renewed))
        kept[place] = _zeroed(kept[place], unwritten)
    return kept, is_rewritten


class _Writes(NamedTuple):
    """Masks of one part of an output."""

    unwritten: Any
    renewed: Any
    """Where its values came back, if every call returns the same buffer."""


def _writes(
    case: Case, first: Parts, kept: Parts, places: list[str], mark: float
) -> dict[str, _Writes]:
    second = parts_of(case.run()) if places else {}
    if form_of(second) != form_of(first) or not all(_may_mark(second[each]) for each in places):
        return {}
    reused = [each for each in places if _address(second[each]) == _address(first[each])]
    if any(ALIKE.problem(second[each], kept[each]) for each in reused):
        return {}  # it works in place, and the mark would stay for good
    for place in places:
        fill(second[place], mark)
    del second  # for the allocator to hand out again
    found = {}
    with contextlib.suppress(Exception):  # it may refuse the mark, if an output is an input too
        with fresh_memory_holding(NAN_BYTE if mark else 0):
            third = parts_of(case.run())
        for place in places if form_of(third) == form_of(first) else ():
            now = third[place]
            unwritten, renewed = (
                (now != now, now == now) if mark else (now == 0, now == kept[place])
            )
            found[place] = _Writes(unwritten, renewed if place in reused else None)
            fill(now, 0)
    for place in reused:
        fill(first[place], kept[place])
    return found


def _zeroed(values: Any, mask: Any) -> Any:
    library = library_of(values)
    with contextlib.suppress(RuntimeError):  # PyTorch has types that it can only store
        return library.where(mask, library.zeros_like(values), values)
    return values


def _may_mark(part: Any) -> bool:
    """A subclass of array may be a file."""
    if is_tensor(part):
        return bool(part.ndim and not is_tight(part))
    return is_array(part) and type(part) is sys.modules["numpy"].ndarray and part.flags.writeable


def _share_of_limit(part: Any) -> float:
    """Copies of it must not be why a candidate meets a cap."""
    most_bytes: float = _MAX_COPIED_BYTES
    if is_tensor(part) and part.is_cuda:
        total_bytes = sys.modules["torch"].cuda.mem_get_info(part.device)[1]
        most_bytes = max(most_bytes, _MAX_GPU_SHARE * total_bytes)
    return float(part.nbytes / most_bytes)


def _address(part: Any) -> int:
    return int(part.data_ptr() if is_tensor(part) else part.ctypes.data)
