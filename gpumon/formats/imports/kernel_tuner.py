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
from collections.abc import Generator, Iterator
from typing import Any

from gpumon.errors import InputError
from gpumon.formats.dates import to_unix_s
from gpumon.formats.imports import cells
from gpumon.formats.imports.reading import DamagedError, Reading, began, in_order
from gpumon.protocol.events import Event, StateChanged, Trial
from gpumon.protocol.records import Candidate, Outcome, Status

MAX_ENTRY_CHARACTERS = 16_000_000

# If its keys were sorted, the results come first.
_SIGN = re.compile(r'(?<!\\)"tune_params_keys"\s*:|\A\s*\{\s*"cache"\s*:\s*\{')
_TITLE_LINES = 3
# A cache that was closed by hand keeps its last comma. Kernel Tuner gives each result a line, so a
# result that a crash tore holds zeros or lacks its end.
_NEXT = re.compile(
    r"""[\s,\0\x1a]*(?:
      (?P<torn>(?<=\n)"[^"\n]*":\ \{"(?![^\0\n]*\},?\ *\n).*(?=\n))
    | (?P<cache>"cache"\s*:\s*\{)
    | "(?P<key>(?:[^"\\\n]|\\.){0,10000})"\s*:\s*
    | (?P<end>\})
    | (?P<other>))""",
    re.VERBOSE,
)
_LAST_TOKEN = re.compile(r'(?:"[^"\\\n]*(?:\\.[^"\\\n]*)*["\\]?|[\w.+\\-]*)[\s\0\x1a]*\Z')
_BATCH_LINES = 1000
_NEVER_CLOSED = "The cache was never closed: its tuning was cut short, or is still going."
_SPENT = ("compile_time", "verification_time", "benchmark_time", "strategy_time", "framework_time")
_FAILURES: dict[str, tuple[Status, str]] = {
    "InvalidConfig": ("skipped", "It breaks a restriction, or a limit of the device"),
    "CompilationFailedConfig": ("failed", "It failed to compile"),
    "RuntimeFailedConfig": ("failed", "It failed to run"),
    "ErrorConfig": ("failed", "It failed"),
}
_OLD_FAILURE_MS = 1e20

_Result = tuple[dict[str, Any], Outcome, float]
"""An entry, its outcome, and the seconds that were spent on it."""


def read(reading: Reading) -> Iterator[Event] | None:
    first_lines = list(filter(str.strip, reading.text.first_lines))[:_TITLE_LINES]
    is_json = any(line.lstrip().startswith("{") for line in first_lines)
    return _events(reading) if is_json and _SIGN.search(reading.text.head) else None


class _Cache:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._decode = reading, json.JSONDecoder().raw_decode
        self.header: dict[str, Any] = {}
        self.depth = 1
        """How many of the two objects are still open."""

    def results(self) -> Iterator[Any]:
        """A few at a time, so that any size streams."""
        file = self._reading.text
        lines = file.lines()
        batches = iter(lambda: "".join(itertools.islice(lines, _BATCH_LINES)), "")
        chunks = batches if file.prefix_parts else file.chunks()
        title, _, start = next(chunks).partition("{")
        self._reading.line, rest = 1 + title.count("\n"), ""
        for chunk in itertools.chain([start], chunks):
            rest = yield from self._parse(rest + chunk)
            if len(rest) > MAX_ENTRY_CHARACTERS:
                raise self._reading.error(f"an entry of over {MAX_ENTRY_CHARACTERS:,} characters.")

    def _parse(self, text: str) -> Generator[Any, None, str]:
        """Returns the member at the end of the text, which may go on in the next chunk."""
        reading, at = self._reading, 0
        while self.depth and (found := _NEXT.match(text, at)):
            kind, end = found.lastgroup, found.end()
            try:
                if kind == "key":
                    value, end = self._decode(text, end)
            except RecursionError:
                raise reading.too_deep() from None
            except ValueError as error:
                kind, end = "other", getattr(error, "pos", end)
            may_be_cut = kind == "other" or (kind == "key" and self.depth == 1)  # as a number may
            if may_be_cut and _LAST_TOKEN.match(text, end):
                return text[at:]
            reading.line += text.count("\n", at, end)
            at = end
            if kind == "other":
                raise reading.error("this is not JSON. Mend the line, or take it out.")
            if kind == "torn":
                reading.skip("it is cut short.")
            elif kind != "key":
                self.depth += 1 if kind == "cache" else -1
            elif self.depth == 1:
                self.header[found["key"]] = reading.plain(value)
            else:
                yield value
        return ""


def _events(reading: Reading) -> Iterator[Event]:
    cache, time_s, is_stamped = _Cache(reading), 0.0, None

    def convert(entry: Any) -> tuple[float, _Result]:
        nonlocal time_s, is_stamped
        if not isinstance(entry, dict):
            raise DamagedError("it is not a result.")
        outcome, stamp_s = _outcome(entry), to_unix_s(str(entry.pop("timestamp", "")))
        spent_s = sum(_amount(entry.pop(name, 0)) or 0 for name in _SPENT) / 1000
        is_stamped = stamp_s is not None if is_stamped is None else is_stamped
        time_s = (stamp_s or time_s) if is_stamped else time_s + spent_s
        entry.pop("times", None)
        return time_s, (reading.plain(entry), outcome, spent_s)

    results = in_order(reading.converted(cache.results(), convert), _Result)
    first, results = reading.peek(results, "a Kernel Tuner cache with no results")
    header, names = cache.header, cache.header.get("tune_params_keys")
    if not isinstance(names, list):
        cause = "looks like a Kernel Tuner cache, but names no parameters."
        raise InputError(f"{reading.path} {cause}")
    start_s = first[0] - first[1][2] if is_stamped else 0.0  # a stamp is taken as a config ends
    yield from began(start_s if start_s > 0 else None)
    yield reading.plan("Kernel Tuner", str(header.get("device_name") or ""))
    if not is_stamped:
        reading.lacks_a_clock()
    if (objective := header.get("objective") or "time") not in ("time", ["time"]):
        reading.warnings.append(
            f"{reading.name} was tuned for {cells.quoted(str(objective))}. "
            "The winner here is the fastest."
        )
    size = header.get("problem_size")
    shape = {} if size in (None, "callable") else {"problem_size": size}
    kernel = str(header.get("kernel_name") or "unknown")
    for number, (stamp_s, (entry, outcome, _)) in enumerate(results):
        config = {name: entry[name] for name in map(str, names) if name in entry}
        time_s, candidate = round(stamp_s - start_s, 6), Candidate(number, kernel, shape, config)
        yield Trial(time_s, candidate, outcome, "measured", "log", None)
    if cache.depth:
        yield StateChanged(time_s, "interrupted", _NEVER_CLOSED)


def _amount(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < 1e12 else None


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
