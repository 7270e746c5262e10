"""Which leak an inspection explains, and which leaks are still to be inspected."""

from collections import Counter, deque

from msgspec.structs import replace

from gpumon.protocol.events import Found
from gpumon.protocol.inspection import Inspection
from gpumon.state.current import CurrentState
from gpumon.state.processes import WORKERS, ProcessState

_UNTRACEABLE = ("shared", "files")
_MAX_TRIES = 2
_LONGER = 3
_EXPLAINED = 0.25
_LEAST_SEEN = 0.005
_KEPT = 16


def _is_on_gpu(found: Found) -> bool:
    return "gpu" in found.evidence


class LeakSites:
    def __init__(self, current: CurrentState) -> None:
        self._current = current
        self._latest: deque[tuple[ProcessState, Inspection]] = deque(maxlen=_KEPT)
        self._matched: dict[tuple[str, str], Inspection] = {}
        """It outlasts the process, since a successor runs the same code."""
        self._tries: Counter[tuple[str, str]] = Counter()

    def note(self, process: ProcessState, inspection: Inspection) -> None:
        self._latest.append((process, inspection))

    def note_try(self, found: Found) -> float:
        """Returns how many times the usual window it gets. A leak may come in rare steps."""
        self._tries[found.key] += 1
        return float(_LONGER ** (self._tries[found.key] - 1))

    def is_due(self, found: Found) -> bool:
        is_open = found.active and not found.sites and found.key not in self._matched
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
        for process, inspection in self._latest:
            if self.is_about(found, process) and _growth(inspection, found):
                self._matched[found.key] = inspection
        if (matched := self._matched.get(found.key)) is None:
            return found
        growth = _growth(matched, found)
        sites = [each for each in matched.sites if each.is_on_gpu == _is_on_gpu(found)]
        is_explained = sum(each.share for each in sites) >= _EXPLAINED
        return replace(
            found,
            sites=tuple(replace(each, stack=()) for each in sites if is_explained),
            region=max(growth, key=growth.__getitem__),
            regions={name: round(n / sum(growth.values()), 3) for name, n in growth.items()},
        )

    def _is_traceable(self, found: Found) -> bool:
        return found.kind == "leak" and found.region not in _UNTRACEABLE


def _growth(inspection: Inspection, found: Found) -> dict[str, int]:
    """On the leak's side. Empty if that is too little to be the leak, even slowed by the tracer."""
    growth = {
        name: size
        for name, size in inspection.growth.items()
        if name.startswith("gpu_") == _is_on_gpu(found)
    }
    expected_bytes = (found.bytes_per_s or 0) * inspection.duration_s
    return growth if sum(growth.values()) > _LEAST_SEEN * expected_bytes else {}
