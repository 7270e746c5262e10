"""Each page's lines. The overview fits its height, and the others scroll."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from msgspec import structs
from rich.segment import Segment

from gpumon.protocol.events import Inspected
from gpumon.runlog.damage import as_sentence
from gpumon.tui.charts import charts
from gpumon.tui.text import TextLine, beside, span, table, wrap
from gpumon.units import format_clock, format_size
from gpumon.views import (
    caps,
    controls,
    endings,
    gpus,
    history,
    inspections,
    memory,
    memory_curves,
    output,
    parts,
    summary,
    trials,
    winners,
    wording,
    workers,
)
from gpumon.views.columns import Column, Grid
from gpumon.views.followed import FollowedRun

_Block = Callable[[bool], list[TextLine]]
"""Its lines: whole, or as few as will do."""
_MOST_ROWS = 500
_WINNERS_IN_SUMMARY = 6
_MOST_CHART = 28
_INSPECTION_SHOWN_S = 120
_GOES_ON = " \\"


def _stacked(*blocks: list[TextLine]) -> list[TextLine]:
    return [line for block in blocks if block for line in (*block, [])][:-1]


def _table(grid: Grid[Any], width: int, most: int, title: str = "") -> _Block:
    """``title`` stands in for the first header, which saves a line."""
    first, *rest = grid.columns
    first = replace(first, header=title) if title else first
    shown = Grid([first, *rest], grid.rows[:most], "" if title else grid.footnote)
    return lambda is_whole: table(shown, width, is_whole)


def _command(command: str, width: int) -> list[TextLine]:
    """With a backslash at each break, if a shell would then read it as it was."""
    lines = wrap(command, width - 2, "note")
    if "'" in command or any(len(word) > width - 4 for word in command.split()):
        return lines
    return [[*line, span(_GOES_ON, "note")] for line in lines[:-1]] + lines[-1:]


def _section(section: summary.Section, width: int, most: int, has_listings: bool = False) -> _Block:
    rows = _WINNERS_IN_SUMMARY if has_listings else most

    def lines(is_whole: bool) -> list[TextLine]:
        grid, count = winners.a_few(section.grid, rows), len(section.grid.rows)
        title = f"{section.title} ({f'{rows} of ' * (is_whole and count > rows)}{count:,})"
        said = _table(grid, width, most, title)(is_whole) if count else []
        for each in section.statements[:most]:
            if each.command and said and not is_whole and section.question != "next":
                continue
            lead = None if said else span(f"{section.title}  ", "strong")
            said += wrap(each.text, width, each.tone, lead)
            said += wrap(each.detail * is_whole, width, "muted")
            said += wrap(each.listing * has_listings, width, "muted") + _command(
                each.command, width
            )
        return said

    return lines


def _notes(run: FollowedRun, width: int) -> list[TextLine]:
    """What the reader must know to trust the rest."""
    state = run.state
    lines = wrap(run.link if run.is_cut_off else run.read_error, width, "bad")
    notes = [
        run.source.origin.note,
        endings.reason(state) if run.is_live else None,
        None if run.is_log else wording.caveat(state.plan),
        *map(as_sentence, run.source.damage.warnings[:3]),
    ]
    return lines + wrap(" ".join(filter(None, notes)), width, "warn")


def _finding(run: FollowedRun, width: int, has_keys: bool) -> _Block:
    found = history.pressing(run.state, is_live=True)

    def lines(is_whole: bool) -> list[TextLine]:
        if not found:
            calm = history.NONE_HOLDS if run.state.findings else history.NOTHING_FOUND
            return [] if run.is_cut_off else [[span(calm, "muted")]]
        first, remedy, hints = found[0], found[0].found.remedy, []
        if remedy and has_keys and controls.remedy_cap(remedy):
            hints.append(f"c: {controls.cap_label(remedy, run.state)}")
        if remedy and has_keys and controls.remedy_restart(remedy):
            hints.append(f"r: {controls.restart_label(remedy)}")
        hints += [f"{len(found) - 1} more{' in the Summary' * has_keys}"] * (len(found) > 1)
        said = first.words.message if is_whole else first.headline
        lead = span(f"{first.level.capitalize()}  ", first.gravity)
        return [
            *wrap(said, width, first.gravity if first.tone else None, lead),
            *wrap(" · ".join(hints), width, "strong"),
            *wrap(first.words.advice * is_whole, width, "muted"),
        ]

    return lines


def _inspecting(run: FollowedRun, width: int) -> list[TextLine]:
    known, text = run.state.inspections, ""
    if known.running:
        text = f"Inspecting {known.running.name}…"
    elif known.latest and run.now_s - known.latest[-1].time_s < _INSPECTION_SHOWN_S:
        text = inspections.account(structs.replace(known.latest[-1].inspection, tracers=()))
    return wrap(text, width, lead=span("Inspection  ", "strong"))


def _caps(run: FollowedRun, width: int) -> list[TextLine]:
    rows = caps.rows(run.state)
    tone = "bad" if any(cap.tone == "bad" for cap in rows) else None
    text = " · ".join(f"{cap.option}{cap.phrase.removeprefix(cap.label)}" for cap in rows)
    return wrap(text, width, tone, span("Caps  ", "strong"))


def _who(run: FollowedRun) -> Grid[Any]:
    state = run.state
    if state.parts:
        return Grid(parts.COLUMNS, state.parts)
    return workers.table(state, run.now_s) if run.is_live else Grid(memory.PROCESSES, [])


def _memory(run: FollowedRun, width: int, height: int) -> list[TextLine]:
    state, title = run.state, memory.title(run.state)
    host, cards = memory_curves.of_host(state), memory_curves.of_gpus(state)
    if not (host and cards):
        return charts(title if host else "GPU memory", host or cards, state, width, height)
    left = max(32, width // 3) if len(cards) > 1 else width // 2 - 1
    right = charts("GPU memory", cards, state, width - left - 2, height)
    return beside([charts(title, host, state, left, height), right], left)


def _share(blocks: list[_Block], width: int, room: int) -> tuple[list[list[TextLine]], int]:
    """Each block gets two lines in turn, and is made whole if there is room. Some may be left."""
    lines = [block(False) for block in blocks]
    given = [0] * len(blocks)
    for _ in range(room):
        for n, block in enumerate(lines):
            more = min(room, len(block) - given[n], 2)
            given[n], room = given[n] + more, room - more
    if room >= (gaps := sum(map(bool, lines))):
        room, gap = room - gaps, [list[Segment]()]
    else:
        gap = []
    for n, block in enumerate(lines):
        if given[n] < len(block):
            block = block[: given[n]]
            while block and block[-1][-1].text == _GOES_ON:  # half a command is of no use
                block.pop()
            if block and Segment.get_line_length(block[-1]) < width - 3:
                block[-1] = [*block[-1], span(" …", "muted")]
        elif block and room and (more := len(whole := blocks[n](True)) - len(block)) <= room:
            block, room = whole, room - more
        lines[n] = block and block + gap
    return lines, room


def overview(run: FollowedRun, width: int, height: int, has_keys: bool = True) -> list[TextLine]:
    """What is wrong, then the charts, then who works and what came of it."""
    if run.loading:
        return [*_notes(run, width), [span("Reading the run…", "muted")]]
    state, most = run.state, max(8, height // 3)
    sections = {
        s.question: _section(s, width, most) for s in summary.sections(run.source.origin, state)
    }
    above: list[_Block] = [lambda _: _notes(run, width)]
    who = _table(_who(run), width, most)(False)  # whole, its height would change with each task
    below: list[_Block] = [lambda _: who]
    if run.is_live:
        above.append(_finding(run, width, has_keys and run.takes_commands))
        above.append(lambda _: _inspecting(run, width))
        below.append(lambda _: _caps(run, width))
        below += [sections[key] for key in ("winners", "failures") if key in sections]
    else:
        above += [sections.pop(key) for key in ("ending", "findings") if key in sections]
        below += sections.values()
    count = max(len(memory_curves.of_host(state)), len(memory_curves.of_gpus(state)))
    least = count and max(min(count + 1, 2 * height // 5 + 1), height // 3)
    lines, spare = _share([*above, *below], width, height - least)
    drawn = _memory(run, width, min(least + spare, max(least, height // 2)))
    if any(block[-1:] == [[]] for block in lines):
        drawn += [[]] * bool(drawn)
    lines.insert(len(above), drawn)
    shown = [line for block in lines for line in block]
    if (spare := height - len(shown) - 1) > 1 and run.is_live and state.log.notices:
        shown += [[span("Latest events", "strong")], *_events(run, width, height, spare)[-spare:]]
    return shown[:height]


def _inspection(inspected: Inspected, width: int) -> list[TextLine]:
    found = inspected.inspection
    lead = span(f"Inspection at {format_clock(inspected.time_s)}  ", "strong")
    return _stacked(
        wrap(inspections.account(found), width, lead=lead),
        table(Grid(inspections.SITES, found.sites), width),
        wrap(inspections.stack(found.sites[0]) if found.sites else "", width, "muted"),
        table(Grid(inspections.CENSUS, found.census), width),
    )


def _summary(run: FollowedRun, width: int, height: int) -> list[TextLine]:
    state = run.state
    return _stacked(
        _notes(run, width),
        *(
            _section(each, width, _MOST_ROWS // 10, True)(True)
            for each in summary.sections(run.source.origin, state)
        ),
        *(_inspection(each, width) for each in reversed(state.inspections.latest[-3:])),
    )


def _workers(run: FollowedRun, width: int, height: int) -> list[TextLine]:
    state, curves = run.state, memory_curves.of_processes(run.state)
    grid = _who(run)
    grid = grid if grid.rows else Grid(memory.PROCESSES, memory.process_rows(state))
    listed = _table(grid, width, _MOST_ROWS)(True)
    tall = max(min(height - len(listed) - 1, _MOST_CHART), min(len(curves), _MOST_ROWS) + 1, 6)
    return _stacked(listed, charts("RSS", curves, state, width, tall))


def _gpus(run: FollowedRun, width: int, height: int) -> list[TextLine]:
    """The first screen has every GPU of a node, and the rest of their readings follow."""
    state, curves, rows = run.state, memory_curves.of_gpus(run.state), gpus.rows(run.state)

    def holders(row: gpus.GpuRow) -> str:
        held = [(process.label, size) for process, size in gpus.holders(state, row.gpu.uuid)]
        if state.is_live and (others_bytes := gpus.held_by_others(row)):
            held.append(("others", others_bytes))
        held.sort(key=lambda each: -each[1])
        return ", ".join(f"{name} {format_size(size)}" for name, size in held)

    columns: list[Column[gpus.GpuRow]] = [
        Column("GPU", lambda row: row.label, tone=lambda row: row.trouble and row.trouble.tone),
        Column("Memory", lambda row: gpus.in_brief(state, row)[0]),
        Column("Load, heat, power", lambda row: gpus.in_brief(state, row)[1]),
        Column("Held by", holders, long="values"),
    ]
    brief = table(Grid(columns, rows), width, is_whole=False)
    whole = table(Grid(gpus.OF_A_RUN, rows) if run.is_live else gpus.report(state), width)
    tall = max(min(height - len(brief) - 1, height // 2), len(curves) + 1, 6)
    problem = wrap(state.gpus.found.problem if state.gpus.found else None, width, "warn")
    return _stacked(problem, charts("GPU memory", curves, state, width, tall), brief, whole)


def _winners(run: FollowedRun, width: int, height: int) -> list[TextLine]:
    origin, state = run.source.origin, run.state
    grid = Grid([*winners.COLUMNS, winners.VERDICT], winners.rows(origin, state))
    return _stacked(table(grid, width), wrap(winners.remarks(origin, state), width, "muted"))


def _failures(run: FollowedRun, width: int, height: int) -> list[TextLine]:
    state, said = run.state, summary.sections(run.source.origin, run.state)
    rows = state.trials.failures[:_MOST_ROWS]
    left_out = wording.left_out(state.trials.failed - len(rows), "failures", "trials")
    causes = (_section(s, width, _MOST_ROWS)(True) for s in said if s.question == "failures")
    return _stacked(*causes, table(Grid(trials.FAILED, rows, left_out), width))


def _events(run: FollowedRun, width: int, height: int, most: int = _MOST_ROWS) -> list[TextLine]:
    grid, (at, kind, _) = history.last_events(run.state, most), history.EVENTS
    lines = wrap(grid.footnote, width, "muted")
    for each in grid.rows:
        lead = span(f"{at.text(each)} ", "muted")
        lines += wrap(each.message, width, kind.tone and kind.tone(each), lead)
    return lines


def _output(run: FollowedRun, width: int, height: int) -> list[TextLine]:
    state, lines = run.state, list[TextLine]()
    for who, each in reversed(state.log.outputs):
        lead = span(f"{format_clock(each.time_s)} {who[:20]}: ", "muted")
        rows = each.text.splitlines()[-_MOST_ROWS:]
        lines[:0] = [line for row in rows for line in wrap(row, width, lead=lead)]
        if len(lines) >= _MOST_ROWS:
            break
    note = output.gaps(state) if lines else output.why_empty(state, run.source.is_copy)
    return lines + wrap(note, width, "muted")


PAGES: dict[str, tuple[Callable[[FollowedRun, int, int], list[TextLine]], str]] = {
    "Overview": (overview, ""),
    "Summary": (_summary, "Nothing to tell yet."),
    "Workers": (_workers, "No process was recorded."),
    "GPUs": (_gpus, "No GPU was recorded."),
    "Winners": (_winners, "No trials."),
    "Failures": (_failures, "No failures."),
    "Events": (_events, "No events."),
    "Output": (_output, ""),
}
"""Each page's lines, and what it says if it has none."""
LOGS = ("Events", "Output")
"""They open at their end."""
