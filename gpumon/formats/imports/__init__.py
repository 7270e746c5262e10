"""Another tool's file, as a run's events."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpumon.analysis.diagnosis.traces import judge_traces
from gpumon.errors import InputError
from gpumon.formats.wide_csv import read_wide_csv
from gpumon.protocol import Event, StateChanged
from gpumon.records import Limits, Request
from gpumon.units import MIB


@dataclass(frozen=True)
class Imported:
    request: Request
    events: Iterable[Event]
    """In order of time, to the ``StateChanged`` that ends the run."""
    warnings: list[str]
    """Complete once the events have been read. Each reads on from ``gpumon: ``."""


def read_log(path: Path, limit_bytes: int | None) -> Imported:
    traces = read_wide_csv(path)
    if not any(value >= MIB for values in traces.columns.values() for value in values):
        raise InputError(
            f"{path}: no value reaches 1 MiB. If they are not bytes, name the unit in each "
            "header, as in: rss (MiB)"
        )
    events = list(judge_traces(traces.times_s, traces.columns, limit_bytes))
    request = Request(None, "", "", limits=Limits(max_total_bytes=limit_bytes))
    skipped = f"skipped {traces.skipped_lines:,} damaged line(s) of {path.name}."
    ending = StateChanged(traces.times_s[-1], "finished")
    return Imported(request, [*events, ending], [skipped] if traces.skipped_lines else [])
