"""How a sweep's workers share one GPU's memory. Pure: it knows nothing of processes.

Memory on a GPU is taken in an instant, so no sampling could catch a rise in time. Instead each
worker's allocator is given an equal share of what others leave, and raises rather than pass it.
A worker that has grown is replaced before a usual candidate would meet that limit, and candidates
that need more than a share make the workers fewer.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Literal

from gpumon.backend.policy import GROW, RELIEVE
from gpumon.backend.sampling.allocators import ChosenGpu
from gpumon.backend.sweep.guard import WORTH_A_RESTART
from gpumon.findings.words.gpus import GpuRefused
from gpumon.units import MIB

_SHARED = 0.9
"""The workers' limits add up to this much of the GPU. The rest is for what libraries allocate."""
_ALONE, _LAST_RESORT = 0.92, 0.94
_OF_FREE = 0.6  # a little over the half that a lone worker may reserve
_CONTEXT_BYTES = 512 * MIB  # a guess, whose error is measured as part of `others_bytes`
_FRESH_BYTES = 256 * MIB
_RECENT_TRIALS = 16
_FIRST_PAUSE_S = 10.0
_MAX_PAUSE_S = 600.0

LeftOut = Literal["in_use", "other_model"] | None


@dataclass
class Tenant:
    """A worker that has a context on the GPU."""

    reserved_bytes: int = 0
    least_others_bytes: float = math.inf
    outside_bytes: int | None = None
    """The driver's figure for it less what PyTorch reserves, at its last rest."""
    least_outside_bytes: float = math.inf
    rests: int = 0
    sharers: int | None = None
    """Among how many the GPU was divided for its task in hand."""


class Card:
    def __init__(self, gpu: ChosenGpu, ordinal: int) -> None:
        self.gpu, self.ordinal, self.total_bytes = gpu, ordinal, gpu.total_bytes
        self.tenants: dict[int, Tenant] = {}
        """By PID."""
        self.quota = 0
        """How many workers it is to have."""
        self.fit: int | None = None
        """How many there is memory for."""
        self.max_contexts: int | None = None
        self.refusal: GpuRefused | None = None
        self.left_out: LeftOut = None
        """Why, as last announced."""
        self.away_until_s = 0.0
        self.pause_s = _FIRST_PAUSE_S / 2
        self.vacated_s = -math.inf
        """When a tenant last left, on the run's clock."""
        self.others_bytes = 0
        """All but the workers' allocators and contexts: other programs, and other libraries."""
        self.step_bytes: int | None = None
        """How much that grew since the rest before, once growth there is known to be workers'."""
        self._is_growth_ours = False
        self._used_bytes = 0
        self._fresh_bytes: int | None = None
        self._warm_bytes = _FRESH_BYTES
        """What a worker keeps once it has run a candidate."""
        self._needs: deque[int] = deque(maxlen=_RECENT_TRIALS)
        self._last_tenants: set[int] = set()

    @property
    def places(self) -> float:
        return min(self.fit or math.inf, self.max_contexts or math.inf)

    @property
    def need_bytes(self) -> int:
        """The most that a recent candidate took."""
        return max(self._needs, default=0)

    @property
    def most_bytes(self) -> int:
        """What a candidate could have at most, were the GPU empty."""
        return self.total_bytes - (self._fresh_bytes or 0)

    @property
    def has_vacancy(self) -> bool:
        count = len(self.tenants)
        is_promised = any((each.sharers or math.inf) <= count for each in self.tenants.values())
        return count < max(1, self.quota) and not is_promised

    def back_off(self) -> None:
        self.pause_s = min(2 * self.pause_s, _MAX_PAUSE_S)

    def note_rest(self, pid: int, used_bytes: int, taken_bytes: int) -> None:
        """Call with each tenant's ``reserved_bytes`` up to date."""
        tenants = self.tenants.values()
        others_bytes = used_bytes - sum(each.reserved_bytes + _CONTEXT_BYTES for each in tenants)
        step_bytes, self.step_bytes = others_bytes - self.others_bytes, None
        if self._last_tenants == self.tenants.keys():  # what it took outside the allocator counts
            taken_bytes += max(0, step_bytes)
            self.step_bytes = step_bytes if self._is_growth_ours else None
        elif self._last_tenants - self.tenants.keys():  # it went with a worker
            self._is_growth_ours |= -step_bytes > 2 * _CONTEXT_BYTES
        tenant = self.tenants[pid]
        tenant.rests += 1
        if self._fresh_bytes is None:
            self._fresh_bytes = self._warm_bytes = tenant.reserved_bytes
        elif tenant.rests == 2:  # what its first candidate kept may serve all the later ones
            self._warm_bytes = tenant.reserved_bytes
            taken_bytes = max(0, taken_bytes - tenant.reserved_bytes + self._fresh_bytes)
        self.others_bytes, self._last_tenants = others_bytes, set(self.tenants)
        self._used_bytes = used_bytes
        for each in tenants:
            each.least_others_bytes = min(each.least_others_bytes, others_bytes)
        self.note_need(taken_bytes)

    def note_need(self, need_bytes: int) -> None:
        self._needs.append(need_bytes)
        # What has grown in the workers' time is met by replacing them, not by having fewer.
        grown = [self._grown_outside_bytes(each) for each in self.tenants.values()]
        is_known = all(each.outside_bytes is not None for each in self.tenants.values())
        others_bytes = self.others_bytes - (sum(grown) if is_known else max(grown))
        each_bytes = _CONTEXT_BYTES + self._warm_bytes + self.need_bytes
        most, safe = (
            max(1, int((share * self.total_bytes - others_bytes) / each_bytes))
            for share in (RELIEVE, GROW)
        )
        self.fit = min(most, max(safe, self.fit or most))

    def note_outside(self, pid: int, outside_bytes: int | None) -> None:
        tenant = self.tenants[pid]
        tenant.outside_bytes = outside_bytes
        if outside_bytes is not None:
            tenant.least_outside_bytes = min(tenant.least_outside_bytes, outside_bytes)

    @property
    def full_bytes(self) -> float:
        """Where a worker is killed. Later, on a GPU that others have all but filled already."""
        free_bytes = self.total_bytes - self._used_bytes
        return max(_LAST_RESORT * self.total_bytes, self._used_bytes + _OF_FREE * free_bytes)

    def share_bytes(self, of_whole: float = _SHARED) -> int:
        left_bytes = of_whole * self.total_bytes - self.others_bytes
        return int(left_bytes / max(1, self.quota)) - _CONTEXT_BYTES

    def limit_bytes(self, pid: int, is_shared: bool) -> int | None:
        """What a worker's allocator may reserve. ``is_shared`` is with another program."""
        if self.quota > 1 or self.is_swollen(pid):
            return self.share_bytes()
        # Alone, a candidate that fits at all must be given the room, but never another's last.
        return max(self.share_bytes(_ALONE), self.share_bytes(1) // 2) if is_shared else None

    def is_swollen(self, pid: int) -> bool:
        """Whether replacing it would free much."""
        tenant = self.tenants[pid]
        grown_bytes = tenant.reserved_bytes - (self._fresh_bytes or 0)
        return grown_bytes + self._grown_outside_bytes(tenant) >= WORTH_A_RESTART * self.total_bytes

    def _grown_outside_bytes(self, tenant: Tenant) -> float:
        """Where the driver does not say whose it is, any growth in its time may be its own."""
        if tenant.outside_bytes is None:
            return max(0, self.others_bytes - tenant.least_others_bytes)
        return tenant.outside_bytes - tenant.least_outside_bytes

    def has_room(self, pid: int, candidates: int = 1) -> bool:
        wanted_bytes = self.tenants[pid].reserved_bytes + candidates * self.need_bytes
        return wanted_bytes <= self.share_bytes(RELIEVE)
