"""A row for each GPU: of this machine, of a run as it stands, and of a report."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gpumon.protocol import metrics
from gpumon.protocol.records import Gpu, Verdict
from gpumon.units import format_size
from gpumon.views import wording
from gpumon.views.columns import Column, Grid, figure, share

if TYPE_CHECKING:  # the start page has no run to read
    from gpumon.state.run import RunState


@dataclass(frozen=True)
class GpuRow:
    label: str
    gpu: Gpu
    figures: metrics.Figures
    """The driver's, and those of PyTorch's allocators on it."""
    verdict: Verdict | None = None


def rows(state: "RunState") -> list[GpuRow]:
    allocators = state.processes.allocators()
    return [
        GpuRow(
            state.gpus.label(uuid),
            gpu,
            allocators.get(uuid, {}) | state.gpus.latest.get(uuid, {}),
            state.verdicts.get((metrics.GPU_USED, uuid)),
        )
        for uuid, gpu in state.gpus.cards.items()
    ]


def _reading(metric: str) -> Callable[[GpuRow], float | None]:
    return lambda row: row.figures.get(metric)


_used, _job = _reading(metrics.GPU_USED), _reading(metrics.GPU_JOB)
_throttle = _reading(metrics.GPU_THROTTLE)


def _others(row: GpuRow) -> float | None:
    used_bytes, job_bytes = _used(row), _job(row)
    return None if used_bytes is None or job_bytes is None else max(0, used_bytes - job_bytes)


def _memory(row: GpuRow) -> str:
    if row.gpu.unified:
        return "shares the host's"
    return f"{format_size(_used(row))} of {format_size(row.gpu.total_bytes)}"


def _slowed(row: GpuRow) -> str:
    bits = _throttle(row)
    return "–" if bits is None else metrics.throttle_reasons(int(bits)) or "no"


def _tone(row: GpuRow) -> str | None:
    return "muted" if row.gpu.visible is False else None


def _of_allocator(header: str, metric: str) -> Column[GpuRow]:
    about = "Of PyTorch's allocator"
    return figure(header, _reading(metric), "{:,.0f}".format, optional=True, help=about)


_WHICH: list[Column[GpuRow]] = [
    Column("GPU", lambda row: row.label, tone=_tone),
    Column(
        "Name",
        lambda row: row.gpu.name + (" (hidden)" if row.gpu.visible is False else ""),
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
    figure("Others", _others),
    _TREND,
    *_LOAD,
    figure("Memory clock", _reading(metrics.GPU_MEMORY_CLOCK), "{:.0f} MHz".format),
    _of_allocator("Retries", metrics.RETRIES),
    _of_allocator("OOMs", metrics.OOMS),
    _SLOWED,
]


def report(state: "RunState") -> Grid[GpuRow]:
    def peak(row: GpuRow) -> float | None:
        return state.curves.get(metrics.GPU_USED, row.gpu.uuid).peak

    size: Column[GpuRow] = figure("Memory", lambda row: row.gpu.total_bytes)
    columns = [*_WHICH, figure("Peak", peak), size, replace(_TREND, header="Verdict")]
    return Grid(columns, [row for row in rows(state) if peak(row) is not None])
