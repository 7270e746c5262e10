"""Tables for the terminal. Every cell is plain text, never markup."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gpumon.protocol.inspection import Inspection
from gpumon.protocol.records import Gpu
from gpumon.runlog.listing import ListedRun
from gpumon.runlog.source import Origin
from gpumon.state.gpus import gpu_label
from gpumon.state.run import RunState
from gpumon.units import format_duration, format_size, printable
from gpumon.views import (
    endings,
    gpus,
    history,
    inspections,
    memory,
    parts,
    run_list,
    summary,
    trials,
    winners,
    wording,
)
from gpumon.views.columns import Column, Grid, Row

if TYPE_CHECKING:
    from gpumon.doctor.checkup import Check
    from gpumon.views.comparison import Comparison

_MAX_EVENTS = 40
_MAX_INSPECTIONS = _MAX_STACKS = 2
_TONE_STYLES = {"bad": "red", "good": "green", "warn": "yellow", "muted": "dim"}
_CELL_WIDTH = 60
_MIN_WIDTH = 12
_STATUS_STYLES = {
    "ok": "green",
    "absent": "dim",
    "warning": "yellow",
    "problem": "red",
    "fatal": "red",
}


class _Terminal:
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)

    def spans(self, *spans: tuple[str, str]) -> None:
        """One line of texts, each with its style."""
        self._console.print(_text(spans))

    def say(self, text: str | None, style: str = "") -> None:
        if text:
            self.spans((text, style))

    def paragraph(self, indent: int, *spans: tuple[str, str]) -> None:
        """A terminal gets it wrapped between words, and a pipe gets whole lines."""
        text, console = _text(spans), self._console
        room = max(_MIN_WIDTH, console.width - indent)
        for line in text.wrap(console, room) if console.is_terminal else text.split():
            line.rstrip()
            if line:
                console.print(Text(" " * indent) + line)

    def table(self, grid: Grid[Row], is_first: bool = False, spare: Sequence[str] = ()) -> None:
        """Long columns that do not fit go under their row, and then the ``spare`` ones give way.

        A pipe gets whole rows.
        """
        if not grid.rows:
            return
        columns, under = grid.filled(), []
        texts = {column: [column.header, *map(column.text, grid.rows)] for column in columns}
        widths = {column: max(map(cell_len, map(printable, texts[column]))) for column in columns}

        def excess() -> int:
            over = sum(widths.values()) + 2 * (len(widths) - 1) - self._console.width
            return over if self._console.is_terminal else 0

        for column in sorted(columns, key=lambda each: (not each.long, -widths[each])):
            if excess() > 0 and (column.long or (column is columns[-1] and not column.number)):
                under.append(column)
                del widths[column]
        for column in [each for header in spare for each in widths if each.header == header]:
            if excess() > 0 and column.number:
                del widths[column]
            elif excess() > 0:
                widths[column] = max(min(widths[column], _MIN_WIDTH), widths[column] - excess())

        def print_line(cells: list[Text]) -> None:
            for cell, (column, width) in zip(cells, widths.items(), strict=True):
                cell.truncate(width, overflow="ellipsis")
                cell.align("right" if column.number else "left", width)
            line = Text("  ").join(cells)
            line.rstrip()
            self._console.print(line)

        if not is_first:
            self.spans()
        print_line([Text(column.header, "bold") for column in widths])
        for row in grid.rows:
            print_line([_cell(column, row) for column in widths])
            for column in columns:
                if column in under:
                    self.paragraph(4, (column.text(row), "cyan"))
        self.paragraph(0, (grid.footnote, "dim"))


def _text(spans: Iterable[tuple[str, str]]) -> Text:
    return Text.assemble(*((printable(text), style) for text, style in spans))


def _cell(column: Column[Row], row: Row) -> Text:
    tone = column.tone(row) if column.tone else None
    return Text(printable(column.text(row)), _TONE_STYLES.get(tone or "", ""))


def _shortened(text: str, width: int) -> str:
    return textwrap.shorten(text, width, placeholder="…")


def print_runs(runs: list[ListedRun], prefix: str = "") -> None:
    first: Column[ListedRun] = Column("Id", lambda run: prefix + run.id)
    grid = Grid([first, *run_list.COLUMNS], runs)
    _Terminal().table(grid, is_first=True, spare=("Size", "Started", "Duration", "Name"))


def print_checks(checks: "list[Check]", cards: list[Gpu]) -> None:
    terminal, width = _Terminal(), max(len(check.name) for check in checks)
    for check in checks:
        status = f"{check.status:8}", _STATUS_STYLES[check.status]
        terminal.spans(status, (f"{check.name:{width}}  ", "bold"), (check.detail, ""))
        terminal.say(check.remedy and f"{'':{width + 10}}{check.remedy}", "cyan")
    mixed = len({gpu.vendor for gpu in cards}) > 1
    columns: list[Column[Gpu]] = [
        Column("GPU", lambda gpu: gpu_label(gpu, mixed)),
        Column("Name", lambda gpu: gpu.name),
        Column(
            "Memory",
            lambda gpu: "the host's" if gpu.unified else format_size(gpu.total_bytes),
            lambda gpu: gpu.total_bytes,
        ),
        Column("Visible", lambda gpu: {True: "yes", False: "no", None: "unknown"}[gpu.visible]),
        Column("UUID", lambda gpu: gpu.uuid),
    ]
    terminal.table(Grid(columns, cards))


def print_inspection(inspection: Inspection) -> None:
    terminal = _Terminal()
    terminal.paragraph(0, (inspections.account(inspection), ""))
    terminal.table(Grid(inspections.SITES, inspection.sites))
    for site in inspection.sites[:_MAX_STACKS]:
        terminal.say(f"\n{inspections.heading(site)}:")
        terminal.say(inspections.stack(site), "dim")
    terminal.table(Grid(inspections.CENSUS, inspection.census))


def _print_section(terminal: _Terminal, section: summary.Section) -> None:
    terminal.say(f"\n{section.title}", "bold underline")
    terminal.table(section.grid, is_first=True)
    for each in section.statements:
        style = _TONE_STYLES.get(each.tone or "", "")
        label = each.label and f"{each.label}: "
        terminal.paragraph(2, (label, style), (each.text, "" if label else style))
        terminal.paragraph(4, (each.detail, "dim"))
        terminal.say(textwrap.indent(each.listing, "      "), "dim")
        terminal.say(each.command and f"    {each.command}", "cyan")


def _print_evidence(terminal: _Terminal, origin: Origin, state: RunState) -> None:
    if ties := winners.ties(origin, state):
        terminal.say("\nWithin noise of the best, and how each differs from it:", "dim")
    for where, configs in ties:
        terminal.paragraph(2, (f"{where}: {configs}", "dim"))
    terminal.table(compiled := trials.compiled(state))
    if more := state.trials.compiled_count - len(compiled.rows):
        terminal.say(f"… and {more:,} more: gpumon export {origin.handle} -o trials.csv")
    terminal.table(Grid(parts.COLUMNS, state.parts))
    terminal.table(inspections.mixed_growth(state))
    for inspected in state.inspections.latest[-_MAX_INSPECTIONS:]:
        terminal.say(f"\nInspection of {inspections.title(inspected)}", "bold")
        print_inspection(inspected.inspection)
    terminal.table(memory.worst_causes(state))
    terminal.table(memory.verdicts(state, of_processes=origin.id is None))
    terminal.table(gpus.report(state))
    if origin.id is None and not (state.done or state.steps or state.verdicts or state.gpus.cards):
        terminal.table(history.last_events(state, _MAX_EVENTS))


def print_result(origin: Origin, state: RunState) -> None:
    terminal, plan, job = _Terminal(), state.plan, state.request.job
    say, name = terminal.say, origin.title or origin.name
    if plan and plan.device_name and (not job or origin.id is None):
        name = f"{origin.name_in(state)} on {plan.device_name}"
    say(f"{name}: {endings.standing(state)}, {format_duration(state.time_s)}", "bold")
    say(origin.note)
    if counts := wording.count_statuses(state):
        say(f"{wording.count_done(state)}{'' if job else ' candidates'}: {counts}")
    terminal.paragraph(0, (wording.step_averages(state.steps) if state.steps else "", ""))
    if peak_bytes := state.host.peak_total_bytes:
        say(f"Host memory peaked at {format_size(peak_bytes)}{memory.beside_peak(state)}.")
    for section in summary.sections(origin, state):
        _print_section(terminal, section)
    _print_evidence(terminal, origin, state)


def print_comparison(comparison: "Comparison") -> None:
    from gpumon.views.comparison import CHANGES, OVERVIEW

    terminal = _Terminal()
    for letter, side in (("A", comparison.a), ("B", comparison.b)):
        terminal.spans((f"{letter}: {side.name}", "bold"), (f"  {side.origin.handle}", "dim"))
    terminal.say(f"\n{comparison.headline}")
    terminal.table(Grid(CHANGES, comparison.changes))
    rows = [
        [_shortened(cell, _CELL_WIDTH) if " " in cell else cell for cell in row]
        for row in comparison.overview()
    ]
    terminal.table(Grid(OVERVIEW, rows))
