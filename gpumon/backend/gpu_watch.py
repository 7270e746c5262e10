"""Records what the GPU samplers and the workers' allocators report, and what goes wrong."""

import asyncio
import functools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Protocol

import msgspec

from gpumon import metrics
from gpumon.backend.board import Board
from gpumon.backend.children import Children
from gpumon.backend.messages import ChosenGpu
from gpumon.backend.monitor import Monitor
from gpumon.backend.recorder import Recorder
from gpumon.protocol import Found, GpusFound, Sample
from gpumon.records import Gpu
from gpumon.sensors import processes, visible
from gpumon.sensors.attribution import Shares, attribute
from gpumon.sensors.gpu_sampler import VENDORS
from gpumon.sensors.gpu_source import GpuSource, Sampler
from gpumon.sensors.readings import GpuReadings

_READINGS_BEFORE_NOTE = 5  # a process that is starting or ending confuses one or two
_ADVICE = "Its readings have a gap, and return by themselves. `gpumon doctor` looks for the cause."


class Holder(Protocol):
    """A process that reports PyTorch's allocator, by its own device numbers."""

    pid: int
    source: str
    gpu: ChosenGpu | None
    allocators: dict[int, dict[str, int | None]]


class GpuWatch:
    def __init__(
        self,
        recorder: Recorder,
        children: Children,
        monitor: Monitor,
        board: Board,
        environment: Mapping[str, str] = os.environ,
    ) -> None:
        self._environment = environment
        self._recorder, self._children = recorder, children
        self._monitor, self._board = monitor, board
        self._sources = {
            vendor: GpuSource(vendor, functools.partial(self._on_sampler, vendor), environment)
            for vendor in VENDORS
        }
        self._in_container = processes.in_container()
        self._found: GpusFound | None = None
        self._shares: dict[str, Shares] = {}
        self._faulty: dict[str, set[str]] = {}
        self._doubts: Counter[str] = Counter()
        self._users: dict[str, set[int]] = {}
        self._throttle: dict[str, int] = {}
        self._last_throttled: dict[str, tuple[float, int]] = {}
        self._identified: dict[tuple[str, int], Gpu] = {}

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for source in self._sources.values() for gpu in source.gpus.values()]

    def sample(self, workers: Sequence[Holder]) -> None:
        self._record_allocators(workers)
        for source in self._sources.values():
            self._record(source, source.ask())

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

    def only_gpu_of(self, holder: Holder) -> Gpu | None:
        ordinals = list(holder.allocators)
        return self.identify(None, ordinals[0]) if len(ordinals) == 1 else None

    def held_by(self, pids: list[int]) -> int | None:
        """The driver's latest figure for these processes together, if it gives one."""
        sizes = (shares.by_pid.get(pid) for shares in self._shares.values() for pid in pids)
        return sum(filter(None, sizes)) or None

    def throttled(self, gpu: Gpu | None, since_s: float) -> str | None:
        """Why a GPU was slowed at any reading since then, or at the last one before."""
        if gpu is None:
            return None
        card = gpu.parent or gpu.uuid
        last_s, bits = self._last_throttled.get(card, (0, 0))
        applies = last_s >= since_s or self._throttle.get(card)
        return metrics.throttle_reasons(bits) or None if applies else None

    def _on_sampler(self, vendor: str, sampler: Sampler, started: bool) -> None:
        assert sampler.stdout
        loop, source = asyncio.get_running_loop(), self._sources[vendor]
        if started:
            self._children.names[sampler.pid] = f"{VENDORS[vendor]} sampler"
            loop.add_reader(sampler.stdout.fileno(), lambda: self._record(source, source.receive()))
        else:
            del self._children.names[sampler.pid]
            loop.remove_reader(sampler.stdout.fileno())

    def _record_allocators(self, workers: Sequence[Holder]) -> None:
        values: metrics.Readings = {metric: {} for metric in metrics.OF_ALLOCATORS}
        users: dict[str, set[int]] = {}
        for worker in workers:
            for ordinal, figures in worker.allocators.items():
                gpu = self.identify(worker.gpu, ordinal) or worker.gpu
                uuid = gpu.uuid if gpu else f"cuda:{ordinal}"
                users.setdefault(uuid, set()).add(worker.pid)
                for metric, readings in values.items():
                    readings[f"{worker.source}@{uuid}"] = figures.get(metric)
        if users or self._users:
            self._recorder.record(Sample(self._recorder.now(), values))
        self._users = users

    def _record(self, source: GpuSource, answer: GpuReadings | None) -> None:
        if answer is None:
            return
        now_s = self._recorder.now()
        values: metrics.Readings = {metric: {} for metric in metrics.OF_GPUS}
        if answer.readings:
            self._monitor.tree.discover()
        for reading in answer.readings:
            uuid = reading.gpu.uuid
            shares = self._shares[uuid] = attribute(
                reading.by_pid,
                self._monitor.tree.members,
                self._users.get(uuid, set()),
                processes.exists,
                self._in_container,
            )
            # A card that is cut into slices lists no processes, but its slices do.
            is_doubtful = shares.why_not and reading.values and reading.gpu.total_bytes
            is_sliced = any(gpu.parent == uuid for gpu in source.gpus.values())
            self._doubts[uuid] = self._doubts[uuid] + 1 if is_doubtful and not is_sliced else 0
            for metric, readings in values.items():
                readings[uuid] = reading.values.get(metric)
            values[metrics.GPU_JOB][uuid] = shares.job_bytes
            values[metrics.GPU_OTHERS][uuid] = shares.others
            self._throttle[uuid] = int(reading.values.get(metrics.GPU_THROTTLE) or 0)
            if self._throttle[uuid]:
                self._last_throttled[uuid] = now_s, self._throttle[uuid]
        self._describe()
        if answer.readings:
            values[metrics.PROCESS_GPU] = self._by_process()
            self._recorder.record(Sample(self._recorder.now(), values))
        self._post_problems(VENDORS[source.vendor], answer)

    def _post_problems(self, vendor: str, answer: GpuReadings) -> None:
        """A GPU's own fault is its own finding, unless all of them have one."""
        faults = {f"{vendor} GPU {r.gpu.index}": r.problem for r in answer.readings if r.problem}
        is_general = len(faults) > 1 and all(each.problem for each in answer.readings)
        if is_general or (answer.problem and not faults):
            faults = {vendor: "; ".join(answer.problems)}
        for series, problem in faults.items():
            self._board.post(Found(0, "sensor", series, f"{problem}.", _ADVICE))
        if not answer.pending:
            for series in self._faulty.pop(vendor, set()) - faults.keys():
                self._board.withdraw("sensor", series)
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
