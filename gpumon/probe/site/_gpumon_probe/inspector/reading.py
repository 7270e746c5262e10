"""Turns what a process recorded into an ``Inspection``. It runs in a process of its own."""

from __future__ import annotations

import bisect
import collections
import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .growth import MIN_SAMPLES, Floors
from .sites import Code, Frame, Json, native_calls
from .tracers import PrivateMemray

_MAX_SITES, _MAX_CENSUS_ROWS = 8, 8
_LEAST_BYTES, _LEAST_SHARE = 4096, 0.01
_MAX_SNAPSHOTS = 400
_FAR_MORE = 2
_LEAST_MEASURED_BYTES = 2 << 20  # less may only mean that a leak fills free pools first
_REGIONS = {"PYMALLOC": "python", "MMAP": "mapped"}
_INTERPRETERS = re.compile(
    r"_?Py|_?py(?!bind)|.*vectorcall|cfunction_|trace_call_|slot_|type_call|do_call_core|ffi_"
    r"|_c(types|all)_|<"
)
_ARRAY_ALLOCATORS = re.compile(r"PyDataMem_|c10::alloc_cpu")


class StackSizes(NamedTuple):
    region: str
    stack: tuple[Frame, ...]
    sizes: list[int]
    record: Any = None
    """memray's, which has the native frames."""


class _Site:
    def __init__(self, times_s: list[float]) -> None:
        self.floors = Floors(times_s)
        self.kept_bytes = 0
        self._rises: list[tuple[int, StackSizes]] = []

    def add(self, series: StackSizes) -> None:
        self.kept_bytes += series.sizes[-1]
        if rise := self.floors.add(series.sizes):
            self._rises.append((rise, series))

    def growth(self) -> dict[str, float]:
        """By region."""
        grown_bytes, regions = min(self.floors.growth(), self.kept_bytes), dict[str, float]()
        for rise, series in self._rises:
            regions[series.region] = regions.get(series.region, 0) + rise
        return {name: grown_bytes * n / sum(regions.values()) for name, n in regions.items()}

    def largest(self) -> StackSizes:
        return max(self._rises, key=lambda each: each[0])[1]


def _from_samples(samples: list[Json], stacks: list[Any]) -> Iterator[StackSizes]:
    for number in samples[-1]["sizes"]:
        region, frames = stacks[int(number)]
        sizes = [each["sizes"].get(number, 0) for each in samples]
        yield StackSizes(region, tuple(map(tuple, frames)), sizes)


def _from_capture(
    memray: Any, path: str, samples: list[Json]
) -> tuple[list[float], list[StackSizes]]:
    """At each rest if the samples are those, or else at each of memray's own snapshots."""
    is_long = not samples[-1]["is_rest"]  # a rest must keep its own snapshot
    reader = memray.FileReader(path, max_memory_records=_MAX_SNAPSHOTS if is_long else 10_000)
    times_s = [each.time / 1000 for each in reader.get_memory_snapshots()]
    chosen = list(range(bisect.bisect(times_s, samples[-1]["span"][1])))
    if samples[-1]["is_rest"]:
        lasts = ((bisect.bisect(times_s, each["span"][1]) - 1, each["span"][0]) for each in samples)
        chosen = [n for n, began_s in lasts if n >= 0 and times_s[n] >= began_s]
    place = [bisect.bisect_left(chosen, n) for n in range(len(times_s) + 2)]
    found: dict[tuple[int, str], list[Any]] = {}
    for record in reader.get_temporal_allocation_records(merge_threads=True):
        region = _REGIONS.get(memray.AllocatorType(record.allocator).name.split("_")[0], "heap")
        if (key := (record.stack_id, region)) not in found:
            found[key] = [collections.Counter(), -1, None]
        changes, kept_bytes = found[key][0], 0
        for each in record.intervals:
            freed = each.deallocated_before_snapshot
            changes[place[each.allocated_before_snapshot]] += each.n_bytes
            changes[len(chosen) if freed is None else place[freed]] -= each.n_bytes
            kept_bytes += each.n_bytes * (freed is None or place[freed] == len(chosen))
        if kept_bytes > found[key][1]:
            found[key][1:] = kept_bytes, record
    series = []
    for (_, region), (changes, kept_bytes, record) in found.items():
        if kept_bytes:
            stack = tuple((file, line, name) for name, file, line in record.stack_trace())
            sizes = list(itertools.accumulate(changes[n] for n in range(len(chosen))))
            series.append(StackSizes(region, stack, sizes, record))
    return [times_s[n] for n in chosen], series


def _described(code: Code, frame: Frame, series: StackSizes, names_native: bool) -> Json:
    """The site's line and library, and the stack from the native functions under it."""
    frames = series.record.hybrid_stack_trace() if series.record and names_native else []
    inner = itertools.takewhile(lambda f: (f[1], f[2], f[0]) not in series.stack, frames)
    native = [name for name, _, _ in inner if not _INTERPRETERS.match(name)]
    library = code.library_called(series.stack, native if series.region == "heap" else [])
    is_array = series.region != "python"
    if frames:
        is_array = any(_ARRAY_ALLOCATORS.search(name) for name, _, _ in frames)
    if is_array and library and library[0] in ("numpy", "torch"):
        library = None  # which only made what the caller keeps
    release = dict(zip(("library", "version"), library or ()))
    return (
        code.call(frame, is_site=True)
        | release
        | {"stack": native_calls(native) + code.calls(series.stack)}
    )


def _measured(samples: list[Json]) -> dict[str, int]:
    """The growth of the process's own figures."""
    measured: dict[str, int] = collections.defaultdict(int)
    for name in samples[-1]["figures"]:
        floors = Floors([each["span"][0] for each in samples])
        floors.add([each["figures"].get(name, 0) for each in samples])
        measured[name] = floors.growth()
    return measured


def _untraced(measured: dict[str, int], traced: Json, has_memray: bool) -> Json:
    """Growth by region: what was traced, and what was only measured."""
    growth: Json = collections.defaultdict(int, traced)
    seen_bytes = growth["python"] + growth["heap"]  # large Python objects are in the heap too
    unseen_bytes = measured["heap"] - measured["tracer"] - seen_bytes
    if unseen_bytes > seen_bytes * has_memray:  # less than that may be memray's own
        growth["heap"] += unseen_bytes
    spare_bytes = measured["anonymous"] - measured["tracer"] - growth["python"] - growth["heap"]
    growth["heap_free"] = min(measured["heap_free"], spare_bytes)
    heap_bytes = max(measured["heap"], growth["heap"])  # glibc does not count another allocator's
    rest_bytes = measured["anonymous"] - heap_bytes - measured["heap_free"] - growth["python"]
    # An address range that is only reserved, as CUDA's are, takes no memory.
    growth["mapped"] = max(min(growth["mapped"], 2 * measured["resident"]), rest_bytes)
    growth["gpu_tensors"] = max(growth["gpu_tensors"], measured["gpu_tensors"])
    growth["gpu_cache"] = measured["gpu_reserved"] - growth["gpu_tensors"]
    return {name: round(size) for name, size in growth.items() if size >= _LEAST_BYTES}


def _census(before: Json, *later: Json) -> list[Json]:
    """The tensors that took most, and then the types that grew most."""
    counts = {
        sort: min(each.get(sort, 0) for each in later) - before.get(sort, 0) for sort in later[0]
    }
    rows = [json.loads(sort) | {"count": count} for sort, count in counts.items() if count > 2]
    rows.sort(key=lambda each: -each["count"])
    tensors = [each | {"bytes": each["bytes"] * each["count"]} for each in rows if "bytes" in each]
    tensors.sort(key=lambda each: -each["bytes"])
    types = [each for each in rows if "bytes" not in each]
    return tensors[:_MAX_CENSUS_ROWS] + types[:_MAX_CENSUS_ROWS]


def read(folder: str, names_native: bool) -> Json:
    about: Json = {}
    samples, stacks, censuses = list[Json](), list[Any](), list[Json]()
    with open(f"{folder}/log") as file, contextlib.suppress(ValueError):  # cut by a kill
        for line in map(json.loads, file):
            if "span" in line:
                samples.append(line)
                stacks += line["stacks"]
            elif "census" in line:
                censuses.append(line["census"])
            else:
                about |= line
    about["names_native"] = names_native and about.get("is_native")
    notes = about.get("notes", [])
    if why := about.get("cut_short", "the process ended"):
        notes.append(f"The trace was cut short, since {why}.")
    elif not all(censuses):
        notes.append("There were too many objects for a census.")
    duration_s = samples[-1]["span"][1] - samples[0]["span"][0] if samples else 0
    found = {"tracers": about.get("tracers", []), "duration_s": round(duration_s, 2)}
    found |= {"note": " ".join(notes)}
    if censuses[1:] and all(censuses):
        found["census"] = _census(*censuses)
    rests = [each for each in samples if each["is_rest"]]
    samples = rests if len(rests) >= MIN_SAMPLES else [e for e in samples if not e["is_rest"]]
    if len(samples) < MIN_SAMPLES:
        return found | {"problem": "The trace was too short to tell what grows."}
    return found | _sites(folder, about, samples, stacks)


def _without_turnover(grown: list[Any], measured: dict[str, int]) -> list[Any]:
    """A long queue frees older memory, which the tracer never saw, and so only seems to grow.

    It gives itself away by growing far faster than the process, where other sites fit.
    """
    on_host = max(measured["anonymous"], measured["heap"]) - measured["tracer"]
    for regions, whole in (
        (("python", "heap"), on_host),
        (("gpu_tensors",), measured["gpu_tensors"]),
    ):
        sizes = [sum(each[2].get(region, 0) for region in regions) for each in grown]
        fitting_bytes = sum(size for size in sizes if size <= _FAR_MORE * whole)
        if _LEAST_MEASURED_BYTES <= whole <= 3 * fitting_bytes:
            grown = [each for each, size in zip(grown, sizes) if size <= _FAR_MORE * whole]
    return grown


def _placed(
    code: Code, times_s: list[float], recording: list[StackSizes]
) -> list[tuple[Frame, StackSizes]]:
    """Each with its site."""
    if len(times_s) < MIN_SAMPLES:
        return []
    floors, by_entry = Floors(times_s), collections.defaultdict(list)
    for each in recording:
        if frame := code.site_of(each.stack):
            by_entry[code.entry_of(each.stack)].append((frame, each))
    placed = []
    for entry, group in by_entry.items():
        trunk = entry and code.trunk([(each.stack, floors.add(each.sizes)) for _, each in group])
        placed += [(trunk if trunk and trunk in e.stack else frame, e) for frame, e in group]
    return placed


def _sites(folder: str, about: Json, samples: list[Json], stacks: list[Any]) -> Json:
    code, sites = Code(about), dict[tuple[bool, str, Any], tuple[Frame, _Site]]()
    recordings = [([each["span"][0] for each in samples], list(_from_samples(samples, stacks)))]
    if about["memray"]:
        with PrivateMemray(about["memray"]) as memray:
            recordings.append(_from_capture(memray, f"{folder}/capture", samples))
    for times_s, recording in recordings:
        for frame, series in _placed(code, times_s, recording):
            if (key := (series.region == "gpu_tensors", *frame[:2])) not in sites:
                sites[key] = frame, _Site(times_s)
            sites[key][1].add(series)
    grown = [(frame, site, site.growth()) for frame, site in sites.values()]
    measured = _measured(samples)
    grown = _without_turnover(grown, measured)
    traced = {
        region: sum(sizes.get(region, 0) for _, _, sizes in grown)
        for region in ("python", "heap", "mapped", "gpu_tensors")
    }
    growth = _untraced(measured, traced, bool(about["memray"]))
    on_host = sum(growth.get(region, 0) for region in ("python", "heap", "mapped"))
    on_host = max(on_host, traced["python"] + traced["heap"])
    rows: list[tuple[Json, Frame, _Site]] = []
    for frame, site, sizes in grown:
        if sizes.get("mapped"):
            sizes["mapped"] *= min(1, growth.get("mapped", 0) / traced["mapped"])
        size = round(sum(sizes.values()))
        whole = growth.get("gpu_tensors", 0) if "gpu_tensors" in sizes else on_host
        if size >= max(_LEAST_BYTES, _LEAST_SHARE * whole):
            row: Json = {"bytes": size, "share": round(size / max(size, whole), 4)}
            rows.append((row | {"region": max(sizes, key=sizes.__getitem__)}, frame, site))
    rows.sort(key=lambda each: -each[0]["bytes"])
    top = [
        row | _described(code, frame, site.largest(), about["names_native"])
        for row, frame, site in rows[:_MAX_SITES]
    ]
    return {"sites": top, "growth": growth}
