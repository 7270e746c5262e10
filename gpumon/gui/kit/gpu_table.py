"""A row for each GPU, for the start page and for a run."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gpumon.gui.kit.table import Column, Table
from gpumon.protocol import metrics
from gpumon.protocol.metrics import Figures
from gpumon.protocol.records import Gpu, Verdict
from gpumon.units import format_size
from gpumon.views import wording


@dataclass(frozen=True)
class GpuRow:
    label: str
    gpu: Gpu
    figures: Figures
    allocator: Figures = field(default_factory=dict)
    verdict: Verdict | None = None

    def get(self, metric: str) -> float | None:
        return self.figures.get(metric, self.allocator.get(metric))

    @property
    def share_used(self) -> float | None:
        used_bytes = self.get(metrics.GPU_USED)
        return used_bytes / self.gpu.total_bytes if used_bytes and self.gpu.total_bytes else None

    @property
    def others_bytes(self) -> float | None:
        used_bytes, job_bytes = self.get(metrics.GPU_USED), self.get(metrics.GPU_JOB)
        return None if used_bytes is None or job_bytes is None else max(0, used_bytes - job_bytes)


def _memory(row: GpuRow) -> str:
    if row.gpu.unified:
        return "shares the host's"
    return f"{format_size(row.get(metrics.GPU_USED))} of {format_size(row.gpu.total_bytes)}"


def _slowed(row: GpuRow) -> str:
    bits = row.get(metrics.GPU_THROTTLE)
    return "–" if bits is None else metrics.throttle_reasons(int(bits)) or "no"


def _figure(
    header: str, metric: str, show: Callable[[float], str], optional: bool = False, help: str = ""
) -> Column[GpuRow]:
    def text(row: GpuRow) -> str:
        value = row.get(metric)
        return "–" if value is None else show(value)

    return Column(header, text, lambda row: row.get(metric), optional=optional, help=help)


def gpu_table(of_a_run: bool, when_empty: str) -> Table[GpuRow]:
    def tone(row: GpuRow) -> str | None:
        return "muted" if row.gpu.visible is False else None

    columns: list[Column[GpuRow]] = [
        Column("GPU", lambda row: row.label, tone=tone),
        Column(
            "Name",
            lambda row: row.gpu.name + (" (hidden)" if row.gpu.visible is False else ""),
            tone=tone,
            help="A hidden GPU is one that a *_VISIBLE_DEVICES variable leaves out",
        ),
        Column(
            "Memory", _memory, lambda row: row.get(metrics.GPU_USED), bar=lambda row: row.share_used
        ),
    ]
    if of_a_run:
        columns += [
            _figure("This job", metrics.GPU_JOB, format_size),
            Column(
                "Others", lambda row: format_size(row.others_bytes), lambda row: row.others_bytes
            ),
            Column(
                "Trend",
                lambda row: wording.trend(row.verdict),
                tone=lambda row: wording.trend_tone(row.verdict),
            ),
        ]
    columns += [
        _figure("Busy", metrics.GPU_BUSY, "{:.0f}%".format),
        _figure("Heat", metrics.GPU_TEMPERATURE, "{:.0f} °C".format),
        _figure("Power", metrics.GPU_POWER, "{:.0f} W".format),
        _figure("Clock", metrics.GPU_CLOCK, "{:.0f} MHz".format),
    ]
    if of_a_run:
        columns += [
            _figure("Memory clock", metrics.GPU_MEMORY_CLOCK, "{:.0f} MHz".format),
            _figure("Retries", metrics.RETRIES, "{:,.0f}".format, True, "Of PyTorch's allocator"),
            _figure("OOMs", metrics.OOMS, "{:,.0f}".format, True, "Of PyTorch's allocator"),
        ]
    columns.append(
        Column(
            "Slowed", _slowed, tone=lambda row: "warn" if row.get(metrics.GPU_THROTTLE) else None
        )
    )
    return Table("GPUs", columns, when_empty)
