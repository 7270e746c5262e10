"""Tables for the terminal. Every cell is plain text, never markup."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gpumon.findings.kinds import by_urgency, in_hindsight, is_grave, kind_of, matters
from gpumon.protocol import metrics
from gpumon.protocol.records import Gpu
from gpumon.runlog.listing import ListedRun
from gpumon.runlog.source import Origin
from gpumon.state.gpus import gpu_label
from gpumon.state.run import RunState
from gpumon.units import (
    format_clock,
    format_date,
    format_duration,
    format_kernel,
    format_size,
    printable,
)
from gpumon.views import summaries, wording
from gpumon.views.summaries import Grid

if TYPE_CHECKING:
    from gpumon.doctor.checkup import Check
    from gpumon.views.comparison import Comparison

_MAX_FAILURES = 10
_MAX_COMPILED = _MAX_EVENTS = 40
_UNLIMITED_WIDTH = 10_000
_TONE_STYLES = {"bad": "red", "good": "green", "warn": "yellow"}
_CELL_WIDTH = 60
_NOTE_WIDTH = 70
_STATUS_STYLES = {
    "ok": "green",
    "absent": "dim",
    "warning": "yellow",
    "problem": "red",
    "fatal": "red",
}
_MOVABLE = ("Note", "Detail", "Error", "Best config", "Config", "Shape")


def _console() -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:  # a row a line, for grep
        console.width = _UNLIMITED_WIDTH
    return console


def _print_table(
    console: Console,
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    styles: Sequence[str] = (),
) -> None:
    """Empty columns are left out. Long ones that do not fit go on a line under their row."""
    records = [dict(zip(headers, map(printable, row), strict=True)) for row in rows]
    widths = {
        header: max(map(cell_len, [header, *(record[header] for record in records)]))
        for header in headers
        if any(record[header] not in ("", "–") for record in records)
    }
    below = []
    for header in _MOVABLE:
        if header in widths and sum(widths.values()) + 2 * (len(widths) - 1) > console.width:
            del widths[header]
            below.append(header)

    def line(record: dict[str, str], style: str = "") -> Text:
        cells = [Text(record[header], style) for header in widths]
        for cell, (header, width) in zip(cells, widths.items(), strict=True):
            cell.align("right" if header in summaries.NUMBERS else "left", width)
        joined = Text("  ").join(cells)
        joined.rstrip()
        return joined

    if records:
        console.print(line({header: header for header in widths}, "bold"), soft_wrap=True)
    for record, style in zip(records, styles or [""] * len(records), strict=True):
        console.print(line(record, style), soft_wrap=True)
        for header in (each for each in headers if each in below and record[each]):
            console.print(Text(f"    {record[header]}", "cyan"), soft_wrap=True)


def print_runs(runs: list[ListedRun], prefix: str = "") -> None:
    rows = (
        [
            prefix + run.id,
            run.name,
            run.state,
            run.progress,
            format_date(run.created_unix_s),
            format_duration(run.duration_s),
            format_size(run.size_bytes),
            textwrap.shorten(run.note, _NOTE_WIDTH, placeholder="…"),
        ]
        for run in runs
    )
    headers = ["Id", "Name", "State", "Trials", "Started", "Duration", "Size", "Note"]
    _print_table(_console(), headers, rows)


def print_checks(checks: "list[Check]", gpus: list[Gpu]) -> None:
    console, width = _console(), max(len(check.name) for check in checks)
    for check in checks:
        line = Text(f"{check.status:8}", _STATUS_STYLES[check.status])
        line.append(f"{check.name:{width}}  ", "bold").append(printable(check.detail), "none")
        console.print(line, soft_wrap=True)
        if check.remedy:
            console.print(
                Text(f"{'':{width + 10}}{printable(check.remedy)}", "cyan"), soft_wrap=True
            )
    mixed = len({gpu.vendor for gpu in gpus}) > 1
    rows = [
        [
            gpu_label(gpu, mixed),
            gpu.name,
            "the host's" if gpu.unified else format_size(gpu.total_bytes),
            {True: "yes", False: "no", None: "unknown"}[gpu.visible],
            gpu.uuid,
        ]
        for gpu in gpus
    ]
    if rows:
        console.print()
    _print_table(console, ["GPU", "Name", "Memory", "Visible", "UUID"], rows)


def _print_grid(console: Console, grid: Grid) -> None:
    if grid.rows:
        console.print()
    _print_table(console, grid.headers, grid.rows)


def _print_memory(console: Console, origin: Origin, state: RunState) -> None:
    findings = by_urgency(state.findings)
    if state.host.peak_total_bytes:
        peak = format_size(state.host.peak_total_bytes)
        peak += f" of {format_size(state.limit_bytes)}" if state.limit_bytes else ""
        peak += (
            f", {format_size(state.host.peaks.get(metrics.SWAP))} in swap"
            if state.host.peaks.get(metrics.SWAP)
            else ""
        )
        console.print(Text(f"Host memory peaked at {peak}."), soft_wrap=True)
    if findings:
        console.print()
    for finding in findings:
        found, (message, advice) = finding.found, in_hindsight(finding.found, state.is_live)
        when = f"from {format_clock(finding.first_alert_s)}" + ("" if found.active else ", over")
        style = ("red" if is_grave(finding) else "yellow") if found.active else "dim"
        line = Text(f"{wording.status_label(found.kind)} ({when}): ", style)
        console.print(line + Text(printable(message)), soft_wrap=True)
        if advice and (matters(finding, state.time_s, state.is_live) or kind_of(found).is_incident):
            console.print(Text(f"    {printable(advice)}", "cyan"), soft_wrap=True)
    _print_grid(console, summaries.causes(state))
    _print_grid(console, summaries.verdicts(state, of_processes=origin.id is None))
    _print_grid(console, summaries.gpus(state))


def print_result(origin: Origin, state: RunState) -> None:
    console, plan = _console(), state.plan

    def say(text: str | None, style: str = "") -> None:
        if text is not None:
            console.print(Text(printable(text), style), soft_wrap=True)

    def print_trials(grid: Grid, count: int) -> None:
        _print_grid(console, grid)
        if count > len(grid.rows):
            more = count - len(grid.rows)
            say(f"… and {more:,} more: gpumon export {origin.handle} -o trials.csv")

    job = state.request.job
    on_device = plan and plan.device_name and (not job or origin.id is None)
    name = origin.title or origin.name
    name = f"{origin.name_in(state)} on {plan.device_name}" if on_device and plan else name
    say(f"{name}: {state.state}, {format_duration(state.time_s)}", "bold")
    say(origin.note or None)
    counts = wording.count_statuses(state)
    say(f"{wording.count_done(state)}{'' if job else ' candidates'}: {counts}" if counts else None)
    say(wording.count_parts(state) or None)
    say(wording.step_averages(state.steps) if state.steps else None)
    say(state.status.reason)
    say(wording.caveat(plan), "yellow")
    _print_memory(console, origin, state)
    _print_grid(console, summaries.parts(state))
    _print_grid(console, summaries.winners(state))
    tied = [winner for winner in state.trials.winners() if winner.ties]
    say("\nWithin noise of the best, and how each differs from it:" if tied else None, "dim")
    for winner in tied:
        candidate = winner.trial.candidate
        where = format_kernel(candidate.kernel, candidate.shape)
        say(f"  {where}: {wording.tied_configs(winner)}", "dim")
    failed = state.trials.failed
    print_trials(
        summaries.compiled(state.trials.compiled[:_MAX_COMPILED]), state.trials.compiled_count
    )
    print_trials(summaries.failures(state.trials.failures[:_MAX_FAILURES]), failed)
    if state.trials.failures and origin.id and not job and not (state.parts and state.is_live):
        number = state.trials.failures[0][0]
        say(f"To run one alone: gpumon reproduce {origin.handle} {number} -o trial.py", "dim")
    if origin.id is None and not (state.done or state.steps or state.verdicts or state.gpus.cards):
        _print_grid(console, summaries.events(state, _MAX_EVENTS))


def print_comparison(comparison: "Comparison") -> None:
    from gpumon.views.comparison import HEADERS, TONES

    console = _console()
    for letter, side in (("A", comparison.a), ("B", comparison.b)):
        line = Text(f"{letter}: {printable(side.name)}", "bold")
        console.print(
            line.append(f"  {printable(side.origin.handle)}", "not bold dim"), soft_wrap=True
        )
    console.print(Text(f"\n{comparison.headline}"), soft_wrap=True)
    if comparison.changes:
        console.print()
    styles = [_TONE_STYLES.get(TONES.get(each.verdict, ""), "") for each in comparison.changes]
    _print_table(console, HEADERS, (each.cells() for each in comparison.changes), styles)
    overview = comparison.overview()
    rows = [
        [textwrap.shorten(c, _CELL_WIDTH, placeholder="…") if " " in c else c for c in row]
        for row in overview.rows
    ]
    _print_grid(console, Grid(overview.headers, rows))
