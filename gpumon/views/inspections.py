"""Where a run's memory goes: the kinds that grow, and each inspection's lines and census."""

from collections.abc import Callable
from typing import NamedTuple

from gpumon.findings.kinds import by_urgency
from gpumon.findings.words.inspections import in_package, short_path, summary
from gpumon.findings.words.regions import words_of
from gpumon.leaks.onset import MIN_GROWTH_BYTES
from gpumon.protocol.events import Found, Inspected
from gpumon.protocol.inspection import CensusRow, Inspection, Site, SiteFrame
from gpumon.state.run import RunState
from gpumon.units import format_clock, format_size
from gpumon.views.columns import Column, Grid, figure

_percent = "{:.0%}".format


class GrowingPart(NamedTuple):
    found: Found
    region: str
    share: float | None

    @property
    def rate(self) -> str:
        if files_per_s := self.found.facts.get("files_per_s"):
            return f"{files_per_s * 3600:,.0f} files"
        rate = self.found.bytes_per_s
        return format_size(rate and rate * 3600 * (self.share or 1))


GROWING: list[Column[GrowingPart]] = [
    Column("Leak", lambda part: ": ".join(filter(None, (part.found.part, part.found.series)))),
    Column("Kind of memory", lambda part: words_of(part.region).name),
    figure("Share", lambda part: part.share, _percent, bar=lambda part: part.share),
    Column("An hour", lambda part: part.rate, lambda part: part.found.bytes_per_s),
    Column("Remedy", lambda part: words_of(part.region).remedy, in_reports=False),
]


def growing(state: RunState) -> list[GrowingPart]:
    every = (each.found for each in by_urgency(state.findings) if not each.found.has_levelled)
    return [
        GrowingPart(found, region, found.regions.get(region))
        for found in every
        for region in sorted(found.regions, key=lambda each: -found.regions[each])
        or filter(None, [found.region])
    ]


def mixed_growth(state: RunState) -> Grid[GrowingPart]:
    """For a report, whose findings already name the largest part of each."""
    return Grid(GROWING, [part for part in growing(state) if len(part.found.regions) > 1])


def trimmed(state: RunState) -> str:
    size_bytes = state.trials.causes().trimmed_bytes
    text = f"Workers gave back {format_size(size_bytes)} of freed heap between candidates."
    return text if size_bytes >= MIN_GROWTH_BYTES else ""


def _line(place: Site | SiteFrame, shortened: Callable[[str], str] = str) -> str:
    file = shortened(place.file)
    return file if place.line is None else f"{file}:{place.line}"


SITES: list[Column[Site]] = [
    figure("Share", lambda site: site.share, _percent, bar=lambda site: site.share),
    Column("Of", lambda site: "GPU" * site.is_on_gpu, optional=True, help="Or else of the host"),
    figure("Kept", lambda site: site.bytes, help="Allocated in the window, and not freed"),
    Column("Line", lambda site: _line(site, short_path)),
    Column("Function", lambda site: site.function),
    Column("Inside", lambda s: " ".join(filter(None, (s.library, s.version))), optional=True),
    Column("Kind of memory", lambda site: words_of(site.region).name, tone=lambda _: "muted"),
]
CENSUS: list[Column[CensusRow]] = [
    Column("More of", lambda row: row.name),
    figure("Count", lambda row: row.count, "+{:,.0f}".format, bar=lambda row: row.count),
    figure("Size", lambda row: row.bytes, optional=True),
    Column("Shape", lambda row: "" if row.shape is None else str([*row.shape]), optional=True),
    Column("Dtype", lambda row: row.dtype or "", optional=True),
    Column("Device", lambda row: row.device or "", optional=True),
    Column("Graph", lambda row: "holds a graph" * row.holds_graph, optional=True),
]


def title(inspected: Inspected) -> str:
    who = ": ".join(filter(None, (inspected.inspection.part, inspected.inspection.name)))
    return f"{who} at {format_clock(inspected.time_s)}"


def account(inspection: Inspection) -> str:
    tracers = f"Traced with {' and '.join(inspection.tracers)}." if inspection.tracers else ""
    part = inspection.part and f"{inspection.part}:"
    return " ".join(filter(None, (part, summary(inspection), tracers, inspection.note)))


def _frame(call: SiteFrame) -> str:
    if call.line is None:
        return f"  {call.function}"
    return f"  {call.function}  {_line(call, in_package)}" + f"\n      {call.text}" * bool(
        call.text
    )


def stack(site: Site) -> str:
    """The line itself, and then the calls that allocated most there."""
    lines = [_line(site), *filter(None, [site.text and f"    {site.text}"])]
    if len(site.stack) > 1:
        lines += ["Its stack, innermost call first:", *map(_frame, site.stack)]
    return "\n".join(lines)


def heading(site: Site) -> str:
    return f"{site.share:.0%}, {format_size(site.bytes)}, in {site.function}"


def as_text(inspection: Inspection) -> str:
    """For a bug report."""
    sites = [f"{heading(site)}:\n{stack(site)}" for site in inspection.sites]
    census = [
        " ".join(c.text(row) for c in Grid(CENSUS, [row]).filled()) for row in inspection.census
    ]
    return "\n\n".join(filter(None, (account(inspection), *sites, "\n".join(census)))) + "\n"
