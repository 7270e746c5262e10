"""Which leak an inspection explains, and which leaks are still to be inspected."""

import math
from collections import Counter, deque

from msgspec.structs import replace

from gpumon.protocol.events import Found
from gpumon.protocol.inspection import Inspection, Site
from gpumon.state.current import CurrentState
from gpumon.state.processes import WORKERS, ProcessState

_UNTRACEABLE = ("shared", "files")
_HAS_NO_LINE = ("heap_free", "gpu_cache", "gpu_other")
_RECOVERY_S = 40.0
_RELAPSE_S = 600.0
_MAX_TRIES = 2
_LONGER = 2
_EXPLAINED = 0.25
_LEAST_SEEN, _LEAST_SEEN_WITH_NO_LINE = 0.005, 0.05
_LEAST_SHARE = 0.01
_KEPT = 16


def _is_on_gpu(found: Found) -> bool:
    return "gpu" in found.evidence


class LeakSites:
    def __init__(self, current: CurrentState) -> None:
        self._current = current
        self._latest: deque[tuple[float, ProcessState, Inspection]] = deque(maxlen=_KEPT)
        self._matched: dict[tuple[str, str], Inspection] = {}
        """It outlasts the process, since a successor runs the same code."""
        self._levelled_s: dict[tuple[str, str], float] = {}
        self._forgotten_s: dict[tuple[str, str], float] = {}
        self._tries: Counter[tuple[str, str]] = Counter()
        self._slowed: ProcessState | None = None
        self._slowed_until_s = 0.0
        self._standing: dict[tuple[str, str], Found] = {}
        self._endings: dict[tuple[str, str], Found] = {}

    def note_start(self, process: ProcessState) -> None:
        self._slowed, self._slowed_until_s = process, math.inf

    def note(self, process: ProcessState, inspection: Inspection) -> None:
        self._latest.append((self._current.time_s, process, inspection))
        self._slowed_until_s = self._current.time_s + _RECOVERY_S * bool(inspection.sites)

    def steadied(self, findings: list[Found]) -> list[Found]:
        """A tracer slows a leak down, and takes memory of its own.

        So neither the leak's end nor another kind of memory is believed until a while afterwards.
        """
        process, now = self._slowed, {found.key: found for found in findings}
        is_slowed = process and process.alive and self._current.time_s < self._slowed_until_s
        for key, before in self._standing.items():
            is_traced = process and is_slowed and self.is_about(before, process)
            if key in now and now[key].active:
                self._endings.pop(key, None)
                if is_traced:
                    now[key] = replace(now[key], region=before.region, regions=before.regions)
            elif is_traced:
                if key in now:
                    self._endings[key] = now[key]
                now[key] = before
            elif key in self._endings:
                now[key] = self._endings.pop(key)
        self._standing = {key: e for key, e in now.items() if e.active and e.kind == "leak"}
        return list(now.values())

    def note_try(self, found: Found) -> float:
        """Returns how many times the usual window it gets. A leak may come in rare steps."""
        self._tries[found.key] += 1
        return float(_LONGER ** (self._tries[found.key] - 1))

    def is_due(self, found: Found) -> bool:
        is_open = found.active and found.key not in self._matched
        is_open &= found.region not in _HAS_NO_LINE
        return is_open and self._is_traceable(found) and self._tries[found.key] < _MAX_TRIES

    def is_about(self, found: Found, process: ProcessState) -> bool:
        pids = (str(found.pid), *str(found.evidence.get("pids")).split())
        is_of_workers = found.series == WORKERS or (
            _is_on_gpu(found) and found.pid is not None and self._current.request.job is None
        )
        return str(process.pid) in pids or (is_of_workers and process.role == "worker")

    def added_to(self, found: Found) -> Found:
        if not self._is_traceable(found):
            return found
        self._follow_levelling(found)
        for time_s, process, inspection in self._latest:
            is_fresh = time_s > self._forgotten_s.get(found.key, -1)
            if is_fresh and self.is_about(found, process) and _growth(inspection, found):
                self._matched[found.key] = inspection
        matched = self._matched.get(found.key)
        if matched is None or not (growth := _growth(matched, found)):
            self._matched.pop(found.key, None)  # the leak has outgrown what was seen
            return found
        shares = {name: round(size / sum(growth.values()), 3) for name, size in growth.items()}
        return replace(
            found,
            sites=tuple(replace(each, stack=()) for each in _explaining(matched, found)),
            region=max(growth, key=growth.__getitem__),
            regions={name: share for name, share in shares.items() if share >= _LEAST_SHARE},
        )

    def _follow_levelling(self, found: Found) -> None:
        """A leak that soon comes back had only paused. A later one is another."""
        key, now_s = found.key, self._current.time_s
        if found.has_levelled:
            self._levelled_s.setdefault(key, now_s)
        elif now_s - (levelled_s := self._levelled_s.pop(key, now_s)) > _RELAPSE_S:
            self._matched.pop(key, None)
            self._tries[key] = min(self._tries[key], _MAX_TRIES - 1)
            self._forgotten_s[key] = levelled_s

    def _is_traceable(self, found: Found) -> bool:
        return found.kind == "leak" and found.region not in _UNTRACEABLE


def _explaining(inspection: Inspection, found: Found) -> list[Site]:
    sites = [each for each in inspection.sites if each.is_on_gpu == _is_on_gpu(found)]
    return sites if sum(each.share for each in sites) >= _EXPLAINED else []


def _growth(inspection: Inspection, found: Found) -> dict[str, int]:
    """On the leak's side. Empty if that is too little to be the leak, even slowed by the tracer."""
    growth = {
        name: size
        for name, size in inspection.growth.items()
        if name.startswith("gpu_") == _is_on_gpu(found)
    }
    expected_bytes = (found.bytes_per_s or 0) * inspection.duration_s
    least = _LEAST_SEEN if _explaining(inspection, found) else _LEAST_SEEN_WITH_NO_LINE
    return growth if sum(growth.values()) > least * expected_bytes else {}
