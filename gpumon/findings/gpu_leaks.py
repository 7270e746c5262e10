"""Who leaks on one GPU, in which band, when that fills it, and what would cure it."""

import math
from collections import deque
from collections.abc import Set
from typing import Any

from msgspec.structs import replace

from gpumon.findings.fitting import fitting_cap
from gpumon.findings.gpu_growth import ByClock, ByTrial, GpuGrowth
from gpumon.findings.kinds import MAX_PIDS, finding
from gpumon.findings.lives import RECENT_TRIALS, trials_per_s
from gpumon.findings.lookups import Lookups
from gpumon.findings.rooms import Rooms
from gpumon.findings.verdicts import Verdicts
from gpumon.findings.words.leaks import (
    AllocatorGap,
    GpuLeak,
    GrowthFacts,
    HeldBy,
    Leakers,
    UnownedGpuLeak,
    Who,
)
from gpumon.leaks.detector import Leak
from gpumon.leaks.room import has_lasted
from gpumon.protocol import metrics
from gpumon.protocol.events import Found, Trial
from gpumon.protocol.metrics import Figures
from gpumon.protocol.records import Evidence, Forecast, Remedy
from gpumon.state.current import CurrentState
from gpumon.state.processes import ProcessState
from gpumon.units import GIB

_EXPLAINED = 0.5
_SIZES = (metrics.GPU_USED, metrics.GPU_JOB, metrics.ALLOCATED, metrics.ACTIVE, metrics.RESERVED)


class GpuLeaks:
    def __init__(
        self, uuid: str, current: CurrentState, verdicts: Verdicts, rooms: Rooms, lookups: Lookups
    ) -> None:
        self._uuid, self._current, self._verdicts, self._lookups = uuid, current, verdicts, lookups
        self._rooms = rooms
        self._by_trial, self._by_clock = ByTrial(), ByClock()
        self._trials_s: deque[float] = deque(maxlen=RECENT_TRIALS)
        self._peak_bytes, self._was_surge_ours = 0, False
        self._figures: Figures = {}
        self._named: Set[str] = set()
        self.leaking: dict[str, float] = {}
        """Bytes a second, for each live process that the last findings name."""

    def add(self, trial: Trial) -> None:
        self._trials_s.append(trial.time_s)
        self._by_trial.add(trial)
        if footprint := trial.outcome.footprint:
            self._peak_bytes = max(self._peak_bytes, footprint.gpu_peak_bytes or 0)

    def end(self, source: str) -> None:
        self._by_trial.end(source)
        self._by_clock.end(source)

    def findings(self, figures: Figures, allocator: Figures) -> list[Found | None]:
        self._figures, self.leaking = {**figures, **allocator}, {}
        listed = self._lookups.gpu_holders_of(self._uuid)
        alive = self._current.processes.alive
        users = [source for source, each in alive.items() if self._uuid in each.allocators]
        if not listed and len(users) == 1 and (job_bytes := figures.get(metrics.GPU_JOB)):
            listed = {users[0]: int(job_bytes)}  # as in a file, which has only the sums
        for source, process in alive.items():
            own = process.allocators.get(self._uuid, {})
            allocated, reserved = own.get(metrics.ALLOCATED), own.get(metrics.RESERVED)
            if held_bytes := listed.get(source) or reserved:
                self._by_clock.add(source, (self._current.time_s, held_bytes, allocated, reserved))
        waiting = self._verdicts.leak(metrics.WAITING, self._uuid) if allocator else None
        leak = self._between_trials() or self._over_time(listed, waiting)
        return [leak, self._gap(waiting) if waiting else None]

    @property
    def _label(self) -> str:
        return self._current.gpus.label(self._uuid)

    @property
    def _total_bytes(self) -> int | None:
        gpu = self._current.gpus.cards.get(self._uuid)
        return gpu.total_bytes if gpu else None

    def _leak_of(self, metric: str) -> Leak | None:
        is_read = self._figures.get(metric) is not None
        return self._verdicts.leak(metric, self._uuid) if is_read else None

    @property
    def _surge(self) -> Leak | None:
        """The guard keeps a sweep's GPU from filling, however its memory grows."""
        return None if self._rooms.is_guarded else self._rooms.of(self._uuid).surge

    def _between_trials(self) -> Found | None:
        current, limits = self._current, self._current.limits
        growth = self._by_trial.growth(self._total_bytes)
        pace = trials_per_s(self._trials_s, current)
        if growth is None or pace is None:
            return None
        rate, trials = growth.total * pace, [step.trial for step in self._by_trial.steps]
        latest = {each.worker: each for each in trials if each.source in growth.by_source}
        leakers = [ProcessState(t.source, t.pid, "worker", "", number=n) for n, t in latest.items()]
        alive = (each.source for each in leakers if each.source in current.processes.alive)
        self.leaking = {source: rate / len(leakers) for source in alive}
        leak = Leak(trials[0].time_s, rate, rate, rate, 0, 0)
        between_restarts_bytes = (limits.max_tasks or math.inf) * growth.total
        is_recycled = between_restarts_bytes < (self._total_bytes or math.inf)
        held_by: HeldBy = "guard" if limits.guard else "max_tasks" if is_recycled else None
        return self._of_processes(leakers, growth, leak, growth.total, held_by)

    def _over_time(self, listed: dict[str, int], waiting: Leak | None) -> Found | None:
        alive, tensors = self._current.processes.alive, self._leak_of(metrics.ALLOCATED)
        # A process's own verdict is on all of its GPUs together.
        mostly_here = (
            s for s in listed.keys() & alive if 2 * listed[s] > (alive[s].gpu_bytes or 0)
        )
        own = (self._verdicts.leak(metrics.PROCESS_GPU, source) for source in mostly_here)
        leaks = (self._leak_of(metrics.GPU_JOB), tensors, self._leak_of(metrics.RESERVED), *own)
        leak = next(filter(None, leaks), None) or self._surge_of_job()
        self._was_surge_ours = bool(self._surge and (leak or self._was_surge_ours))
        if leak is None:
            self._named = set()
            return self._of_nobody()
        if waiting and waiting.bytes_per_s >= _EXPLAINED * leak.bytes_per_s and not tensors:
            return None  # the allocator's gap is the finding that names this cause
        growth = self._by_clock.growth(leak.bytes_per_s, leak.since_s)
        if tensors:  # the detector sees under spikes that hide a trend from a plain slope
            growth.by_band["tensors"] = max(growth.by_band["tensors"], tensors.bytes_per_s)
        self._named = growth.by_source.keys() or self._named
        if self._named and alive.keys().isdisjoint(self._named):
            return None  # the leak has gone with them, before the curve can show it
        self.leaking = growth.by_source
        leakers = [alive[source] for source in growth.by_source]
        pace = trials_per_s(self._trials_s, self._current)
        return self._of_processes(leakers, growth, leak, pace and leak.bytes_per_s / pace)

    def _surge_of_job(self) -> Leak | None:
        if (surge := self._surge) is None:
            return None
        by_source = self._by_clock.growth(surge.bytes_per_s, surge.since_s).by_source
        return surge if sum(by_source.values()) >= _EXPLAINED * surge.low_bytes_per_s else None

    def _of_processes(
        self,
        leakers: list[ProcessState],
        growth: GpuGrowth,
        leak: Leak,
        bytes_per_trial: float | None,
        held_by: HeldBy = None,
    ) -> Found:
        who: Who = Leakers.of(leakers) if leakers else "job"
        cap_bytes = self._fitting_cap()
        worst = max(leakers, key=lambda each: growth.by_source[each.source], default=None)
        found = self._found(
            GpuLeak(who, self._label, growth.notable_bands(), held_by, cap_bytes),
            leak,
            fills=not held_by,
            remedy=Remedy(True, max_gpu_bytes=cap_bytes),
            bytes_per_trial=bytes_per_trial,
            pid=worst and worst.pid,
        )
        found.evidence["pids"] = " ".join(str(each.pid) for each in leakers[:MAX_PIDS]) or None
        return found

    def _of_nobody(self) -> Found | None:
        surge = None if self._was_surge_ours else self._surge  # it is seen after its process ends
        if (leak := self._leak_of(metrics.GPU_USED) or surge) is None:
            return None
        are_owners_listed = self._figures.get(metrics.GPU_JOB) is not None
        return self._found(UnownedGpuLeak(self._label, are_owners_listed), leak)

    def _gap(self, leak: Leak) -> Found:
        figures = self._figures
        waiting_bytes = (figures[metrics.ACTIVE] or 0) - (figures[metrics.ALLOCATED] or 0)
        used = self._leak_of(metrics.GPU_USED) or leak
        fills = leak.bytes_per_s >= _EXPLAINED * used.bytes_per_s
        facts = AllocatorGap(self._label, waiting_bytes)
        return self._found(facts, leak, fills, remedy=Remedy(restart=True))

    def _found(self, facts: GrowthFacts, leak: Leak, fills: bool = True, **fields: Any) -> Found:
        figures, rate = self._figures, leak.bytes_per_s
        forecast = self._forecast(leak) if fills else None
        evidence: Evidence = {"since_s": leak.since_s, "gpu": self._uuid}
        evidence |= {name: figures[name] for name in _SIZES if figures.get(name) is not None}
        is_threat = False
        if forecast:
            facts = replace(facts, sweep_ends_in_s=self._rooms.sweep_ends_in_s(forecast))
            above_bytes = forecast.level_bytes - (figures[metrics.GPU_USED] or 0)
            room, pace = self._rooms.of(self._uuid), forecast.bytes_per_s
            is_threat = self._rooms.is_threat(room, forecast, leak.since_s, pace, above_bytes)
        elif fills:  # the driver does not say how full the GPU is
            is_threat = has_lasted(self._current.time_s - leak.since_s, 0)
        fields["level"] = "alarm" if is_threat else "note"
        return finding(self._label, facts, evidence, bytes_per_s=rate, forecast=forecast, **fields)

    def _forecast(self, leak: Leak) -> Forecast | None:
        used_bytes = self._figures.get(metrics.GPU_USED)
        if not self._total_bytes or used_bytes is None:
            return None
        leak = self._leak_of(metrics.GPU_USED) or leak  # whoever's it is, it fills
        leak = (self._surge and self._rooms.of(self._uuid).fastest(leak)) or leak
        rates = (leak.bytes_per_s, leak.low_bytes_per_s, leak.high_bytes_per_s)
        return Forecast(max(used_bytes, leak.peak_bytes), *rates, self._total_bytes, self._uuid)

    def _fitting_cap(self) -> int | None:
        workers = sum(each.gpu == self._uuid for each in self._current.processes.workers.values())
        if not self._total_bytes or self._current.limits.max_gpu_memory:
            return None
        used, job = self._figures.get(metrics.GPU_USED) or 0, self._figures.get(metrics.GPU_JOB)
        others = 0 if job is None else max(0, used - job)
        fit = fitting_cap(self._total_bytes, others, GIB, self._peak_bytes, workers)
        return fit[1] if fit and fit[0] == workers else None
