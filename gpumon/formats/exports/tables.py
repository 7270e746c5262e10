"""A run's tables, as they are exported: Arrow tables that stream from its source."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict

from gpumon.formats.exports.stretch import Excerpt
from gpumon.formats.table_rows import UNEXPORTED, BestRow, EventRow, SampleRow
from gpumon.protocol import events, metrics
from gpumon.protocol.columns import JSON_KINDS, columns_of, values_by_column
from gpumon.protocol.events import Step
from gpumon.protocol.values import Value
from gpumon.state.log import notice_of

_ROWS = 20_000


@dataclass(frozen=True)
class ExportTable:
    about: str
    record: type[Value]
    read: Callable[[Excerpt], Iterator[Any]]
    """Yields at least one Arrow table, so that a table with no rows still has its columns."""
    promised: str
    """These columns come first, in this order, as programs expect. Any others follow them."""

    def parts(self, excerpt: Excerpt) -> Iterator[Any]:
        for part in self.read(excerpt):
            found = part.schema.names
            first = [name for name in self.promised.split() if name in found]
            yield part.select(list(dict.fromkeys(first + found)))

    @property
    def json_columns(self) -> set[str]:
        return {name for name, each in columns_of(self.record).items() if each.kind in JSON_KINDS}


def _trials(excerpt: Excerpt) -> Iterator[Any]:
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc

    from gpumon.runlog.past.trial_table import SCHEMA

    tables, measured = excerpt.trial_tables(), pa.scalar("measured", pa.string())
    for table in itertools.chain([next(tables, None) or SCHEMA.empty_table()], tables):
        is_measured = pc.equal(table["timing"], measured).to_numpy()
        seconds = np.where(is_measured, table["time_ms"].to_numpy() / 1000, np.nan)
        for name, count, unit in (("tflops", "flops", 1e12), ("gb_per_s", "bytes", 1e9)):
            with np.errstate(all="ignore"):
                rate = table[count].to_numpy() / seconds / unit
            table = table.select([each for each in table.schema.names if each != name])
            table = table.append_column(name, pa.array(rate, mask=~np.isfinite(rate) | (rate == 0)))
        yield table.select([name for name in table.schema.names if name not in UNEXPORTED])


def _of_records(
    about: str, record: type[Value], read: Callable[[Excerpt], Iterable[Value]], promised: str = ""
) -> ExportTable:
    def tables(excerpt: Excerpt) -> Iterator[Any]:
        from gpumon.runlog.past.arrow_tables import schema_of, table_of

        records, schema, count = iter(read(excerpt)), schema_of(columns_of(record)), _ROWS
        while count == _ROWS:
            count = len(some := list(itertools.islice(records, _ROWS)))
            yield table_of(values_by_column(record, some), schema)

    return ExportTable(about, record, tables, promised)


def _name(source: str, role: str, pid: int | None) -> str:
    """With its shard or rank, since two hosts can share a PID."""
    part, slash, _ = source.rpartition("/")
    return f"{part}{slash}{role}:{pid}"


def _samples(excerpt: Excerpt) -> Iterator[SampleRow]:
    processes: dict[str, tuple[int | None, str, int | None]] = {}
    ended: list[str] = []
    for event in excerpt.events(trials=False):
        if isinstance(event, events.ProcessStarted):
            processes[event.source] = (event.pid, _name(event.source, event.role, event.pid), None)
        elif isinstance(event, events.WorkerChanged) and event.number and event.source in processes:
            number = processes[event.source][0]
            processes[event.source] = (number, _name(event.source, "worker", number), event.number)
        elif isinstance(event, events.ProcessEnded):
            ended.append(event.source)
            if len(ended) > _ROWS:  # not at once: a GPU's reading of a process can come late
                processes.pop(ended.pop(0), None)
        elif isinstance(event, events.Sample):
            for metric, readings in event.values.items():
                of_gpu = metric in metrics.OF_GPUS
                for key, value in readings.items():
                    source, _, gpu = (
                        (key, "", "") if metric == metrics.TRACE else key.partition("@")
                    )
                    pid, name, worker = processes.get(source, (None, None, None))
                    where = gpu or (source if of_gpu else None)
                    source = name if name and pid else source
                    yield SampleRow(event.time_s, source, metric, value, pid, worker, where)


def _steps(excerpt: Excerpt) -> Iterator[Step]:
    return (each for each in excerpt.events(samples=False, trials=False) if isinstance(each, Step))


def _events(excerpt: Excerpt) -> Iterator[EventRow]:
    for event in excerpt.events(samples=False, trials=False):
        if (notice := notice_of(event)) and excerpt.holds(notice.time_s):
            cause = event.reason if isinstance(event, events.StateChanged) else None
            yield EventRow(**asdict(notice), cause=cause)


def _best(excerpt: Excerpt) -> Iterator[BestRow]:
    from gpumon.views import portable_winners, report, winners

    state = excerpt.state()
    for row in winners.rows(excerpt.origin, state, is_sorted=False):
        if winner := row.winner:
            device = portable_winners.device_of(state, winner)
            is_sweep = state.request.job is None and state.first_device
            values = report.winner_row(winner, state.first_device if is_sweep else device)
            values = {**asdict(winner.trial.outcome), **values, "verdict": row.verdict}
            values["time_s"] = winner.trial.time_s
            yield BestRow(*(values[name] for name in BestRow.__struct_fields__))


TABLES = {
    "trials": ExportTable(
        "A row for each candidate, with its final outcome.",
        events.Trial,
        _trials,
        "time_s kernel shape config status time_ms timing compile_ms pid gpu error trial worker "
        "spread_ms repeats cut_short checked tflops gb_per_s registers spill_bytes shared_bytes "
        "rss_bytes signal stack stderr left_bytes peak_bytes gpu_left_bytes gpu_peak_bytes "
        "gpu_peak_exact throttled shard host contended timed_by first_ms reused objective "
        "score higher_is_better",
    ),
    "best": _of_records(
        "A row for the winner of each kernel and shape.",
        BestRow,
        _best,
        "kernel shape config time_ms spread_ms timing device_name tflops gb_per_s reference_ms "
        "speedup checked retimed timed_by noisy contended ties verdict",
    ),
    "samples": _of_records(
        "A row for each reading of memory, load and power.", SampleRow, _samples
    ),
    "steps": _of_records("A row for each training step.", Step, _steps),
    "events": _of_records(
        "A row for each action and incident.",
        EventRow,
        _events,
        "time_s kind message reason worker freed_bytes freed_gpu_bytes",
    ),
}
