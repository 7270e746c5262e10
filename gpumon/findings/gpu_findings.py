"""What is wrong on each of the job's GPUs: growth, fragments, or slow clocks."""

from collections import Counter, defaultdict

from gpumon.findings.gpu_leaks import GpuLeaks
from gpumon.findings.kinds import finding
from gpumon.findings.lookups import Lookups
from gpumon.findings.rooms import Rooms
from gpumon.findings.verdicts import Verdicts
from gpumon.findings.words.gpus import Fragmentation, Throttled
from gpumon.protocol import metrics
from gpumon.protocol.events import Event, Found, ProcessEnded, Trial
from gpumon.protocol.metrics import Figures
from gpumon.protocol.records import Remedy
from gpumon.state.current import CurrentState
from gpumon.units import MIB

_FRAGMENTED, _MENDED, _FRAGMENTED_IF_RETRYING = 0.3, 0.15, 0.1
_MIN_FRAGMENTS_BYTES = 256 * MIB
_FRAGMENTED_FOR_S = 5.0
_THROTTLE_LINGERS_S = 3.0


class GpuFindings:
    def __init__(
        self, current: CurrentState, verdicts: Verdicts, rooms: Rooms, lookups: Lookups
    ) -> None:
        self._current, self._verdicts, self._lookups = current, verdicts, lookups
        self._rooms = rooms
        self._leaks: dict[str, GpuLeaks] = {}
        self._throttled_trials: Counter[str] = Counter()
        self._last_throttle: dict[str, tuple[float, int]] = {}
        """When each GPU was last slowed, and the bits of the reasons."""
        self._fragmented_since_s: dict[str, float] = {}
        self._used: set[str] = set()

    def apply(self, event: Event) -> None:
        if isinstance(event, Trial) and event.gpu:
            self._throttled_trials[event.gpu] += bool(event.throttled)
            self._leaks_on(event.gpu).add(event)
        elif isinstance(event, ProcessEnded):
            for leaks in self._leaks.values():
                leaks.end(event.source)

    def findings(self) -> list[Found]:
        current = self._current
        if current.plan is None:  # it is not yet known which GPUs are the job's
            return []
        cards, allocators, in_use = current.gpus.cards, current.processes.allocators(), self._used
        in_use |= current.gpus_in_use()
        in_use |= {gpu.parent for uuid, gpu in cards.items() if uuid in in_use and gpu.parent}
        found: list[Found | None] = []
        leaking: defaultdict[str, float] = defaultdict(float)
        for uuid in {**cards, **allocators}:
            gpu, figures = cards.get(uuid), current.gpus.latest.get(uuid, {})
            # A job need not hear of a GPU that is known not to be its own.
            is_foreign = in_use or figures.get(metrics.GPU_OTHERS) or (gpu and gpu.visible is False)
            if uuid in in_use or not is_foreign:
                leaks, allocator = self._leaks_on(uuid), allocators.get(uuid, {})
                found += leaks.findings(figures, allocator)
                found += self._fragmentation(uuid, allocator), self._throttled(uuid, figures)
                for source, bytes_per_s in leaks.leaking.items():
                    leaking[source] += bytes_per_s
        self._verdicts.name_leaks(metrics.PROCESS_GPU, leaking)
        return list(filter(None, found))

    def _leaks_on(self, uuid: str) -> GpuLeaks:
        if uuid not in self._leaks:
            self._leaks[uuid] = GpuLeaks(
                uuid, self._current, self._verdicts, self._rooms, self._lookups
            )
        return self._leaks[uuid]

    def _fragmentation(self, uuid: str, pool: Figures) -> Found | None:
        split, reserved = pool.get(metrics.INACTIVE_SPLIT) or 0, pool.get(metrics.RESERVED) or 0
        retries, now_s = int(pool.get(metrics.RETRIES) or 0), self._current.time_s
        share = _MENDED if uuid in self._fragmented_since_s else _FRAGMENTED
        share = _FRAGMENTED_IF_RETRYING if retries else share
        if split < max(_MIN_FRAGMENTS_BYTES, share * reserved):
            self._fragmented_since_s.pop(uuid, None)
            return None
        since_s = self._fragmented_since_s.setdefault(uuid, now_s)
        if now_s - since_s < _FRAGMENTED_FOR_S and not retries:
            return None
        label = self._current.gpus.label(uuid)
        facts = Fragmentation(label, split, reserved, retries)
        return finding(label, facts, {"gpu": uuid, **pool}, remedy=Remedy(restart=True))

    def _throttled(self, uuid: str, figures: Figures) -> Found | None:
        now_s = self._current.time_s
        if bits := int(figures.get(metrics.GPU_THROTTLE) or 0):
            self._last_throttle[uuid] = now_s, bits
        throttled_s, bits = self._last_throttle.get(uuid, (now_s, 0))
        if not bits or now_s - throttled_s > _THROTTLE_LINGERS_S:
            return None
        label = self._current.gpus.label(uuid)
        health = (metrics.GPU_TEMPERATURE, metrics.GPU_POWER, metrics.GPU_CLOCK)
        facts = Throttled(label, bits, uuid, self._throttled_trials[uuid])
        return finding(label, facts, {name: figures.get(name) for name in health})
