"""Tables for the terminal. Every cell is plain text, never markup."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gpumon import metrics
from gpumon.analysis import wording
from gpumon.analysis.present import gpu_label
from gpumon.analysis.state import RunState
from gpumon.protocol import Trial
from gpumon.records import Gpu
from gpumon.runlog.listing import Listed
from gpumon.runlog.source import Origin
from gpumon.units import (
    format_clock,
    format_date,
    format_duration,
    format_kernel,
    format_size,
    format_values,
    printable,
)

if TYPE_CHECKING:
    from gpumon.client.checkup import Check

_MAX_FAILURES = 10
_MAX_COMPILED = 40
_UNLIMITED_WIDTH = 10_000
_NUMBERS = {"Trial", "Time", "±", "TFLOPS", "GB/s", "vs ref", "Trials", "Duration", "Compile"}
_NUMBERS |= {"Registers", "Spills", "Shared"}
_CAUSE_SIZES = ("Left by a trial", "Peak", "GPU left", "GPU peak")
_NUMBERS |= {*_CAUSE_SIZES, "Memory", "Size"}
_MAX_CAUSES = 5
_NOTE_WIDTH = 70
_STATUS_STYLES = {
    "ok": "green",
    "absent": "dim",
    "warning": "yellow",
    "problem": "red",
    "fatal": "red",
}
_MOVABLE = ("Note", "Error", "Best config", "Config", "Shape")


def _console() -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:  # a row a line, for grep
        console.width = _UNLIMITED_WIDTH
    return console


def _print_table(console: Console, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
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
            cell.align("right" if header in _NUMBERS else "left", width)
        joined = Text("  ").join(cells)
        joined.rstrip()
        return joined

    if records:
        console.print(line({header: header for header in widths}, "bold"), soft_wrap=True)
    for record in records:
        console.print(line(record), soft_wrap=True)
        for header in (each for each in headers if each in below and record[each]):
            console.print(Text(f"    {record[header]}", "cyan"), soft_wrap=True)


def print_runs(runs: list[Listed], prefix: str = "") -> None:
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


def _print_memory(console: Console, state: RunState) -> None:
    findings = state.findings.by_urgency()
    if state.peak_total_bytes:
        swap = f", {format_size(state.peak_swap_bytes)} in swap" if state.peak_swap_bytes else ""
        peak = f"{format_size(state.peak_total_bytes)} of {format_size(state.limit_bytes)}{swap}"
        console.print(Text(f"Host memory peaked at {peak}."), soft_wrap=True)
    if findings:
        console.print()
    for finding in findings:
        found = finding.found
        when = f"from {format_clock(finding.first_alert_s)}" + ("" if found.active else ", over")
        style = ("red" if finding.is_grave else "yellow") if found.active else "dim"
        line = Text(f"{wording.status_label(found.kind)} ({when}): ", style)
        console.print(line + Text(printable(found.message)), soft_wrap=True)
        if found.advice and (found.active or found.kind == "runaway"):
            console.print(Text(f"    {printable(found.advice)}", "cyan"), soft_wrap=True)
    if any(finding.found.kind in ("leak", "runaway", "pressure") for finding in findings):
        causes = state.causes()
        chosen = [*causes.ranked()[:_MAX_CAUSES], *causes.ranked(by_peak=True)[:2]]
        rows = [
            [
                cause.label,
                f"{cause.trials:,}",
                *map(format_size, (cause.left_bytes_per_trial, cause.peak_bytes)),
                *map(format_size, (cause.gpu_left_bytes_per_trial, cause.gpu_peak_bytes)),
            ]
            for cause in {cause.label: cause for cause in chosen}.values()
        ]
        if rows:
            console.print()
        _print_table(console, ["Cause", "Trials", *_CAUSE_SIZES], rows)
    traces = [
        [name, wording.trend(each)]
        for (m, name), each in state.verdicts.items()
        if m == metrics.TRACE
    ]
    if traces:
        console.print()
    _print_table(console, ["Series", "Verdict at its end"], traces)


def _identity_cells(number: int, trial: Trial) -> list[str]:
    candidate = trial.candidate
    shape, config = format_values(candidate.shape), format_values(candidate.config)
    return [
        str(number),
        candidate.kernel,
        shape,
        config,
        wording.status_label(trial.outcome.status),
    ]


def print_result(origin: Origin, state: RunState) -> None:
    console, plan = _console(), state.plan

    def say(text: str | None, style: str = "") -> None:
        if text is not None:
            console.print(Text(printable(text), style), soft_wrap=True)

    def print_trials(trials: list[tuple[int, Trial]], count: int, compiled: bool) -> None:
        most = _MAX_COMPILED if compiled else _MAX_FAILURES
        headers = ["Trial", "Kernel", "Shape", "Config", "Status"]
        headers += ["Compile", "Registers", "Spills", "Shared"] if compiled else ["Error"]
        rows = (
            _identity_cells(number, trial)
            + (wording.resource_cells(trial) if compiled else [wording.first_line(trial)])
            for number, trial in trials[:most]
        )
        if trials:
            say("")
        _print_table(console, headers, rows)
        if count > most:
            say(f"… and {count - most:,} more: gpumon export {origin.handle} -o trials.csv")

    job = state.request.job
    name = f"{plan.name} on {plan.device_name}" if plan and not job else origin.name
    say(f"{name}: {state.state}, {format_duration(state.time_s)}", "bold")
    counts = wording.count_statuses(state)
    say(f"{wording.count_done(state)}{'' if job else ' candidates'}: {counts}" if counts else None)
    say(wording.step_averages(state.steps) if state.steps else None)
    say(state.status.reason)
    say(wording.caveat(plan), "yellow")
    _print_memory(console, state)
    if state.statuses["ok"] and plan and plan.timing != "compile_only":
        rows = [wording.winner_cells(group, plan) for group in state.groups.values()]
        say("")
        _print_table(console, wording.WINNER_HEADERS, rows)
    tied = [winner for winner in state.winners() if winner.ties]
    say("\nWithin noise of the best, and how each differs from it:" if tied else None, "dim")
    for winner in tied:
        candidate = winner.trial.candidate
        where = format_kernel(candidate.kernel, candidate.shape)
        say(f"  {where}: {wording.tied_configs(winner)}", "dim")
    print_trials(state.compiled, state.compiled_count, compiled=True)
    print_trials(state.failures, state.done - state.statuses["ok"], compiled=False)
    if state.failures and origin.id and not job:
        number = state.failures[0][0]
        say(f"To run one alone: gpumon reproduce {origin.handle} {number} -o trial.py", "dim")
