"""Memory traces as a table: a column of times, then a column of sizes for each series."""

import csv
import itertools
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from itertools import pairwise, zip_longest
from pathlib import Path
from unicodedata import normalize

from gpumon.errors import InputError
from gpumon.formats.text import Text, read_text
from gpumon.units import printable

MAX_COLUMNS = 10_000
MAX_CELLS = 20_000_000
MAX_TITLE_LINES = 100

_DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=([^"])"?[,;\t]*', re.IGNORECASE)
_MISSING = re.compile(
    r"[-–—?.]{0,2}|[#\[<]?n[/.]?a[.\]>]?|-?nan|\\n|null|none|nil|missing|unknown|\[not supported]",
    re.IGNORECASE,
)
_LONGEST_NUMBER = 80
_LEAST_RUN_ROWS = 10
_SPACERS = str.maketrans({"\u2212": "-", **dict.fromkeys(" '\u2019_")})
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2,3}})*{group}[0-9]{{3}})"
        rf"(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?"
    )
    for mark, point, group in ((".", r"\.", ","), (",", ",", r"\."))
}
_SIZE_UNITS = {
    name: float(1024**power)
    for power, names in enumerate(
        (
            "b byte bytes",
            "kb kib kbytes kilobytes kibibytes",
            "mb mib mbytes megabytes mebibytes",
            "gb gib gbytes gigabytes gibibytes",
            "tb tib terabytes tebibytes",
        )
    )
    for name in names.split()
}
_TIME_UNITS = {
    name: seconds
    for seconds, names in (
        (1e-9, "ns nanoseconds"),
        (1e-6, "us µs microseconds"),
        (1e-3, "ms msec millis milliseconds"),
        (1.0, "s sec secs second seconds"),
        (60.0, "min mins minute minutes"),
        (3600.0, "h hr hrs hour hours"),
        (86400.0, "days"),
    )
    for name in names.split()
}
_UNITS = _SIZE_UNITS | _TIME_UNITS
_TIME_WORDS = {"t", "ts", "time", "timestamp", "date", "datetime", "elapsed", "uptime", "epoch"}
_WITH_UNIT = re.compile(r"(.{0,80}[0-9])\s?([a-zA-Z]+)")
_ISO = re.compile(
    r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[Tt ]\s*(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?)?"
    r"\s*(?:[Zz]|UTC|GMT)?(?:([-+])(\d\d):?(\d\d)?)?"
)
_CLOCK = re.compile(r"(\d{1,6}):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")

_Row = tuple[int, list[str]]  # a line's number, and its trimmed cells


@dataclass(frozen=True)
class Traces:
    times_s: Sequence[float]  # non-decreasing
    columns: dict[str, Sequence[float]]  # by trimmed header, in bytes, with NaN where empty
    skipped_lines: int  # below the header: notes, totals, rows without a time, a cut last line


def read_wide_csv(path: Path) -> Traces:
    """Read a table as programs and spreadsheets save it, or raise InputError with the cause."""
    return _Table(path, read_text(path)).read()


def _split(line: str, delimiter: str) -> list[str]:
    # Each line stands alone, so that a stray quote cannot swallow the rows after it.
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    try:
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        row = [line]
    return [cell.strip() for cell in row]


def _quote(cell: str) -> str:
    return repr(printable(cell if len(cell) <= 40 else f"{cell[:37]}..."))


def _time_column(row: list[str]) -> int | None:
    return next((at for at, name in enumerate(row) if _names_time(name)), None)


@dataclass
class _Column:
    at: int
    name: str
    unit_bytes: float
    values: "array[float]" = field(default_factory=lambda: array("d"))
    fault: InputError | None = None  # the first cell that is no size

    @property
    def has_numbers(self) -> bool:
        return not all(map(math.isnan, self.values))


class _Table:
    def __init__(self, path: Path, text: Text) -> None:
        self._path = path
        self._text = text
        self._header_line, self._delimiter, self._header = self._find_header()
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
        self._timed_by_numbers = False

    def _error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self._path}, line {line}: {cause}")

    def _find_header(self) -> tuple[int, str, list[str]]:
        """The last line that names time and a series before the first row of data."""
        delimiters, found = _DELIMITERS, None
        widest: _Row | None = None
        for line, text in enumerate(self._text.lines[:MAX_TITLE_LINES], 1):
            if sep := _SEP_LINE.fullmatch(text.strip(" ")):
                delimiters = sep[1]
                continue
            splits = [(each, _split(text.lstrip("# "), each)) for each in delimiters]
            delimiter, row = max(splits, key=lambda split: sum(map(bool, split[1])))
            if len(row) > MAX_COLUMNS:
                raise self._error(line, f"more than {MAX_COLUMNS:,} columns. Split the file.")
            filled = [cell for cell in row if cell]
            if found and (_is_units_row(row) or (filled and filled[0][0].isdigit())):
                break
            # `Date,2026-01-05` is a title.
            if len(filled) > 1 and _time_column(row) is not None and not _moment(filled[1]):
                found = line, delimiter, row
            elif filled and (widest is None or len(row) > len(widest[1])):
                widest = line, row
        if found:
            return found
        line, row = widest or (1, [""])
        if _time_column(row) is not None:
            cause = "no series is named beside the time. Separate the columns with commas."
        else:
            cause = f"{_quote(row[0])} does not name a time. Begin with a header like time_s,rss."
        raise self._error(line, cause)

    def _check_header(self) -> None:
        for name, count in Counter(filter(None, self._header)).items():
            if count > 1:
                cause = f"{count} columns are named {_quote(name)}. Give each its own name."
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
            row = _split(lines[at], self._delimiter)
            if any(row):
                yield at + 1, row

    def _decimal_mark(self) -> str:
        mark, doubtful = _decimal_marks(cell for _, row in self._rows() for cell in row)
        if mark or not doubtful or self._delimiter == ",":
            return mark or "."
        # Programs write 1.234 with tabs too, but semicolons come from places where it is 1234.
        if "." in doubtful and self._delimiter != ";":
            return "."
        line = next(line for line, row in self._rows() if doubtful in row)
        cause = f"{_quote(doubtful)} may have decimals or thousands. Save it with commas between"
        raise self._error(line, f"{cause} cells, a decimal point and no grouping.")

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
                if cell.isdecimal() and len(cell) < 20:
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
            time_s = _seconds(row[-1], self._mark, self._time_unit_s or 1)
            if time_s is None:
                return _moment(row[-1]) is None
            return time_s < max(self._times_s, default=time_s)
        known = [value for value in column.values if not math.isnan(value)]
        if len(row) - 1 > column.at or _is_missing(row[-1]) or not known:
            return False
        # Editors save whole files without the last line's end. Losing a digit divides by ten.
        last = _bytes(row[-1], self._mark, column.unit_bytes)
        return last is None or last < known[-1] / 3

    def _time_s(self, line: int, row: list[str]) -> float | None:
        """The row's time, or None for a row that is passed over."""
        cell = row[self._time_at]
        if (time_s := _seconds(cell, self._mark, self._time_unit_s or 1)) is not None:
            self._timed_by_numbers = True
        elif (moment := _moment(cell)) is not None:
            if self._first_moment is None:
                self._first_moment = moment
            time_s = (moment - self._first_moment).total_seconds()
        elif cell[:1].isdigit() and sum(map(bool, row)) > 1:
            cause = f"{_quote(cell)} is not a time. Write seconds, or 2026-01-31T12:00:00."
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
            cause = f"{_quote(cell)} is too large for seconds. Name the unit, as in time_ms."
            raise self._error(line, cause)
        return time_s

    def _size(self, line: int, cell: str, column: _Column) -> float:
        value = _bytes(cell, self._mark, column.unit_bytes)
        if value is not None and 0 <= value < 1e30:
            return value
        if column.fault is None and not _is_missing(cell):
            cause = f"{_quote(cell)} under {_quote(column.name)} is not a size."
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
        if (row := _restart_of(self._times_s)) is not None:
            cause = "time starts again here, as if a second run were appended. Split the file."
            raise self._error(self._row_lines[row], cause)
        order = sorted(range(len(self._times_s)), key=self._times_s.__getitem__)
        origin_s = 0.0 if self._timed_by_numbers else self._times_s[order[0]]
        times_s = array("d", (self._times_s[at] - origin_s for at in order))
        if self._time_unit_s is None and _are_spreadsheet_days(times_s):
            cause = "the times look like a spreadsheet's day numbers. Name the column"
            raise self._error(self._header_line, f"{cause} time_days, or time_s for seconds.")
        columns: dict[str, Sequence[float]] = {
            column.name: array("d", map(column.values.__getitem__, order))
            for column in self._columns
            if not column.fault
        }
        return Traces(times_s, columns, self._skipped)


def _restart_of(times_s: Sequence[float]) -> int | None:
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
    filled = [cell for cell in row if not _is_missing(cell)]
    return bool(filled) and all(map(_is_unit, filled))


def _are_spreadsheet_days(times_s: Sequence[float]) -> bool:
    """Whether the times fall in the years 2000 to 2100 as days, and are too dense for seconds."""
    in_range = times_s[0] > 36_525 and times_s[-1] < 73_051
    return in_range and any(0 < late - early < 0.01 for early, late in pairwise(times_s))


def _is_missing(cell: str) -> bool:
    return _MISSING.fullmatch(cell) is not None


def _words(header: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", header).lower()
    return re.findall(r"[^\W_]+", re.sub(r"(?<![a-z])([kmgt]i?) b\b", r"\1b", spaced))


def _size_unit(header: str) -> float:
    """The bytes in the unit of ``rss (MiB)`` or ``rss_mb``. Without one, 1."""
    words = _words(header)
    # A bare `b` is as often a name (`worker_b`) as a unit.
    units = [_SIZE_UNITS[word] for word in words if word in _SIZE_UNITS and word != "b"]
    return units[-1] if units else 1.0


def _time_unit(header: str) -> float | None:
    """The seconds in the unit of ``time_ms`` or ``elapsed (min)``, if the header has one."""
    units = [_TIME_UNITS[word] for word in _words(header) if word in _TIME_UNITS]
    return units[-1] if units else None


def _names_time(header: str) -> bool:
    words = _words(header)
    if any(word in _SIZE_UNITS for word in words):
        return False
    return any(word in _TIME_WORDS for word in words) or " ".join(words) in _TIME_UNITS


def _is_unit(cell: str) -> bool:
    words = " ".join(_words(cell))
    return words in _SIZE_UNITS or words in _TIME_UNITS


def _number(cell: str, decimal_mark: str) -> float | None:
    """The cell as a finite number, or None. The other mark may only group thousands."""
    if len(cell) > _LONGEST_NUMBER:
        return None
    text = normalize("NFKC", cell).translate(_SPACERS)
    if not _NUMBER[decimal_mark].fullmatch(text):
        return None
    value = float(text.replace("," if decimal_mark == "." else ".", "").replace(",", "."))
    return value if math.isfinite(value) else None


def _bytes(cell: str, decimal_mark: str, unit: float) -> float | None:
    """The cell in bytes, or None. A unit of its own, as in ``412 MiB``, overrides ``unit``."""
    return _quantity(cell, decimal_mark, unit, _SIZE_UNITS)


def _seconds(cell: str, decimal_mark: str, unit: float) -> float | None:
    return _quantity(cell, decimal_mark, unit, _TIME_UNITS)


def _quantity(cell: str, decimal_mark: str, unit: float, units: dict[str, float]) -> float | None:
    if (match := _WITH_UNIT.fullmatch(cell)) and match[2].lower() in units:
        cell, unit = match[1], units[match[2].lower()]
    value = _number(cell, decimal_mark)
    return None if value is None else value * unit


def _decimal_marks(cells: Iterable[str]) -> tuple[str | None, str | None]:
    """The first decimal mark that a cell proves, or else the first cell that reads both ways."""
    doubtful = None
    for cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark in ".," if _quantity(cell, mark, 1, _UNITS) is not None]
            if len(marks) == 1:
                return marks[0], None
            if marks:
                doubtful = doubtful or cell
    return None, doubtful


def _moment(cell: str) -> timedelta | None:
    """An ISO date and time, or ``H:MM:SS``, from an arbitrary origin. No zone means UTC."""
    if clock := _CLOCK.fullmatch(cell):
        hours, minutes, rest = (float(part.replace(",", ".")) for part in clock.groups())
        return timedelta(hours=hours, minutes=minutes, seconds=rest)
    if not (iso := _ISO.fullmatch(cell)):
        return None
    year, month, day, hour, minute = (int(part or 0) for part in iso.groups()[:5])
    try:
        when = datetime(year, month, day, hour, minute, tzinfo=timezone.utc)
    except ValueError:
        return None
    offset = timedelta(hours=int(iso[8] or 0), minutes=int(iso[9] or 0))
    since = when - datetime(1970, 1, 1, tzinfo=timezone.utc)
    since += timedelta(seconds=float((iso[6] or "0").replace(",", ".")))
    return since + offset if iso[7] == "-" else since - offset
