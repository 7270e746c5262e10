"""A run's tables, as rows that stream from its events."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from gpumon import metrics
from gpumon.analysis.state import notice_of
from gpumon.analysis.winners import gb_per_s, tflops
from gpumon.protocol import Event, ProcessStarted, Sample, Step, Trial, WorkerChanged
from gpumon.records import Footprint, Resources

Row = tuple[Any, ...]


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: Callable[[Iterable[Event]], Iterator[Row]]


def _trials(events: Iterable[Event]) -> Iterator[Row]:
    trials = (event for event in events if isinstance(event, Trial))
    for number, trial in enumerate(trials, start=1):
        candidate, outcome = trial.candidate, trial.outcome
        needs = outcome.resources or Resources()
        memory = outcome.footprint or Footprint()
        yield (
            *(trial.time_s, candidate.kernel, candidate.shape, candidate.config, outcome.status),
            *(outcome.time_ms, trial.timing, outcome.compile_ms, trial.pid, trial.gpu),
            *(outcome.error, number, trial.worker, outcome.spread_ms, outcome.repeats),
            *(outcome.cut_short, outcome.checked),
            *(tflops(trial, outcome.time_ms), gb_per_s(trial, outcome.time_ms)),
            *(needs.registers, needs.spill_bytes, needs.shared_bytes, trial.rss_bytes),
            *(outcome.signal, outcome.stack, outcome.stderr),
            *(memory.left_bytes, memory.peak_bytes, memory.gpu_left_bytes),
            *(memory.gpu_peak_bytes, memory.gpu_peak_exact, trial.throttled),
        )


def _samples(events: Iterable[Event]) -> Iterator[Row]:
    processes: dict[str, tuple[int | None, str, int | None]] = {}
    for event in events:
        if isinstance(event, ProcessStarted):
            processes[event.source] = (event.pid, event.role, None)
        elif isinstance(event, WorkerChanged) and event.number and event.source in processes:
            processes[event.source] = (processes[event.source][0], "worker", event.number)
        elif isinstance(event, Sample):
            for metric, readings in event.values.items():
                for key, value in readings.items():
                    source, _, gpu = key.partition("@")
                    pid, role, worker = processes.get(source, (None, None, None))
                    name = f"{role}:{pid}" if pid else source
                    yield (
                        event.time_s,
                        name,
                        metric,
                        value,
                        pid,
                        worker,
                        gpu or (source if metric in metrics.OF_GPUS else None),
                    )


_STEP_COLUMNS = list(Step.__struct_fields__)


def _steps(events: Iterable[Event]) -> Iterator[Row]:
    return (msgspec.structs.astuple(event) for event in events if isinstance(event, Step))


def _events(events: Iterable[Event]) -> Iterator[Row]:
    for each in filter(None, map(notice_of, events)):
        yield each.time_s, each.kind, each.message, each.reason, each.worker, each.freed_bytes


TABLES = {
    "trials": Table(
        [
            *("time_s", "kernel", "shape", "config", "status"),
            *("time_ms", "timing", "compile_ms", "pid", "gpu"),
            *("error", "trial", "worker", "spread_ms", "repeats"),
            *("cut_short", "checked"),
            *("tflops", "gb_per_s"),
            *("registers", "spill_bytes", "shared_bytes", "rss_bytes"),
            *("signal", "stack", "stderr"),
            *("left_bytes", "peak_bytes", "gpu_left_bytes"),
            *("gpu_peak_bytes", "gpu_peak_exact", "throttled"),
        ],
        _trials,
    ),
    "samples": Table(["time_s", "source", "metric", "value", "pid", "worker", "gpu"], _samples),
    "steps": Table(_STEP_COLUMNS, _steps),
    "events": Table(["time_s", "kind", "message", "reason", "worker", "freed_bytes"], _events),
}
