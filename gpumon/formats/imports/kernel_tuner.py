"""Kernel Tuner's cache: one JSON object, whose last two braces are missing until tuning ends.

{"device_name": "...", "kernel_name": "...", "problem_size": [4096], "tune_params_keys": ["x"],
"cache": {
"32": {"x": 32, "time": 0.23, "times": [...], "compile_time": 812.1, "timestamp": "..."},
"64": {"x": 64, "__error__": "CompilationFailedConfig", ...},

Times are milliseconds. Older versions put the error's name in place of the time.

Its T4 results, which other tuners write too, are a list of the same:

{"results": [{"configuration": {"x": 32}, "invalidity": "correct", "times": {"runtimes": [...]},
"measurements": [{"name": "time", "value": 0.23, "unit": "ms"}], "objectives": ["time"]}, ...
"""

import itertools
import json
import re
import statistics
from collections.abc import Generator, Iterator
from typing import Any

from msgspec.structs import replace

from gpumon.errors import InputError
from gpumon.formats.dates import StampClock, to_stamp
from gpumon.formats.imports import cells
from gpumon.formats.imports.reading import DamagedError, Reading, began, in_order
from gpumon.protocol.events import Event, StateChanged, Trial
from gpumon.protocol.records import Candidate, Outcome, Status

MAX_ENTRY_CHARACTERS = 16_000_000

# If its keys were sorted, the results come first.
_SIGN = re.compile(r'(?<!\\)"tune_params_keys"\s*:|\A\s*\{\s*"cache"\s*:\s*\{')
_T4_SIGNS = [re.compile(rf'"{each}') for each in (r'results"\s*:\s*\[', r'configuration"\s*:')]
_T4_UNIT = re.compile(r'"timeunit"\s*:\s*"(\w+)"')
_TITLE_LINES = 3
# A cache that was closed by hand keeps its last comma. Kernel Tuner gives each result a line, so a
# result that a crash tore holds zeros or lacks its end.
_NEXT = re.compile(
    r"""[\s,\0\x1a]*(?:
      (?P<torn>(?<=\n)"[^"\n]*":\ \{"(?![^\0\n]*\},?\ *\n).*(?=\n))
    | (?P<cache>"cache"\s*:\s*\{|"results"\s*:\s*\[)
    | (?P<key>"(?P<name>(?:[^"\\\n]|\\.){0,10000})"\s*:\s*|(?=\{))
    | (?P<end>[]}])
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
_T4_FAILURES: dict[str, tuple[Status, str]] = {
    "constraints": _FAILURES["InvalidConfig"],
    "compile": _FAILURES["CompilationFailedConfig"],
    "runtime": _FAILURES["RuntimeFailedConfig"],
    "timeout": ("timeout", "It timed out"),
    "correctness": ("wrong", "Its result is wrong"),
}
# Neither file says which way its objective points. Kernel Tuner's own defaults agree with these.
_RATE = re.compile(r"(?:/|per.)(?:s|sec|w|watt|j|joule)\b|op/?s")
_GAIN = re.compile(r"fitness|score|through|bandw|speed|effic|accur|occup|util")
_OLD_FAILURE_MS = 1e20

_Result = tuple[dict[str, Any], Outcome, float]
"""An entry, its outcome, and the seconds that were spent on it."""


def read(reading: Reading) -> Iterator[Event] | None:
    first_lines = list(filter(str.strip, reading.text.first_lines))[:_TITLE_LINES]
    is_json = any(line.lstrip().startswith("{") for line in first_lines)
    if is_json and _SIGN.search(reading.text.head):
        return _events(reading, None)
    if is_json and all(sign.search(reading.text.head) for sign in _T4_SIGNS):
        units = (found[1] for found in map(_T4_UNIT.search, reading.text.chunks()) if found)
        return _events(reading, 1000 * cells.TIME_UNITS.get(next(units, ""), 1e-3))
    return None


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
                self.header[found["name"] or ""] = reading.plain(value)
            else:
                yield value
        return ""


def _from_t4(result: dict[str, Any], unit_ms: float) -> dict[str, Any]:
    """As the entry of a cache."""
    if not isinstance(config := result.get("configuration"), dict):
        raise DamagedError("it is not a result.")
    times = result["times"] if isinstance(result.get("times"), dict) else {}

    def in_ms(value: Any, unit: Any = "") -> float | None:
        factor = 1000 * cells.TIME_UNITS.get(str(unit), unit_ms / 1000)
        return None if (amount := _amount(value)) is None else amount * factor

    entry = {"timestamp": result.get("timestamp"), "objective": result.get("objectives")}
    invalidity = str(result.get("invalidity", "correct"))
    if invalidity != "correct" or result.get("correctness") in (0, "0"):
        entry["__error__"] = "correctness" if invalidity == "correct" else invalidity
    for each in _listed(result.get("measurements")):
        if isinstance(each, dict):
            name, value = str(each.get("name")), each.get("value")
            entry[name] = (in_ms(value, each.get("unit")) or value) if name == "time" else value
    entry["times"] = runtimes = list(filter(None, map(in_ms, _listed(times.get("runtimes")))))
    entry.setdefault("time", statistics.fmean(runtimes) if runtimes else None)
    entry["compile_time"] = in_ms(times.get("compilation", times.get("compilation_time")))
    entry["benchmark_time"] = in_ms(times.get("benchmark")) or sum(runtimes)
    return entry | {"configuration": config}


def _events(reading: Reading, t4_unit_ms: float | None) -> Iterator[Event]:
    cache, clock, time_s, is_stamped = _Cache(reading), StampClock(), 0.0, None

    def convert(entry: Any) -> tuple[float, _Result]:
        nonlocal time_s, is_stamped
        if not isinstance(entry, dict):
            raise DamagedError("it is not a result.")
        entry = _from_t4(entry, t4_unit_ms) if t4_unit_ms else entry
        outcome, stamp = _outcome(entry), to_stamp(str(entry.pop("timestamp", "")))
        spent_s = sum(_amount(entry.get(name)) or 0 for name in _SPENT) / 1000
        is_stamped = stamp is not None if is_stamped is None else is_stamped
        time_s = (clock.seconds(stamp) if stamp else time_s) if is_stamped else time_s + spent_s
        entry.pop("times", None)
        return time_s, (reading.plain(entry), outcome, spent_s)

    results = in_order(reading.converted(cache.results(), convert), _Result)
    first, results = reading.peek(results, "a Kernel Tuner cache with no results")
    header = cache.header | (first[1][0] if t4_unit_ms else {})
    if not (t4_unit_ms or isinstance(header.get("tune_params_keys"), list)):
        cause = "looks like a Kernel Tuner cache, but names no parameters."
        raise InputError(f"{reading.path} {cause}")
    start_s = first[0] - first[1][2] if is_stamped else 0.0  # a stamp is taken as a config ends
    yield from began(start_s)
    yield reading.plan("Kernel Tuner", str(header.get("device_name") or ""))
    if not is_stamped:
        reading.lacks_a_clock()
    objective, is_higher = _objective(header.get("objective"), reading)
    size, names = header.get("problem_size"), [*map(str, _listed(header.get("tune_params_keys")))]
    shape = {} if size in (None, "callable") else {"problem_size": size}
    kernel = str(header.get("kernel_name") or "unknown")
    for number, (stamp_s, (entry, outcome, _)) in enumerate(results):
        config = {name: entry[name] for name in names if name in entry}
        config = entry["configuration"] if t4_unit_ms else config
        if objective != "time" and outcome.status == "ok":
            if (score := _number(entry.get(objective))) is None:
                reading.note(f"results with no {cells.quoted(objective)} rank last, by their time.")
            outcome = replace(outcome, objective=objective, score=score, higher_is_better=is_higher)
        time_s, candidate = round(stamp_s - start_s, 6), Candidate(number, kernel, shape, config)
        yield Trial(time_s, candidate, outcome, "measured", "log", None)
    if cache.depth:
        yield StateChanged(time_s, "interrupted", _NEVER_CLOSED)


def _objective(named: Any, reading: Reading) -> tuple[str, bool]:
    """Its name, and whether higher is better."""
    name, *others = map(str, _listed(named) or [named or "time"])
    is_higher = bool(_RATE.search(name.lower()) or _GAIN.search(name.lower()))
    if name != "time" or others:
        text = f"the winner has the {'highest' if is_higher else 'lowest'} {cells.quoted(name)}"
        text += f", the first of {len(others) + 1} objectives." if others else ", its objective."
        way = "higher" if is_higher else "lower"
        reading.note(f"{text} That {way} is better is a guess from its name.")
    return name, is_higher


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _number(value: Any) -> float | None:
    """Other tools write it as text."""
    value = cells.to_number(value.strip(), ".") if isinstance(value, str) else value
    return float(value) if type(value) in (int, float) and abs(value) < 1e30 else None


def _amount(value: Any) -> float | None:
    return number if (number := _number(value)) is not None and 0 <= number < 1e12 else None


def _outcome(entry: dict[str, Any]) -> Outcome:
    compile_ms = _amount(entry.get("compile_time")) or None
    named = (each for each in entry.values() if isinstance(each, str) and each in _FAILURES)
    failure = _FAILURES.get(next(named, "")) or _T4_FAILURES.get(str(entry.get("__error__")))
    if failure or "__error__" in entry or _number(entry.get("time")) == _OLD_FAILURE_MS:
        status, error = failure or _FAILURES["ErrorConfig"]
        return Outcome(status, compile_ms=compile_ms, error=error)
    if (time_ms := _amount(entry.get("time"))) is None:
        raise DamagedError("it has no time.")
    times_ms = list(filter(None, map(_amount, _listed(entry.get("times")))))
    spread_ms = None
    if len(times_ms) > 1:
        low, _, high = statistics.quantiles(times_ms, n=4, method="inclusive")
        spread_ms = high - low
    return Outcome("ok", time_ms or None, spread_ms, len(times_ms) or None, compile_ms=compile_ms)
