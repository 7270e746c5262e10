"""The time of each row of a table: which columns hold it, and how they are written."""

import itertools
import re
from collections import Counter

from gpumon.formats.dates import DAY_S, UNIX_TIMES_S, Stamp, StampClock, to_stamp
from gpumon.formats.imports import cells
from gpumon.formats.imports.cells import TIME_UNITS, quoted
from gpumon.formats.imports.reading import MAX_TIME_S, DamagedError, Reading
from gpumon.formats.imports.rows import Cells, Rows

_FIRST_ROWS = 20
_DOUBTFUL = re.compile(r"epoch|date|[cg]pu|user|system|step|iter|batch|start")
_PART = re.compile(
    r"(?P<year>year)|(?P<month>month)|(?P<day>day)"
    r"|(?P<hour>hours?|hr)|(?P<minute>minutes?|min)|(?P<second>seconds?|sec)",
    re.IGNORECASE,
)
_DAYS_AND_HOURS = re.compile(r"^(\d{1,4})(?: days?,? |-)(\d\d?)(?=:)")  # of timedelta, or ps
_CLOCK_PARTS = ("hour", "minute", "second")


class RowTimes:
    def __init__(self, rows: Rows, reading: Reading) -> None:
        self._rows, self._reading, self._clock = rows, reading, StampClock(reading.note)
        self._form = ""
        """Makes a time of the cells, where the hour has a column to itself."""
        self.names = self._chosen()
        """None, one, or those of a time's parts."""
        self.unit_s = cells.unit_in(" ".join(self.names), TIME_UNITS)
        self._is_stamped: bool | None = None

    def _chosen(self) -> list[str]:
        """By what the first row holds. A script may also log `epoch`, or `cpu_time`."""
        rows = itertools.islice(self._rows.scan(), _FIRST_ROWS)
        row = next((row for row in rows if any(cell[:1].isdigit() for cell in row)), [])
        kinds: dict[str, str] = {}
        named = list(itertools.zip_longest(self._rows.names, row, fillvalue=""))
        for name, cell in sorted(named, key=lambda each: not cells.names_time(each[0])):
            is_time = cells.names_time(name)
            if stamp := to_stamp(_DAYS_AND_HOURS.sub(_in_hours, cell)):
                kind = "date" if stamp.of_day_s is None else "both" if stamp.days else "clock"
            elif _unix_unit_s(cells.to_number(cell, ".") or 0):
                kind = "unix"
            else:
                is_doubtful = any(map(_DOUBTFUL.fullmatch, cells.words_of(name)))
                is_doubtful |= name.lower() in _CLOCK_PARTS[:2]
                kind = "doubtful" if is_doubtful else "number"
            # The other half of a date or a time of day counts under any name.
            if is_time or (stamp and {kind, *kinds} >= {"date", "clock"}):
                kinds.setdefault(kind, name)
        if kinds.keys().isdisjoint(("unix", "both", "clock")) and (names := self._parts(kinds)):
            return names
        for choice in ("unix", "both", "date clock", "number", "clock", "date", "doubtful"):
            if kinds.keys() >= set(choice.split()):
                if choice == "doubtful":
                    self._reading.note(f"{quoted(kinds[choice])} is taken as the time.")
                return [kinds[kind] for kind in choice.split()]
        return []

    def _parts(self, kinds: dict[str, str]) -> list[str]:
        """Of a table like `date,hour` or `hour,minute,second`."""
        parts = {each.lastgroup: each[0] for each in map(_PART.fullmatch, self._rows.names) if each}
        date = [parts[each] for each in ("year", "month", "day") if each in parts]
        date = [kinds["date"]] if "date" in kinds else date if len(date) == 3 else []
        clock = list(itertools.takewhile(bool, (parts.get(e, "") for e in _CLOCK_PARTS)))
        if not clock or len(date + clock) < 2:
            return []
        hms = ["{:0>2}"] * len(clock) + ["00"] * (len(_CLOCK_PARTS) - len(clock))
        self._form = f"{'-'.join(['{}'] * len(date))} {':'.join(hms)}"
        return date + clock

    def text(self, row: Cells) -> str:
        parts = [row.get(name, "") for name in self.names]
        return (self._form.format(*parts) if self._form and all(parts) else " ".join(parts)).strip()

    def seconds(self, row: Cells) -> float:
        """Unix time, if the table has a wall clock."""
        cell = _DAYS_AND_HOURS.sub(_in_hours, self.text(row))
        is_number = cell.replace(".", "", 1).isdigit()  # most are
        if stamp := None if is_number else to_stamp(cell):
            if self._clock.order is None and len(set(stamp.days.values())) > 1:
                self._settle_order(cell)
            if self._is_stamped is None and not stamp.days and cell.count(":") == 1:
                self._reading.note(f"{quoted(cell)} is taken as hours and minutes.")
            if stamp.of_day_s is None:
                self._reading.note("the rows have dates, but no time of day.")
            time_s = self._clock.seconds(stamp)
        else:
            time_s = self._number_s(cell)
        if self._is_stamped is (stamp is None):
            raise self._reading.error("the time column mixes seconds and dates. Use one of them.")
        self._is_stamped = stamp is not None
        return time_s

    def _number_s(self, cell: str) -> float:
        time_s = cells.to_quantity(
            cell, self._rows.decimal_mark(cell), self.unit_s or 1, TIME_UNITS
        )
        if time_s is None or len(self.names) > 1:
            raise DamagedError(f"{quoted(cell)} is not a time. Write seconds, or 2026-01-31T12:00.")
        if abs(time_s) < MAX_TIME_S:
            return time_s
        if self.unit_s or not (unit_s := _unix_unit_s(time_s)):
            cause = f"{quoted(cell)} is too large for seconds. Name the unit, as in time_ms."
            raise DamagedError(cause)
        self._reading.note(f"the times are taken as Unix times, with {1 / unit_s:,.0f} a second.")
        return time_s * unit_s

    def _settle_order(self, doubtful: str) -> None:
        """Of day and month: the only one that makes dates of all rows, or runs past midnight."""
        rows = self._rows
        texts = (self.text(dict(zip(rows.names, row, strict=False))) for row in rows.scan())
        stamps = (stamp for stamp in map(to_stamp, texts) if stamp and stamp.days)
        orders, nights, is_one_day = {"day", "month", "year"}, Counter[str](), True
        for early, late in itertools.pairwise(itertools.chain([to_stamp(doubtful)], stamps)):
            assert early and late
            orders &= late.days.keys()
            if early.days != late.days:
                is_one_day = False
                nights.update(o for o in orders & early.days.keys() if _is_night(early, late, o))
        fitting = [each for each in orders if nights[each] == max(map(nights.__getitem__, orders))]
        if is_one_day and orders:
            self._clock.is_date_sure = False
            self._reading.note(f"{quoted(doubtful)} may be day or month first, so it is undated.")
        elif len(fitting) != 1:
            cause = f"{quoted(doubtful)} may be day or month first. Write dates like 2026-01-31."
            raise self._reading.error(cause)
        elif len(orders) > 1:
            self._reading.note(f"dates are read {fitting[0]} first, as midnight shows them to be.")
        self._clock.order = min(fitting)


def _in_hours(found: re.Match[str]) -> str:
    return str(24 * int(found[1]) + int(found[2]))


def _is_night(early: Stamp, late: Stamp, order: str) -> bool:
    clock_s = (late.of_day_s or 0) - (early.of_day_s or 0)
    return abs((late.days[order] - early.days[order]) * DAY_S + clock_s) < 0.9 * DAY_S


def _unix_unit_s(number: float) -> float | None:
    fitting = (u for u in (1, 1e-3, 1e-6, 1e-9) if UNIX_TIMES_S[0] < number * u < UNIX_TIMES_S[1])
    return next(fitting, None)
