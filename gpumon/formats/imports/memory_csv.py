"""Memory over time as a table: a column of times, and a column of sizes for each series."""

import itertools
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from gpumon.errors import InputError
from gpumon.findings.traces import judge_traces
from gpumon.formats.dates import to_moment, to_unix_s
from gpumon.formats.imports import cells
from gpumon.formats.imports.cells import SIZE_UNITS, TIME_UNITS, quoted
from gpumon.formats.imports.headers import SPACES, TableHeader
from gpumon.formats.imports.reading import MAX_TIME_S, Reading, began, merged
from gpumon.formats.imports.rows import Rows
from gpumon.formats.imports.traces import sorted_by_time
from gpumon.protocol import metrics
from gpumon.protocol.events import Event, Sample
from gpumon.units import MIB

MAX_COLUMNS = 10_000
MAX_ROWS = 5_000_000
MAX_CELLS = 20_000_000

_MAX_BYTES = 1e18
_UNIX_TIMES = (1e9, 4e9)  # the years 2001 to 2096
_NUMBER_CELL = re.compile(r'(?:^|[,;\t|])[" ]{0,20}[\d.]{1,30}[" ]{0,20}(?:[,;\t|]|$)')
_FEW_LINES = 20


@dataclass(frozen=True)
class Traces:
    times_s: Sequence[float]  # non-decreasing
    columns: dict[str, Sequence[float]]  # by trimmed header, in bytes, with NaN where empty
    start_unix_s: float | None  # of time 0, if the file has a wall clock


def read(reading: Reading) -> Iterator[Event] | None:
    try:
        traces = read_traces(reading)
        if not any(value >= MIB for values in traces.columns.values() for value in values):
            raise InputError(
                f"{reading.path}: no value reaches 1 MiB. If they are not bytes, name the unit in "
                "each header, as in: rss (MiB)"
            )
    except InputError:
        if _looks_like_a_table(reading):  # else its fault as a table would only confuse
            raise
        return None
    findings = judge_traces(traces.times_s, traces.columns, reading.limit_bytes)
    return itertools.chain(began(traces.start_unix_s), merged(_samples(traces), findings))


def read_traces(reading: Reading) -> Traces:
    if header := _find_header(reading):
        return _Columns(header, reading).read()
    widest = max(reading.headers, key=lambda each: len(each.titles), default=TableHeader(1, ""))
    if _time_column(widest.titles) is not None:
        cause = "no series is named beside the time. Separate the columns with commas."
    else:
        cause = f"{quoted(widest.titles[0])} does not name a time. Begin with a header like"
        cause += " time_s,rss."
    raise reading.text.error(widest.line, cause)


def _looks_like_a_table(reading: Reading) -> bool:
    lines = list(filter(str.strip, reading.text.first_lines))
    is_mostly_numbers = 2 * sum(bool(_NUMBER_CELL.search(line)) for line in lines) >= len(lines)
    return is_mostly_numbers or (len(lines) < _FEW_LINES and bool(_find_header(reading)))


def _samples(traces: Traces) -> Iterator[Sample]:
    """A series that stops gets one unknown reading, and no more until it goes on."""
    names, before = list(traces.columns), set[str]()
    for time_s, *row in zip(traces.times_s, *traces.columns.values(), strict=True):
        known: dict[str, float | None] = {
            name: round(value)
            for name, value in zip(names, row, strict=True)
            if not math.isnan(value)
        }
        stopped, before = before - known.keys(), set(known)
        known |= dict.fromkeys(sorted(stopped))
        yield Sample(time_s, {metrics.TRACE: known} if known else {})


def _time_column(titles: list[str]) -> int | None:
    return next((at for at, title in enumerate(titles) if cells.names_time(title)), None)


def _find_header(reading: Reading) -> TableHeader | None:
    """The last line that names time and a series before the first row of data."""
    found = None
    for header in reading.headers:
        if not (filled := list(filter(None, header.titles))):
            continue
        if found and (_is_units_row(filled) or filled[0][0].isdigit() or to_moment(filled[0])):
            break
        is_wide = len(filled) > 1 and header.delimiter != SPACES
        # `Date,2026-01-05` is a title.
        if is_wide and _time_column(filled) is not None and not to_moment(filled[1]):
            found = header
    return found


def _is_units_row(row: list[str]) -> bool:
    filled = [" ".join(cells.words_of(cell)) for cell in row if not cells.is_missing(cell)]
    return bool(filled) and all(each in SIZE_UNITS or each in TIME_UNITS for each in filled)


@dataclass
class _Column:
    at: int
    name: str
    unit_bytes: float
    values: "array[float]" = field(default_factory=lambda: array("d"))
    fault: InputError | None = None  # the first cell that is no size


class _Columns:
    def __init__(self, header: TableHeader, reading: Reading) -> None:
        self._header, self._reading, self._rows = header, reading, Rows(header, reading)
        if len(header.titles) > MAX_COLUMNS:
            raise self._reading.error(f"more than {MAX_COLUMNS:,} columns. Split the file.")
        for name, count in Counter(filter(None, header.titles)).items():
            if count > 1:
                cause = f"{count} columns are named {quoted(name)}. Give each its own name."
                raise self._reading.error(cause)
        self._time_at = _time_column(header.titles) or 0
        self._take_units([])
        self._times_s, self._lines = array("d"), array("q")
        self._first_moment: timedelta | None = None
        self._first_unix_s: float | None = None
        self._timed_by_numbers = False

    def _take_units(self, below: list[str]) -> None:
        """From the header, or from a row of units below it."""
        titles = self._header.titles
        both = list(map(" ".join, itertools.zip_longest(titles, below, fillvalue="")))
        self._time_unit_s = cells.unit_in(both[self._time_at], TIME_UNITS)
        self._columns = [
            _Column(at, title, cells.unit_in(both[at], SIZE_UNITS) or 1)
            for at, title in enumerate(titles)
            if title and at != self._time_at
        ]

    def read(self) -> Traces:
        rows, width = self._rows, len(self._header.titles)
        # A column without a name is allowed before the others, where it is a row index.
        unnamed = [at for at in range(1, width) if not self._header.titles[at]]
        for count, row in enumerate(rows.split()):
            row += [""] * (width - len(row))
            if not count and _is_units_row(row):
                self._take_units(row)
            elif not rows.ended and self._is_cut(row[-1]):
                self._reading.skip("it is cut short.")
            elif (time_s := self._time_s(row)) is not None:
                if any(row[width:]) or any(row[at] for at in unnamed):
                    cause = "a value stands in a column without a header."
                    raise self._reading.error(f"{cause} Name it, or quote the cell.")
                self._add(time_s, row)
        return self._traces()

    def _is_cut(self, cell: str) -> bool:
        """Whether the file's last cell stops within a unit or a date, as in ``412 Mi``."""
        quantity = cells.to_quantity(cell, self._rows.decimal_mark(cell))
        return cell[:1].isdigit() and quantity is None and not to_moment(cell)

    def _add(self, time_s: float, row: list[str]) -> None:
        self._times_s.append(time_s)
        self._lines.append(self._reading.line)
        for column in self._columns:
            column.values.append(self._size(row[column.at], column))
        if len(self._lines) > MAX_ROWS or len(self._lines) * len(self._columns) > MAX_CELLS:
            cause = f"more than {MAX_ROWS:,} rows or {MAX_CELLS:,} cells. Split the file."
            raise self._reading.error(cause)

    def _time_s(self, row: list[str]) -> float | None:
        """The row's time, or None for a row that is passed over."""
        rows, cell, titles = self._rows, row[self._time_at], self._header.titles
        time_s = cells.to_quantity(
            cell, rows.decimal_mark(cell), self._time_unit_s or 1, TIME_UNITS
        )
        if time_s is not None:
            self._timed_by_numbers = True
        elif (moment := to_moment(cell)) is not None:
            if self._first_moment is None:
                self._first_moment, self._first_unix_s = moment, to_unix_s(cell)
            time_s = (moment - self._first_moment).total_seconds()
        elif cell[:1].isdigit() and sum(map(bool, row)) > 1:
            cause = f"{quoted(cell)} is not a time. Write seconds, or 2026-01-31T12:00:00."
            raise self._reading.error(cause)
        elif cell.lstrip("# ") == titles[self._time_at]:
            if [name.lstrip("# ") for name in row if name] != list(filter(None, titles)):
                raise self._reading.error(
                    "a second header names other columns. Split the file here."
                )
            return None
        else:
            self._reading.skip("it has no time.")
            return None
        if self._timed_by_numbers and self._first_moment is not None:
            raise self._reading.error("the time column mixes seconds and dates. Use one of them.")
        if abs(time_s) > MAX_TIME_S:
            cause = f"{quoted(cell)} is too large for seconds. Name the unit, as in time_ms."
            raise self._reading.error(cause)
        return time_s

    def _size(self, cell: str, column: _Column) -> float:
        if not cell:
            return math.nan
        if cell.isdecimal() and (size := float(cell) * column.unit_bytes) < _MAX_BYTES:  # most are
            return size
        mark = self._rows.decimal_mark(cell)
        value = cells.to_quantity(cell, mark, column.unit_bytes, SIZE_UNITS)
        if value is not None and 0 <= value < _MAX_BYTES:
            return value
        if column.fault is None and not cells.is_missing(cell):
            cause = f"{quoted(cell)} under {quoted(column.name)} is not a size."
            column.fault = self._reading.error(f"{cause} Write a number, or leave the cell empty.")
        return math.nan

    def _traces(self) -> Traces:
        error, line = self._reading.text.error, self._header.line
        measured = [each for each in self._columns if not all(map(math.isnan, each.values))]
        # Text among numbers is a mistake. A column of nothing but text is a remark, and left out.
        for column in measured or self._columns:
            if column.fault:
                raise column.fault
        if not measured:
            raise error(line, "there are no numbers below this header.")
        kept = {each.name: each.values for each in self._columns if not each.fault}
        ordered = sorted_by_time(self._reading, self._lines, self._times_s, *kept.values())
        times_s, *columns = ordered
        origin_s, start_unix_s = times_s[0], None
        if self._first_unix_s is not None:
            start_unix_s = self._first_unix_s + origin_s
        elif self._timed_by_numbers and _UNIX_TIMES[0] < origin_s < _UNIX_TIMES[1]:
            start_unix_s = origin_s
        elif self._timed_by_numbers:
            origin_s = 0.0
        times_s = array("d", (time_s - origin_s for time_s in times_s))
        if self._time_unit_s is None and _are_spreadsheet_days(times_s):
            cause = "the times look like a spreadsheet's day numbers. Name the column"
            raise error(line, f"{cause} time_days, or time_s for seconds.")
        return Traces(times_s, dict(zip(kept, columns, strict=True)), start_unix_s)


def _are_spreadsheet_days(times_s: Sequence[float]) -> bool:
    """Whether the times fall in the years 2000 to 2100 as days, and are too dense for seconds."""
    in_range = times_s[0] > 36_525 and times_s[-1] < 73_051
    return in_range and any(0 < late - early < 0.01 for early, late in itertools.pairwise(times_s))
