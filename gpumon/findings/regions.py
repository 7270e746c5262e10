"""Which kind of memory a leak is in."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpumon.findings.lives import slope
from gpumon.findings.lookups import Lookups
from gpumon.protocol.events import Found

_OF_BANDS = {"tensors": "gpu_tensors", "cache": "gpu_cache", "outside": "gpu_other"}
_UNTOLD = {"private": None, "main_heap": "heap"}
"""The parts that /proc alone cannot split, and the region that each is known to be in."""
_NOTABLE = 0.05


def shares_of(points: Sequence[tuple[float, Mapping[str, int]]]) -> dict[str, float]:
    """Each kind's share of a process's growth, largest first, from ``sensors.heap``'s readings.

    malloc also counts pages that are not resident, so it gets only what the others leave.
    """

    def rate(part: str) -> float | None:
        return slope([(time_s, each[part]) for time_s, each in points if part in each])

    points = points[len(points) // 4 :]  # growth may be dated from before the imports ended
    parts = ["python", "heap", "heap_free"] if rate("heap") is not None else ["python", "main_heap"]
    left, rates = max(0, rate("private") or 0), {}
    for part in parts:
        rates[part] = min(left, max(0, rate(part) or 0))
        left -= rates[part]
    rates["mapped" if "heap" in parts else "private"] = left
    rates["mapped"] = rates.get("mapped", 0) + max(0, rate("of_files") or 0)
    rates["shared"] = max(0, rate("shared") or 0)
    total, ranked = sum(rates.values()), sorted(rates, key=rates.__getitem__, reverse=True)
    return {
        part: round(rates[part] / total, 2) for part in ranked if rates[part] > _NOTABLE * total
    }


class Regions:
    def __init__(self, lookups: Lookups) -> None:
        self._lookups = lookups
        self._known: dict[tuple[str, str], dict[str, float]] = {}
        """A leak keeps them while the process that it is now put down to is too young to tell."""

    def placed(self, found: Found) -> Found:
        if found.kind == "allocator_gap":
            return replace(found, region="gpu_cache")
        if bands := found.facts.get("bands"):
            return replace(found, region=_OF_BANDS[bands[0]])
        if found.kind != "leak" or "gpu" in found.evidence or not found.pid:
            return found
        since_s, known = found.evidence.get("since_s"), self._known.get(found.key, {})
        shares = self._lookups.shares_of(found.pid, since_s if isinstance(since_s, float) else 0)
        if any(abs(share - known.get(part, 0)) > 2 * _NOTABLE for part, share in shares.items()):
            known = self._known[found.key] = shares  # or the words would never stand still
        largest = next(iter(known), None)
        return replace(found, region=largest and _UNTOLD.get(largest, largest), regions=known)
