"""The room on the host and on each GPU, with what is known of a run's warm-up and its end."""

import math
from collections import Counter, defaultdict

from msgspec.structs import replace

from gpumon.findings.lookups import Lookups
from gpumon.findings.words.jobs import NoProbe
from gpumon.leaks.room import RoomWatch, ends_first, may_end_first
from gpumon.protocol import metrics
from gpumon.protocol.events import (
    Began,
    Event,
    Found,
    ProcessEnded,
    RetimeStarted,
    Sample,
    Trial,
    TrialStarted,
    WarmedUp,
)
from gpumon.protocol.records import Forecast
from gpumon.state.current import CurrentState, ceiling_of
from gpumon.units import MIB

_MAX_START_S = 120.0
_MAX_WARM_UPS = 3
_TOLD_AFTER_S = 1.5
"""The end of warm-up is known only once a process has been quiet for a while."""
_MOVED_BYTES = 2 * MIB
_STILL_HELD = 0.8


def ended(found: Found, room: RoomWatch, held_bytes: float = 0) -> Found:
    """Growth that is over has levelled off, unless what it held was freed, as at a job's exit."""
    is_kept = room.kept_bytes(_since_s(found)) > _STILL_HELD * held_bytes
    return replace(found, active=False, has_levelled=is_kept)


def _since_s(found: Found) -> float:
    since_s = found.evidence.get("since_s")
    return since_s if isinstance(since_s, int | float) else math.inf


class Rooms:
    def __init__(self, current: CurrentState, lookups: Lookups) -> None:
        self._current, self._lookups = current, lookups
        self._droppable_bytes = self._looked_at_bytes = 0
        self._rooms: defaultdict[str | None, RoomWatch] = defaultdict(RoomWatch)
        """By GPU. None is the host."""
        self._warm_s = -math.inf
        self._is_starting = False
        """Until the probe says that the job has warmed up, or it turns out to have no probe."""
        self._warm_ups: Counter[str] = Counter()
        self._has_lost_worker = self._has_finals = False
        self._tried_s = 0.0
        """When the last candidate began."""
        self._growing: dict[tuple[str, str], Found] = {}
        self._held_bytes: dict[tuple[str, str], float] = {}
        """The most of its growth that each has held for a while."""

    @property
    def is_guarded(self) -> bool:
        return self._current.request.job is None and self._current.limits.guard

    def of(self, gpu: str | None = None) -> RoomWatch:
        room = self._rooms[gpu]
        is_starting = self._is_starting and self._current.time_s < _MAX_START_S
        room.warm_s = math.inf if is_starting else self._warm_s
        return room

    def apply(self, event: Event) -> None:
        """Before the state has it."""
        match event:
            case Began(pid=int()):  # which no imported file has
                self._is_starting = self._current.request.kind == "wrapped"
            case WarmedUp():
                self._note_warm(event.source, event.time_s - _TOLD_AFTER_S)
            case Trial(outcome=outcome) if outcome.footprint and outcome.footprint.first:
                self._note_warm(event.source, event.time_s)
            case TrialStarted():
                self._tried_s, self._has_finals = event.time_s, False
            case RetimeStarted():
                self._has_finals = True
            case Found(facts={"form": NoProbe.__struct_config__.tag}):
                self._is_starting = False
            case ProcessEnded():
                process = self._current.processes.alive.get(event.source)
                self._has_lost_worker |= bool(process and process.role == "worker")
                del self._warm_ups[event.source]

    def sample(self, sample: Sample) -> None:
        """After the state has it."""
        current, time_s = self._current, sample.time_s
        if metrics.RSS in sample.values and (total_bytes := current.host.total_bytes):
            if abs(total_bytes - self._looked_at_bytes) > _MOVED_BYTES:
                self._looked_at_bytes = total_bytes
                self._droppable_bytes = self._lookups.droppable_bytes()
            firm_bytes = total_bytes - self._droppable_bytes
            available_bytes = current.host.latest.get(metrics.AVAILABLE)
            self.of().add(
                time_s, firm_bytes, ceiling_of(firm_bytes, available_bytes, current.limit_bytes)
            )
        for uuid, used_bytes in sample.values.get(metrics.GPU_USED, {}).items():
            card = current.gpus.cards.get(uuid)
            if used_bytes is not None:
                self.of(uuid).add(time_s, used_bytes, card.total_bytes if card else None)

    def sweep_ends_in_s(self, forecast: Forecast | None) -> float | None:
        """Set if that may be before the memory runs out."""
        left_s = self._current.left_s()
        return left_s if may_end_first(left_s, forecast) else None

    def is_threat(
        self, room: RoomWatch, forecast: Forecast | None, since_s: float, rate: float, above: float
    ) -> bool:
        """Nothing tells how long a sweep's finals will take, so growth is counted afresh there."""
        current = self._current
        if ends_first(left_s := current.left_s(), forecast):
            return False
        is_done = (
            self._has_finals or left_s == 0 or (current.plan and current.done >= current.plan.total)
        )
        if is_done and current.request.job is None:
            return room.has_outgrown(max(since_s, self._tried_s), rate, max(0, above))
        return room.is_threat(since_s, rate, max(0, above))

    def levelled(self, findings: list[Found]) -> list[Found]:
        """The leaks of the last call that have levelled off since, while their process lives on."""
        before, held = self._growing, self._held_bytes
        self._growing = {each.key: each for each in findings if each.bytes_per_s}
        self._held_bytes = {
            key: max(held.get(key, 0), self._room_of(each).held_bytes(_since_s(each)))
            for key, each in self._growing.items()
        }
        # One finding may only have taken another's place.
        still = {each.evidence.get("gpu") for each in self._growing.values()}
        over = [each for each in before.values() if each.evidence.get("gpu") not in still]
        if not over:
            return []
        pids = {None, *(each.pid for each in self._current.processes.alive.values())}
        return [ended(e, self._room_of(e), held[e.key]) for e in over if e.pid in pids]

    def _room_of(self, found: Found) -> RoomWatch:
        gpu = found.evidence.get("gpu")
        return self.of(None if gpu is None else str(gpu))

    def _note_warm(self, source: str, time_s: float) -> None:
        """Imports and compiles that never end, or new workers for ever, are no longer warm-up."""
        self._is_starting = False
        self._warm_ups[source] += 1
        if self._warm_ups[source] <= _MAX_WARM_UPS and not self._has_lost_worker:
            self._warm_s = time_s
