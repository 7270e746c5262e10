"""Dates and times of day as people's scripts print them, and the clock that a series of them is."""

import contextlib
import functools
import re
import time
from collections.abc import Callable
from datetime import date
from typing import NamedTuple

DAY_S, HOUR_S = 86400, 3600
UNIX_TIMES_S = (1e9, 4e9)  # the years 2001 to 2096

# Not by strptime, whose months follow the locale that Qt sets. `date` writes its user's language.
_MONTHS = re.compile(
    r"\b(?:(jan|ene|gen)|(f[eé][bv])|(m[aä]r|mr[tz])|(a[bpv]r)|(ma[giy]|mei)|(jun|juin|giu)"
    r"|(jul|juil|lug)|(aug|ao[uû]|ago)|(se[pt])|(o[cktu]t)|(nov)|(d[eéi][cz]))",
    re.IGNORECASE,
)
_NUMBERS_ONLY = re.compile(r"(\d{4}|\d\d?)([-./年]) ?(\d\d?)[-./月] ?(\d{4}|\d\d?)")
_WITHOUT_COLONS = re.compile(r"^(\d{4}-?\d\d-?\d\d)[ _T-](\d\d)[-.]?(\d\d)[-.]?(\d\d)(?!\d)")
_CLOCK = re.compile(
    r"""
    (?<![\d:])(?P<hour>\d{1,6}):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?(?![\d:])
    (?:\s?(?P<half>[AaPp])\.?[Mm]\.?)?
    \s*(?P<zone>Z|[A-Z]{3,5})?
    (?:(?P<sign>[-+])(?P<hours>[01]\d):?(?P<minutes>[0-5]\d)?(?!\d))?
    """,
    re.VERBOSE,
)
_UNIVERSAL = ("Z", "UTC", "GMT")
_EPOCH = date(1970, 1, 1)
_LONGEST = 80


class Stamp(NamedTuple):
    days: dict[str, int]
    """Since 1970, by each order of day and month that makes a date. Empty if it has no date."""
    of_day_s: float | None
    east_s: int | None
    zone: str | None


@functools.lru_cache(maxsize=64)
def _days(text: str) -> dict[str, int]:
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)\b", r"\1-\2-\3", text.rstrip("T_ "))
    numbers = [int(number) for number in re.findall(r"\d+", text)]
    orders = {}
    if len(numbers) == 3 and (found := _NUMBERS_ONLY.search(text)):
        first, second, last = numbers
        if len(found[1]) == 4 or (len(found[4]) == 2 and found[2] != "."):
            orders["year"] = first, second, last
        if len(found[1]) < 4:
            orders["day"] = last, second, first
            if found[2] != ".":  # where dots are used, the day comes first
                orders["month"] = last, first, second
    elif len(numbers) == 2 and max(numbers) > 999 and (names := list(_MONTHS.finditer(text))):
        orders["year"] = max(numbers), names[-1].lastindex or 0, min(numbers)  # mardi is no month
    days = {}
    for order, (year, month, day) in orders.items():
        with contextlib.suppress(ValueError, OverflowError):
            days[order] = (date(year + 2000 * (year < 100), month, day) - _EPOCH).days
    return days


def to_stamp(cell: str) -> Stamp | None:
    """A date, a time of day, both, or ``H:MM:SS`` of any length."""
    if len(cell) > _LONGEST:
        return None
    cell = cell if ":" in cell else _WITHOUT_COLONS.sub(r"\1 \2:\3:\4", cell)
    if not (found := _CLOCK.search(cell)):
        return Stamp(days, None, None, None) if (days := _days(cell)) else None
    hour, minute, second, half, zone, sign, hours, minutes = found.groups()
    rest = f"{cell[: found.start()]} {cell[found.end() :]}".strip()
    days = _days(rest) if rest else {}
    if (rest and not days) or (int(hour) > 23 and (rest or not second)):
        return None
    hour = int(hour) % 12 + 12 * (half in "Pp") if half else int(hour)
    of_day_s = HOUR_S * hour + 60 * int(minute) + float((second or "0").replace(",", "."))
    east_s = 0 if zone in _UNIVERSAL else None
    if sign:
        east_s = int(f"{sign}1") * (HOUR_S * int(hours) + 60 * int(minutes or 0))
    return Stamp(days, of_day_s, east_s, zone)


class StampClock:
    """Stamps, in the order in which they were written, as seconds.

    They are Unix times if the first stamp has a date that is sure. If not, they count from it.
    """

    def __init__(self, note: Callable[[str], None] = lambda _: None) -> None:
        self.order: str | None = None
        self.is_date_sure = True
        self._note = note
        self._last: tuple[float, float] | None = None  # a time, and its second of the day
        self._step_s = self._set_back_s = 0.0
        self._origin_s: float | None = None
        self._local_east_s: float | None = None

    def seconds(self, stamp: Stamp) -> float:
        of_day_s = stamp.of_day_s or 0.0
        last_s, last_of_day_s = self._last or (0.0, of_day_s)
        if stamp.days:
            time_s = self._unix_s(stamp) + self._set_back_s
            if self._origin_s is None:
                is_real = self.is_date_sure and UNIX_TIMES_S[0] < time_s < UNIX_TIMES_S[1]
                self._origin_s = 0 if is_real and not self._last else time_s - last_s
            step_s = time_s - self._origin_s - last_s
        else:
            step_s = of_day_s - last_of_day_s
            if max(of_day_s, last_of_day_s) < DAY_S and not -HOUR_S <= step_s < DAY_S - HOUR_S:
                step_s += DAY_S if step_s < 0 else -DAY_S  # a little behind is only out of order
                self._note("the times have no date, and are taken to pass midnight.")
        may_be_autumn = not self._set_back_s and stamp.east_s is None and of_day_s < 4 * HOUR_S
        if may_be_autumn and 0 < step_s + HOUR_S < min(max(120, 2 * self._step_s), HOUR_S / 2):
            self._set_back_s, step_s = HOUR_S, step_s + HOUR_S
            self._note("the clock goes back an hour, which is taken as the end of summer time.")
        self._step_s, self._last = step_s, (last_s + step_s, of_day_s)
        return last_s + step_s

    def _unix_s(self, stamp: Stamp) -> float:
        days = stamp.days.get(self.order or "", next(iter(stamp.days.values())))
        wall_s = days * DAY_S + (stamp.of_day_s or 0.0)
        if stamp.east_s is not None:
            return wall_s - stamp.east_s
        if self._local_east_s is None:  # it stays, since this machine's summer may not be the log's
            self._local_east_s = time.localtime(wall_s - time.localtime(wall_s).tm_gmtoff).tm_gmtoff
            if stamp.zone and stamp.zone not in time.tzname:
                self._note(f"the time zone {stamp.zone} is taken as this machine's.")
        return wall_s - self._local_east_s
