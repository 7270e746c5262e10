"""A job's output, with the lines of Triton, Inductor and tinygrad among the rest."""

import itertools
from collections.abc import Iterator

from gpumon.findings.replay import with_findings
from gpumon.formats.imports.reading import Reading, began
from gpumon.formats.text import TextFile
from gpumon.formats.tuner_logs.clock import LogClock
from gpumon.formats.tuner_logs.entries import Entry
from gpumon.formats.tuner_logs.lines import Line
from gpumon.formats.tuner_logs.reader import TunerLogParser
from gpumon.formats.tuner_logs.recorder import KEPT_RUNS, LogRecorder
from gpumon.lines import MAX_LINE_BYTES
from gpumon.protocol.events import Event, StateChanged
from gpumon.units import format_size

_FIRST_LINES = 1000  # of a tuner's, by which the clock is chosen

_Heard = tuple[Line, list[Entry]]


def read(reading: Reading) -> Iterator[Event] | None:
    """The whole file is searched, since a job may print for hours before it tunes."""
    heard = _heard(reading.text, reading)
    first: list[_Heard] = []
    for each in heard:
        if each[1] or len(first) < _FIRST_LINES:
            first.append(each)
        if each[1] and len(first) >= _FIRST_LINES:
            break
    if not any(entries for _, entries in first):
        reading.warnings.clear()
        return None
    return _events(itertools.chain(first, heard), LogClock([line for line, _ in first]), reading)


def _events(heard: Iterator[_Heard], clock: LogClock, reading: Reading) -> Iterator[Event]:
    recorder = LogRecorder(itertools.count())

    def recorded() -> Iterator[Event]:
        for line, entries in heard:
            time_s = clock.advance(line, entries)
            yield from filter(None, (recorder.event(entry, time_s) for entry in entries))

    if clock.is_summed:
        reading.lacks_a_clock()
    yield from began(clock.start_unix_s)
    yield reading.plan("")
    yield from with_findings(recorded(), reading.request, ("host_bound", "non_finite_loss"))
    yield StateChanged(clock.time_s, "finished")
    if recorder.left_out:
        reading.warnings.append(
            f"left out {recorder.left_out:,} run(s) of kernels that {reading.name} repeats. "
            f"Kept: {KEPT_RUNS}."
        )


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
