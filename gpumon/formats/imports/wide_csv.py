"""Memory traces as a table: a column of times, then a column of sizes for each series."""

import itertools
import math
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import pairwise, zip_longest

from gpumon.errors import InputError
from gpumon.formats.imports.cells import (
    DELIMITERS,
    MAX_TITLE_LINES,
    SEP_LINE,
    SIZE_UNITS,
    TIME_UNITS,
    decimal_marks,
    doubt_about,
    is_missing,
    likely_mark,
    names_time,
    quoted,
    split_row,
    to_bytes,
    to_moment,
    to_seconds,
    to_unix_s,
    words_of,
)
from gpumon.formats.text import TextFile

MAX_COLUMNS = 10_000
MAX_CELLS = 20_000_000

RESTART = "time starts again here, as if a second run were appended. Split the file."

_MAX_BYTES = 1e18
_LEAST_RUN_ROWS = 10
_UNIX_TIMES = (1e9, 4e9)  # the years 2001 to 2096
_Row = tuple[int, list[str]]  # a line's number, and its trimmed cells


@dataclass(frozen=True)
class Traces:
    times_s: Sequence[float]  # non-decreasing
    columns: dict[str, Sequence[float]]  # by trimmed header, in bytes, with NaN where empty
    skipped_lines: int  # below the header: notes, totals, rows without a time, a cut last line
    start_unix_s: float | None = None  # of time 0, if the file has a wall clock


def read_traces(file: TextFile) -> Traces:
    """Read a table as programs and spreadsheets save it, or raise InputError with the cause."""
    return _Table(file).read()


class NoHeaderError(InputError):
    """Nothing at the top of the file names a time and a series."""


def _begins_data(cell: str) -> bool:
    return cell[0].isdigit() or to_moment(cell) is not None


def _time_column(row: list[str]) -> int | None:
    return next((at for at, name in enumerate(row) if names_time(name)), None)


@dataclass
class _Column:
    at: int
    name: str
    unit_bytes: float
    values: "array[float]" = field(default_factory=lambda: array("d"))
    fault: InputError | None = None  # the first cell that is no size

    def __post_init__(self) -> None:
        self.safe_digits = int(math.log10(_MAX_BYTES / self.unit_bytes))

    @property
    def has_numbers(self) -> bool:
        return not all(map(math.isnan, self.values))


class _Table:
    def __init__(self, file: TextFile) -> None:
        self._error = file.error
        first_lines = list(itertools.islice(file.lines(), MAX_TITLE_LINES))
        self._header_line, self._delimiter, self._header = self._find_header(first_lines)
        self._text = file.whole()
        self._time_at = _time_column(self._header) or 0
        self._check_header()
        titles = self._titles()
        self._time_unit_s = _time_unit(titles[self._time_at])
        self._columns = [
            _Column(at, name, _size_unit(titles[at]))
            for at, name in enumerate(self._header)
            if name and at != self._time_at
        ]
        self._mark = self._decimal_mark()
        self._times_s = array("d")
        self._row_lines = array("l")
        self._skipped = 0
        self._first_moment: timedelta | None = None
        self._first_unix_s: float | None = None
        self._timed_by_numbers = False

    def _find_header(self, lines: list[str]) -> tuple[int, str, list[str]]:
        """The last line that names time and a series before the first row of data."""
        delimiters, found = DELIMITERS, None
        widest: _Row | None = None
        for line, text in enumerate(lines, 1):
            if sep := SEP_LINE.fullmatch(text.strip(" ")):
                delimiters = sep[1]
                continue
            splits = [(each, split_row(text.lstrip("# "), each)) for each in delimiters]
            delimiter, row = max(splits, key=lambda split: sum(map(bool, split[1])))
            if len(row) > MAX_COLUMNS:
                raise self._error(line, f"more than {MAX_COLUMNS:,} columns. Split the file.")
            filled = [cell for cell in row if cell]
            if found and (_is_units_row(row) or (filled and _begins_data(filled[0]))):
                break
            # `Date,2026-01-05` is a title.
            if len(filled) > 1 and _time_column(row) is not None and not to_moment(filled[1]):
                found = line, delimiter, row
            elif filled and (widest is None or len(row) > len(widest[1])):
                widest = line, row
        if found:
            return found
        line, row = widest or (1, [""])
        if _time_column(row) is not None:
            cause = "no series is named beside the time. Separate the columns with commas."
        else:
            cause = f"{quoted(row[0])} does not name a time. Begin with a header like time_s,rss."
        raise NoHeaderError(str(self._error(line, cause)))

    def _check_header(self) -> None:
        for name, count in Counter(filter(None, self._header)).items():
            if count > 1:
                cause = f"{count} columns are named {quoted(name)}. Give each its own name."
                raise self._error(self._header_line, cause)

    def _titles(self) -> list[str]:
        """The headers, each with its unit if a row of units follows them."""
        line, row = next(self._rows(), (0, []))
        if not _is_units_row(row):
            return self._header
        self._header_line = line
        return [" ".join(pair) for pair in zip_longest(self._header, row, fillvalue="")]

    def _rows(self) -> Iterator[_Row]:
        lines = self._text.lines
        for at in range(self._header_line, len(lines)):
            row = split_row(lines[at], self._delimiter)
            if any(row):
                yield at + 1, row

    def _decimal_mark(self) -> str:
        mark, doubtful = decimal_marks(cell for _, row in self._rows() for cell in row)
        if mark or not doubtful or (mark := likely_mark(doubtful, self._delimiter)):
            return mark or "."
        line = next(line for line, row in self._rows() if doubtful in row)
        raise self._error(line, doubt_about(doubtful))

    def read(self) -> Traces:
        width = len(self._header)
        # A column without a name is allowed before the others, where it is a row index.
        unnamed = [at for at in range(1, width) if not self._header[at]]
        for line, row in self._rows():
            if line == len(self._text.lines) and not self._text.ended and self._is_cut(row):
                self._skipped += 1
                continue
            row += [""] * (width - len(row))
            if (time_s := self._time_s(line, row)) is None:
                continue
            if any(row[width:]) or any(row[at] for at in unnamed):
                cause = "a value stands in a column without a header. Name it, or quote the cell."
                raise self._error(line, cause)
            self._times_s.append(time_s)
            self._row_lines.append(line)
            for column in self._columns:
                cell = row[column.at]
                if cell.isdecimal() and len(cell) <= column.safe_digits:
                    column.values.append(float(cell) * column.unit_bytes)
                else:
                    column.values.append(self._size(line, cell, column) if cell else math.nan)
            if len(self._times_s) * len(self._columns) > MAX_CELLS:
                raise self._error(line, f"more than {MAX_CELLS:,} cells. Split the file.")
        return self._traces()

    def _is_cut(self, row: list[str]) -> bool:
        """Whether a last line without its end lacks cells, or digits of its last number."""
        column = self._columns[-1]
        if len(row) <= max(column.at, self._time_at) or self._text.lines[-1].count('"') % 2:
            return True
        if len(row) - 1 == self._time_at:
            time_s = to_seconds(row[-1], self._mark, self._time_unit_s or 1)
            if time_s is None:
                return to_moment(row[-1]) is None
            return time_s < max(self._times_s, default=time_s)
        known = [value for value in column.values if not math.isnan(value)]
        if len(row) - 1 > column.at or is_missing(row[-1]) or not known:
            return False
        # Editors save whole files without the last line's end. Losing a digit divides by ten.
        last = to_bytes(row[-1], self._mark, column.unit_bytes)
        return last is None or last < known[-1] / 3

    def _time_s(self, line: int, row: list[str]) -> float | None:
        """The row's time, or None for a row that is passed over."""
        cell = row[self._time_at]
        if (time_s := to_seconds(cell, self._mark, self._time_unit_s or 1)) is not None:
            self._timed_by_numbers = True
        elif (moment := to_moment(cell)) is not None:
            if self._first_moment is None:
                self._first_moment, self._first_unix_s = moment, to_unix_s(cell)
            time_s = (moment - self._first_moment).total_seconds()
        elif cell[:1].isdigit() and sum(map(bool, row)) > 1:
            cause = f"{quoted(cell)} is not a time. Write seconds, or 2026-01-31T12:00:00."
            raise self._error(line, cause)
        elif cell.lstrip("# ") == self._header[self._time_at]:
            if [name.lstrip("# ") for name in row if name] != list(filter(None, self._header)):
                raise self._error(line, "a second header names other columns. Split the file here.")
            return None
        else:
            self._skipped += 1
            return None
        if self._timed_by_numbers and self._first_moment is not None:
            raise self._error(line, "the time column mixes seconds and dates. Use one of them.")
        if abs(time_s) > 1e11:
            cause = f"{quoted(cell)} is too large for seconds. Name the unit, as in time_ms."
            raise self._error(line, cause)
        return time_s

    def _size(self, line: int, cell: str, column: _Column) -> float:
        value = to_bytes(cell, self._mark, column.unit_bytes)
        if value is not None and 0 <= value < _MAX_BYTES:
            return value
        if column.fault is None and not is_missing(cell):
            cause = f"{quoted(cell)} under {quoted(column.name)} is not a size."
            column.fault = self._error(line, f"{cause} Write a number, or leave the cell empty.")
        return math.nan

    def _traces(self) -> Traces:
        measured = [column for column in self._columns if column.has_numbers]
        # Text among numbers is a mistake. A column of nothing but text is a remark, and left out.
        for column in measured or self._columns:
            if column.fault:
                raise column.fault
        if not measured:
            raise self._error(self._header_line, "there are no numbers below this header.")
        if (row := restart_of(self._times_s)) is not None:
            raise self._error(self._row_lines[row], RESTART)
        order = sorted(range(len(self._times_s)), key=self._times_s.__getitem__)
        origin_s, start_unix_s = self._times_s[order[0]], None
        if self._first_unix_s is not None:
            start_unix_s = self._first_unix_s + origin_s
        elif self._timed_by_numbers and _UNIX_TIMES[0] < origin_s < _UNIX_TIMES[1]:
            start_unix_s = origin_s
        elif self._timed_by_numbers:
            origin_s = 0.0
        times_s = array("d", (self._times_s[at] - origin_s for at in order))
        if self._time_unit_s is None and _are_spreadsheet_days(times_s):
            cause = "the times look like a spreadsheet's day numbers. Name the column"
            raise self._error(self._header_line, f"{cause} time_days, or time_s for seconds.")
        columns: dict[str, Sequence[float]] = {
            column.name: array("d", map(column.values.__getitem__, order))
            for column in self._columns
            if not column.fault
        }
        return Traces(times_s, columns, self._skipped, start_unix_s)


def restart_of(times_s: Sequence[float]) -> int | None:
    """The row at which an ordered table goes back over a good stretch of the time before it."""
    falls = [row for row in range(1, len(times_s)) if times_s[row] < times_s[row - 1]]
    if len(falls) * _LEAST_RUN_ROWS > len(times_s):  # in no order at all
        return None
    for row, end in itertools.pairwise([*falls, len(times_s)]):
        repeated = sum(times_s[0] <= time_s < times_s[row - 1] for time_s in times_s[row:end])
        if repeated >= _LEAST_RUN_ROWS:
            return row
    return None


def _is_units_row(row: list[str]) -> bool:
    filled = [cell for cell in row if not is_missing(cell)]
    return bool(filled) and all(map(_is_unit, filled))


def _are_spreadsheet_days(times_s: Sequence[float]) -> bool:
    """Whether the times fall in the years 2000 to 2100 as days, and are too dense for seconds."""
    in_range = times_s[0] > 36_525 and times_s[-1] < 73_051
    return in_range and any(0 < late - early < 0.01 for early, late in pairwise(times_s))


def _size_unit(header: str) -> float:
    """The bytes in the unit of ``rss (MiB)`` or ``rss_mb``. Without one, 1."""
    words = words_of(header)
    # A bare `b` is as often a name (`worker_b`) as a unit.
    units = [SIZE_UNITS[word] for word in words if word in SIZE_UNITS and word != "b"]
    return units[-1] if units else 1.0


def _time_unit(header: str) -> float | None:
    """The seconds in the unit of ``time_ms`` or ``elapsed (min)``, if the header has one."""
    units = [TIME_UNITS[word] for word in words_of(header) if word in TIME_UNITS]
    return units[-1] if units else None


def _is_unit(cell: str) -> bool:
    words = " ".join(words_of(cell))
    return words in SIZE_UNITS or words in TIME_UNITS
