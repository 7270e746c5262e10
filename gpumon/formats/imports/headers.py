"""The lines at the top of a file that may be a table's header, and how each is split."""

import csv
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from gpumon.formats.text import MAX_LINE_CHARACTERS, TextFile

SPACES = " "
"""As a delimiter: any run of them."""
_DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=([^"])"?[,;\t]*', re.IGNORECASE)
_QUERY = re.compile(r"--query-(?:gpu|compute-apps)[= ]['\"]?([\w.,]+)")
"""A log of a shell has the command, which names the columns even of a table with no header."""
_ONE_FIELD = re.compile(r"[\w.]+ \[[\w%]+\]")  # its cells hold spaces, and no delimiter
_MAX_TITLE_LINES = 100
_MAX_NAMES = 500
_SNIFFED_CHARACTERS = 400  # the sniffer's time grows with the square of a line's length

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS + 1))


def split_row(lines: Iterable[str], delimiter: str) -> list[str]:
    """The first row's trimmed cells. It takes more than one line only while a quote is open."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    row = next(reader, [])
    if reader.line_num == 1:
        return list(map(str.strip, row))
    return [cell if "\n" in cell else cell.strip() for cell in row]  # a traceback keeps its indent


@dataclass(frozen=True)
class TableHeader:
    line: int
    text: str
    stated_delimiter: str | None = None

    @functools.cached_property
    def delimiter(self) -> str:
        """By this line alone: the commas in the rows' decimals and JSON mislead the sniffer."""
        sniffer, start = csv.Sniffer(), self.text[:_SNIFFED_CHARACTERS]
        sniffer.preferred = sorted(_DELIMITERS, key=start.count, reverse=True)
        try:
            return self.stated_delimiter or sniffer.sniff(start, _DELIMITERS).delimiter
        except csv.Error:
            return SPACES

    @functools.cached_property
    def titles(self) -> list[str]:
        text = self.text.lstrip("# ")
        if query := _QUERY.search(text):
            return query[1].replace("used_memory", "used_gpu_memory").split(",")
        if self.delimiter == SPACES:  # psrecord's names have units, and single spaces
            return re.split(r"\s{2,}|(?<=\))\s" if "(" in text else r"\s+", text.strip())
        return split_row([text], self.delimiter)

    @functools.cached_property
    def names(self) -> list[str]:
        """The titles in lower case, with _ for a space. A line of data has none."""
        if not (self.text.lstrip('#",;\t| \xa0')[:1].isalpha() or _QUERY.search(self.text)):
            return []
        return ["_".join(each.lstrip("# ").lower().split()) for each in self.titles[:_MAX_NAMES]]


def possible_headers(file: TextFile) -> list[TableHeader]:
    headers, delimiter = [], None
    for number, line in enumerate(file.first_lines[:_MAX_TITLE_LINES], 1):
        if sep := _SEP_LINE.fullmatch(line.strip(" ")):
            delimiter = sep[1]
        elif line.strip():
            is_queried = _QUERY.search(line) or _ONE_FIELD.fullmatch(line.strip())
            headers.append(TableHeader(number, line, "," if is_queried else delimiter))
    return headers
