"""Checking configs against each other, where there is no reference."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gpumon.spec import Case
from gpumon.worker import seeding
from gpumon.worker.buffers import library_of, snapshot
from gpumon.worker.channel import Json
from gpumon.worker.compare import ALIKE, OutputComparison, is_array, is_tensor, widen
from gpumon.worker.observed import COUNT_OF, Observed
from gpumon.worker.sketch import NOTHING, Parts, form_of
from gpumon.worker.written import written_output

_MORE_CALLS = 3
_PADDING_SEEN = 1 << 16


@dataclass(frozen=True)
class _Look:
    parts: Parts
    comparison: OutputComparison
    drawn: int
    """Where the set-up left the generators."""
    is_random: bool
    wavers: bool
    """Whether more calls after the same set-up, if any were made, gave other outputs."""
    may_vary_in_form: bool


def _look_at(set_up: Callable[[], Case], more_calls: int = 0) -> _Look:
    case = set_up()
    drawn = seeding.position()
    parts = snapshot(written_output(case, case.run, any_size=True)[0])
    comparison = replace(ALIKE, rtol=case.rtol, atol=case.atol)
    loose = replace(comparison, any_precision=True)
    later = (written_output(case, case.run, any_size=True)[0] for _ in range(more_calls))
    wavers = any(_difference(loose, each, parts) for each in later)
    is_random = seeding.position() != drawn
    return _Look(parts, comparison, drawn, is_random, wavers, not isinstance(case, Observed))


def cross_check(
    witness: Callable[[], Case], suspect: Callable[[], Case], other_witness: Callable[[], Case]
) -> Json:
    """Compare whole outputs in one process, where the inputs are surely the same.

    Each argument sets a candidate up. The two witnesses are of the majority.
    """
    right, mine = _look_at(witness), _look_at(suspect)
    comparison = mine.comparison
    loose = replace(comparison, any_precision=True)
    if mine.may_vary_in_form and form_of(mine.parts) != form_of(right.parts):
        lack = _lack(loose, mine.parts, right.parts)
        return {"is_comparable": True, "difference": lack} if lack else {}
    if not (difference := _difference(comparison, mine.parts, right.parts)):
        return {"is_comparable": True}
    if not mine.may_vary_in_form and (name := _regrouped(witness(), suspect(), right.parts)):
        del right, mine
        return cross_check(*(partial(_without, name, e) for e in (witness, suspect, other_witness)))
    second, again = _look_at(other_witness, _MORE_CALLS), _look_at(suspect, _MORE_CALLS)
    is_by_chance = (
        second.is_random  # by now, no compiler is drawing names for its files
        or again.is_random
        or _difference(loose, second.parts, right.parts)
    )
    # Inputs from a generator of its own change with each set-up, but a race changes with each call.
    is_racy = (again.wavers and not second.wavers) or not _difference(
        loose, again.parts, right.parts
    )
    is_by_design = (
        right.drawn == second.drawn != again.drawn  # it has other inputs
        or (_difference(loose, again.parts, mine.parts) and not is_racy)
        or not (_difference(loose, mine.parts, right.parts) or _is_shuffle(mine.parts, right.parts))
    )
    return {} if is_by_chance or is_by_design else {"is_comparable": True, "difference": difference}


def _regrouped(witness: Any, suspect: Any, parts: Parts) -> str | None:
    """A launch's tensor of partial sums, whose layout is the config's own affair."""
    pairs = ((name, witness.sums(name), suspect.sums(name)) for name in parts)
    return next((name for name, a, b in pairs if a and b and a.are_regrouped_in(b)), None)


def _without(name: str, set_up: Callable[[], Any]) -> Any:
    case, gone = set_up(), (name, COUNT_OF + name)
    return replace(case, output=lambda: {n: p for n, p in case.output().items() if n not in gone})


def _difference(comparison: OutputComparison, mine: Parts, theirs: Parts) -> str | None:
    problems = (comparison.problem(mine[at], theirs[at], at) for at in theirs if at in mine)
    odd = min(mine.keys() ^ theirs.keys(), default=None)
    return next(filter(None, problems), odd and f"only one of the outputs has {odd}")


def difference_from(expected: Parts, mine: Parts) -> str | None:
    return _difference(ALIKE, mine, expected)


def _is_shuffle(mine: Parts, theirs: Parts) -> bool:
    """Values that are all much alike, in another order, would pass for coarse rounding."""
    return not _difference(replace(ALIKE, rtol=0, atol=0), _sorted(mine), _sorted(theirs))


def _sorted(parts: Parts) -> Parts:
    """With the values of each array and list in order."""
    ordered = dict(parts)
    for place, part in parts.items():
        if isinstance(part, list):
            ordered[place] = sorted(part, key=lambda each: (isinstance(each, str), each))
        elif is_tensor(part) and not part.is_complex():
            order = widen(part.reshape(-1), library_of(part)).argsort()
            ordered[place] = part.reshape(-1)[order]
        elif is_array(part):
            ordered[place] = library_of(part).sort(part, axis=None)
    return ordered


def _lack(comparison: OutputComparison, mine: Parts, theirs: Parts) -> str | None:
    """What an output of another form is missing. Padding and partial results miss nothing."""
    if mine.keys() == NOTHING.keys():
        return "run() returned None, or no values"
    for place in sorted(mine.keys() & theirs.keys()):
        if _is_cut_from(comparison, mine[place], theirs[place]):
            own, whole = _shape(mine[place]), _shape(theirs[place])
            return f"{place} has only a part of their values: its shape is {own}, not {whole}"
    return None


def _shape(part: Any) -> tuple[int, ...]:
    return (len(part),) if isinstance(part, list) else tuple(getattr(part, "shape", ()))


def _is_cut_from(comparison: OutputComparison, part: Any, whole: Any) -> bool:
    """Whether it is the start or the end of ``whole``, and the rest is more than padding."""
    own, full = _shape(part), _shape(whole)
    if own == full or len(own) != len(full) or any(map(operator.gt, own, full)):
        return False

    def piece(spans: list[slice]) -> Any:
        return whole[spans[0] if len(full) == 1 else tuple(spans)]

    start = [(slice(size), slice(size, None)) for size in own]
    end = [(slice(-size, None), slice(-size)) for size in own]
    for corner in (start, end):
        kept = [span for span, _ in corner]
        if not comparison.problem(part, piece(kept)):
            axes = (axis for axis, size in enumerate(own) if size < full[axis])
            rests = (piece([*kept[:axis], corner[axis][1], *kept[axis + 1 :]]) for axis in axes)
            return not all(map(_is_padding, rests))
    return False


def _is_padding(part: Any) -> bool:
    """One value over and over, or a single one that padding is made of."""
    values = part if isinstance(part, list) else part.reshape(-1)[:_PADDING_SEEN].tolist()
    if len(values) > 1:
        return len(set(map(repr, values))) == 1
    return values[0] in (0, -1, math.inf, -math.inf) or values[0] != values[0]
