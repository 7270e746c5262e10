"""gpumon's own exported tables, as the events that they were made from."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

import msgspec

from gpumon.findings.replay import with_findings
from gpumon.formats.imports import cells
from gpumon.formats.imports.exported_rows import Kinds, TableFile, Values
from gpumon.formats.imports.exported_samples import read_samples
from gpumon.formats.imports.reading import DamagedError, Reading, in_order, time_of
from gpumon.protocol.events import Event, Found, Notice, StateChanged, Step, Trial
from gpumon.protocol.records import (
    LIVE_STATES,
    Candidate,
    FindingKind,
    Footprint,
    Outcome,
    Resources,
    State,
    Status,
    TimedBy,
    Timing,
)

_RESOURCES = dict.fromkeys(Resources.__struct_fields__, int)
_FOOTPRINT: Kinds = {
    **dict.fromkeys(("left_bytes", "peak_bytes", "gpu_left_bytes", "gpu_peak_bytes"), int),
    "gpu_peak_exact": bool,
}
_OUTCOME: Kinds = {
    **dict.fromkeys(("time_ms", "spread_ms", "compile_ms"), float),
    **dict.fromkeys(("error", "signal", "stack", "stderr", "timed_by"), str),
    "repeats": int,
}
_TRIAL: Kinds = {"worker": int, "gpu": str, "rss_bytes": int, "throttled": str, "contended": bool}
_TRIALS: Kinds = {
    "time_s": float,
    "kernel": str,
    "shape": dict,
    "config": dict,
    "status": str,
    "timing": str,
    "pid": int,
    "cut_short": bool,
    "checked": bool,
    "tflops": float,
    "gb_per_s": float,
    **_OUTCOME,
    **_RESOURCES,
    **_FOOTPRINT,
    **_TRIAL,
}
_STEPS: Kinds = {
    **dict.fromkeys(Step.__struct_fields__, float),
    "step": int,
    "devices": int,
    "used_bytes": int,
    "non_finite": bool,
}
_EVENTS: Kinds = {"time_s": float, "kind": str, "message": str, "reason": str}
_EVENTS = {**_EVENTS, "worker": int, "freed_bytes": int, "freed_gpu_bytes": int}
_STATUSES, _TIMINGS, _STATES, _FINDINGS = map(get_args, (Status, Timing, State, FindingKind))
_AMOUNTS = ("_ms", "tflops", "gb_per_s")
_MAX_AMOUNT = 1e10


def _ordered(
    file: TableFile, kinds: Kinds, check: Callable[[Values], None], reading: Reading
) -> Iterator[Values]:
    def convert(row: Values) -> tuple[float, list[Any]]:
        check(row)
        for name, value in row.items():
            if name.endswith(_AMOUNTS) and value is not None and not 0 <= value < _MAX_AMOUNT:
                raise DamagedError(f"{value:g} is no {name}.")
        return time_of(row["time_s"]), list(row.values())

    ordered = in_order(file.read(kinds, convert))
    if (first := next(ordered, None)) is None:
        raise reading.nothing("one of gpumon's tables, with no rows")
    return (dict(zip(kinds, row, strict=True)) for _, row in itertools.chain([first], ordered))


def _part(row: Values, kinds: Kinds) -> Values:
    return {name: row[name] for name in kinds if row[name] is not None}


def _check_trial(row: Values) -> None:
    row["status"], row["timing"] = (row["status"] or "").lower(), (row["timing"] or "").lower()
    if row["status"] not in _STATUSES:
        raise DamagedError(f"{cells.quoted(row['status'])} is not a trial's status.")
    if row["timing"] and row["timing"] not in _TIMINGS:
        raise DamagedError(f"{cells.quoted(row['timing'])} is not a kind of timing.")
    if row["timed_by"] not in (None, *get_args(TimedBy)):
        raise DamagedError(f"{cells.quoted(row['timed_by'])} is not a way of timing.")


def _read_trials(file: TableFile, reading: Reading) -> Iterator[Event]:
    seen: set[int | None] = set()
    for number, row in enumerate(_ordered(file, _TRIALS, _check_trial, reading)):
        timing: Timing = row["timing"] or "measured"
        if not number:
            yield reading.plan("", timing="measured" if timing == "cached" else timing)
        seconds, needs, memory = (
            (row["time_ms"] or 0) / 1000,
            *(_part(row, kinds) for kinds in (_RESOURCES, _FOOTPRINT)),
        )
        outcome = Outcome(
            row["status"],
            cut_short=bool(row["cut_short"]),
            checked=bool(row["checked"]),
            flops=(row["tflops"] or 0) * 1e12 * seconds or None,
            bytes=(row["gb_per_s"] or 0) * 1e9 * seconds or None,
            resources=Resources(**needs) if needs else None,
            footprint=Footprint(**memory, first=row["pid"] not in seen) if memory else None,
            **_part(row, _OUTCOME),
        )
        seen.add(pid := row["pid"])
        candidate = Candidate(number, row["kernel"] or "", row["shape"] or {}, row["config"] or {})
        source = "log" if pid is None else str(pid)
        yield Trial(row["time_s"], candidate, outcome, timing, source, pid, **_part(row, _TRIAL))


def _check_step(row: Values) -> None:
    if row["step"] is None:
        raise DamagedError("it has no step.")


def _read_steps(file: TableFile, reading: Reading) -> Iterator[Event]:
    steps = (Step(**_part(row, _STEPS)) for row in _ordered(file, _STEPS, _check_step, reading))
    return with_findings(steps, reading.request, ("host_bound", "non_finite_loss"))


def _check_event(row: Values) -> None:
    if not row["kind"] or not row["message"]:
        raise DamagedError("it has no kind or message.")


def _read_events(file: TableFile, reading: Reading) -> Iterator[Event]:
    """A finding comes back as it was first announced: the table does not say how it ended."""
    ending = None
    for row in _ordered(file, _EVENTS, _check_event, reading):
        if ending:  # the run was resumed
            yield ending[1]
        notice, ending = Notice(**_part(row, _EVENTS)), None
        if notice.reason in _STATES and notice.reason not in LIVE_STATES:
            reason = notice.message.partition(". ")[2] or None
            ending = StateChanged(notice.time_s, row["reason"], reason), notice
        elif notice.kind in _FINDINGS and notice.reason == notice.kind.replace("_", " "):
            series = notice.message.partition(". ")[0].partition(" leak")[0][:80]
            yield Found(notice.time_s, row["kind"], series, notice.message)
            yield msgspec.structs.replace(notice, series=series)
        else:
            yield notice
    if ending:
        yield ending[0]


_READERS = (
    ({"time_s", "kernel", "config", "status"}, _read_trials),
    ({"time_s", "source", "metric", "value"}, read_samples),
    ({"time_s", "step", "run_ms"}, _read_steps),
    ({"time_s", "kind", "message"}, _read_events),
)


def is_exported(names: Sequence[str]) -> bool:
    return any(columns <= set(names) for columns, _ in _READERS)


def read_exported(file: TableFile, reading: Reading) -> Iterator[Event]:
    read = next(read for columns, read in _READERS if columns <= set(file.names))
    return read(file, reading)
