"""What memory_profiler's `mprof run` writes. Sizes are MiB, and times are Unix times.

CMDLINE python train.py
MEM 81.15 1754557656.5787
CHLD 4121 12.50 1754557656.5791
FUNC __main__.load 80.1 1754557656.1 95.9 1754557657.3 0

A child has its PID, or in older versions a number from 0. A call has its start and its end.
"""

import re
from collections import Counter
from collections.abc import Iterator

from gpumon.formats.imports.cells import quoted
from gpumon.formats.imports.headers import SPACES, TableHeader
from gpumon.formats.imports.reading import DamagedError, Reading, time_of
from gpumon.formats.imports.rows import Rows
from gpumon.formats.imports.traces import Traces
from gpumon.protocol import metrics
from gpumon.protocol.events import Event
from gpumon.units import MIB, format_size

_SIGN = re.compile(r"\s*(?:MEM|FUNC\s+\S+)(?:\s+-?\d+\.\d+\s+\d+\.\d+){1,2}[\s\d]*")
_MOST_NUMBERED = 256  # Linux gives a program no PID as low


def read(reading: Reading) -> Iterator[Event] | None:
    return _events(reading) if any(map(_SIGN.fullmatch, reading.text.first_lines)) else None


def _events(reading: Reading) -> Iterator[Event]:
    rows, traces = Rows(TableHeader(0, "", SPACES), reading), Traces(reading, metrics.RSS)
    runs, time_s, grown = 0, None, Counter[str]()

    def size_bytes(cell: str) -> int | None:
        """A process that has just ended is given 0 or -1."""
        return round(max(0, rows.number(cell, least=-1) or 0) * MIB) or None

    for row in rows.split():
        later = f" of run {runs}" if runs > 1 else ""
        try:
            match row:
                case ["CMDLINE", *_]:
                    runs += 1
                case ["MEM", size, stamp]:
                    time_s = time_of(rows.number(stamp))
                    traces.add(f"main{later}", time_s, size_bytes(size))
                case ["CHLD", child, size, _] if time_s and re.fullmatch("[0-9]{1,9}", child):
                    trace = traces.add(f"child {child}{later}", time_s, size_bytes(size))
                    trace.pid = int(child) if int(child) > _MOST_NUMBERED else None
                case ["FUNC", name, before, _, after, _, *_]:
                    grown[name] += (size_bytes(after) or 0) - (size_bytes(before) or 0)
                case _:
                    raise DamagedError("it is not a whole line of mprof's.")
        except DamagedError as damage:
            reading.skip(damage)
    if grown:
        most = (f"{format_size(max(0, n))} in {quoted(name)}" for name, n in grown.most_common(3))
        reading.note(f"calls are not drawn. Over all its calls, memory grew by {', '.join(most)}.")
    yield from traces.events("an mprof file with no readings")
