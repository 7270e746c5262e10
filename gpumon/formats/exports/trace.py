"""A run in the Trace Event Format, for Perfetto: trials as slices, and readings as counters."""

import math
from array import array
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from gpumon.formats.exports.stretch import Excerpt
from gpumon.protocol import metrics
from gpumon.protocol.events import Step, decode
from gpumon.protocol.limits import MAX_WORKERS
from gpumon.state.log import notice_of
from gpumon.state.processes import worker_series
from gpumon.state.run import RunState
from gpumon.state.series import Series
from gpumon.units import MIB
from gpumon.views import gpus, memory

_Entry = dict[str, Any]
_TRIALS, _HOST, _GPUS = 1, 2, 3
"""The trace's processes, which are only headings. Each GPU has its own after these."""
_FIRST_TID = 1001
_JSON = msgspec.json.Decoder()
_ARGUMENTS = ("trial", "status", "timing", "time_ms", "compile_ms", "error", "pid", "gpu")


def _us(time_s: float) -> int:
    return round(min(max(time_s, 0), 1e9) * 1e6)


def _named(kind: str, pid: int, tid: int, name: str) -> _Entry:
    return {"ph": "M", "pid": pid, "tid": tid, "name": f"{kind}_name", "args": {"name": name}}


class _Tracks:
    """Slices on one track may not overlap, so each begins no sooner than the last one ended."""

    def __init__(self, in_order: list[str]) -> None:
        self._tids = {track: tid for tid, track in enumerate(in_order, _FIRST_TID)}
        self._ends_us: dict[str, int] = {}

    def add(self, track: str, began_s: float | None, end_s: float, entry: _Entry) -> list[_Entry]:
        entries = []
        if track not in self._ends_us:
            self._ends_us[track] = 0
            self._tids.setdefault(track, _FIRST_TID + len(self._tids))
            entries.append(_named("thread", _TRIALS, self._tids[track], track))
        entry |= {"pid": _TRIALS, "tid": self._tids[track]}
        if began_s is None:
            return [*entries, entry | {"ph": "i", "s": "t", "ts": _us(end_s)}]
        start_us = max(_us(began_s), self._ends_us[track])
        self._ends_us[track] = end_us = max(start_us, _us(end_s))
        return [*entries, entry | {"ph": "X", "ts": start_us, "dur": end_us - start_us}]


def _trials(excerpt: Excerpt, tracks: _Tracks) -> Iterator[_Entry]:
    for table in excerpt.trial_tables():
        names = ("time_s", "began_s", "kernel", "shape", "config", "worker", "shard", *_ARGUMENTS)
        for row in table.select([n for n in names if n in table.column_names]).to_pylist():
            track = f"Process {row['pid']}" if row["pid"] else "Trials"
            track = worker_series(row["worker"]) if row["worker"] else track
            track = f"Shard {row['shard']}: {track}" if "shard" in row else track
            arguments = {name: row[name] for name in _ARGUMENTS if row[name] is not None}
            arguments |= {name: decode(_JSON, row[name].encode()) for name in ("shape", "config")}
            name = row["kernel"] + ("" if row["status"] == "ok" else f" ({row['status']})")
            began_s = row["began_s"] if row["began_s"] < row["time_s"] else None
            entry = {"name": name, "cat": "trial", "args": arguments}
            yield from tracks.add(track, began_s, row["time_s"], entry)


def _happenings(excerpt: Excerpt, tracks: _Tracks) -> Iterator[_Entry]:
    for event in excerpt.events(samples=False, trials=False):
        if isinstance(event, Step):
            figures = {k: v for k, v in msgspec.structs.asdict(event).items() if v is not None}
            began_s = event.time_s - event.run_ms / 1000 if event.run_ms else None
            entry = {"name": "step", "cat": "step", "args": figures}
            yield from tracks.add("Steps", began_s, event.time_s, entry)
        elif (notice := notice_of(event)) and excerpt.holds(notice.time_s):
            entry = {"name": notice.kind, "cat": "event", "args": {"message": notice.message}}
            yield from tracks.add("Events", None, notice.time_s, entry)


def _counter(pid: int, name: str, series: Series, unit: str = "MiB") -> Iterator[_Entry]:
    """A counter holds its value until the next, and has no way to show a gap."""
    last, count, scale = math.nan, len(series.values), MIB if unit == "MiB" else 1
    for index, (time_s, value) in enumerate(zip(series.times_s, series.values, strict=True), 1):
        if math.isfinite(value) and (value != last or index == count):
            figure = {unit: round(value / scale, 3)}
            yield {"ph": "C", "pid": pid, "name": name, "ts": _us(time_s), "args": figure}
        last = value


def _of_gpu(state: RunState, uuid: str, pid: int) -> Iterator[_Entry]:
    """What the driver never gave has no counter."""
    curves, label = state.curves, state.gpus.label(uuid)
    yield _named("process", pid, 0, f"{label}: {state.gpus.cards[uuid].name}")
    used = curves.get(metrics.GPU_USED, uuid)
    for name, held in curves.holders(uuid).items():  # a process that has left holds nothing
        left = Series()
        for time_s, size in zip(held.times_s, held.values, strict=True):
            left.add(time_s, 0 if math.isnan(size) and used.at(time_s) is not None else size)
        yield from _counter(pid, f"{label} {name}", left)
    yield from _counter(pid, f"{label} other programs", gpus.others_curve(state, uuid))
    for metric, name, unit in gpus.GAUGES:
        yield from _counter(pid, f"{label} {name.lower()}", curves.get(metric, uuid), unit.strip())
    bits = curves.get(metrics.GPU_THROTTLE, uuid)
    flags = array("d", (min(each, 1) for each in bits.values))
    yield from _counter(pid, f"{label} throttled", Series(bits.times_s, flags), "0 or 1")


def _counters(state: RunState) -> Iterator[_Entry]:
    pids = {uuid: pid for pid, uuid in enumerate(state.gpus.cards, _GPUS + 1)}
    for metric, name, series in state.curves:
        if metric == metrics.RSS:
            yield from _counter(_HOST, name, series)
        elif metric.endswith("_bytes") and metric != metrics.GPU_HELD:
            label = state.gpus.label(name) if name in pids else name
            what = metric.removeprefix("gpu_").removesuffix("_bytes").replace("_", " ")
            yield from _counter(pids.get(name, _GPUS), f"{label} {what}", series)
    for uuid, pid in pids.items():
        yield from _of_gpu(state, uuid, pid)


def write_trace(file: BinaryIO, excerpt: Excerpt) -> None:
    state, encoder = excerpt.curves(), msgspec.json.Encoder()
    seats = map(worker_series, range(1, MAX_WORKERS + 1))
    tracks = _Tracks([name for name in seats if name in state.curves.of(metrics.RSS)])
    headings = {_TRIALS: excerpt.origin.name_in(state), _HOST: memory.title(state)}
    sources = {name for m, name, _ in state.curves if m not in (metrics.RSS, metrics.GPU_HELD)}
    headings |= {_GPUS: "GPU memory"} if sources - state.gpus.cards.keys() else {}
    names = (encoder.encode(_named("process", pid, 0, name)) for pid, name in headings.items())
    file.write(b'{"displayTimeUnit":"ms","traceEvents":[\n' + b",\n".join(names))
    for entries in (_counters(state), _happenings(excerpt, tracks), _trials(excerpt, tracks)):
        for entry in entries:
            file.write(b",\n" + encoder.encode(entry))
    file.write(b"\n]}\n")
