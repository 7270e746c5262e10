"""Dates and times, in the spellings that have one meaning: 15/01/2026, but not 02/01/2026."""

import contextlib
import functools
import re
from datetime import date, datetime, time, timedelta, timezone

# Not by strptime, whose months follow the locale that Qt sets.
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MOMENT = re.compile(
    r"""
    (?P<date>
        \d{4}[-/]\d\d?[-/]\d\d?
      | \d\d?[-./]\d\d?[-./]\d{4}
      | \d\d?[ -][a-z]{3,9}[ -]\d{4}
      | [a-z]{3}\ [a-z]{3}\ {1,2}\d\d?(?=\ .+\ \d{4}$)  # as `date` writes it, with the year last
    )
    (?:,?[T ]\s*(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?)?
    (?:\ ?(?P<half>[AP]M))?
    \s*(?:(?P<utc>Z|UTC|GMT)|[a-z]{3,5}(?=\ \d{4}))?
    (?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?
    (?P<year>\ \d{4})?
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_CLOCK = re.compile(r"(\d{1,6}):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_LONGEST = 80


@functools.lru_cache(maxsize=64)
def _date(text: str) -> date | None:
    match [int(number) for number in re.findall(r"\d+", text)]:
        case [day, year]:
            months = [at for at, name in enumerate(_MONTHS, 1) if name in text.lower()]
            orders = [(year, month, day) for month in months]
        case [year, month, day] if year > 99:
            orders = [(year, month, day)]
        case [first, second, year]:
            orders = [(year, second, first), (year, first, second)]
        case _:
            return None
    dates = []
    for order in orders:
        with contextlib.suppress(ValueError):
            dates.append(date(*order))
    # Where dots are used, the day comes first.
    return dates[0] if len(set(dates[:1] if "." in text else dates)) == 1 else None


def _datetime(cell: str) -> datetime | None:
    found = _MOMENT.fullmatch(cell) if len(cell) <= _LONGEST else None
    if not found or not (day := _date(found["date"] + (found["year"] or ""))):
        return None
    hour, minute = int(found["hour"] or 0), int(found["minute"] or 0)
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"].upper() == "PM")
    try:
        zone = timezone.utc if found["utc"] else None
        if found["sign"]:
            offset = timedelta(hours=int(found["hours"]), minutes=int(found["minutes"] or 0))
            zone = timezone(-offset if found["sign"] == "-" else offset)
        seconds = timedelta(seconds=float((found["second"] or "0").replace(",", ".")))
        return datetime.combine(day, time(hour, minute), zone) + seconds
    except (ValueError, OverflowError):
        return None


def to_moment(cell: str) -> timedelta | None:
    """A date and time, or ``H:MM:SS``, from an arbitrary origin. No zone means UTC."""
    if when := _datetime(cell):
        return when.replace(tzinfo=when.tzinfo or timezone.utc) - _EPOCH
    if clock := _CLOCK.fullmatch(cell):
        hours, minutes, seconds = (float(part.replace(",", ".")) for part in clock.groups())
        return timedelta(hours=hours, minutes=minutes, seconds=seconds)
    return None


def to_unix_s(cell: str) -> float | None:
    """A date and time on the wall clock. Without a zone, it is taken as this machine's."""
    when = _datetime(cell)
    return when.timestamp() if when and 1970 < when.year < 2170 else None
