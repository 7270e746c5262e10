"""The answers to the morning's questions. The terminal, the page and the window lay them out."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gpumon.runlog.source import Origin
from gpumon.state.run import RunState
from gpumon.units import format_duration, format_size
from gpumon.views import endings, history, memory, winners, wording
from gpumon.views.columns import Grid

Question = Literal["ending", "findings", "winners", "failures", "actions", "next"]


@dataclass(frozen=True)
class Statement:
    text: str
    detail: str = ""
    """Advice or an example, to show less prominently."""
    tone: str | None = None
    """The name of a colour of the theme."""
    command: str = ""
    """For a shell, to copy."""
    time_s: float | None = None
    """The moment that shows it."""
    trial: int | None = None
    """The number of a trial that shows it."""


@dataclass(frozen=True)
class Section:
    """The grid comes before the statements."""

    question: Question
    title: str
    statements: list[Statement]
    grid: Grid[Any] = field(default_factory=lambda: Grid([], []))


class Tile(NamedTuple):
    heading: str
    figure: str
    remark: str = ""


def tiles(state: RunState) -> list[Tile]:
    found = [Tile("Run time", format_duration(state.time_s), wording.outlook(state))]
    if state.done:
        found.append(Tile("Trials", f"{state.done:,}", wording.count_statuses(state)))
    if state.steps:
        found.append(Tile("Steps", f"{len(state.steps):,}"))
    if peak_bytes := state.host.peak_total_bytes:
        remark = memory.beside_peak(state).lstrip(", ")
        found.append(Tile("Peak host memory", format_size(peak_bytes), remark))
    if peaks := memory.gpu_peaks(state):
        uuid = max(peaks, key=peaks.__getitem__)
        remark = f"on {state.gpus.label(uuid)}"
        found.append(Tile("Peak GPU memory", format_size(peaks[uuid]), remark))
    return found


def sections(origin: Origin, state: RunState) -> list[Section]:
    """Only those with something to say."""
    ending = endings.reported(origin, state)
    found = [
        Statement(*each.words, each.tone, time_s=each.first_alert_s)
        for each in history.findings(state, state.is_live)
        if each.found.kind != "died"
    ]
    failed = [
        Statement(f"{count:,} {wording.status_label(status)}")
        for status, count in state.trials.statuses.items()
        if status != "ok"
    ]
    remarks = [Statement(line) for line in winners.remarks(origin, state).splitlines()]
    every = [
        Section("ending", "How it ended", [Statement(ending["message"])] if ending else []),
        Section("findings", "What was found", found),
        Section("winners", "Winners", remarks, winners.report(origin, state)),
        Section("failures", "Failures", failed),
    ]
    return [each for each in every if each.statements or each.grid.rows]
