"""The rows of a table whose columns are known by name, however it was saved."""

import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gpumon.formats.imports import cells
from gpumon.formats.imports.reading import DamagedError, Reading
from gpumon.formats.text import MAX_LINE_CHARACTERS, TextFile

SPACES = " "
"""As a delimiter: any run of them."""
_RECENT_ROWS = 16
_MAX_NAMES = 500
_MAX_READING = 1e12  # so that its MiB, as bytes, fit 64 bits

Cells = dict[str, str]
Accepts = Callable[[Sequence[str]], bool]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]  # in lower case, with _ for a space


def _names(line: str, delimiter: str) -> list[str]:
    line = line.replace("\xa0", " ").lstrip("# ")
    # A name may hold single spaces, but psrecord leaves only one after some.
    row = (
        re.split(r"\s{2,}|(?<=\))\s", line.strip())
        if delimiter == SPACES
        else cells.split_row(line, delimiter)
    )
    return ["_".join(name.lstrip("# ").lower().split()) for name in row[:_MAX_NAMES]]


def possible_headers(file: TextFile) -> list[Header]:
    headers, delimiters = [], cells.DELIMITERS + SPACES
    for number, line in enumerate(file.first_lines[: cells.MAX_TITLE_LINES], 1):
        if sep := cells.SEP_LINE.fullmatch(line.strip(" ")):
            delimiters = sep[1]
        elif line.lstrip('#",;\t| \xa0')[:1].isalpha():
            splits = (Header(number, each, _names(line, each)) for each in delimiters)
            headers.append(max(splits, key=lambda header: len(header.names)))
    return headers


class Rows:
    def __init__(self, file: TextFile, header: Header, accepts: Accepts, reading: Reading) -> None:
        self._file, self._header, self._accepts, self._reading = file, header, accepts, reading
        self.line = header.line
        self.names = header.names
        below = file.first_lines[header.line : -1]
        self._mark, _ = cells.decimal_marks(cell for line in below for cell in self._split(line))

    def fill_the_start(self) -> bool:
        """Whether most of the lines that follow the header are as wide as it is."""
        lines = list(filter(str.strip, self._file.first_lines[self._header.line :]))
        return 2 * sum(len(self._split(line)) == len(self.names) for line in lines) > len(lines)

    def read(self, convert: Callable[[Cells], Result], has_text: bool = False) -> Iterator[Result]:
        """With ``has_text``, a cell may span lines, and empty ones at a row's end may be absent."""
        lengths: deque[int] = deque(maxlen=_RECENT_ROWS)
        for line in self._records(has_text):
            if not any(row := self._split(line)):
                continue
            if self._is_header(line, row):
                continue
            width = len(self.names)
            while width and not self.names[width - 1]:
                width -= 1
            try:
                if not self._file.ended and _is_cut(line, row, width, lengths):
                    raise DamagedError("it is cut short.")
                if any(row[len(self.names) :]) or (len(row) < width and not has_text):
                    raise DamagedError(f"it has {len(row):,} cell(s), and the header {width:,}.")
                lengths.append(len(row[-1]))
                result = convert(dict(itertools.zip_longest(self.names, row, fillvalue="")))
            except DamagedError as damage:
                self._reading.skip(self.line, damage)
            else:
                yield result

    def number(self, cell: str, least: float = 0, most: float = _MAX_READING) -> float | None:
        """None for a cell that is empty, or says that it is."""
        if self._mark is None and ("." in cell or "," in cell):
            mark, doubtful = cells.decimal_marks([cell])
            self._mark = mark or (doubtful and cells.likely_mark(doubtful, self._header.delimiter))
            if doubtful and not self._mark:
                raise self._file.error(self.line, cells.doubt_about(doubtful))
        value = cells.to_number(cell, self._mark or ".")
        if value is None and cells.is_missing(cell):
            return None
        if value is None or not least <= value < most:
            raise DamagedError(f"{cells.quoted(cell)} is not a reading.")
        return value

    def _split(self, line: str) -> list[str]:
        delimiter = self._header.delimiter
        return line.split() if delimiter == SPACES else cells.split_row(line, delimiter)

    def _is_header(self, line: str, row: list[str]) -> bool:
        """A file that was appended to has another, perhaps with other columns."""
        if any(cell[:1].isdigit() for cell in row):
            return False
        if not self._accepts(names := _names(line, self._header.delimiter)):
            return False
        self.names = names
        return True

    def _records(self, spans_lines: bool) -> Iterator[str]:
        lines = enumerate(self._file.lines(), 1)
        for self.line, line in itertools.islice(lines, self._header.line, None):  # noqa: B020
            parts, size, is_open = [line], len(line), spans_lines and line.count('"') % 2
            while is_open and (more := next(lines, None)):
                parts.append(more[1])
                size, is_open = size + len(more[1]) + 1, more[1].count('"') % 2 == 0
                if size > MAX_LINE_CHARACTERS:
                    cause = f"a quoted cell runs on for over {MAX_LINE_CHARACTERS:,} characters."
                    raise self._file.error(self.line, cause)
            if is_open:
                for number in range(self.line, self.line + len(parts)):
                    self._reading.skip(number, "its quotes are never closed.")
            else:
                yield "\n".join(parts)


def _is_cut(line: str, row: list[str], width: int, lengths: deque[int]) -> bool:
    """Editors too leave a last line without its end, so it must lack cells or digits."""
    if len(row) < width or line.count('"') % 2:
        return True
    return (not row[-1] or row[-1][-1].isdigit()) and len(row[-1]) < min(lengths, default=0)
