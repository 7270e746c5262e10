"""Where a report's run came from: a run folder, or another tool's file."""

from dataclasses import dataclass
from pathlib import Path

from gpumon.analysis.state import RunState
from gpumon.errors import InputError
from gpumon.protocol import StateChanged
from gpumon.records import Limits, Request
from gpumon.runlog.folder import RunFolder
from gpumon.units import MIB


@dataclass(frozen=True)
class Origin:
    id: str | None
    path: Path
    name: str

    @classmethod
    def of(cls, folder: RunFolder) -> "Origin":
        return cls(folder.meta.id, folder.path, folder.name)


def read_memory_csv(path: Path, limit_bytes: int | None) -> tuple[Origin, RunState, int]:
    """A wide memory CSV as a finished run with verdicts, and how many lines were skipped."""
    from gpumon.analysis.diagnosis.traces import judge_traces
    from gpumon.formats.wide_csv import read_wide_csv

    traces = read_wide_csv(path)
    if not any(value >= MIB for values in traces.columns.values() for value in values):
        raise InputError(
            f"{path}: no value reaches 1 MiB. If they are not bytes, name the unit in each "
            "header, as in: rss (MiB)"
        )
    state = RunState(Request(None, "", "", limits=Limits(max_total_bytes=limit_bytes)))
    for event in judge_traces(traces.times_s, traces.columns, limit_bytes):
        state.apply(event)
    state.apply(StateChanged(traces.times_s[-1], "finished"))
    state.time_s = traces.times_s[-1] - traces.times_s[0]
    return Origin(None, path.absolute(), path.name), state, traces.skipped_lines
