"""Where a shard, rank or file stands in the run that it is merged into."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeVar

from msgspec.structs import replace

from gpumon.protocol.events import Timed

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

PartKind = Literal["shard", "rank", "source"]
_Event = TypeVar("_Event", bound=Timed)
_Part = TypeVar("_Part")


@dataclass(frozen=True)
class Stint:
    """The life of one of a part's backends, from ``start_s`` on the part's own clock."""

    start_s: float
    shift_s: float
    host: str


@dataclass(frozen=True)
class Clock:
    """From a part's own times to the merged ones."""

    stints: tuple[Stint, ...] = ()

    def stint_at(self, time_s: float) -> Stint:
        if len(self.stints) < 2:
            return self.stints[0] if self.stints else Stint(0, 0, "")
        after = bisect.bisect_right(self.stints, time_s, key=lambda stint: stint.start_s)
        return self.stints[max(0, after - 1)]

    def of(self, time_s: float) -> float:
        return round(time_s + self.stint_at(time_s).shift_s, 6)

    def shifted(self, event: _Event) -> _Event:
        return replace(event, time_s=self.of(event.time_s))

    def indices(self, times_s: "NDArray[np.float64]") -> "NDArray[np.intp]":
        import numpy as np  # the backend imports this module, and never merges

        starts_s = [stint.start_s for stint in self.stints]
        return np.maximum(np.searchsorted(starts_s, times_s, side="right") - 1, 0)

    def of_all(self, times_s: "NDArray[np.float64]") -> "NDArray[np.float64]":
        import numpy as np

        shifts_s = np.array([stint.shift_s for stint in self.stints] or [0.0])
        return np.asarray(times_s + shifts_s[self.indices(times_s) if len(shifts_s) > 1 else 0])

    def back(self, merged_s: float) -> float:
        """A time between two stints is the start of the second."""
        own_s = merged_s - self.stint_at(0).shift_s
        for stint in self.stints[1:]:
            if own_s > stint.start_s:
                own_s = max(stint.start_s, merged_s - stint.shift_s)
        return own_s


@dataclass(frozen=True)
class Placement:
    key: str
    kind: PartKind
    index: int
    label: str
    clock: Clock
    is_live: bool
    trial_numbers: "NDArray[np.int64]"
    """The merged numbers of its trials, in their own order."""
    kernel_numbers: Sequence[int]
    """Likewise, of its kernels."""
    gpus: Mapping[str, str]
    """The model of each GPU that it may use. A node's other cards belong to other jobs."""
    device: str | None
    """What a sweep's shard began on."""
    host: str | None
    """Set where the parts are on several."""

    @property
    def title(self) -> str:
        return self.label if self.kind == "source" else self.label.capitalize()

    def source(self, name: str) -> str:
        return f"{self.label}/{name}"


Placed = Sequence[tuple[Placement, _Part]]
"""What each part of a state is merged from."""
