"""Lines of styled text, and tables of them. No text is ever markup or a terminal's code."""

import functools
import locale
import os
import sys
import textwrap
import unicodedata
from itertools import zip_longest

from rich.cells import cell_len, chop_cells
from rich.segment import Segment
from rich.style import Style

from gpumon.units import printable
from gpumon.views.columns import Column, Grid, Row

TextLine = list[Segment]
_STYLES = {
    "bad": Style(color="red", bold=True),
    "warn": Style(color="color(166)"),
    "good": Style(color="green"),
    "note": Style(color="color(32)"),
    "muted": Style(dim=True),
    "strong": Style(bold=True),
    "chosen": Style(reverse=True),
}
"""Middle tones, which can be read on a light background and on a dark one."""
_IN_ASCII = str.maketrans("·–×µ▲─│▁▂▃▄▅▆▇█", "|-xu!-|__..::##") | str.maketrans(
    {"…": "...", "≥": ">=", "≤": "<=", "±": "+-", "°": "", "→": "->"}
)
_MAX_TEXT = 4000
_LONG, _LEAST_LONG = 40, 12


@functools.cache
def has_unicode() -> bool:
    """In the C locale Python writes UTF-8, which the terminal or tmux then does not expect."""
    is_coerced = sys.flags.utf8_mode and os.environ.get("LC_CTYPE") == "C.UTF-8"
    of_locale = locale.nl_langinfo(locale.CODESET) if os.name == "posix" else "UTF-8"
    encodings = of_locale, getattr(sys.__stdout__, "encoding", "")
    return not is_coerced and all(each.upper() == "UTF-8" for each in encodings)


def plain(text: str) -> str:
    if not text.isprintable():
        text = "".join(c if c.isprintable() else " " for c in printable(text[:_MAX_TEXT]))
    if text.isascii() or has_unicode():
        return text
    letters = unicodedata.normalize("NFKD", text.translate(_IN_ASCII))
    return "".join(c if c.isascii() else "" if unicodedata.combining(c) else "?" for c in letters)


def span(text: str, tone: str | None = None) -> Segment:
    return Segment(plain(text), _STYLES.get(tone or "") or Style.null())


def fit(line: TextLine, width: int) -> TextLine:
    """Padded, or ended with an ellipsis."""
    if (length := Segment.get_line_length(line)) <= width:
        return [*line, span(" " * (width - length))]
    end = span("…", "muted")
    cut = [*Segment.adjust_line_length(line, max(0, width - len(end.text))), end]
    return Segment.adjust_line_length(cut, width)


@functools.lru_cache(4096)
def _rows(text: str, width: int, first: int) -> list[str]:
    wrapper = textwrap.TextWrapper(width, " " * first, break_on_hyphens=False)
    rows = []
    for paragraph in text[:_MAX_TEXT].split("\n"):
        rows += [cut for row in wrapper.wrap(plain(paragraph)) for cut in chop_cells(row, width)]
        wrapper.initial_indent = ""
    return [rows[0][first:], *rows[1:]] if rows else []


def wrap(
    text: str | None, width: int, tone: str | None = None, lead: Segment | None = None
) -> list[TextLine]:
    """Indented by two columns, or after ``lead`` on the first line."""
    lead = lead or span("  ")
    rows = _rows(text or "", max(20, width - 2), max(0, lead.cell_length - 2))
    return [[span("  ") if n else lead, span(row, tone)] for n, row in enumerate(rows)]


def beside(blocks: list[list[TextLine]], width: int) -> list[TextLine]:
    """Each block starts ``width`` and two columns after the one before."""
    rows = zip_longest(*blocks, fillvalue=[])
    gap = span("  ")
    return [[s for line in row[:-1] for s in (*fit(line, width), gap)] + row[-1] for row in rows]


def _widths(wanted: dict[Column[Row], int], room: int, is_whole: bool) -> dict[Column[Row], int]:
    """Of the columns that stay in the row. The last go first."""
    widths = {column: min(width, room) for column, width in wanted.items()}
    long, short = [c for c in widths if c.long], [c for c in widths if not c.long]

    def excess(long_width: int = room) -> int:
        capped = (min(width, long_width) if c.long else width for c, width in widths.items())
        return sum(capped) + 2 * (len(widths) - 1) - room

    least = room if is_whole else _LEAST_LONG if long[-1:] == [*widths][-1:] else _LONG
    for column in reversed(short[1:] + long if is_whole else short[2:]):
        if excess(least) > 0:
            del widths[column]
    for _ in range(excess()):
        widths[max(widths, key=lambda c: (c in long and widths[c] > _LEAST_LONG, widths[c]))] -= 1
    return widths


def _told_apart(cells: list[str], width: int) -> list[str]:
    """If cutting them would make them alike, the values that they all share go first."""
    if (
        len({each[: width - 1] for each in cells}) == len(set(cells))
        or max(map(len, cells)) <= width
    ):
        return cells
    shared = set.intersection(*(set(each.split()) for each in cells))
    kept = ([word for word in each.split() if word not in shared] for each in cells)
    return [" ".join([*words, plain("…")]) for words in kept] if shared else cells


def table(grid: Grid[Row], width: int, is_whole: bool = True) -> list[TextLine]:
    """Columns that do not fit go under their row if it is to be whole. If not, they are cut."""
    texts = {c: [plain(t) for t in (c.header, *map(c.text, grid.rows))] for c in grid.columns}
    blanks = ("", plain("–"))
    texts = {c: cells for c, cells in texts.items() if any(t not in blanks for t in cells[1:])}
    widths = {column: max(map(cell_len, cells)) for column, cells in texts.items()}
    widths = _widths(widths, width, is_whole)
    for column in (each for each in widths if each.long == "values"):
        texts[column][1:] = _told_apart(texts[column][1:], widths[column])

    def cell(column: Column[Row], index: int) -> TextLine:
        tone = (column.tone and column.tone(grid.rows[index - 1])) if index else "strong"
        text = texts[column][index].rjust(widths[column] if column.number else 0)
        return [*fit([span(text, tone)], widths[column]), span("  ")]

    lines = []
    for index in range(len(grid.rows) + 1 if widths else 0):
        lines.append([each for column in widths for each in cell(column, index)][:-1])
        under = [c for c in texts if c not in widths and texts[c][index] not in blanks]
        if index and is_whole:
            figures = (f"{c.header} {texts[c][index]}" for c in under if not c.long)
            for text in (*(texts[c][index] for c in under if c.long), " · ".join(figures)):
                lines += wrap(text, width, "note")
    return lines + wrap(grid.footnote if is_whole else "", width, "muted")
