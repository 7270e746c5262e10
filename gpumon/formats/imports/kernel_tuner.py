"""Kernel Tuner's cache: one JSON object, whose last two braces are missing until tuning ends.

{"device_name": "...", "kernel_name": "...", "problem_size": [4096], "tune_params_keys": ["x"],
"cache": {
"32": {"x": 32, "time": 0.23, "times": [...], "compile_time": 812.1, "timestamp": "..."},
"64": {"x": 64, "__error__": "CompilationFailedConfig", ...},

Times are milliseconds. Older versions put the error's name in place of the time.
"""

import itertools
import re
import statistics
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import ijson
import msgspec

from gpumon.errors import InputError
from gpumon.formats.dates import to_unix_s
from gpumon.formats.imports import cells
from gpumon.formats.imports.reading import MAX_NESTING, DamagedError, Reading, began, in_order
from gpumon.protocol.events import Event, StateChanged, Trial
from gpumon.protocol.records import Candidate, Outcome, Status

MAX_ENTRY_BYTES = 16_000_000

# If its keys were sorted, the results come first.
_SIGN = re.compile(r'(?<!\\)"tune_params_keys"\s*:|\A\s*\{\s*"cache"\s*:\s*\{')
_TITLE_LINES = 3
# Kernel Tuner gives each result a line, so a result that a crash tore holds zeros or lacks its end.
_TORN = re.compile(rb'"[^"]*": \{"(?![^\0]*\},?\s*$).*[\r\n]')
# Python writes NaN and Infinity, and a cache that was closed by hand keeps its last comma.
_NOT_JSON = re.compile(rb"NaN(?=[,\]}\r\n])|Infinity(?=[,\]}\r\n])|\},(?=\s*\})")
_STAND_INS = {b"NaN": b"null", b"Infinity": b"1e999", b"},": b"}"}
_NESTING = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_NEVER_CLOSED = "The cache was never closed: its tuning was cut short, or is still going."
_SPENT = ("compile_time", "verification_time", "benchmark_time", "strategy_time", "framework_time")
_FAILURES: dict[str, tuple[Status, str]] = {
    "InvalidConfig": ("skipped", "It breaks a restriction, or a limit of the device"),
    "CompilationFailedConfig": ("failed", "It failed to compile"),
    "RuntimeFailedConfig": ("failed", "It failed to run"),
    "ErrorConfig": ("failed", "It failed"),
}
_OLD_FAILURE_MS = 1e20


def read(reading: Reading) -> Iterator[Event] | None:
    first_lines = list(filter(str.strip, reading.text.first_lines))[:_TITLE_LINES]
    is_json = any(line.lstrip().startswith("{") for line in first_lines)
    return _events(reading) if is_json and _SIGN.search(reading.text.head) else None


class _Cache:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self.header: dict[str, Any] = {}
        self.is_closed = self._is_spent = False
        self._line = 1
        self._entry_bytes = 0

    def results(self) -> Iterator[tuple[int, Any]]:
        """One at a time, each with its line, so that any size streams."""
        events = ijson.basic_parse(ijson.from_iter(filter(None, self._lines())))
        try:
            next(events)
            for name in _keys(events):
                if name != "cache":
                    self.header[name] = self._reading.plain(self._value(events))
                elif next(events)[0] == "start_map":
                    yield from ((self._line, self._value(events)) for _ in _keys(events))
            self.is_closed = True
        except ijson.JSONError:
            if not self._is_spent:
                cause = "this is not JSON. Mend the line, or take it out."
                raise self._reading.text.error(self._line, cause) from None

    def _value(self, events: Iterator[tuple[str, Any]]) -> Any:
        """Not by ijson.kvitems, whose memory grows with the square of the nesting."""
        builder, depth, self._entry_bytes = ijson.ObjectBuilder(), 0, 0
        for kind, value in events:
            builder.event(kind, float(value) if isinstance(value, Decimal) else value)
            if not (depth := depth + _NESTING.get(kind, 0)):
                break
            if depth > MAX_NESTING:
                raise self._reading.too_deep()
        return builder.value

    def _lines(self) -> Iterator[bytes]:
        """From the first brace on. A long line comes in parts."""
        text, rest, has_begun = self._reading.text, b"", False
        for chunk in itertools.chain(text.lines() if text.prefix_parts else text.chunks(), [None]):
            data = _NOT_JSON.sub(lambda found: _STAND_INS[found[0]], rest + (chunk or "").encode())
            lines = data.splitlines(True) or [b""]
            rest = b"" if chunk is None else lines.pop()
            if not lines:
                start, comma, rest = rest.rpartition(b",")
                lines = [start + comma]
            for line in lines:
                self._entry_bytes += len(line)
                if _TORN.match(line):
                    self._reading.skip(self._line, "it is cut short.")
                elif has_begun := has_begun or line.lstrip().startswith(b"{"):
                    yield line.strip(b"\0\x1a")
                self._line += line.endswith((b"\n", b"\r"))
            if self._entry_bytes + len(rest) > MAX_ENTRY_BYTES:
                raise text.error(self._line, f"an entry of over {MAX_ENTRY_BYTES:,} bytes.")
        self._is_spent = True


def _keys(events: Iterator[tuple[str, Any]]) -> Iterator[str]:
    """Those of the object that has just begun. The caller takes each value."""
    return (key for _, key in itertools.takewhile(lambda event: event[0] == "map_key", events))


def _events(reading: Reading) -> Iterator[Event]:
    cache, stamped = _Cache(reading), list[bool]()

    def timed() -> Iterator[tuple[float, Any]]:
        time_s = 0.0
        for line, entry in cache.results():
            try:
                if not isinstance(entry, dict):
                    raise DamagedError("it is not a result.")
                outcome = _outcome(entry)
            except DamagedError as damage:
                reading.skip(line, damage)
                continue
            stamp_s = to_unix_s(str(entry.get("timestamp")))
            spent_s = sum(_amount(entry.get(name)) or 0 for name in _SPENT) / 1000
            stamped[:] = stamped or [stamp_s is not None]
            time_s = (stamp_s or time_s) if stamped[0] else time_s + spent_s
            entry.pop("times", None)
            yield time_s, (reading.plain(entry), outcome, spent_s)

    ordered = in_order(timed())
    if (first := next(ordered, None)) is None:
        raise reading.nothing("a Kernel Tuner cache with no results")
    header, names = cache.header, cache.header.get("tune_params_keys")
    if not isinstance(names, list):
        raise InputError(
            f"{reading.path} looks like a Kernel Tuner cache, but names no parameters."
        )
    # A stamp is taken as a config ends.
    start_s = first[0] - first[1][2] if stamped[0] else 0.0
    yield from began(start_s if stamped[0] and start_s > 0 else None)
    yield reading.plan("Kernel Tuner", str(header.get("device_name") or ""))
    _warn(reading, header, stamped[0])
    size = header.get("problem_size")
    shape = {} if size in (None, "callable") else {"problem_size": size}
    kernel, time_s = str(header.get("kernel_name") or "unknown"), 0.0
    for number, (stamp_s, (entry, outcome, _)) in enumerate(itertools.chain([first], ordered)):
        config = {name: entry[name] for name in map(str, names) if name in entry}
        time_s, candidate = round(stamp_s - start_s, 6), Candidate(number, kernel, shape, config)
        yield Trial(time_s, candidate, msgspec.convert(outcome, Outcome), "measured", "log", None)
    if not cache.is_closed:
        yield StateChanged(time_s, "interrupted", _NEVER_CLOSED)


def _warn(reading: Reading, header: dict[str, Any], is_stamped: bool) -> None:
    if not is_stamped:
        reading.lacks_a_clock()
    if (objective := header.get("objective") or "time") not in ("time", ["time"]):
        reading.warnings.append(
            f"{reading.name} was tuned for {cells.quoted(str(objective))}. "
            "The winner here is the fastest."
        )


def _amount(value: object) -> float | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return float(value) if is_number and 0 <= value < 1e12 else None  # type: ignore[arg-type,operator]


def _outcome(entry: dict[str, Any]) -> Outcome:
    compile_ms = _amount(entry.get("compile_time")) or None
    named = (each for each in entry.values() if isinstance(each, str) and each in _FAILURES)
    failure = next(named, "ErrorConfig" if "__error__" in entry else None)
    if failure or entry.get("time") == _OLD_FAILURE_MS:
        status, error = _FAILURES[failure or "ErrorConfig"]
        return Outcome(status, compile_ms=compile_ms, error=error)
    if (time_ms := _amount(entry.get("time"))) is None:
        raise DamagedError("it has no time.")
    repeats = entry.get("times")
    times_ms = list(filter(None, map(_amount, repeats))) if isinstance(repeats, list) else []
    spread_ms = None
    if len(times_ms) > 1:
        low, _, high = statistics.quantiles(times_ms, n=4, method="inclusive")
        spread_ms = high - low
    return Outcome("ok", time_ms or None, spread_ms, len(times_ms) or None, compile_ms=compile_ms)
