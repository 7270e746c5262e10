"""What a tuner's lines say of time: a logger's stamp before them, and durations in them."""

import re
from collections.abc import Callable

from gpumon.formats.dates import Stamp, StampClock, to_stamp
from gpumon.formats.prefixes import MAX_PREFIX, strip_colours
from gpumon.formats.tuner_logs.entries import Entry
from gpumon.formats.tuner_logs.lines import Line, PerWriter
from gpumon.protocol.events import Step

_STAMP = re.compile(
    r"(?<![\d:])(?:\d{4}[-/]\d\d[-/]\d\d[T ])?[012]\d:[0-5]\d:[0-6]\d(?:[.,]\d{1,9})?"
    r"(?: [AP]M\b|Z|[-+]\d\d:?\d\d)?(?![\d<])",  # a progress bar has 01:02:03<04:05:06
    re.ASCII,
)
_TOOK = re.compile(r"AUTOTUNE (?:benchmarking )?takes |finished after ")
_SECONDS = re.compile(r"(?:takes|after|and) (\d{1,9}(?:\.\d{1,20})?) ?s", re.ASCII)
_INTO_SEARCH = re.compile(r"(\d{1,9}\.\d\d)s: ", re.ASCII)
_GOES_ON = re.compile(r"  [^\d\s]|strides: |dtypes: |with key as |finished after |best config |$")


def _stamp_of(line: Line) -> Stamp | None:
    prefix = strip_colours(line.head) if line.head else line.text[:MAX_PREFIX]
    if prefix.count(":") < 2 or "it/s" in prefix or "s/it" in prefix:
        return None
    return to_stamp(found[0]) if (found := _STAMP.search(prefix)) else None


class LogClock:
    """By the lines' stamps if most have one, and else by the sum of the durations in them."""

    def __init__(self, lines: list[Line], note: Callable[[str], None]) -> None:
        stamps = list(filter(None, map(_stamp_of, lines)))
        # A logger stamps only the first line of a table, or of a message of several lines.
        bare = sum(
            not _stamp_of(line) and (bool(line.head) or not _GOES_ON.match(line.text))
            for line in lines
        )
        self.is_summed = bare >= len(stamps)
        self.time_s = 0.0
        self._clock = StampClock(note)
        self.start_s = 0.0 if self.is_summed else self._clock.seconds(stamps[0])
        self._into_search_s: PerWriter[float] = PerWriter()

    def advance(self, line: Line, entries: list[Entry]) -> float:
        if self.is_summed:
            time_s = self.time_s + self._duration_s(line, entries)
        elif stamp := _stamp_of(line):
            time_s = self._clock.seconds(stamp) - self.start_s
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
        if entry and entry.tuner == "inductor" and not entry.left_out:
            return 0
        if found := _TOOK.search(line.text):  # Inductor adds precompiling and prescreening
            return sum(map(float, _SECONDS.findall(line.text, found.start())))
        if found := _INTO_SEARCH.search(line.text):
            writer, now_s = line.writer(found.start()), float(found[1])
            before_s = self._into_search_s.get(writer) or 0
            self._into_search_s.put(writer, now_s)
            return max(0, now_s - before_s)
        return 0
