"""A run as a row of a list, on this machine or another."""

import time

import msgspec
from msgspec.structs import replace

from gpumon.protocol import endings
from gpumon.protocol.records import LIVE_STATES, State
from gpumon.runlog import heartbeat
from gpumon.runlog.contents import size_on_disk
from gpumon.runlog.folder import RunFolder, Summary
from gpumon.runlog.home import list_runs
from gpumon.runlog.labels import label_of, name_of
from gpumon.units import format_duration


class ListedRun(msgspec.Struct, frozen=True):
    """Its fields are the keys of ``list --json``. ``path`` opens it."""

    id: str
    name: str
    state: State
    done: int
    candidates: int | None
    created_unix_s: float
    duration_s: float
    backend_pid: int | None
    path: str
    note: str = ""
    size_bytes: int | None = None
    cause: str | None = None
    step: int | None = None
    left_s: float | None = None
    health: str | None = None
    level: str | None = None
    message: str | None = None

    @property
    def standing(self) -> str:
        return endings.standing(self.state, self.cause)

    @property
    def progress(self) -> str:
        if not (self.done or self.candidates):
            return "" if self.step is None else f"step {self.step:,}"
        return f"{self.done:,}" + (f" / {self.candidates:,}" if self.candidates else "")


def _unless_frozen(folder: RunFolder, summary: Summary) -> Summary:
    """A backend that is stopped or swapped out keeps its lock, and its last word grows stale."""
    beat = heartbeat.read(folder.anchor) if summary.state in LIVE_STATES else None
    if beat and beat.is_here and (silent_s := time.time() - beat.unix_s) > heartbeat.SILENCE_S:
        message = f"Its backend has not been heard from for {format_duration(silent_s)}."
        return replace(summary, health="silent", level="alarm", message=message, left_s=None)
    return summary


def listed_runs(sizes: bool = True) -> list[ListedRun]:
    return [
        ListedRun(
            folder.meta.id,
            name_of(folder, summary),
            summary.state,
            summary.done,
            summary.total,
            folder.meta.created_unix_s,
            summary.duration_s,
            summary.pid,
            str(folder.path),
            label_of(folder).note,
            size_on_disk(folder.path) if sizes else None,
            summary.cause,
            summary.step,
            None if summary.health == "hung" else summary.left_s,
            summary.health,
            summary.level,
            summary.message,
        )
        for folder, last in list_runs()
        if (summary := _unless_frozen(folder, last))
    ]
