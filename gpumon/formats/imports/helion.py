"""The CSV that Helion writes under HELION_AUTOTUNE_LOG. It appends one search after another.

run_id,timestamp_s,config_id,generation,status,perf_ms,compile_time_s,config
9f2c...,4.31,5be1...,0,ok,0.021504,1.20,"Config(block_sizes=[64, 64], num_warps=4)"

Older versions have no run_id, and config_index in place of config_id.
"""

import ast
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any
from unicodedata import normalize

import msgspec

from gpumon.errors import InputError
from gpumon.formats.imports import cells
from gpumon.formats.imports.reading import MAX_TIME_S, DamagedError, Reading
from gpumon.formats.imports.rows import Cells, Rows
from gpumon.formats.text import TextFile
from gpumon.formats.tuner_logs.values import parse_config
from gpumon.lines import LineSplitter
from gpumon.protocol.events import Event, StateChanged, Trial, decode
from gpumon.protocol.records import Candidate, Outcome, Status

_MAX_LITERAL = 2000
_SEARCH_GAP_S = 1.0
_NO_CONFIGS = "a Helion log with no configs"
_FAILURES: dict[str, tuple[Status, str]] = {
    "error": ("failed", "It failed to compile or run"),
    "timeout": ("timeout", "It timed out"),
    "accuracy_error": ("wrong", "Its result differs from the baseline's"),
    "peer_compilation_fail": ("failed", "It failed to compile on another rank"),
    "source_rejected": ("failed", "Its code is that of a config that was rejected"),
    "filtered": ("skipped", "A filter left it out"),
    "skipped": ("skipped", "The budget ran out first"),
}


class _SearchMeta(msgspec.Struct):
    """A line of BASE.meta.jsonl, which Helion may write beside BASE.csv."""

    run_id: str
    kernel_name: str
    input_shapes: str = ""
    dtypes: str = ""
    hardware: str = ""


def _is_helion(names: Sequence[str]) -> bool:
    return {"timestamp_s", "status", "perf_ms", "config"} <= set(names)


def read(reading: Reading) -> Iterator[Event] | None:
    rows = Rows.find(reading, _is_helion)
    return _events(rows, reading) if rows else None


def _events(rows: Rows, reading: Reading) -> Iterator[Event]:
    def convert(row: Cells) -> tuple[Cells, float | None, Outcome | None]:
        row = {name: normalize("NFKC", cell) for name, cell in row.items()}  # as from a web page
        time_s = rows.number(row["timestamp_s"])
        if not row["config"].endswith(")") or not row["status"] or (time_s or 0) > MAX_TIME_S:
            raise DamagedError("it has no status or config.")
        return row, time_s, _outcome(row, rows)

    first, results = reading.peek(reading.converted(rows.named(), convert), _NO_CONFIGS)
    searches = _searches_beside(reading)
    yield reading.plan("Helion", ", ".join({each.hardware: 0 for each in searches.values()}))
    ids, started = itertools.count(), set[tuple[str, str]]()
    offset_s = now_s = 0.0
    run_id, generation, count = first[0].get("run_id", ""), first[0].get("generation"), 1
    for row, time_s, outcome in results:
        # Each search counts from 0. Within one, results that were batched come a little late.
        is_again = generation != "0" and row.get("generation") == "0"
        has_fallen = time_s is not None and offset_s + time_s < now_s - _SEARCH_GAP_S
        if row.get("run_id", "") != run_id or (is_again and has_fallen):
            run_id, offset_s, count = row.get("run_id", ""), now_s, count + 1
        generation, now_s = row.get("generation"), max(now_s, offset_s + (time_s or 0))
        if outcome is None:
            started.add((run_id, row["config"]))
            continue
        started.discard((run_id, row["config"]))
        kernel, shape = _kernel_of(run_id, searches)
        candidate = Candidate(next(ids), kernel, shape, reading.plain(_config(row["config"])))
        timing: Any = "cached" if row["status"].lower() == "deduplicated" else "measured"
        yield Trial(round(now_s, 6), candidate, outcome, timing, "log", None)
    if count > 1:
        reading.warnings.append(f"the {count:,} searches in {reading.name} are laid end to end.")
    if started:
        reason = f"{len(started):,} config(s) were started, and have no result."
        yield StateChanged(round(now_s, 6), "interrupted", reason)


def _outcome(row: Cells, rows: Rows) -> Outcome | None:
    """None for the row that says that a config was started."""
    if (status := row["status"].lower()) == "started":
        return None
    time_ms = None if row["perf_ms"].lower() == "inf" else rows.number(row["perf_ms"])
    compile_s = rows.number(row.get("compile_time_s", ""))
    compile_ms = None if compile_s is None else round(compile_s * 1000, 3)
    if status in ("ok", "deduplicated") and time_ms:
        return Outcome("ok", time_ms, compile_ms=compile_ms)
    unknown = ("failed", f"Helion gives it no time, and the status {cells.quoted(status)}")
    failure: Any = _FAILURES.get(status, unknown)
    return Outcome(failure[0], compile_ms=compile_ms, error=failure[1])


def _config(text: str) -> dict[str, Any]:
    config = parse_config(text.partition("(")[2].removesuffix(")"), "=")
    for name, value in config.items():
        if isinstance(value, str) and value[:1] in "[(" and len(value) < _MAX_LITERAL:
            # Only literals are read. What is not JSON as well stays as text.
            with contextlib.suppress(
                ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError
            ):
                config[name] = msgspec.json.decode(msgspec.json.encode(ast.literal_eval(value)))
    return config


def _kernel_of(run_id: str, searches: dict[str, _SearchMeta]) -> tuple[str, dict[str, Any]]:
    """The CSV has only a hash of the kernel, its inputs and the hardware."""
    if search := searches.get(run_id):
        dtypes = search.dtypes.replace("torch.", "")
        return search.kernel_name, {"inputs": search.input_shapes, "dtypes": dtypes}
    return "helion", {"run_id": run_id[:12]} if run_id else {}


def _searches_beside(reading: Reading) -> dict[str, _SearchMeta]:
    base = reading.path.name.removesuffix(".gz").removesuffix(".csv")
    searches, splitter, decoder = {}, LineSplitter(), msgspec.json.Decoder(_SearchMeta)
    with contextlib.suppress(InputError):
        for chunk in TextFile(reading.path.with_name(f"{base}.meta.jsonl")).chunks():
            for line in splitter.feed(chunk.encode()):
                if search := decode(decoder, line):
                    searches[search.run_id] = search
    return searches
