"""What is said of each GPU: of this machine, of a run as it stands, and of a report."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from gpumon.protocol import metrics
from gpumon.protocol.events import Found
from gpumon.protocol.records import Gpu, Verdict
from gpumon.state.series import Series
from gpumon.units import format_size
from gpumon.views import wording
from gpumon.views.columns import Column, Grid, figure, share

if TYPE_CHECKING:  # the start page has no run to read
    from gpumon.state.processes import ProcessState
    from gpumon.state.run import RunState

OTHERS, OUR_JOB, UNOWNED = "Other programs", "This job", "Owner unknown"


class Gauge(NamedTuple):
    """A reading of a GPU, other than its memory, that has a curve."""

    metric: str
    name: str
    unit: str

    def show(self, value: float | None) -> str:
        return "–" if value is None else f"{value:.0f}{self.unit}"


GAUGES = (
    Gauge(metrics.GPU_BUSY, "Load", "%"),
    Gauge(metrics.GPU_TEMPERATURE, "Temperature", " °C"),
    Gauge(metrics.GPU_POWER, "Power", " W"),
)


class Trouble(NamedTuple):
    words: str
    """Such as ``leaks 9 GiB/h``."""
    tone: str
    """``bad`` for memory that grows, and otherwise ``warn``."""


@dataclass(frozen=True)
class GpuRow:
    label: str
    gpu: Gpu
    figures: metrics.Figures
    """The driver's, and those of PyTorch's allocators on it."""
    verdict: Verdict | None = None
    trouble: Trouble | None = None


def _findings_on(state: "RunState", *kinds: str) -> Iterator[tuple[str, Found]]:
    """Those that hold, or that a run which has ended had, each with its GPU."""
    for found in (each.found for each in state.findings.values() if each.found.kind in kinds):
        uuid, holds = str(found.evidence.get("gpu")), found.active or not state.is_live
        if uuid in state.gpus.cards and holds and not found.has_levelled:
            yield uuid, found


def leaks(state: "RunState") -> dict[str, Trouble]:
    """The GPUs whose memory grows, or grew in a run that has ended. The fastest comes first."""
    from gpumon.findings.kinds import is_in_doubt

    growths = _findings_on(state, "leak", "allocator_gap")
    worst: dict[str, Trouble] = {}
    for uuid, found in sorted(growths, key=lambda each: -(each[1].bytes_per_s or 0)):
        verbs = ("grew", "grows") if is_in_doubt(found) else ("leaked", "leaks")
        rate = f" {format_size(3600 * found.bytes_per_s)}/h" if found.bytes_per_s else ""
        worst.setdefault(uuid, Trouble(verbs[state.is_live] + rate, "bad"))
    return worst


def troubles(state: "RunState") -> dict[str, Trouble]:
    """The worst that is wrong with each GPU, or was in a run that has ended. The gravest first."""
    worst = leaks(state)
    verb = "throttled" if state.is_live else "was throttled"
    for uuid in state.gpus.cards:
        bits = state.curves.get(metrics.GPU_THROTTLE, uuid)
        if why := metrics.throttle_reasons(int((bits.last if state.is_live else bits.peak) or 0)):
            worst.setdefault(uuid, Trouble(f"{verb}: {why}", "warn"))
    for uuid, _ in _findings_on(state, "fragmentation"):
        worst.setdefault(uuid, Trouble("fragmented", "warn"))
    return worst


def first_used(state: "RunState") -> str:
    """The first GPU that the job has used, or else the first that it may."""
    cards = state.gpus.cards
    ours = {key.partition("@")[2] for key in state.curves.of(metrics.GPU_HELD)}
    return min(cards, key=lambda uuid: (uuid not in ours, cards[uuid].visible is False), default="")


def holders(state: "RunState", uuid: str) -> list[tuple["ProcessState", float]]:
    """The job's live processes on a GPU, and what each has there. The largest comes first."""
    sizes = state.gpus.holdings(state.processes).get(uuid, {})
    return [(state.processes.alive[s], sizes[s]) for s in sorted(sizes, key=lambda s: -sizes[s])]


def others_curve(state: "RunState", uuid: str) -> Series:
    """The memory that is not the job's. It has gaps where the driver does not say which is."""
    import numpy as np

    from gpumon.state.thinning import numbers

    used, job = (state.curves.get(metric, uuid) for metric in (metrics.GPU_USED, metrics.GPU_JOB))
    if not (used.values and job.values):
        return Series()
    job_bytes = np.interp(used.times_s, job.times_s, job.values, left=np.nan)
    return Series(used.times_s[:], numbers(np.maximum(np.array(used.values) - job_bytes, 0)))


def rows(state: "RunState") -> list[GpuRow]:
    allocators, worst = state.processes.allocators(), troubles(state)
    return [
        GpuRow(
            state.gpus.label(uuid),
            gpu,
            allocators.get(uuid, {}) | state.gpus.latest.get(uuid, {}),
            state.verdicts.get((metrics.GPU_USED, uuid)),
            worst.get(uuid),
        )
        for uuid, gpu in state.gpus.cards.items()
    ]


def _reading(metric: str) -> Callable[[GpuRow], float | None]:
    return lambda row: row.figures.get(metric)


_used, _job = _reading(metrics.GPU_USED), _reading(metrics.GPU_JOB)
_throttle = _reading(metrics.GPU_THROTTLE)


def held_by_others(row: GpuRow) -> float | None:
    used_bytes, job_bytes = _used(row), _job(row)
    return None if used_bytes is None or job_bytes is None else max(0, used_bytes - job_bytes)


def _memory(row: GpuRow) -> str:
    if row.gpu.unified:
        return "shares the host's"
    return f"{format_size(_used(row))} of {format_size(row.gpu.total_bytes)}"


def _slowed(row: GpuRow) -> str:
    bits = _throttle(row)
    return "–" if bits is None else metrics.throttle_reasons(int(bits)) or "no"


def model_of(row: GpuRow) -> str:
    return row.gpu.name + (" (hidden)" if row.gpu.visible is False else "")


def _tone(row: GpuRow) -> str | None:
    return "muted" if row.gpu.visible is False else None


def _of_allocator(header: str, metric: str) -> Column[GpuRow]:
    about = "Of PyTorch's allocator"
    return figure(header, _reading(metric), "{:,.0f}".format, optional=True, help=about)


_WHICH: list[Column[GpuRow]] = [
    Column("GPU", lambda row: row.label, tone=_tone),
    Column(
        "Name",
        model_of,
        tone=_tone,
        help="A hidden GPU is one that a *_VISIBLE_DEVICES variable leaves out",
    ),
]
_MEMORY = Column("Memory", _memory, _used, bar=lambda row: share(_used(row), row.gpu.total_bytes))
_TREND = Column[GpuRow](
    "Trend",
    lambda row: wording.trend(row.verdict),
    tone=lambda row: None if row.verdict and row.verdict.bytes_per_s else "muted",
)
_LOAD = [
    figure("Busy", _reading(metrics.GPU_BUSY), "{:.0f}%".format),
    figure("Heat", _reading(metrics.GPU_TEMPERATURE), "{:.0f} °C".format),
    figure("Power", _reading(metrics.GPU_POWER), "{:.0f} W".format),
    figure("Clock", _reading(metrics.GPU_CLOCK), "{:.0f} MHz".format),
]
_SLOWED = Column("Slowed", _slowed, tone=lambda row: "warn" if _throttle(row) else None)
OF_A_MACHINE = [*_WHICH, _MEMORY, *_LOAD, _SLOWED]
OF_A_RUN = [
    *_WHICH,
    _MEMORY,
    figure("This job", _job),
    figure("Others", held_by_others),
    _TREND,
    *_LOAD,
    figure("Memory clock", _reading(metrics.GPU_MEMORY_CLOCK), "{:.0f} MHz".format),
    _of_allocator("Retries", metrics.RETRIES),
    _of_allocator("OOMs", metrics.OOMS),
    _SLOWED,
]


def in_brief(state: "RunState", row: GpuRow) -> tuple[str, str]:
    """Its memory, and its gauges. Once the run has ended, these are its peaks."""
    if not state.is_live:
        peaks = {m: state.curves.get(m, row.gpu.uuid).peak for m in metrics.PLOTTED_OF_GPUS}
        row = replace(row, figures={**peaks})
    readings = ((gauge, row.figures.get(gauge.metric)) for gauge in GAUGES)
    gauges = " · ".join(gauge.show(value) for gauge, value in readings if value is not None)
    used, total = format_size(_used(row)), format_size(row.gpu.total_bytes)
    is_alike = used.split()[-1] == total.split()[-1]
    memory = f"{used.split()[0] if is_alike else used} of {total}"
    if not state.is_live:
        memory = f"peak {memory if is_alike else used}"
    is_known = _used(row) is not None and row.gpu.total_bytes
    return memory if is_known else _memory(row), gauges


def particulars(state: "RunState", row: GpuRow) -> list[str]:
    """What its plots leave out. A reading that the driver does not give is left out too."""
    shown = ("Clock", "Memory clock", "Retries", "OOMs") if state.is_live else ("Retries", "OOMs")
    columns = [each for each in OF_A_RUN if each.header in shown]
    others = state.is_live and row.figures.get(metrics.GPU_OTHERS)
    return [
        model_of(row),
        *([] if row.trouble or not row.verdict else [f"Trend: {wording.trend(row.verdict)}"]),
        *(
            f"{column.header}: {column.text(row)}"
            for column in columns
            if column.number and column.number(row)
        ),
        *([f"Other programs' processes: {others:.0f}"] if others else []),
    ]


def report(state: "RunState") -> Grid[GpuRow]:
    def peak(row: GpuRow) -> float | None:
        return state.curves.get(metrics.GPU_USED, row.gpu.uuid).peak

    size: Column[GpuRow] = figure("Memory", lambda row: row.gpu.total_bytes)
    columns = [*_WHICH, figure("Peak", peak), size, replace(_TREND, header="Verdict")]
    return Grid(columns, [row for row in rows(state) if peak(row) is not None])
