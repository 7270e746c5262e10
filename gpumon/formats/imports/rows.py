"""The rows of a CSV file, however it was saved. Every table is read through here."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence

from gpumon.formats.dates import to_stamp
from gpumon.formats.imports import cells
from gpumon.formats.imports.headers import SPACES, TableHeader, split_row
from gpumon.formats.imports.reading import DamagedError, Reading
from gpumon.formats.text import MAX_LINE_CHARACTERS

_RECENT_ROWS = 16
_MAX_READING = 1e12  # so that its MiB, as bytes, fit 64 bits
_DECIMALS = re.compile(r"[.,]\d")

STAMP = "timestamp above"
"""The name under which a row has the line that `date` printed before it."""

Cells = dict[str, str]
Accepts = Callable[[Sequence[str]], object]


class Rows:
    def __init__(
        self, header: TableHeader, reading: Reading, accepts: Accepts | None = None
    ) -> None:
        self._header, self._reading, self._accepts = header, reading, accepts
        self._take(header.names if accepts else header.titles)
        reading.line = header.line
        self._text = ""
        self._mark: str | None = None
        self._above: Cells = {}
        self.headers = 1
        """How many have been passed. A loop in a shell prints one before each reading."""
        self.ended = True
        """False for a last row without a line end, which may have been cut."""

    @classmethod
    def find(cls, reading: Reading, accepts: Accepts) -> "Rows | None":
        """Those under the first header whose names are accepted."""
        header = next((each for each in reading.headers if accepts(each.names)), None)
        return cls(header, reading, accepts) if header else None

    def follow_stamps(self) -> bool:
        """Whether the table comes of a loop that also runs `date`. If so, rows have a ``STAMP``."""
        for each in self._reading.headers:
            if each.line <= self._header.line:
                self._takes_stamp(each.text)
        return bool(self._above)

    def _takes_stamp(self, line: str) -> bool:
        if is_stamp := ":" in line and bool(to_stamp(line.strip())):
            self._above = {STAMP: line.strip()}
        return is_stamp

    def scan(self) -> Iterator[list[str]]:
        """A look ahead at the rows, with no checks."""
        return (row for _, _, row in self._records(spans_lines=False))

    def split(self, spans_lines: bool = False) -> Iterator[list[str]]:
        """The cells of each row that is neither empty nor cut short."""
        lengths: deque[int] = deque(maxlen=_RECENT_ROWS)
        for line, text, row in self._records(spans_lines):
            self._reading.line, self._text, self.ended = line, text, text.endswith("\n")
            if not self.ended and (text.count('"') % 2 or self._is_cut(row, lengths)):
                self._reading.skip("it is cut short.")
                continue
            if not row[-1][:1].isalpha():
                lengths.append(len(row[-1]))
            yield row

    def named(self, has_text: bool = False, unquoted: Collection[str] = ()) -> Iterator[Cells]:
        """With ``has_text``, a cell may span lines, and empty ones at a row's end may be absent.

        A column that is ``unquoted`` may hold the delimiter, so it takes the cells that are over.
        """
        for row in self.split(has_text):
            if not row[0][:1].isdigit() and self._is_header(row):
                self.headers += 1
                continue
            is_comment = row[0].startswith("#") and not has_text  # such as dmon's units
            if is_comment or (self._above and self._takes_stamp(self._text)):
                continue
            if any(over := row[len(self.names) :]):
                for at in [at for at, name in enumerate(self.names) if name in unquoted][-1:]:
                    span = slice(at, at + len(over) + 1)
                    row[span] = [self._header.delimiter.join(row[span])]
            if any(row[len(self.names) :]) or (len(row) < self._width and not has_text):
                cause = f"it has {len(row):,} cell(s), and the header {self._width:,}."
                self._reading.skip(cause)
            else:
                yield dict(itertools.zip_longest(self.names, row, fillvalue=""), **self._above)

    def number(self, cell: str, least: float = 0, most: float = _MAX_READING) -> float | None:
        """None for a cell that is empty, or says that it is."""
        value = cells.to_number(cell, self.decimal_mark(cell))
        if value is None and cells.is_missing(cell):
            return None
        if value is None or not least <= value < most:
            raise DamagedError(f"{cells.quoted(cell)} is not a reading.")
        return value

    def decimal_mark(self, cell: str) -> str:
        """The file's, as the first number that reads only one way shows it."""
        if self._mark is None and (marks := cells.decimal_marks(cell)):
            self._mark = marks[0] if len(marks) == 1 else self._settle_mark(cell)
        return self._mark or "."

    def _settle_mark(self, doubtful: str) -> str:
        for row in self.scan():
            for marks in map(cells.decimal_marks, row):
                if len(marks) == 1:
                    return marks[0]
        delimiter = self._header.delimiter
        # Programs write 1.234 with tabs too, but semicolons come from places where it is 1234.
        if delimiter == "," or ("." in doubtful and delimiter != ";"):
            return "."
        raise self._reading.error(
            f"{cells.quoted(doubtful)} may have decimals or thousands. Save it with commas "
            "between cells, a decimal point and no grouping."
        )

    def _take(self, names: list[str]) -> None:
        self.names = names
        self._width = max((count for count, name in enumerate(names, 1) if name), default=0)

    def _is_cut(self, row: list[str], lengths: deque[int]) -> bool:
        """Editors too leave a last line without its end, so it must lack cells or digits."""
        if len(row) < self._width:
            return True
        if not (last := row[-1]):
            return min(lengths, default=0) > 0
        usual = set(lengths) - {0}
        if len(usual) > 1 and _DECIMALS.search(last):  # the number of decimals varies
            return False
        return last[-1] in "0123456789.," and len(last) < min(usual, default=0)

    def _is_header(self, row: list[str]) -> bool:
        """A file that was appended to has another, perhaps with other columns."""
        if any(cell[:1].isdigit() for cell in row):
            return False
        names = TableHeader(self._reading.line, self._text, self._header.delimiter).names
        if is_accepted := bool(self._accepts and self._accepts(names)):
            self._take(names)
        return is_accepted

    def _records(self, spans_lines: bool) -> Iterator[tuple[int, str, list[str]]]:
        """Unless cells span lines, a line stands alone, so a stray quote swallows no other."""
        lines = itertools.islice(enumerate(self._reading.text.lines(), 1), self._header.line, None)
        delimiter = self._header.delimiter

        def pulled(taken: list[str]) -> Iterator[str]:
            yield taken[0]
            for _, line in lines:
                taken.append(line)
                yield line
            taken.append("")

        for number, line in lines:
            if delimiter == SPACES or '"' not in line:  # a csv.reader is slow to make
                parts = line.split(None if delimiter == SPACES else delimiter)
                if any(row := list(map(str.strip, parts))):
                    yield number, line, row
                continue
            taken = [line]
            try:
                row = split_row(pulled(taken) if spans_lines else taken, delimiter)
            except csv.Error:
                cause = f"a quoted cell runs on for over {MAX_LINE_CHARACTERS:,} characters."
                raise self._reading.text.error(number, cause) from None
            if not taken[-1]:
                self._reading.line = number
                self._reading.skip("its quotes are never closed.", len(taken) - 1)
            elif any(row):
                yield number, "".join(taken), row
