"""What a tuner's lines say of time: a logger's stamp before them, and durations in them."""

import functools
import re

from gpumon.formats.dates import to_unix_s
from gpumon.formats.prefixes import MAX_PREFIX, strip_colours
from gpumon.formats.tuner_logs.entries import Entry
from gpumon.formats.tuner_logs.lines import Line, PerWriter
from gpumon.protocol.events import Step

_DAY_S = 86400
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
_GOES_ON = re.compile(r"  [^\d\s]|strides: |dtypes: |with key as |finished after |best config |$")


def _stamp_of(line: Line) -> tuple[float, float | None] | None:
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
    unix_s = to_unix_s(f"{date}{hours}:{minutes}{zone or ''}") if date else None
    return 3600 * int(hours) + 60 * int(minutes), unix_s


class LogClock:
    """By the lines' stamps if most have one, and else by the sum of the durations in them."""

    def __init__(self, lines: list[Line]) -> None:
        stamps = list(filter(None, map(_stamp_of, lines)))
        # A logger stamps only the first line of a table, or of a message of several lines.
        bare = sum(
            not _stamp_of(line) and (bool(line.head) or not _GOES_ON.match(line.text))
            for line in lines
        )
        self.is_summed = bare >= len(stamps)
        self.time_s = 0.0
        self.start_unix_s = None if self.is_summed else stamps[0][1]
        self._into_search_s: PerWriter[float] = PerWriter()
        self._last = (0.0, stamps[0][0] if stamps else 0.0)  # a time, and its second of the day

    def advance(self, line: Line, entries: list[Entry]) -> float:
        if self.is_summed:
            time_s = self.time_s + self._duration_s(line, entries)
        elif stamp := _stamp_of(line):
            of_day_s, unix_s = stamp
            if unix_s is not None and self.start_unix_s is not None:
                time_s = unix_s - self.start_unix_s
            else:  # past midnight, unless it is only a little behind, as another rank may be
                time_s = self._last[0] + (of_day_s - self._last[1] + 3600) % _DAY_S - 3600
            self._last = time_s, of_day_s
        else:
            return self.time_s
        self.time_s = max(self.time_s, round(time_s, 6))
        return self.time_s

    def _duration_s(self, line: Line, entries: list[Entry]) -> float:
        """The seconds that a line accounts for."""
        entry = entries[0] if entries else None
        if isinstance(entry, Step):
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
