"""Memory over time as a table: a column of times, and a column of sizes for each series."""

import itertools
import operator
import re
from array import array
from collections import Counter
from collections.abc import Iterator

from gpumon.errors import InputError
from gpumon.formats.dates import to_stamp
from gpumon.formats.imports import cells
from gpumon.formats.imports.cells import SIZE_UNITS, TIME_UNITS, quoted
from gpumon.formats.imports.headers import SPACES, TableHeader
from gpumon.formats.imports.reading import DamagedError, Reading
from gpumon.formats.imports.rows import Cells, Rows
from gpumon.formats.imports.times import RowTimes
from gpumon.formats.imports.traces import MAX_SERIES, Trace, Traces
from gpumon.protocol import metrics
from gpumon.protocol.events import Event
from gpumon.units import KIB, MIB

_MAX_BYTES = 1e18
_NUMBER_CELL = re.compile(r'(?:^|[,;\t|])[" ]{0,20}[\d.]{1,30}[" ]{0,20}(?:[,;\t|]|$)')
_FEW_LINES = 20
_MOST_LISTED = 8
_LEAST_BYTES = 64 * KIB  # above any load or clock. Below it, only whole pages are a size
# These are matched with a header's words, which are joined by spaces.
_OF_MEMORY = re.compile(r"mem|[rpu]ss|vms|vsz|vram|heap|swap|alloc|reserved|main|worker|child")
_UNIT = "(?:[kmgt]i?b|bytes)"
_FLOW = re.compile(rf"\b(?:{_UNIT} (?:per )?s(?:ec)?|read|writ+en?|sent|recv|[rt]x)(?: {_UNIT})?$")
_NOT_HELD = re.compile(r"\b(?:disk|io|delta|diff|change|increment)\b")
_COUNT = re.compile(r"\b(?:pid|count|steps?|iter\w*|tokens|samples|seen|faults|calls|requests)$")
_OTHER = re.compile(r"\b(?:temp|temperature|power|energy)(?: [mu]?[cjw])?$")
_ROOM = re.compile(  # but an allocator's free blocks are the process's own
    r"(?!.*(?:heap|alloc|arena|pool|cache|reserved|list|block))"
    r".*\b(?:mem|swap|swp)?(?:free|avail|available)(?:mem|memory)?\b"
)
_WHOSE = re.compile(
    r"(?:local |global )?"
    r"(?:(?:gpu|device|process|proc|rank|worker|container|pod|host|node|job|task|app) ?)?"
    r"(?P<name>id|index|idx|name|uuid|pid|cmd|command|program|service|hostname|instance|metric)?"
)
_LONG_NUMBER = re.compile(r"\d.{2}")


def read(reading: Reading) -> Iterator[Event] | None:
    try:
        return read_table(reading).sizes().events("a table with no sizes")
    except InputError:
        if _looks_like_a_table(reading):  # else its fault as a table would only confuse
            raise
        return None


def read_table(reading: Reading) -> "MemoryTable":
    if header := _find_header(reading):
        return MemoryTable(header, reading).read()
    widest = max(reading.headers, key=lambda each: len(each.titles), default=TableHeader(1, ""))
    if any(map(cells.names_time, widest.titles)):
        cause = "no series is named beside the time. Separate the columns with commas."
    else:
        cause = f"{quoted(widest.titles[0])} does not name a time. Begin with a header like"
        cause += " time_s,rss."
    raise reading.text.error(widest.line, cause)


def _looks_like_a_table(reading: Reading) -> bool:
    lines = list(filter(str.strip, reading.text.first_lines))
    is_mostly_numbers = 2 * sum(bool(_NUMBER_CELL.search(line)) for line in lines) >= len(lines)
    return is_mostly_numbers or (len(lines) < _FEW_LINES and bool(_find_header(reading)))


def _find_header(reading: Reading) -> TableHeader | None:
    """The last line that names time and a series before the first row of data."""
    found = None
    for header in reading.headers:
        if not (filled := list(filter(None, header.titles))):
            continue
        if found and (_is_units_row(filled) or filled[0][0].isdigit() or to_stamp(filled[0])):
            break
        is_wide = len(filled) > 1 and header.delimiter != SPACES
        # `Date,2026-01-05` is a title.
        if is_wide and any(map(cells.names_time, filled)) and not to_stamp(filled[1]):
            found = header
    return found


def _is_units_row(row: list[str]) -> bool:
    filled = {" ".join(cells.words_of(cell)) for cell in row if not cells.is_missing(cell)}
    others = filled - SIZE_UNITS.keys() - TIME_UNITS.keys()
    return others != filled and others <= {"", "c", "w", "mhz"}


class MemoryTable:
    def __init__(self, header: TableHeader, reading: Reading) -> None:
        self._header, self._reading, self._rows = header, reading, Rows(header, reading)
        if len(header.titles) > MAX_SERIES:
            raise reading.error(f"more than {MAX_SERIES:,} columns. Split the file.")
        for name, count in Counter(filter(None, header.titles)).items():
            if count > 1:
                cause = f"{count} columns are named {quoted(name)}. Give each its own name."
                raise reading.error(cause)
        self.traces, self._times = Traces(reading), RowTimes(self._rows, reading)
        self._keys = self._key_columns()
        titles = [each for each in header.titles if each not in ("", *self._times.names)]
        self._units = {each: cells.unit_in(each, SIZE_UNITS) for each in titles}
        """In bytes, of each column that may hold sizes. None until the file names one."""
        if of_ps := self._columns_of_ps():
            self._units |= dict.fromkeys(of_ps, KIB)
            reading.note(f"these count as KiB, as ps prints them: {_listed(of_ps)}.")
        self._titles: dict[str, str] = {}  # of each series
        self._faults: dict[str, InputError] = {}  # each column's first cell that is no size

    def _columns_of_ps(self) -> list[str]:
        """By names that only it uses, and sizes that as bytes would not be whole pages."""
        titles = [each.lower() for each in self._header.titles]
        places = [at for at, title in enumerate(titles) if title in ("rss", "rsz", "vsz")]
        rows = itertools.islice(self._rows.scan(), _FEW_LINES)
        sizes = (cell for row in rows for at, cell in enumerate(row) if at in places)
        is_ps = {"vsz", "%mem"} & {*titles} and any(
            e.isdecimal() and float(e) % 4096 for e in sizes
        )
        return [self._header.titles[at] for at in places] if is_ps else []

    def _key_columns(self) -> list[str]:
        """Those that say whose a row is, where processes or GPUs take turns."""
        keys = []
        for at, title in enumerate(self._header.titles):
            if title and (whose := _WHOSE.fullmatch(" ".join(cells.words_of(title)))):
                names = [row[at] for row in self._rows.scan() if at < len(row) and row[at] != title]
                count, runs = len(set(names)), sum(map(operator.ne, names, [None, *names]))
                # A bare `worker` may as well head sizes, and `gpu` loads, which keep no order.
                turns = sum(map(operator.eq, names, names[count:])) if "gpu" in whose[0] else runs
                is_mixed = 2 * turns >= len(names) - count and 3 * runs >= len(names)
                is_name = whose["name"] or (is_mixed and not any(map(_LONG_NUMBER.match, names)))
                if is_name and 1 < count <= runs / 2:
                    keys.append(title)
        if keys:
            self._reading.note(f"the rows are told apart by {_listed(keys)}.")
        return keys

    def read(self) -> "MemoryTable":
        rows, titles = self._rows, self._header.titles
        # A column without a name is allowed before the others, where it is a row index.
        unnamed = [at for at in range(1, len(titles)) if not titles[at]]
        for count, row in enumerate(rows.split()):
            named = dict(itertools.zip_longest(titles, row[: len(titles)], fillvalue=""))
            if not count and _is_units_row(row):
                self._times.unit_s = cells.unit_in(self._times.text(named), TIME_UNITS)
                for title, unit in self._units.items():
                    self._units[title] = cells.unit_in(named[title], SIZE_UNITS) or unit
            elif not rows.ended and self._is_cut(row[-1]):
                self._reading.skip("it is cut short.")
            elif (time_s := self._time_s(row, named)) is not None:
                if any(row[len(titles) :]) or any(row[at] for at in unnamed if at < len(row)):
                    cause = "a value stands in a column without a header."
                    raise self._reading.error(f"{cause} Name it, or quote the cell.")
                self._add(time_s, named)
        self.traces.sort()
        series = self.traces.series.values()
        if all(trace.peak is None for trace in series):
            cause = "there are no numbers below this header."
            raise next(iter(self._faults.values()), self._error(cause))
        if not self._times.unit_s and any(map(_has_spreadsheet_days, series)):
            cause = "the times look like a spreadsheet's day numbers. Name the column"
            raise self._error(f"{cause} time_days, or time_s for seconds.")
        return self

    def _error(self, cause: str) -> InputError:
        return self._reading.text.error(self._header.line, cause)

    def _is_cut(self, cell: str) -> bool:
        """Whether the file's last cell stops within a unit or a date, as in ``412 Mi``."""
        quantity = cells.to_quantity(cell.rstrip("% i"), self._rows.decimal_mark(cell))
        return cell[:1].isdigit() and quantity is None and not to_stamp(cell)

    def _time_s(self, row: list[str], named: Cells) -> float | None:
        """None for a row that is passed over."""
        try:
            return self._times.seconds(named)
        except DamagedError as damage:
            cell = self._times.text(named)
            if cell[:1].isdigit() and sum(map(bool, row)) > 1:
                raise self._reading.error(str(damage)) from None
        if cell.lstrip("# ") != self._times.text({name: name for name in named}):
            self._reading.skip("it has no time.")
        elif [each.lstrip("# ") for each in row if each] != list(filter(None, named)):
            raise self._reading.error("a second header names other columns. Split the file here.")
        return None

    def _add(self, time_s: float, row: Cells) -> None:
        whose = ", ".join(f"{key} {row[key]}" for key in self._keys)
        for title in self._units:
            if title not in self._keys:
                self._titles[name := f"{title} of {whose}" if whose else title] = title
                self.traces.add(name, time_s, self._size(row[title], title))

    def _size(self, cell: str, title: str) -> float | None:
        if not cell:
            return None
        unit = self._units[title] or 1
        if cell.isdecimal() and (size := float(cell) * unit) < _MAX_BYTES:  # most are
            return size
        value = cells.to_quantity(cell, self._rows.decimal_mark(cell), unit, SIZE_UNITS)
        if value is not None and 0 <= value < _MAX_BYTES:
            self._units[title] = unit if cell[-1].isalpha() else self._units[title]
            return value
        if title not in self._faults and not cells.is_missing(cell):
            cause = f"{quoted(cell)} under {quoted(title)} is not a size."
            self._faults[title] = self._reading.error(f"{cause} Write a number, or leave it empty.")
        return None

    def sizes(self) -> Traces:
        """Scripts also log loads, temperatures and counters, and a counter is no leak."""
        series, peaks = self.traces.series, dict[str, float]()
        for name, title in self._titles.items():
            if (peak := series[metrics.TRACE, name].peak) is not None:
                peaks[title] = max(peak, peaks.get(title, 0))
        has_units = any(map(self._units.get, peaks))
        kept = {title for title, peak in peaks.items() if self._is_size(title, peak, has_units)}
        # Text among sizes is a mistake. A column of nothing but text is a remark.
        for title, fault in self._faults.items():
            if title in kept or (self._units[title] and not kept):
                raise fault
        if max(map(peaks.__getitem__, kept), default=0) < MIB:
            raise InputError(
                f"{self._reading.path}: no size reaches 1 MiB. If they are not bytes, name the "
                "unit in each header, as in: rss (MiB)"
            )
        for name, title in self._titles.items():
            trace = series.pop((metrics.TRACE, name))
            if title in kept and _ROOM.match(" ".join(cells.words_of(title))):
                self._reading.note(f"{quoted(title)} is free memory, so its fall is judged.")
                most, name = trace.peak or 0, f"taken from {name}"
                trace.values = array("d", (most - each for each in trace.values))
            if title in kept:
                series[metrics.TRACE, name] = trace
        filled = peaks.keys() | self._faults.keys()
        if others := [each for each in self._units if each in filled - kept]:
            self._reading.note(f"what is not known to be a size is left out: {_listed(others)}.")
        # `ps` prints KiB, and a few GiB of those look like a few MiB of bytes.
        small = [t for t in peaks if t in kept and not self._units[t] and peaks[t] < 256 * MIB]
        if doubtful := [title for title in small if peaks[title] % KIB]:
            self._reading.note(f"no unit is named, so these count as bytes: {_listed(doubtful)}.")
        return self.traces.split_turns()

    def _is_size(self, title: str, peak: float, has_units: bool) -> bool:
        words = " ".join(cells.words_of(title))
        if (is_flow := _FLOW.search(words) or _NOT_HELD.search(words)) or self._units[title]:
            return not is_flow
        if _COUNT.search(words) or _OTHER.search(words) or cells.names_time(words.split(" ")[-1]):
            return False
        if has_units:
            return peak >= MIB and bool(_OF_MEMORY.search(words))
        return peak >= _LEAST_BYTES or (peak > 0 and not peak % (4 * KIB))


def _listed(titles: list[str]) -> str:
    more = f" and {len(titles) - _MOST_LISTED:,} more" * (len(titles) > _MOST_LISTED)
    return ", ".join(map(quoted, titles[:_MOST_LISTED])) + more


def _has_spreadsheet_days(trace: Trace) -> bool:
    """Whether the times fall in the years 2000 to 2100 as days, and are too dense for seconds."""
    times_s = trace.times_s
    in_range = times_s[0] > 36_525 and times_s[-1] < 73_051
    return in_range and any(0 < late - early < 0.01 for early, late in itertools.pairwise(times_s))
