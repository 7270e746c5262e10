"""What is said of an inspection: the line that it found, or why there can be none."""

import re
from collections import Counter
from pathlib import PurePath

from gpumon.findings.words.facts import Tense
from gpumon.findings.words.regions import words_of
from gpumon.protocol.commands import Inspect
from gpumon.protocol.events import InspectionStarted
from gpumon.protocol.inspection import MAX_INSPECTION_S, MIN_INSPECTION_S, Inspection, Site
from gpumon.state.header import Header
from gpumon.state.processes import ProcessState
from gpumon.units import format_duration, format_size

_MAX_KERNELS = 4
_NOTABLE_BYTES = 4 << 20


def name_of(process: ProcessState, is_inside_sentence: bool = False) -> str:
    if process.number:
        return f"{'worker' if is_inside_sentence else 'Worker'} {process.number}"
    return f"{process.name} (PID {process.pid})"


def in_package(file: str) -> str:
    """An installed file's path from its package down, or else the whole path."""
    return re.split("/(?:site|dist)-packages/", file)[-1]


def short_path(file: str) -> str:
    if (installed := in_package(file)) != file:
        return installed
    path = PurePath(file)
    return f"{path.parent.name}/{path.name}" if path.name.startswith("__") else path.name


def place(site: Site) -> str:
    if site.line is None:
        return site.function
    function = "" if site.function == "<module>" else f", in {site.function}()"
    library = f", inside {site.library} {site.version}" if site.library else ""
    return f"{short_path(site.file)}:{site.line}{function}{library}"


def allocated_at(site: Site, tense: Tense) -> str:
    at = "by" if site.line is None else "at"
    return f"{site.share:.0%} {tense('is', 'was')} allocated {at} {place(site)}"


def summary(inspection: Inspection) -> str:
    if inspection.problem:
        return f"{inspection.name} was not inspected. {inspection.problem}"
    name, window = inspection.name, format_duration(inspection.duration_s)
    if not inspection.sites:
        said = f"{name} was traced for {window}, and no line's allocations grew steadily."
        size, region = max(
            ((size, name) for name, size in inspection.growth.items()), default=(0, "")
        )
        more = f" Yet it grew by {format_size(size)} in {words_of(region).name}."
        return said + more * (size >= _NOTABLE_BYTES)
    site = inspection.sites[0]
    kept = f"{format_size(site.bytes / max(site.share, 1e-4))} more{' on the GPU' * site.is_on_gpu}"
    return f"{name} kept {kept} in {window}; {allocated_at(site, lambda now, then: then)}."


def refusal(run: Header, running: InspectionStarted | None) -> str | None:
    """Why nothing in this run can be inspected now."""
    if not run.is_live:
        return "The run has ended. Only a live process can be inspected."
    if run.request.kind == "attached":
        return "gpumon is not inside an attached job. To inspect it, start it with `gpumon run`."
    if run.state == "paused":
        return "The run is paused, so it allocates nothing."
    if running:
        return f"{running.name} is being inspected. There is one inspection at a time."
    return None


def bad_window(command: Inspect) -> str | None:
    if MIN_INSPECTION_S <= command.for_s <= MAX_INSPECTION_S:
        return None
    shortest, longest = map(format_duration, (MIN_INSPECTION_S, MAX_INSPECTION_S))
    return f"An inspection takes from {shortest} to {longest}."


def never_began(has_ended: bool, is_sweep: bool) -> str:
    if has_ended:
        return "It ended first."
    return "It got no candidate to run." if is_sweep else "Its main thread ran no Python meanwhile."


def timed_meanwhile(timings: Counter[str]) -> str:
    if not timings:
        return ""
    kernels = ", ".join(name for name, _ in timings.most_common(_MAX_KERNELS))
    kernels += f" and {len(timings) - _MAX_KERNELS:,} more" * (len(timings) > _MAX_KERNELS)
    return (
        f"The job's tuner timed {timings.total():,} candidate(s) of {kernels} under the tracer, "
        "which may have slowed them. gpumon keeps none of those times, but the tuner does, so it "
        "may have picked other winners. Tune those again."
    )
