"""What every reader shares: the file, its warnings, and an order for its rows."""

import contextlib
import functools
import heapq
import itertools
import math
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gpumon.errors import InputError
from gpumon.formats.dates import UNIX_TIMES_S
from gpumon.formats.imports.headers import TableHeader, possible_headers
from gpumon.formats.text import TextFile
from gpumon.protocol.events import Began, Event, Planned
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import Job, Request, Timing

MAX_NESTING = 32
MAX_GPUS = 1024
MAX_TIME_S = 1e11
MAX_WHOLE = 2**63 - 1

Row = TypeVar("Row")


class DamagedError(Exception):
    """One row cannot be read, and costs only itself. The message reads on from ``line 7: ``."""


@dataclass
class Reading:
    path: Path
    limit_bytes: int | None
    warnings: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    unit: str = "line"
    line: int = 1
    """Where the row in hand begins."""
    skipped: int = 0
    _first_fault: str = ""
    _first_fault_line: int = 0
    _text: TextFile | None = None

    @property
    def text(self) -> TextFile:
        """Raises InputError for a file that is not text."""
        self._text = self._text or TextFile(self.path)
        return self._text

    @functools.cached_property
    def headers(self) -> list[TableHeader]:
        return possible_headers(self.text)

    @property
    def name(self) -> str:
        return self.path.name.encode(errors="replace").decode()

    @property
    def request(self) -> Request:
        limits = Limits(max_total_bytes=self.limit_bytes)
        return Request(None, "", "", limits=limits, job=Job(self.name, ""), kind="wrapped")

    def plan(self, tuner: str, device_name: str = "", timing: Timing = "measured") -> Planned:
        identity = {"tuner": tuner} if tuner else {}
        return Planned(0, self.name, "", "job", device_name, timing, [], 0, False, identity)

    def counted(self, rows: Iterable[Row]) -> Iterator[Row]:
        for self.line, row in enumerate(rows, 1):
            yield row

    def converted(self, rows: Iterable[Any], convert: Callable[[Any], Row]) -> Iterator[Row]:
        """Without the rows that ``convert`` calls damaged."""
        for row in rows:
            try:
                yield convert(row)
            except DamagedError as damage:
                self.skip(damage)

    def skip(self, cause: object, count: int = 1) -> None:
        self.skipped += count
        self._first_fault_line = self._first_fault_line or self.line
        self._first_fault = self._first_fault or f"{self.unit} {self.line}: {cause}"

    def error(self, cause: str) -> InputError:
        return self.text.error(self.line, cause)

    def note(self, text: str) -> None:
        """What was guessed or left out. It is said once."""
        if (warning := f"in {self.name}, {text}") not in self.warnings:
            self.warnings.append(warning)

    def lacks_a_clock(self) -> None:
        self.warnings.append(
            f"{self.name} has few or no timestamps, so its time is the sum of the durations in it."
        )

    def peek(self, rows: Iterator[Row], what: str) -> tuple[Row, Iterator[Row]]:
        """The first row, and all of them. A file with none is refused, as being ``what``."""
        for first in rows:
            return first, itertools.chain([first], rows)
        if self._first_fault:
            raise InputError(f"{self.path}, {self._first_fault}")
        raise InputError(f"{self.path} is {what}.")

    def too_deep(self) -> InputError:
        return InputError(f"{self.path} has JSON that is nested more than {MAX_NESTING} deep.")

    def too_many_gpus(self) -> InputError:
        return InputError(f"{self.path} has more than {MAX_GPUS:,} GPUs. Split it.")

    def plain(self, value: Any, depth: int = 0) -> Any:
        """A JSON value that can be stored. A number that JSON lacks becomes text."""
        if isinstance(value, str):
            return value if value.isascii() else value.encode(errors="replace").decode()
        if isinstance(value, int):
            return value if abs(value) <= MAX_WHOLE else str(value)
        if isinstance(value, float):
            return value if math.isfinite(value) else str(value)
        if value is None:
            return None
        if depth >= MAX_NESTING:
            raise self.too_deep()
        if isinstance(value, dict):
            return {self.plain(key): self.plain(each, depth + 1) for key, each in value.items()}
        return [self.plain(each, depth + 1) for each in value]

    def finish(self) -> None:
        if self.skipped:
            skipped = f"skipped {self.skipped:,} damaged {self.unit}(s) of {self.name}."
            self.warnings.append(f"{skipped} The first is {self._first_fault}")
            # A log that is still being written, or whose writer was killed, ends in half a line.
            if self.skipped > 1 or self._first_fault_line < self.line or self.unit != "line":
                self.losses.append(self.warnings[-1])
        if self._text and self._text.is_incomplete:
            self.warnings.append(f"{self.name} is an incomplete gzip file. Its start was read.")
            self.losses.append(self.warnings[-1])


def began(first_s: float) -> list[Began]:
    """Only a file whose times are Unix times has a beginning. It names no process or host."""
    return [Began(0, first_s, None, "")] if UNIX_TIMES_S[0] < first_s < UNIX_TIMES_S[1] else []


def merged(events: Iterable[Event], findings: Iterable[Event]) -> Iterator[Event]:
    """``findings`` are few, and in any order."""
    late = sorted(findings, key=lambda event: event.time_s)
    return heapq.merge(events, late, key=lambda event: event.time_s)


def time_of(time_s: float | None) -> float:
    if time_s is None or not abs(time_s) < MAX_TIME_S:
        raise DamagedError("it has no time.")
    return time_s


def in_order(rows: Iterable[tuple[float, Any]], kind: Any = Any) -> Iterator[tuple[float, Any]]:
    """By time, then as they came, since people sort tables. All are read before any is given.

    The rows, of type ``kind``, wait in a temporary file, so any number will do.
    """
    encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(kind).decode
    try:
        with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as store:
            store.execute("create table rows (time_s real, row blob)")
            packed = ((time_s, encode(row)) for time_s, row in rows)
            store.executemany("insert into rows values (?, ?)", packed)
            for time_s, row in store.execute("select * from rows order by time_s, rowid"):
                yield time_s, decode(row)
    except sqlite3.OperationalError as error:
        raise InputError(f"Cannot sort the rows in the temporary folder: {error}.") from None
