"""Records what the GPU samplers and the workers' allocators report, and what goes wrong."""

import asyncio
import functools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec

from gpumon.backend.context import RunContext
from gpumon.backend.sampling.allocators import ChosenGpu, Holder, reserved_bytes
from gpumon.backend.sampling.monitor import Monitor
from gpumon.findings.kinds import finding
from gpumon.findings.words.gpus import DriverFault
from gpumon.protocol import metrics
from gpumon.protocol.events import GpusFound, Sample
from gpumon.protocol.records import Gpu
from gpumon.sensors import processes, visible
from gpumon.sensors.attribution import Shares, attribute, hides_another, lists_another
from gpumon.sensors.gpu_sampler import VENDORS
from gpumon.sensors.gpu_source import GpuSource, Sampler
from gpumon.sensors.readings import GpuReading, GpuReadings
from gpumon.state.gpus import gpu_label

_READINGS_BEFORE_NOTE = 5  # a process that is starting or ending confuses one or two
_MIN_PAUSE_S = 0.1
_NEW_PEAK = 1.02
_Value = TypeVar("_Value")
_READINGS_TO_BELIEVE = 3  # the total and the list are read at different instants


class _Spell(Generic[_Value]):
    """A condition counts from the reading that shows it until the first one that does not."""

    def __init__(self) -> None:
        self.now: _Value | None = None
        self._last: _Value | None = None
        self._ended_s = -math.inf

    def note(self, time_s: float, value: _Value | None) -> None:
        if self.now and not value:
            self._last, self._ended_s = self.now, time_s
        self.now = value

    def since(self, time_s: float) -> _Value | None:
        return self.now or (self._last if self._ended_s > time_s else self.now)


class Conditions:
    """What spoils a timing on one GPU: slowed clocks, or another program."""

    def __init__(self) -> None:
        self.throttle: _Spell[int] = _Spell()
        self.contended: _Spell[bool] = _Spell()
        self.used_bytes: float | None = None
        self.asked_s = 0.0
        self._hidden = _READINGS_TO_BELIEVE - 1  # at first, the job has nothing that could move

    def note(self, asked_s: float, reading: GpuReading, shares: Shares, contexts: int) -> None:
        self.asked_s, self.used_bytes = asked_s, reading.values.get(metrics.GPU_USED)
        self.throttle.note(asked_s, int(reading.values.get(metrics.GPU_THROTTLE) or 0))
        self._hidden = self._hidden + 1 if hides_another(reading, shares, contexts) else 0
        is_hidden = self._hidden >= _READINGS_TO_BELIEVE
        self.contended.note(asked_s, is_hidden or lists_another(reading, shares, contexts))


@dataclass
class _Round:
    """One request to a sampler. Who was ours is noted with it, since they may end meanwhile."""

    asked_s: float = 0.0
    is_recorded: bool = False
    waiting: list[Callable[[], None]] = field(default_factory=list)
    members: set[int] = field(default_factory=set)
    contexts: Counter[str | None] = field(default_factory=Counter)


class GpuWatch:
    def __init__(
        self,
        context: RunContext,
        monitor: Monitor,
        holders: Callable[[], Sequence[Holder]],
        environment: Mapping[str, str] = os.environ,
    ) -> None:
        self._holders, self._environment = holders, environment
        self._recorder, self._children = context.recorder, context.children
        self._monitor, self._findings = monitor, context.findings
        self._sources = {
            vendor: GpuSource(
                vendor,
                functools.partial(self._on_sampler, vendor),
                environment,
                context.shortage.attempt,
            )
            for vendor in VENDORS
        }
        self._in_container = processes.in_container()
        self._found: GpusFound | None = None
        self._shares: dict[str, Shares] = {}
        self._faulty: dict[str, set[str]] = {}
        self._doubts: Counter[str] = Counter()
        self._users: dict[str, set[int]] = {}
        self._conditions: defaultdict[str, Conditions] = defaultdict(Conditions)
        self._peaks: dict[str, float] = {}
        self._asked: dict[str, _Round] = {}
        self._next: defaultdict[str, _Round] = defaultdict(_Round)
        self._identified: dict[tuple[str, int], Gpu] = {}

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for source in self._sources.values() for gpu in source.gpus.values()]

    def sample(self) -> None:
        self._record_allocators()
        for vendor, source in self._sources.items():
            (self._asked.get(vendor) or self._next[vendor]).is_recorded = True
            self._ask(source)

    def after_reading(self, gpu: ChosenGpu, then: Callable[[], None], patience_s: float) -> None:
        """Call back when the driver has been read afresh, or has had this long."""
        source, asked = self._sources[gpu.vendor], self._asked.get(gpu.vendor)
        if source.is_absent or (asked and self._recorder.now() - asked.asked_s > patience_s):
            then()
            return
        once = functools.cache(then)
        asyncio.get_running_loop().call_later(patience_s, once)
        self._next[gpu.vendor].waiting.append(once)
        if not asked:
            self._ask(source)

    def refresh(self, gpu: ChosenGpu) -> None:
        """Read the driver between two samples, unless it has only just been read."""
        if self.used_bytes(gpu, self._recorder.now() - _MIN_PAUSE_S) is None:
            self._ask(self._sources[gpu.vendor])

    def extend_deadlines(self, seconds: float) -> None:
        for source in self._sources.values():
            source.extend_deadline(seconds)

    def close(self) -> None:
        for source in self._sources.values():
            source.close()

    def identify(self, chosen: ChosenGpu | None, ordinal: int = 0) -> Gpu | None:
        """The driver's record of a worker's GPU, or of a device that an unpinned worker uses."""
        key = (chosen.uuid if chosen else "", ordinal)
        if key not in self._identified:
            gpus = [gpu for gpu in self.gpus if not chosen or gpu.vendor == chosen.vendor]
            environment = {**self._environment, **(chosen.environment if chosen else {})}
            bus = chosen.bus if chosen else None
            if (gpu := visible.identify(gpus, key[0], bus, environment, ordinal)) is None:
                return None
            self._identified[key] = gpu
        return self._identified[key]

    def uuid_of(self, chosen: ChosenGpu | None) -> str | None:
        return (self.identify(chosen) or chosen).uuid if chosen else None

    def label(self, chosen: ChosenGpu | None) -> str | None:
        gpu = self.identify(chosen) if chosen else None
        return gpu_label(gpu, any(each.vendor != gpu.vendor for each in self.gpus)) if gpu else None

    def gpus_of(self, holder: Holder, model: str | None = None) -> list[Gpu]:
        """Those that it has memory on, and that PyTorch calls ``model``, if that is given."""
        chosen = ((holder.gpu_at(ordinal), ordinal) for ordinal in holder.allocators)
        fitting = (each for each in chosen if not (model and each[0]) or each[0].name == model)
        return [gpu for each in fitting if (gpu := self.identify(*each))]

    def held_by(self, pids: list[int]) -> int | None:
        """The driver's latest figure for these processes together, if it gives one."""
        sizes = (shares.by_pid.get(pid) for shares in self._shares.values() for pid in pids)
        return sum(filter(None, sizes)) or None

    def held_or_reserved(self, pids: list[int], holders: Iterable[Holder]) -> int | None:
        """The driver's figure for these processes, or else what PyTorch reserves in them."""
        return self.held_by(pids) or sum(reserved_bytes(each) or 0 for each in holders) or None

    def holders_of(self, uuid: str) -> dict[str, int]:
        """The driver's latest figure for each of the job's processes on one GPU, by source."""
        by_pid = self._shares[uuid].by_pid if uuid in self._shares else {}
        sizes = ((self._monitor.source_of(pid), size) for pid, size in by_pid.items())
        return {source: size for source, size in sizes if source and size}

    def used_bytes(self, chosen: ChosenGpu, since_s: float = -math.inf) -> float | None:
        """None unless the GPU has been read since then."""
        conditions = self._conditions[self.uuid_of(chosen) or ""]
        return conditions.used_bytes if conditions.asked_s > since_s else None

    def throttled(self, gpu: Gpu | None, since_s: float = math.inf) -> str | None:
        """Why a GPU is slowed, or may have been since then."""
        bits = gpu and self._conditions[gpu.parent or gpu.uuid].throttle.since(since_s)
        return metrics.throttle_reasons(bits or 0) or None

    def contended(self, gpu: Gpu | None, since_s: float = math.inf) -> bool | None:
        """Whether another program uses a GPU, or may have since then."""
        return self._conditions[gpu.uuid].contended.since(since_s) if gpu else None

    def _ask(self, source: GpuSource) -> None:
        if source.vendor not in self._asked and not source.is_absent:
            asked = self._asked[source.vendor] = self._next.pop(source.vendor, _Round())
            asked.asked_s, asked.contexts = self._recorder.now(), self._count_contexts()
            asked.members = set(self._monitor.tree.members)
        self._take(source, source.ask())

    def _count_contexts(self) -> Counter[str | None]:
        """The most that the job can have on each GPU. Those under None could be on any."""
        counts: Counter[str | None] = Counter()
        for holder in self._holders():
            counts.update(self._uuid_at(holder, ordinal) for ordinal in holder.allocators)
            if holder.is_opening and not holder.allocators:
                counts[self.uuid_of(holder.gpu_at(0))] += 1
        return counts

    def _uuid_at(self, holder: Holder, ordinal: int) -> str:
        chosen = holder.gpu_at(ordinal)
        gpu = self.identify(chosen, ordinal) or chosen
        return gpu.uuid if gpu else f"cuda:{ordinal}"

    def _on_sampler(self, vendor: str, sampler: Sampler, started: bool) -> None:
        assert sampler.stdout
        loop, source = asyncio.get_running_loop(), self._sources[vendor]
        if started:
            self._children.names[sampler.pid] = f"{VENDORS[vendor]} sampler"
            loop.add_reader(sampler.stdout.fileno(), lambda: self._take(source, source.receive()))
        else:
            del self._children.names[sampler.pid]
            loop.remove_reader(sampler.stdout.fileno())

    def _record_allocators(self) -> None:
        values: metrics.Readings = {metric: {} for metric in metrics.OF_ALLOCATORS}
        users: dict[str, set[int]] = {}
        for holder in self._holders():
            for ordinal, figures in holder.allocators.items():
                uuid = self._uuid_at(holder, ordinal)
                users.setdefault(uuid, set()).add(holder.pid)
                for metric, readings in values.items():
                    readings[f"{holder.source}@{uuid}"] = figures.get(metric)
        if users or self._users:
            self._recorder.record(Sample(self._recorder.now(), values))
        self._users = users

    def _take(self, source: GpuSource, answer: GpuReadings | None) -> None:
        if answer is None:
            return
        asked = self._asked.pop(source.vendor, _Round())
        if answer.readings:
            self._monitor.tree.discover()
        ours = asked.members | self._monitor.tree.members.keys()
        contexts, is_peak = asked.contexts | self._count_contexts(), False
        for reading in answer.readings:
            uuid = reading.gpu.uuid
            shares = self._shares[uuid] = attribute(
                reading.by_pid,
                ours,
                self._users.get(uuid, set()) & ours,
                processes.exists,
                self._in_container,
            )
            count = contexts[uuid] + contexts[None]
            self._conditions[uuid].note(asked.asked_s, reading, shares, count)
            used_bytes = reading.values.get(metrics.GPU_USED) or 0
            if used_bytes > _NEW_PEAK * self._peaks.get(uuid, 0):
                self._peaks[uuid], is_peak = used_bytes, True
        if is_peak and not asked.is_recorded:  # the samples may never see this height
            self._record_allocators()
        if asked.is_recorded or is_peak or answer.problem or not answer.readings:
            self._record(source, answer)
        for then in asked.waiting:
            then()
        if self._next[source.vendor].waiting:
            self._ask(source)

    def _record(self, source: GpuSource, answer: GpuReadings) -> None:
        values: metrics.Readings = {metric: {} for metric in metrics.OF_GPUS}
        for reading in answer.readings:
            uuid = reading.gpu.uuid
            shares = self._shares[uuid]
            # A card that is cut into slices lists no processes, but its slices do.
            is_doubtful = shares.why_not and reading.values and reading.gpu.total_bytes
            is_sliced = any(gpu.parent == uuid for gpu in source.gpus.values())
            self._doubts[uuid] = self._doubts[uuid] + 1 if is_doubtful and not is_sliced else 0
            for metric, readings in values.items():
                readings[uuid] = reading.values.get(metric)
            values[metrics.GPU_JOB][uuid] = shares.job_bytes
            values[metrics.GPU_OTHERS][uuid] = shares.others
        self._describe()
        if answer.readings:
            values[metrics.PROCESS_GPU] = self._by_process()
            values[metrics.GPU_HELD] = {
                f"{holder}@{uuid}": size_bytes
                for uuid in self._shares
                for holder, size_bytes in self.holders_of(uuid).items()
            }
            self._recorder.record(Sample(self._recorder.now(), values))
        self._post_problems(VENDORS[source.vendor], answer)

    def _post_problems(self, vendor: str, answer: GpuReadings) -> None:
        """A GPU's own fault is its own finding, unless all of them have one."""
        faults = {f"{vendor} GPU {r.gpu.index}": r.problem for r in answer.readings if r.problem}
        is_general = len(faults) > 1 and all(each.problem for each in answer.readings)
        if is_general or (answer.problem and not faults):
            faults = {vendor: "; ".join(answer.problems)}
        for series, problem in faults.items():
            self._findings.post(finding(series, DriverFault(problem)))
        if not answer.pending:
            for series in self._faulty.pop(vendor, set()) - faults.keys():
                self._findings.withdraw("sensor", series)
        self._faulty.setdefault(vendor, set()).update(faults)

    def _by_process(self) -> dict[str, int | float | None]:
        sums: dict[str, int | float | None] = {}
        for shares in self._shares.values():
            for pid, size in shares.by_pid.items():
                if source := self._monitor.source_of(pid):
                    sums[source] = (sums.get(source) or 0) + (size or 0) or None
        return sums

    def _describe(self) -> None:
        answers = [source.latest for source in self._sources.values() if source.latest]
        problems = [problem for answer in answers for problem in answer.problems]
        gpus = self.gpus
        if not gpus and not problems and len(answers) < len(self._sources):
            return
        doubted = (uuid for uuid, count in self._doubts.items() if count >= _READINGS_BEFORE_NOTE)
        notes = [answer.note for answer in answers]
        notes += dict.fromkeys(self._shares[uuid].why_not for uuid in doubted)
        found = GpusFound(
            0, gpus, "; ".join(problems) or None, "; ".join(filter(None, notes)) or None
        )
        if found != self._found:
            self._found = found
            self._recorder.record(msgspec.structs.replace(found, time_s=self._recorder.now()))
