"""What is wrong on each of the job's GPUs: growth, fragments, or slow clocks."""

from dataclasses import dataclass

from gpumon.findings.gpu_leaks import GpuLeaks
from gpumon.findings.kinds import finding
from gpumon.findings.lookups import Lookups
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


@dataclass
class _Record:
    """What has happened on one GPU."""

    leaks: GpuLeaks
    throttled_trials: int = 0
    throttled_s: float | None = None
    throttle: int = 0
    fragmented_since_s: float | None = None


class GpuFindings:
    def __init__(self, current: CurrentState, verdicts: Verdicts, lookups: Lookups) -> None:
        self._current, self._verdicts, self._lookups = current, verdicts, lookups
        self._records: dict[str, _Record] = {}
        self._used: set[str] = set()

    def apply(self, event: Event) -> None:
        if isinstance(event, Trial) and event.gpu:
            record = self._record(event.gpu)
            record.throttled_trials += bool(event.throttled)
            record.leaks.add(event)
        elif isinstance(event, ProcessEnded):
            for record in self._records.values():
                record.leaks.end(event.source)

    def findings(self) -> list[Found]:
        current = self._current
        if current.plan is None:  # it is not yet known which GPUs are the job's
            return []
        allocators, in_use = current.processes.allocators(), self._used
        in_use |= current.gpus_in_use()
        in_use |= {
            gpu.parent for uuid, gpu in current.gpus.cards.items() if uuid in in_use and gpu.parent
        }
        found: list[Found | None] = []
        leaking: dict[str, float] = {}
        for uuid in {**current.gpus.cards, **allocators}:
            gpu, figures = current.gpus.cards.get(uuid), current.gpus.latest.get(uuid, {})
            # A job need not hear of a GPU that is known not to be its own.
            is_foreign = in_use or figures.get(metrics.GPU_OTHERS) or (gpu and gpu.visible is False)
            if uuid in in_use or not is_foreign:
                record, allocator = self._record(uuid), allocators.get(uuid, {})
                found += (
                    *record.leaks.findings(figures, allocator),
                    self._fragmentation(uuid, record, allocator),
                    self._throttled(uuid, record, figures),
                )
                for source, bytes_per_s in record.leaks.leaking.items():
                    leaking[source] = leaking.get(source, 0) + bytes_per_s
        self._verdicts.name_leaks(metrics.PROCESS_GPU, leaking)
        return list(filter(None, found))

    def _record(self, uuid: str) -> _Record:
        if uuid not in self._records:
            leaks = GpuLeaks(uuid, self._current, self._verdicts, self._lookups)
            self._records[uuid] = _Record(leaks)
        return self._records[uuid]

    def _fragmentation(self, uuid: str, record: _Record, pool: Figures) -> Found | None:
        split, reserved = pool.get(metrics.INACTIVE_SPLIT) or 0, pool.get(metrics.RESERVED) or 0
        retries, now_s = int(pool.get(metrics.RETRIES) or 0), self._current.time_s
        share = _FRAGMENTED if record.fragmented_since_s is None else _MENDED
        share = _FRAGMENTED_IF_RETRYING if retries else share
        if split < max(_MIN_FRAGMENTS_BYTES, share * reserved):
            record.fragmented_since_s = None
            return None
        if record.fragmented_since_s is None:
            record.fragmented_since_s = now_s
        if now_s - record.fragmented_since_s < _FRAGMENTED_FOR_S and not retries:
            return None
        label = self._current.gpus.label(uuid)
        facts = Fragmentation(label, split, reserved, retries)
        return finding(label, facts, {"gpu": uuid, **pool}, remedy=Remedy(restart=True))

    def _throttled(self, uuid: str, record: _Record, figures: Figures) -> Found | None:
        now_s = self._current.time_s
        if bits := int(figures.get(metrics.GPU_THROTTLE) or 0):
            record.throttled_s, record.throttle = now_s, bits
        if record.throttled_s is None or now_s - record.throttled_s > _THROTTLE_LINGERS_S:
            return None
        label = self._current.gpus.label(uuid)
        health = (metrics.GPU_TEMPERATURE, metrics.GPU_POWER, metrics.GPU_CLOCK)
        facts = Throttled(label, record.throttle, uuid, record.throttled_trials)
        return finding(label, facts, {name: figures.get(name) for name in health})
