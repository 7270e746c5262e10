"""How much of its space a sweep has seen, how its best time fell, and why it went no further."""

import bisect
import math
from typing import Any

from gpumon.state.run import RunState
from gpumon.state.series import Series
from gpumon.units import format_ms
from gpumon.views.wording import counted

_ENDS = {
    "converged": "The search stopped because more trials were unlikely to gain 2%.",
    "trials": "The search stopped at its limit of trials.",
    "budget": "The search stopped when its time budget was spent.",
}
_MILESTONES = 5


def share_seen(seen: int, space: int) -> str:
    percent = 100 * seen / max(space, seen, 1)
    return "under 0.01%" if percent < 0.01 else f"{min(percent, 99):.2g}%"


def partial_search(
    seen: int, space: int, is_exact: bool, end: str | None, any_worked: bool = True
) -> str:
    count = f"{seen:,} of {'' if is_exact else 'about '}{space:,} candidates"
    wanted = "a faster one" if any_worked else "one that works"
    said = f"Tried {count} ({share_seen(seen, space)}), so {wanted} may be among the rest."
    why = "The search gave up." if end == "converged" and not any_worked else _ENDS.get(end or "")
    return f"{said} {why}" if why else said


def space_of(state: RunState) -> int | None:
    """None for what is not one sweep, and for one that an earlier release began."""
    is_one = not state.parts or state.parts[0].kind == "shard"
    if not (state.plan and is_one) or state.request.job or state.plan.space is None:
        return None
    has_more = not state.plan.is_space_exact and state.plan.end in _ENDS  # whatever was estimated
    return max(state.plan.space, state.done + has_more)


def end_of(state: RunState) -> str | None:
    return state.plan.end if state.plan and state.state == "finished" else None


def is_partial(state: RunState) -> bool:
    """Of a grid that is on its way to its end, that need not be said."""
    request = state.request
    is_whole = end_of(state) == "exhausted" and request.part is None
    is_underway = state.is_live and request.strategy == "grid"
    return 0 < state.done < (space_of(state) or 0) and not (is_whole or is_underway)


def coverage(state: RunState) -> str:
    if not (state.plan and is_partial(state)):
        return ""
    space = space_of(state) or 0
    any_worked = bool(state.trials.statuses.get("ok"))
    return partial_search(state.done, space, state.plan.is_space_exact, end_of(state), any_worked)


def gains(state: RunState) -> list[tuple[int, float]]:
    """Trials spent and the best time, at each fall. Of several shapes, it is the geometric mean."""
    lines, dots = list(state.trials.best_so_far.values()), state.curves.dots
    steps = sorted((*step, number) for number, line in enumerate(lines) for step in line)
    heights: dict[int, float] = {}
    total, found = 0.0, {}
    for time_s, height, number in steps if dots.numbers else ():
        if height < heights.get(number, math.inf):
            total, heights[number] = total + height - heights.get(number, 0), height
            if len(heights) == len(lines):
                place = max(0, bisect.bisect_right(dots.times_s, time_s + 1e-6) - 1)
                found[int(dots.numbers[place])] = 10 ** (total / len(lines))
    return list(found.items())


def gains_title(state: RunState) -> str:
    return "Best time" if len(state.trials.best_so_far) == 1 else "Geometric mean of the best times"


def gains_curve(state: RunState) -> Series:
    """A staircase, whose times are counts of trials."""
    curve, falls = Series(), gains(state)
    for (spent, time_ms), (until, _) in zip(falls, [*falls[1:], (state.done, 0)], strict=False):
        curve.add(spent, time_ms)
        curve.add(until, time_ms)
    return curve


def gains_in_words(state: RunState) -> str:
    if not (falls := gains(state)):
        return ""
    places = {n * (len(falls) - 1) // (_MILESTONES - 1) for n in range(_MILESTONES)}
    (spent, first_ms), *later = (falls[n] for n in sorted(places))
    rest = ", ".join(f"{format_ms(time_ms)} after {count:,}" for count, time_ms in later)
    first = f"{format_ms(first_ms)} after {counted(spent, 'trial')}"
    return f"The {gains_title(state).lower()} was {first}, {rest or 'and did not fall later'}."


def reported(state: RunState) -> dict[str, Any] | None:
    if not state.plan or (space := space_of(state)) is None:
        return None
    return {
        "strategy": state.request.strategy,
        "space": space,
        "space_is_exact": state.plan.is_space_exact,
        "tried": state.done,
        "end": end_of(state),
        "best_so_far": [{"trials": n, "time_ms": float(f"{ms:.6g}")} for n, ms in gains(state)],
    }
