"""Kernel Tuner's cache: one JSON object, whose last two braces are missing until tuning ends.

{"device_name": "...", "kernel_name": "...", "problem_size": [4096], "tune_params_keys": ["x"],
"cache": {
"32": {"x": 32, "time": 0.23, "times": [...], "compile_time": 812.1, "timestamp": "..."},
"64": {"x": 64, "__error__": "CompilationFailedConfig", ...},

Times are milliseconds. Older versions put the error's name in place of the time.
"""

import itertools
import json
import re
import statistics
from collections.abc import Iterator
from typing import Any

import msgspec

from gpumon.errors import InputError
from gpumon.formats.imports import cells
from gpumon.formats.imports.reading import DamagedError, Reading, began, in_order
from gpumon.formats.text import TextFile
from gpumon.protocol.events import Event, StateChanged, Trial
from gpumon.protocol.records import Candidate, Outcome, Status

MAX_ENTRY_CHARACTERS = 4_000_000
MAX_DAMAGED = 1000

# If its keys were sorted, the results come first.
_SIGN = re.compile(r'(?<!\\)"tune_params_keys"\s*:|\A\s*\{\s*"cache"\s*:\s*\{')
_TITLE_LINES = 3
_BETWEEN = re.compile(r"[\s,\0\x1a]*")
_KEY = re.compile(r'"((?:[^"\\\n]|\\.){0,10000})"\s*:\s*')
_NEXT_ENTRY = re.compile(r'[\r\n](?=\s{0,40}"[^"\n]{0,10000}"\s*:\s*\{)')
_NEVER_CLOSED = "The cache was never closed: its tuning was cut short, or is still going."
_SPENT = ("compile_time", "verification_time", "benchmark_time", "strategy_time", "framework_time")
_FAILURES: dict[str, tuple[Status, str]] = {
    "InvalidConfig": ("skipped", "It breaks a restriction, or a limit of the device"),
    "CompilationFailedConfig": ("failed", "It failed to compile"),
    "RuntimeFailedConfig": ("failed", "It failed to run"),
    "ErrorConfig": ("failed", "It failed"),
}
_OLD_FAILURE_MS = 1e20


def is_kernel_tuner(file: TextFile) -> bool:
    first_lines = [line.lstrip() for line in file.first_lines if line.strip()][:_TITLE_LINES]
    return any(line.startswith("{") for line in first_lines) and bool(_SIGN.search(file.head))


class _Members:
    """The members of an object and of its "cache", one at a time, so that any size streams."""

    def __init__(self, file: TextFile, reading: Reading) -> None:
        self._reading, self._decode = reading, json.JSONDecoder().raw_decode
        self._chunks = (f"{line}\n" for line in file.lines()) if file.has_prefix else file.chunks()
        self._text, self._at, self._lines = "", 0, 1
        self.header: dict[str, Any] = {}
        self.is_closed = False

    def entries(self) -> Iterator[tuple[int, Any]]:
        """Each with its line."""
        self._fill()
        self._step_to(self._text.find("{") + 1)
        depth = 1
        while depth and self._fill():
            if self._text[self._at] == "}":
                depth -= 1
                self._step_to(self._at + 1)
                continue
            key, line = _KEY.match(self._text, self._at), self._lines
            if key and depth == 1 and key[1] == "cache" and self._text.startswith("{", key.end()):
                depth = 2
                self._step_to(key.end() + 1)
            elif not key or (member := self._value(key.end())) is None:
                self._skip_entry()
            elif depth == 1:
                self.header[key[1]] = self._reading.plain(member[0])
            else:
                yield line, member[0]
        self.is_closed = not depth

    def _value(self, start: int) -> tuple[Any] | None:
        try:
            value, end = self._decode(self._text, start)
        except RecursionError:
            raise self._reading.too_deep() from None
        except ValueError:
            return None
        self._step_to(end)
        return (value,)

    def _skip_entry(self) -> None:
        """Kernel Tuner gives each a line of its own."""
        following = _NEXT_ENTRY.search(self._text, self._at)
        if not following and len(self._text) - self._at > MAX_ENTRY_CHARACTERS:
            raise InputError(
                f"{self._reading.path}, line {self._lines}: this is not JSON, or is an entry of "
                f"over {MAX_ENTRY_CHARACTERS:,} characters."
            )
        self._reading.skip(self._lines, "it is cut short, or is not JSON.")
        if self._reading.skipped > MAX_DAMAGED:  # each costs a search for its line
            raise self._reading.nothing("not JSON")
        self._step_to(following.end() if following else len(self._text))

    def _step_to(self, at: int) -> None:
        self._lines += self._text.count("\n", self._at, at)
        self._at = at

    def _fill(self) -> bool:
        """Go to the next member, with enough text in hand for the largest. False at the end."""
        while True:
            if between := _BETWEEN.match(self._text, self._at):
                self._step_to(between.end())
            parts, size = [], len(self._text) - self._at
            if size <= MAX_ENTRY_CHARACTERS:
                for chunk in self._chunks:
                    parts.append(chunk)
                    if (size := size + len(chunk)) > 2 * MAX_ENTRY_CHARACTERS:
                        break
            if not parts:
                return size > 0
            self._text, self._at = "".join([self._text[self._at :], *parts]), 0


def read_kernel_tuner(file: TextFile, reading: Reading) -> Iterator[Event]:
    members, stamped = _Members(file, reading), list[bool]()

    def timed() -> Iterator[tuple[float, Any]]:
        time_s = 0.0
        for line, entry in members.entries():
            try:
                if not isinstance(entry, dict):
                    raise DamagedError("it is not a result.")
                outcome = _outcome(entry)
            except DamagedError as damage:
                reading.skip(line, damage)
                continue
            stamp_s = cells.to_unix_s(str(entry.get("timestamp")))
            spent_s = sum(_amount(entry.get(name)) or 0 for name in _SPENT) / 1000
            stamped[:] = stamped or [stamp_s is not None]
            time_s = (stamp_s or time_s) if stamped[0] else time_s + spent_s
            entry.pop("times", None)
            yield time_s, (reading.plain(entry), outcome, spent_s)

    ordered = in_order(timed())
    if (first := next(ordered, None)) is None:
        raise reading.nothing("a Kernel Tuner cache with no results")
    header, names = members.header, members.header.get("tune_params_keys")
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
    if not members.is_closed:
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
