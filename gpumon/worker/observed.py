"""A case whose outputs are among its arguments, as a job's Triton launch has them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpumon.spec import Case
from gpumon.worker.sketch import Parts


@dataclass(frozen=True, kw_only=True)
class Observed(Case):
    """It shows by itself that an output is not stale, so nothing is to be spoiled for it."""

    output: Callable[[], Parts]
    """Of the call that has just been made."""
    launch: dict[str, Any]
    """What its trial is to remember of it."""
    shipped: "Observed | None" = None
    """The launch as the job made it, if that is the reference. ``reference`` gives its output."""
