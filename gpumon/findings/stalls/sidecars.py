"""The death of the process that runs Inductor's compile pool. No compile comes back after it."""

from dataclasses import dataclass

from gpumon.findings.lookups import Lookups
from gpumon.findings.stalls.evidence import PATIENCE_S, stacks_of, stall
from gpumon.findings.stalls.progress import Progress
from gpumon.findings.words.stalls import LostSidecar
from gpumon.protocol.events import Event, Found, ProcessEnded
from gpumon.sensors.roles import COMPILE_POOL
from gpumon.state.current import CurrentState

_SETTLING_S = 5.0  # a job that is ending shuts its pool down first
_UNPROVEN_S = 15.0


@dataclass
class _EndedSidecar:
    pid: int | None
    time_s: float
    orphans: int = 0


class Sidecars:
    def __init__(self, current: CurrentState, lookups: Lookups, progress: Progress) -> None:
        self._current, self._lookups, self._progress = current, lookups, progress
        self._ended: dict[str, _EndedSidecar] = {}
        """By the source of the process whose pool it ran."""

    def apply(self, event: Event) -> None:
        if isinstance(event, ProcessEnded):
            self._ended.pop(event.source, None)
            process = self._current.processes.alive.get(event.source)
            if process and process.name == COMPILE_POOL and process.owner:
                self._ended[process.owner] = _EndedSidecar(process.pid, self._progress.now_s)

    def find(self) -> Found | None:
        found = [self._judge(source, ended) for source, ended in list(self._ended.items())]
        return max(filter(None, found), key=lambda each: each.level == "alarm", default=None)

    def _judge(self, source: str, ended: _EndedSidecar) -> Found | None:
        progress, alive, lookups = self._progress, self._current.processes.alive, self._lookups
        if (waited_s := progress.now_s - ended.time_s) < _SETTLING_S:
            return None
        own = [each for each in alive.values() if each.owner == source]
        has_gone_on = (
            source not in alive or progress.signs[source].active_s > ended.time_s + PATIENCE_S
        )
        if has_gone_on or any(each.name == COMPILE_POOL for each in own):
            del self._ended[source]
            return None
        # A pool that is shut down takes its workers along, and is waited for.
        ended.orphans = ended.orphans or sum(each.pool == "inductor" for each in own)
        has_died = ended.orphans or lookups.wait_of(ended.pid or 0, 0).kind == "parent"
        parent, active_s = alive[source], progress.signs[source].active_s
        wait = lookups.wait_of(parent.pid or 0, 0).kind
        is_waiting = progress.now_s - active_s >= _SETTLING_S and wait in ("blocked", "unknown")
        hangs_since = progress.active_s < ended.time_s + _SETTLING_S and wait == "blocked"
        if not (has_died or (hangs_since and waited_s >= _UNPROVEN_S)):
            return None
        facts = LostSidecar(ended.pid, parent.pid, round(waited_s), ended.orphans, is_waiting)
        return stall("Compile pool", facts, stacks_of([parent], ended.time_s, lookups), is_waiting)
