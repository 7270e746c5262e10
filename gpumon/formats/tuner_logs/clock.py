"""What a tuner's lines say of time: a logger's stamp before them, and durations in them."""

import functools
import re

from gpumon.formats.imports import cells
from gpumon.formats.prefixes import MAX_PREFIX, strip_colours
from gpumon.formats.tuner_logs.entries import Entry, LoggedStep
from gpumon.formats.tuner_logs.lines import Line, PerWriter

DAY_S = 86400

_STAMP = re.compile(
    r"(?<![\d:])(?P<date>\d{4}[-/]\d\d[-/]\d\d[T ])?"
    r"(?P<hours>[012]\d):(?P<minutes>[0-5]\d):(?P<seconds>[0-6]\d(?:[.,]\d{1,9})?)"
    r"(?P<zone>Z|[-+]\d\d:?\d\d)?(?![\d<])",  # a progress bar has 01:02:03<04:05:06
    re.ASCII,
)
_TOOK = re.compile(
    r"(?:AUTOTUNE (?:benchmarking )?takes|finished after) (\d{1,9}(?:\.\d{1,20})?) ?s", re.ASCII
)
_INTO_SEARCH = re.compile(r"(\d{1,9}\.\d\d)s: ", re.ASCII)


def stamp_of(line: Line) -> tuple[float, float | None] | None:
    """The second of the day, and the Unix time if there is a date with its year."""
    prefix = strip_colours(line.head) if line.head else line.text[:MAX_PREFIX]
    if prefix.count(":") < 2:
        return None
    if not (found := _STAMP.search(prefix)) or "it/s" in prefix or "s/it" in prefix:
        return None
    of_day_s, unix_s = _minute(*found.group("date", "hours", "minutes", "zone"))
    seconds = float(found["seconds"].replace(",", "."))
    return of_day_s + seconds, unix_s and unix_s + seconds


@functools.lru_cache(maxsize=16)
def _minute(
    date: str | None, hours: str, minutes: str, zone: str | None
) -> tuple[int, float | None]:
    unix_s = cells.to_unix_s(f"{date}{hours}:{minutes}{zone or ''}") if date else None
    return 3600 * int(hours) + 60 * int(minutes), unix_s


class Durations:
    def __init__(self) -> None:
        self._into_search_s: PerWriter[float] = PerWriter()

    def of(self, line: Line, entries: list[Entry]) -> float:
        """The seconds that a line accounts for."""
        entry = entries[0] if entries else None
        if isinstance(entry, LoggedStep):
            return (entry.run_ms or 0) / 1000
        if entry and not entry.is_candidate:
            return (entry.time_ms or 0) / 1000
        if entry and entry.tuner == "inductor":
            return 0
        if found := _TOOK.search(line.text):
            return float(found[1])
        if found := _INTO_SEARCH.search(line.text):
            writer, now_s = line.writer(found.start()), float(found[1])
            before_s = self._into_search_s.get(writer) or 0
            self._into_search_s.put(writer, now_s)
            return max(0, now_s - before_s)
        return 0
