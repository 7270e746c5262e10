"""gpumon's table of samples, as the processes, GPUs and curves that it was made from."""

import functools
import itertools
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

from msgspec.structs import replace

from gpumon.findings.replay import with_findings
from gpumon.findings.traces import judge_trace
from gpumon.formats.imports.exported_rows import TableFile
from gpumon.formats.imports.reading import MAX_GPUS, merged
from gpumon.formats.table_rows import SampleRow
from gpumon.protocol import events, metrics
from gpumon.protocol.events import Event
from gpumon.protocol.records import Gpu, Role

_ON_ONE_GPU = {metrics.GPU_HELD, *metrics.OF_ALLOCATORS}
_OF_PROCESSES = {metrics.RSS, metrics.CPU, metrics.PROCESS_GPU, *_ON_ONE_GPU}
_OF_PROCESSES |= {metrics.OPEN_FILES, metrics.FILE_LIMIT, metrics.SHM, metrics.MEMFD}
_FINDINGS = ("leak", "handle_leak", "oom_kill", "allocator_gap", "fragmentation", "throttled")
_PROCESS = re.compile(rf"(.*/)?({'|'.join(get_args(Role))})(?::([0-9]{{1,9}}))?")
"""A source that is a process: its shard or rank, its role, and its PID."""


@functools.lru_cache(maxsize=4096)
def _named(name: str) -> tuple[str, str, int | None] | None:
    """A process's source, role and PID. The source outlasts the renaming of a spare."""
    if not (found := _PROCESS.fullmatch(name)):
        return None
    part, role, pid = found.groups("")
    return part + (pid or role), role, int(pid) if pid else None


@dataclass
class _Process:
    source: str
    role: Any
    pid: int | None
    last_s: float = 0.0
    worker: int | None = None


class _Samples:
    def __init__(self) -> None:
        self._processes: dict[str, _Process] = {}
        self.gpus: dict[str, None] = {}
        self._traces: dict[str, tuple[array[float], array[float]]] = {}
        """The times and sizes of the curves that belong to no known process."""
        self._end_s = 0.0
        self._alive: dict[str, _Process] = {}

    def note(self, row: SampleRow) -> None:
        self._end_s = max(self._end_s, row.time_s)
        if process := self._process_of(row):
            process.last_s = max(process.last_s, row.time_s)
        elif row.metric in metrics.OF_GPUS:
            self.gpus[row.source] = None
        elif row.metric in (metrics.TRACE, metrics.RSS) and row.value is not None:
            times_s, sizes = self._traces.setdefault(row.source, (array("d"), array("d")))
            times_s.append(row.time_s)
            sizes.append(row.value)

    def events(self, rows: Iterator[SampleRow]) -> Iterator[Event]:
        if self.gpus:  # the table has neither their numbers nor their models
            gpus = [Gpu(uuid, at, "unknown model") for at, uuid in enumerate(self.gpus)]
            yield events.GpusFound(0, gpus)
        for time_s, readings in itertools.groupby(rows, key=lambda row: row.time_s):
            for source in [source for source, each in self._alive.items() if each.last_s < time_s]:
                del self._alive[source]
                yield events.ProcessEnded(time_s, source)
            values: metrics.Readings = {}
            for row in readings:
                metric, key, value = row.metric, row.source, row.value
                if process := self._process_of(row):
                    yield from self._changes(process, row)
                    key = process.source + f"@{row.gpu or ''}" * (metric in _ON_ONE_GPU)
                elif metric == metrics.RSS:  # its role is not known, so it is only a curve
                    metric = metrics.TRACE
                is_whole = value is not None and value.is_integer()
                values.setdefault(metric, {})[key] = int(value or 0) if is_whole else value
            yield events.Sample(time_s, values)

    def trace_findings(self, limit_bytes: int | None) -> Iterator[Event]:
        for name, trace in self._traces.items():
            yield from judge_trace(name, sorted(zip(*trace, strict=True)), self._end_s, limit_bytes)

    def _process_of(self, row: SampleRow) -> _Process | None:
        if row.metric not in _OF_PROCESSES or not (named := _named(row.source)):
            return None
        source, role, pid = named
        if source not in self._processes:
            self._processes[source] = _Process(source, role, row.pid or pid)
        return self._processes[source]

    def _changes(self, process: _Process, row: SampleRow) -> Iterator[Event]:
        source, role = process.source, process.role
        if source not in self._alive:
            self._alive[source] = process
            owner = self.main if role == "helper" else None
            yield events.ProcessStarted(row.time_s, source, process.pid, role, role, owner)
        if row.worker and row.worker != process.worker:
            process.worker = row.worker
            yield events.WorkerChanged(row.time_s, source, "ready", row.worker)

    @functools.cached_property
    def main(self) -> str | None:
        """The source of a job's main process, once every row has been noted. A sweep has none."""
        return next((each.source for each in self._processes.values() if each.role == "main"), None)


def read_samples(table: TableFile) -> Iterator[Event]:
    samples, reading = _Samples(), table.reading
    rows = table.in_order(SampleRow, note=samples.note)
    if len(samples.gpus) > MAX_GPUS:
        raise reading.too_many_gpus()
    if samples.main:  # as if from outside, where nothing is known of what it would let gpumon do
        request = replace(reading.request, kind="attached")
    else:
        request = replace(reading.request, job=None, kind="sweep")
    judged = with_findings(samples.events(rows), request, _FINDINGS)
    return merged(judged, samples.trace_findings(reading.limit_bytes))
