"""A table's cells, as programs and spreadsheets write numbers, sizes and durations."""

import math
import re
from unicodedata import normalize

from gpumon.units import printable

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
            "kb kib ki kbytes kilobytes kibibytes",
            "mb mib mi mbytes megabytes mebibytes",
            "gb gib gi gbytes gigabytes gibibytes",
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
_TIME_WORDS = {
    *("t", "ts", "time", "timestamp", "date", "datetime", "elapsed", "uptime", "epoch"),
    *("zeit", "uhrzeit", "datum", "heure", "fecha", "hora", "时间", "日期"),
}
_LOST_MICRO = re.compile(r"(?<![a-z])\ufffd(?=s)")  # in Windows-1252. µs must not pass for seconds
_WITH_UNIT = re.compile(r"(.{0,80}[0-9])\s?([a-zA-Z]+)")


def quoted(cell: str) -> str:
    return repr(printable(cell if len(cell) <= 40 else f"{cell[:37]}..."))


def is_missing(cell: str) -> bool:
    return _MISSING.fullmatch(cell) is not None


def words_of(header: str) -> list[str]:
    header = _LOST_MICRO.sub("µ", header)
    # It splits camelCase, and sar's kbavail.
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=^kb)(?!ytes)", " ", header).lower()
    return re.findall(r"[^\W_]+", re.sub(r"(?<![a-z])([kmgt]i?) b\b", r"\1b", spaced))


def names_time(header: str) -> bool:
    words = words_of(header)
    if any(word in SIZE_UNITS for word in words):
        return False
    return any(word in _TIME_WORDS for word in words) or " ".join(words) in TIME_UNITS


def unit_in(header: str, units: dict[str, float]) -> float | None:
    """That of ``rss (MiB)`` or ``time_ms``. A bare b is as often a name (worker_b) as a unit."""
    words = [word for word in words_of(header) if word in units and word != "b"]
    return units[words[-1]] if words else None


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


def to_quantity(
    cell: str, decimal_mark: str, unit: float = 1, units: dict[str, float] = _UNITS
) -> float | None:
    """The cell in bytes or seconds. A unit of its own, as in ``412 MiB``, overrides ``unit``."""
    match = _WITH_UNIT.fullmatch(cell) if cell[-1:].isalpha() else None
    if match and match[2].lower() in units:
        cell, unit = match[1], units[match[2].lower()]
    value = to_number(cell, decimal_mark)
    return None if value is None else value * unit


def decimal_marks(cell: str) -> list[str]:
    """Those by which a cell with a point or a comma reads as a number. 1.234 reads by both."""
    if "." not in cell and "," not in cell:
        return []
    return [mark for mark in ".," if to_quantity(cell, mark) is not None]
