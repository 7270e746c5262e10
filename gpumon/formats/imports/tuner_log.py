"""A job's output, with the lines of Triton, Inductor and tinygrad among the rest."""

import itertools
from collections.abc import Iterator

from gpumon.findings.replay import with_findings
from gpumon.formats.imports.reading import Reading, began
from gpumon.formats.tuner_logs.clock import LogClock
from gpumon.formats.tuner_logs.entries import Entry, LoggedTrial
from gpumon.formats.tuner_logs.lines import Line
from gpumon.formats.tuner_logs.reader import TunerLogParser
from gpumon.formats.tuner_logs.recorder import LogRecorder
from gpumon.formats.tuner_logs.values import MAX_ERROR
from gpumon.lines import MAX_LINE_BYTES
from gpumon.protocol.events import Event, StateChanged
from gpumon.units import format_size

_FIRST_LINES = 1000  # of a tuner's, by which the clock is chosen

_Heard = tuple[Line, list[Entry]]


def read(reading: Reading) -> Iterator[Event] | None:
    """The whole file is searched, since a job may print for hours before it tunes."""
    found: list[_Heard] = []
    parser = TunerLogParser(lambda line, entries: found.append((line, entries)))
    heard = _heard(parser, found, reading)
    first: list[_Heard] = []
    for each in heard:
        if each[1] or len(first) < _FIRST_LINES:
            first.append(each)
        if each[1] and len(first) >= _FIRST_LINES:
            break
    if not (any(entries for _, entries in first) or parser.unfinished):
        reading.warnings.clear()
        return None
    clock = LogClock([line for line, _ in first], reading.note)
    return _events(itertools.chain(first, heard), parser, clock, reading)


def _events(
    heard: Iterator[_Heard], parser: TunerLogParser, clock: LogClock, reading: Reading
) -> Iterator[Event]:
    recorder = LogRecorder(itertools.count())

    def recorded() -> Iterator[Event]:
        for line, entries in heard:
            time_s = clock.advance(line, entries)
            if any(isinstance(each, LoggedTrial) and "search" in each.shape for each in entries):
                reading.note("Triton names no key, or one twice, so its searches are numbered.")
            yield from filter(None, (recorder.event(entry, time_s) for entry in entries))

    if clock.is_summed:
        reading.lacks_a_clock()
    yield from began(clock.start_s)
    yield reading.plan("")
    yield from with_findings(recorded(), reading.request, ("host_bound", "non_finite_loss"))
    for what, count in recorder.left_out.items():
        reading.note(f"left out {count:,} {what}.")
    if searches := dict.fromkeys(parser.unfinished.values()):
        reason = f"Triton's search stops with no winner for {'; for '.join(searches)}"
        yield StateChanged(clock.time_s, "interrupted", f"{reason[:MAX_ERROR]}.")
    else:
        yield StateChanged(clock.time_s, "finished")


def _heard(parser: TunerLogParser, heard: list[_Heard], reading: Reading) -> Iterator[_Heard]:
    file = reading.text
    lines, unended = 0, 0
    for number, block in enumerate(file.utf8_blocks()):
        end = max(block.rfind(b"\n"), block.rfind(b"\r"))
        unended = unended + len(block) if end < 0 else len(block[end + 1 :].strip(b"\0\x1a"))
        if unended > MAX_LINE_BYTES:
            raise file.error(lines + 1, f"longer than {format_size(MAX_LINE_BYTES)}.")
        lines += block.count(b"\n")
        if number and not parser.wants_every_line:
            from gpumon.formats.tuner_logs.skim import skimmed  # a short log never waits for Arrow

            block = skimmed(block)
        parser.feed(block)
        yield from heard
        heard.clear()
    parser.close()
    yield from heard
    if (skipped := lines + bool(unended) - parser.lines_read) > 0:
        reading.warnings.append(f"skipped {skipped:,} line(s) of other output in {reading.name}.")
