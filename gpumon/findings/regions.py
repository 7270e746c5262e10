"""Which kind of memory a leak is in."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpumon.findings.lives import slope
from gpumon.findings.lookups import Lookups
from gpumon.protocol.events import Found

_OF_BANDS = {"tensors": "gpu_tensors", "cache": "gpu_cache", "outside": "gpu_other"}
_OF_MALLOC = ("heap", "heap_free")
_UNTOLD = ("private", "main_heap")
"""The parts that may be in either of two regions."""
_NOTABLE, _ENOUGH = 0.05, 4


def shares_of(points: Sequence[tuple[float, Mapping[str, int]]]) -> dict[str, float]:
    """Each kind's share of a process's growth, largest first, from ``sensors.heap``'s readings.

    malloc and other mappings also count pages that are not resident, so what either could explain
    is only known to be ``private``.
    """

    def rate(part: str) -> float:
        return max(0, slope([(time_s, each.get(part)) for time_s, each in points]) or 0)

    points = points[len(points) // 4 :]  # growth may be dated from before the imports ended
    whole = [point for point in points if "heap" in point[1]]
    is_whole = len(whole) >= min(len(points), _ENOUGH)
    points, of_malloc = (whole, _OF_MALLOC) if is_whole else (points, ("main_heap",))
    left, rates = rate("private"), dict[str, float]()
    for part in ("python", *of_malloc):
        rates[part] = min(rate(part), max(0, left - rate("anonymous") * (part != "python")))
        left -= rates[part]
    of_mappings = is_whole * max(0, left - sum(rate(part) - rates[part] for part in of_malloc))
    rates["private"] = left - of_mappings
    rates |= {"mapped": of_mappings + rate("of_files"), "shared": rate("shared")}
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
        return replace(found, region=None if largest in _UNTOLD else largest, regions=known)
