"""A table's cells, as programs and spreadsheets write numbers, sizes and times."""

import csv
import math
import re
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone
from unicodedata import normalize

from gpumon.units import printable

MAX_TITLE_LINES = 100
DELIMITERS = ",;\t|"
SEP_LINE = re.compile(r'"?sep=([^"])"?[,;\t]*', re.IGNORECASE)
_MISSING = re.compile(
    r"[-–—?.]{0,2}|[#\[<]?n[/.]?a[.\]>]?|-?nan|\\n|null|none|nil|missing|unknown|\[not supported]",
    re.IGNORECASE,
)
_LONGEST_NUMBER = 80
_SPACERS = str.maketrans({"\u2212": "-", **dict.fromkeys(" '\u2019_")})
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2,3}})*{group}[0-9]{{3}})"
        rf"(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?"
    )
    for mark, point, group in ((".", r"\.", ","), (",", ",", r"\."))
}
SIZE_UNITS = {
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
TIME_UNITS = {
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
_UNITS = SIZE_UNITS | TIME_UNITS
_TIME_WORDS = {"t", "ts", "time", "timestamp", "date", "datetime", "elapsed", "uptime", "epoch"}
_WITH_UNIT = re.compile(r"(.{0,80}[0-9])\s?([a-zA-Z]+)")
_ISO = re.compile(
    r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[Tt ]\s*(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?)?"
    r"\s*(?P<utc>[Zz]|UTC|GMT)?(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?"
)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_TIME = r"(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d{1,9})?)?) ?(?P<half>[AP]M)?"
_OTHER_DATES = [
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        rf"(?P<day>\d\d?)(?P<mark>[./-])(?P<month>\d\d?)(?P=mark)(?P<year>\d{{4}}),? {_TIME}",
        rf"(?P<day>\d\d?)[ -](?P<month>[a-z]{{3,9}})[ -](?P<year>\d{{4}}),? {_TIME}",
        # As `date` writes it.
        rf"[a-z]{{3}} (?P<month>[a-z]{{3}}) {{1,2}}(?P<day>\d\d?) {_TIME} ?(?P<zone>[a-z]{{3,5}})? "
        r"(?P<year>\d{4})",
    )
]
_CLOCK = re.compile(r"(\d{1,6}):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")


def split_row(line: str, delimiter: str) -> list[str]:
    # Each line stands alone, so that a stray quote cannot swallow the rows after it.
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    csv.field_size_limit(max(csv.field_size_limit(), len(line)))
    try:
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        row = [line]
    return [cell if "\n" in cell else cell.strip() for cell in row]  # a traceback keeps its indent


def quoted(cell: str) -> str:
    return repr(printable(cell if len(cell) <= 40 else f"{cell[:37]}..."))


def is_missing(cell: str) -> bool:
    return _MISSING.fullmatch(cell) is not None


def words_of(header: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", header).lower()
    return re.findall(r"[^\W_]+", re.sub(r"(?<![a-z])([kmgt]i?) b\b", r"\1b", spaced))


def names_time(header: str) -> bool:
    words = words_of(header)
    if any(word in SIZE_UNITS for word in words):
        return False
    return any(word in _TIME_WORDS for word in words) or " ".join(words) in TIME_UNITS


def to_number(cell: str, decimal_mark: str) -> float | None:
    """The cell as a finite number, or None. The other mark may only group thousands."""
    if len(cell) > _LONGEST_NUMBER:
        return None
    if cell.isascii() and cell.replace(decimal_mark, "", 1).isdigit():  # most are
        return float(cell.replace(",", "."))
    text = normalize("NFKC", cell).translate(_SPACERS)
    if not _NUMBER[decimal_mark].fullmatch(text):
        return None
    value = float(text.replace("," if decimal_mark == "." else ".", "").replace(",", "."))
    return value if math.isfinite(value) else None


def to_bytes(cell: str, decimal_mark: str, unit: float) -> float | None:
    """The cell in bytes, or None. A unit of its own, as in ``412 MiB``, overrides ``unit``."""
    return _quantity(cell, decimal_mark, unit, SIZE_UNITS)


def to_seconds(cell: str, decimal_mark: str, unit: float) -> float | None:
    return _quantity(cell, decimal_mark, unit, TIME_UNITS)


def _quantity(cell: str, decimal_mark: str, unit: float, units: dict[str, float]) -> float | None:
    if (match := _WITH_UNIT.fullmatch(cell)) and match[2].lower() in units:
        cell, unit = match[1], units[match[2].lower()]
    value = to_number(cell, decimal_mark)
    return None if value is None else value * unit


def decimal_marks(cells: Iterable[str]) -> tuple[str | None, str | None]:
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


def likely_mark(doubtful: str, delimiter: str) -> str | None:
    # Programs write 1.234 with tabs too, but semicolons come from places where it is 1234.
    return "." if delimiter == "," or ("." in doubtful and delimiter != ";") else None


def doubt_about(cell: str) -> str:
    return (
        f"{quoted(cell)} may have decimals or thousands. Save it with commas between cells, "
        "a decimal point and no grouping."
    )


def _iso(cell: str) -> re.Match[str] | None:
    """Other spellings are taken where they have one meaning: 15/01/2026, but not 02/01/2026."""
    if (iso := _ISO.fullmatch(cell)) or len(cell) > _LONGEST_NUMBER:
        return iso
    if not (found := next(filter(None, (each.fullmatch(cell) for each in _OTHER_DATES)), None)):
        return None
    parts = found.groupdict()
    day, hour = int(parts["day"]), int(parts["hour"])
    if not parts["month"].isdigit():
        name = parts["month"][:3].lower()
        month = _MONTHS.index(name) + 1 if name in _MONTHS else 0
    elif (month := int(parts["month"])) > 12:
        day, month = month, day
    elif day <= 12 and day != month and parts.get("mark") != ".":
        return None
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"].upper() == "PM")
    zone = "Z" if parts.get("zone") in ("UTC", "GMT") else ""
    return _ISO.fullmatch(f"{parts['year']}-{month}-{day} {hour}{parts['rest']}{zone}")


def to_moment(cell: str) -> timedelta | None:
    """A date and time, or ``H:MM:SS``, from an arbitrary origin. No zone means UTC."""
    if clock := _CLOCK.fullmatch(cell):
        hours, minutes, rest = (float(part.replace(",", ".")) for part in clock.groups())
        return timedelta(hours=hours, minutes=minutes, seconds=rest)
    if not (iso := _iso(cell)):
        return None
    year, month, day, hour, minute = (int(part or 0) for part in iso.groups()[:5])
    try:
        when = datetime(year, month, day, hour, minute, tzinfo=timezone.utc)
    except ValueError:
        return None
    offset = timedelta(hours=int(iso["hours"] or 0), minutes=int(iso["minutes"] or 0))
    since = when - datetime(1970, 1, 1, tzinfo=timezone.utc)
    since += timedelta(seconds=float((iso[6] or "0").replace(",", ".")))
    return since + offset if iso["sign"] == "-" else since - offset


def to_unix_s(cell: str) -> float | None:
    """A date and time on the wall clock. Without a zone, it is taken as this machine's."""
    if not (iso := _iso(cell)) or (moment := to_moment(cell)) is None:
        return None
    if not timedelta(days=2) < moment < timedelta(days=365 * 200):
        return None
    if iso["utc"] or iso["sign"]:
        return moment.total_seconds()
    return (datetime(1970, 1, 1) + moment).timestamp()
