"""A job's output, with the lines of Triton, Inductor and tinygrad among the rest."""

import itertools
import re
from collections.abc import Iterator

from gpumon.findings.replay import with_findings
from gpumon.formats.imports.reading import Reading, began
from gpumon.formats.text import TextFile
from gpumon.formats.tuner_logs.clock import DAY_S, Durations, stamp_of
from gpumon.formats.tuner_logs.entries import Entry
from gpumon.formats.tuner_logs.lines import Line
from gpumon.formats.tuner_logs.reader import TunerLogParser
from gpumon.formats.tuner_logs.recorder import KEPT_RUNS, LogRecorder
from gpumon.lines import MAX_LINE_BYTES
from gpumon.protocol.events import Event, StateChanged
from gpumon.units import format_size

_FIRST_LINES = 1000  # of a tuner's, by which the clock is chosen
_GOES_ON = re.compile(r"  [^\d\s]|strides: |dtypes: |with key as |finished after |best config |$")

_Heard = tuple[Line, list[Entry]]


class NoTunerError(Exception):
    """No line of the file holds a tuner's result."""


def starts_as_tuner_log(file: TextFile) -> bool:
    return bool(TunerLogParser().feed(file.head.encode()))


def read_tuner_log(file: TextFile, reading: Reading) -> Iterator[Event]:
    heard = _heard(file, reading)
    first: list[_Heard] = []
    for each in heard:
        if each[1] or len(first) < _FIRST_LINES:
            first.append(each)
        if each[1] and len(first) >= _FIRST_LINES:
            break
    if not any(entries for _, entries in first):
        raise NoTunerError
    clock = _Clock([line for line, _ in first])
    if clock.is_summed:
        reading.lacks_a_clock()
    yield from began(clock.start_unix_s)
    yield reading.plan("")
    events = _events(itertools.chain(first, heard), clock, reading)
    yield from with_findings(events, reading.request, ("host_bound", "non_finite_loss"))
    yield StateChanged(clock.time_s, "finished")


def _heard(file: TextFile, reading: Reading) -> Iterator[_Heard]:
    heard: list[_Heard] = []
    reader = TunerLogParser(lambda line, entries: heard.append((line, entries)))
    lines, unended = 0, 0
    for number, block in enumerate(file.utf8_blocks()):
        end = max(block.rfind(b"\n"), block.rfind(b"\r"))
        unended = unended + len(block) if end < 0 else len(block[end + 1 :].strip(b"\0\x1a"))
        if unended > MAX_LINE_BYTES:
            raise file.error(lines + 1, f"longer than {format_size(MAX_LINE_BYTES)}.")
        lines += block.count(b"\n")
        if number and not reader.wants_every_line:
            from gpumon.formats.tuner_logs.skim import skimmed  # a short log never waits for Arrow

            block = skimmed(block)
        reader.feed(block)
        yield from heard
        heard.clear()
    reader.close()
    yield from heard
    if (skipped := lines + bool(unended) - reader.lines_read) > 0:
        reading.warnings.append(f"skipped {skipped:,} line(s) of other output in {reading.name}.")


class _Clock:
    """By the lines' stamps if most have one, and else by the sum of the durations in them."""

    def __init__(self, lines: list[Line]) -> None:
        stamps = list(filter(None, map(stamp_of, lines)))
        # A logger stamps only the first line of a table, or of a message of several lines.
        bare = sum(
            not stamp_of(line) and (bool(line.head) or not _GOES_ON.match(line.text))
            for line in lines
        )
        self.is_summed = bare >= len(stamps)
        self.time_s = 0.0
        self.start_unix_s = None if self.is_summed else stamps[0][1]
        self._durations = Durations()
        self._last = (0.0, stamps[0][0] if stamps else 0.0)  # a time, and its second of the day

    def advance(self, line: Line, entries: list[Entry]) -> float:
        if self.is_summed:
            time_s = self.time_s + self._durations.of(line, entries)
        elif stamp := stamp_of(line):
            of_day_s, unix_s = stamp
            if unix_s is not None and self.start_unix_s is not None:
                time_s = unix_s - self.start_unix_s
            else:  # past midnight, unless it is only a little behind, as another rank may be
                time_s = self._last[0] + (of_day_s - self._last[1] + 3600) % DAY_S - 3600
            self._last = time_s, of_day_s
        else:
            return self.time_s
        self.time_s = max(self.time_s, round(time_s, 6))
        return self.time_s


def _events(heard: Iterator[_Heard], clock: _Clock, reading: Reading) -> Iterator[Event]:
    recorder = LogRecorder(itertools.count())
    for line, entries in heard:
        time_s = clock.advance(line, entries)
        for entry in entries:
            if event := recorder.event(entry, time_s):
                yield event
    if recorder.left_out:
        reading.warnings.append(
            f"left out {recorder.left_out:,} run(s) of kernels that {reading.name} repeats. "
            f"Kept: {KEPT_RUNS}."
        )
