"""A case whose outputs are among its arguments, as a job's Triton launch has them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpumon.spec import Case
from gpumon.worker.sketch import Parts

COUNT_OF = "the count of values written to "
_MOVED = 0.1


@dataclass(frozen=True)
class Sums:
    """What a launch writes in one cleared tensor, as if that held partial sums."""

    grid: list[int]
    places: Any
    totals: list[tuple[float, float]]
    """From the real arguments and from fillers, each with what rounding may add to it."""

    def are_regrouped_in(self, other: "Sums") -> bool:
        """Whether another grid writes the same total in other places.

        A softmax's total proves nothing, as it is the same for any input, and nor does zero.
        """

        def agree(one: tuple[float, float], two: tuple[float, float]) -> bool:
            return abs(one[0] - two[0]) <= max(one[1], two[1])

        mine, theirs = self.places, other.places
        return (
            self.grid != other.grid
            and (mine.shape != theirs.shape or bool((mine != theirs).sum() > _MOVED * mine.sum()))
            and all(map(agree, self.totals, other.totals))
            and not (agree(*self.totals) or agree(self.totals[1], (0, 0)))
        )


@dataclass(frozen=True, kw_only=True)
class Observed(Case):
    """It shows by itself that an output is not stale, so nothing is to be spoiled for it."""

    output: Callable[[], Parts]
    """Of the call that has just been made."""
    sums: Callable[[str], Sums | None]
    """Of a part of the output, if that can be added up."""
    launch: dict[str, Any]
    """What its trial is to remember of it."""
    shipped: "Observed | None" = None
    """The launch as the job made it, if that is the reference. ``reference`` gives its output."""
