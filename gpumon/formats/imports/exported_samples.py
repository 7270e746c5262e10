"""gpumon's table of samples, as the processes, GPUs and curves that it was made from."""

import itertools
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

from msgspec.structs import replace

from gpumon.findings.replay import with_findings
from gpumon.findings.traces import judge_traces
from gpumon.formats.imports.exported_rows import TableFile, Values, sorted_by_time
from gpumon.formats.imports.reading import MAX_GPUS, DamagedError, Reading, merged, time_of
from gpumon.formats.table_rows import SampleRow
from gpumon.protocol import metrics
from gpumon.protocol.columns import columns_of
from gpumon.protocol.events import (
    Event,
    GpusFound,
    ProcessEnded,
    ProcessStarted,
    Sample,
    WorkerChanged,
)
from gpumon.protocol.limits import MAX_WORKERS
from gpumon.protocol.records import FindingKind, Gpu, Role

_COLUMNS = {name: each.kind for name, each in columns_of(SampleRow).items()}
_OF_PROCESSES = {metrics.RSS, metrics.CPU, metrics.PROCESS_GPU, *metrics.OF_ALLOCATORS}
_FINDINGS: tuple[FindingKind, ...] = (
    *("leak", "oom_kill"),
    *("allocator_gap", "fragmentation", "throttled"),
)
_ROLES = get_args(Role)


@dataclass
class _Process:
    role: Any
    pid: int | None
    last_s: float
    has_started: bool = False
    worker: int | None = None


class _Samples:
    def __init__(self) -> None:
        self.processes: dict[str, _Process] = {}
        self.gpus: dict[str, None] = {}
        self.traces: dict[str, tuple[array[float], array[float]]] = {}
        """The columns of a memory CSV that was exported, as times and sizes."""
        self.end_s = 0.0
        self._alive: dict[str, _Process] = {}

    def convert(self, row: Values) -> tuple[float, Any]:
        time_s, source, metric = time_of(row["time_s"]), row["source"], row["metric"]
        if not source or not metric:
            raise DamagedError("it has no source or metric.")
        if (row["value"] or 0) < 0 or not 0 <= (row["worker"] or 0) <= MAX_WORKERS:
            raise DamagedError("it is out of range.")
        process, key = None, source
        if metric in _OF_PROCESSES:
            role, _, number = source.partition(":")
            pid = row["pid"] or (int(number) if number.isdecimal() and len(number) < 10 else None)
            # By its PID, since a spare is renamed when it takes a seat.
            process = key = number or source if role in _ROLES else source
            role = role if role in _ROLES else "main"
            known = self.processes.setdefault(process, _Process(role, pid, time_s))
            known.last_s = max(known.last_s, time_s)
            if metric in metrics.OF_ALLOCATORS:
                key = f"{process}@{row['gpu'] or ''}"
        elif metric in metrics.OF_GPUS:
            self.gpus[source] = None
        elif metric == metrics.TRACE and row["value"] is not None:
            times_s, sizes = self.traces.setdefault(source, (array("d"), array("d")))
            times_s.append(time_s)
            sizes.append(row["value"])
        self.end_s = max(self.end_s, time_s)
        return time_s, (metric, key, row["value"], process, row["worker"])

    def events(self, rows: Iterator[tuple[float, Any]]) -> Iterator[Event]:
        if self.gpus:  # the table has neither their numbers nor their models
            yield GpusFound(
                0, [Gpu(uuid, at, "unknown model") for at, uuid in enumerate(self.gpus)]
            )
        roles = {each.role: source for source, each in reversed(self.processes.items())}
        for time_s, readings in itertools.groupby(rows, key=lambda row: row[0]):
            for source in [source for source, each in self._alive.items() if each.last_s < time_s]:
                del self._alive[source]
                yield ProcessEnded(time_s, source)
            values: metrics.Readings = {}
            for _, (metric, key, value, source, worker) in readings:
                is_whole = value is not None and value == int(value)
                values.setdefault(metric, {})[key] = int(value) if is_whole else value
                if source is not None:
                    yield from self._changes(time_s, source, worker, roles.get("main"))
            yield Sample(time_s, values)

    def trace_findings(self, limit_bytes: int | None) -> Iterator[Event]:
        for name, trace in self.traces.items():
            pairs = [*sorted(zip(*trace, strict=True)), (self.end_s, math.nan)]
            times_s, sizes = zip(*pairs, strict=True)
            yield from judge_traces(times_s, {name: sizes}, limit_bytes)

    def _changes(
        self, time_s: float, source: str, worker: int | None, main: str | None
    ) -> Iterator[Event]:
        process = self.processes[source]
        if not process.has_started:
            process.has_started, self._alive[source] = True, process
            name = source if process.pid is None else process.role
            owner = main if process.role == "helper" else None
            yield ProcessStarted(time_s, source, process.pid, process.role, name, owner)
        if worker and worker != process.worker:
            process.worker = worker
            yield WorkerChanged(time_s, source, "ready", worker)


def read_samples(file: TableFile, reading: Reading) -> Iterator[Event]:
    samples = _Samples()
    rows = sorted_by_time(file.read(_COLUMNS, samples.convert), reading)
    if len(samples.gpus) > MAX_GPUS:
        raise reading.too_many_gpus()
    # A job is judged as if from outside, where nothing is known of what it would let gpumon do.
    request = reading.request
    is_job = any(each.role == "main" for each in samples.processes.values())
    as_judged = (
        replace(request, kind="attached") if is_job else replace(request, job=None, kind="sweep")
    )
    judged = with_findings(samples.events(rows), as_judged, _FINDINGS)
    yield from merged(judged, samples.trace_findings(reading.limit_bytes))
