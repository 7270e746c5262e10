"""A run's tables, as they are exported: Arrow tables that stream from its source."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from gpumon.formats.exports.stretch import Excerpt
from gpumon.protocol import metrics
from gpumon.protocol.events import ProcessEnded, ProcessStarted, Sample, Step, WorkerChanged
from gpumon.state.run import notice_of

Row = tuple[Any, ...]
JSON_COLUMNS = ("shape", "config")
_TEXT, _REAL, _WHOLE, _FLAG = "string", "float64", "int64", "bool"
_ROWS = 20_000


@dataclass(frozen=True)
class ExportTable:
    types: dict[str, str]
    """Arrow's name for each column's."""
    read: Callable[[Excerpt, dict[str, str]], Iterator[Any]]

    @property
    def columns(self) -> list[str]:
        return list(self.types)

    def parts(self, excerpt: Excerpt) -> Iterator[Any]:
        """At least one, so that a table with no rows still has its columns."""
        import pyarrow as pa

        parts = self.read(excerpt, self.types)
        first = next(parts, None)
        yield pa.schema(self.types.items()).empty_table() if first is None else first
        yield from parts


def _trials(excerpt: Excerpt, types: dict[str, str]) -> Iterator[Any]:
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc

    from gpumon.runlog.past.trial_table import SCHEMA

    measured = pa.scalar("measured", pa.string())
    for table in excerpt.trial_tables():
        columns = dict(zip(table.column_names, table.columns, strict=True))
        is_measured = pc.equal(table["timing"], measured).fill_null(False).to_numpy()
        seconds = np.where(is_measured, table["time_ms"].to_numpy() / 1000, np.nan)
        for name, count, unit in (("tflops", "flops", 1e12), ("gb_per_s", "bytes", 1e9)):
            with np.errstate(all="ignore"):
                rate = table[count].to_numpy() / seconds / unit
            columns[name] = pa.array(rate, mask=~np.isfinite(rate) | (rate == 0))
        of_shards = [name for name in table.column_names if name not in SCHEMA.names]
        yield pa.table({name: columns[name] for name in (*types, *of_shards)})


def _of_rows(
    rows_of: Callable[[Excerpt], Iterable[Row]],
) -> Callable[[Excerpt, dict[str, str]], Iterator[Any]]:
    def read(excerpt: Excerpt, types: dict[str, str]) -> Iterator[Any]:
        import pyarrow as pa

        rows = iter(rows_of(excerpt))
        while some := list(itertools.islice(rows, _ROWS)):
            columns = map(_column, zip(*some, strict=True), types.values())
            yield pa.table(dict(zip(types, columns, strict=True)))

    return read


def _column(values: tuple[Any, ...], kind: str) -> Any:
    import pyarrow as pa

    try:
        return pa.array(values, kind)
    except (OverflowError, pa.ArrowInvalid):  # a count that the type cannot hold is no reading
        return pa.array([None if each and abs(each) > 2**53 else each for each in values], kind)


def _name(source: str, role: str, pid: int | None) -> str:
    """With its shard or rank, since two hosts can share a PID."""
    part, slash, _ = source.rpartition("/")
    return f"{part}{slash}{role}:{pid}"


def _samples(excerpt: Excerpt) -> Iterator[Row]:
    processes: dict[str, tuple[int | None, str, int | None]] = {}
    ended: list[str] = []
    for event in excerpt.events(trials=False):
        if isinstance(event, ProcessStarted):
            processes[event.source] = (event.pid, _name(event.source, event.role, event.pid), None)
        elif isinstance(event, WorkerChanged) and event.number and event.source in processes:
            number = processes[event.source][0]
            processes[event.source] = (number, _name(event.source, "worker", number), event.number)
        elif isinstance(event, ProcessEnded):
            ended.append(event.source)
            if len(ended) > _ROWS:  # not at once: a GPU's reading of a process can come late
                processes.pop(ended.pop(0), None)
        elif isinstance(event, Sample):
            for metric, readings in event.values.items():
                of_gpu = metric in metrics.OF_GPUS
                for key, value in readings.items():
                    source, _, gpu = (
                        (key, "", "") if metric == metrics.TRACE else key.partition("@")
                    )
                    pid, name, worker = processes.get(source, (None, None, None))
                    where = gpu or (source if of_gpu else None)
                    yield event.time_s, name if pid else source, metric, value, pid, worker, where


def _steps(excerpt: Excerpt) -> Iterator[Row]:
    events = excerpt.events(samples=False, trials=False)
    return (msgspec.structs.astuple(event) for event in events if isinstance(event, Step))


def _events(excerpt: Excerpt) -> Iterator[Row]:
    for each in filter(None, map(notice_of, excerpt.events(samples=False, trials=False))):
        if excerpt.holds(each.time_s):
            freed = each.freed_bytes, each.freed_gpu_bytes
            yield each.time_s, each.kind, each.message, each.reason, each.worker, *freed


def _typed(*groups: tuple[str, str]) -> dict[str, str]:
    return {name: kind for kind, names in groups for name in names.split()}


TABLES = {
    "trials": ExportTable(
        _typed(
            *((_REAL, "time_s"), (_TEXT, "kernel shape config status"), (_REAL, "time_ms")),
            *((_TEXT, "timing"), (_REAL, "compile_ms"), (_WHOLE, "pid"), (_TEXT, "gpu error")),
            *((_WHOLE, "trial worker"), (_REAL, "spread_ms"), (_WHOLE, "repeats")),
            *((_FLAG, "cut_short checked"), (_REAL, "tflops gb_per_s")),
            (_WHOLE, "registers spill_bytes shared_bytes rss_bytes"),
            (_TEXT, "signal stack stderr"),
            (_WHOLE, "left_bytes peak_bytes gpu_left_bytes gpu_peak_bytes"),
            *((_FLAG, "gpu_peak_exact"), (_TEXT, "throttled"), (_FLAG, "contended")),
            (_TEXT, "timed_by"),
        ),
        _trials,
    ),
    "samples": ExportTable(
        _typed(
            *((_REAL, "time_s"), (_TEXT, "source metric"), (_REAL, "value")),
            *((_WHOLE, "pid worker"), (_TEXT, "gpu")),
        ),
        _of_rows(_samples),
    ),
    "steps": ExportTable(
        _typed(
            *((_REAL, "time_s"), (_WHOLE, "step"), (_REAL, "run_ms python_ms fetch_ms device_ms")),
            *((_WHOLE, "devices"), (_REAL, "loss"), (_WHOLE, "used_bytes"), (_REAL, "gflops")),
            (_FLAG, "non_finite"),
        ),
        _of_rows(_steps),
    ),
    "events": ExportTable(
        _typed(
            (_REAL, "time_s"),
            (_TEXT, "kind message reason"),
            (_WHOLE, "worker freed_bytes freed_gpu_bytes"),
        ),
        _of_rows(_events),
    ),
}
