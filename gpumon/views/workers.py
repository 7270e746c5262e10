"""What each live worker is doing."""

from gpumon.findings.rates import with_found_rates
from gpumon.protocol.events import TrialStarted
from gpumon.state.processes import OWN, ProcessState
from gpumon.state.run import RunState
from gpumon.units import format_duration, format_kernel
from gpumon.views import wording
from gpumon.views.columns import Column, Grid, figure

_BUSY_PERCENT = 5


def is_busy(process: ProcessState) -> bool:
    return (process.cpu_percent or 0) >= _BUSY_PERCENT if process.pool else bool(process.doing)


def can_restart(process: ProcessState) -> bool:
    """If not, gpumon can only kill it."""
    return process.pool is None or process.cooperative


def status(process: ProcessState, now_s: float) -> str:
    if process.pool:
        return "busy" if is_busy(process) else "idle"
    if process.doing is None:
        return "starting" if process.phase == "starting" else "idle"
    verb = "restart pending" if process.phase == "retiring" else "busy"
    return f"{verb} · {format_duration(max(0, round(now_s - process.doing.time_s)))}"


def task(process: ProcessState) -> str:
    if process.pool:
        return ""
    if isinstance(doing := process.doing, TrialStarted):
        return format_kernel(doing.candidate.kernel, doing.candidate.config | doing.candidate.shape)
    return f"finalists of {format_kernel(doing.kernel, doing.shape)}" if doing else "–"


def table(state: RunState, now_s: float) -> Grid[ProcessState]:
    """The workers, or a job's processes if it has none. Those that grow come first."""
    seated = [*state.processes.workers.values()]
    others = [p for p in state.processes.alive.values() if p.series != OWN and not p.number]
    rows = seated + sorted(others, key=lambda p: -(p.rss_bytes or 0)) * bool(state.request.job)

    def tone(process: ProcessState) -> str | None:
        return "warn" if process.leaks else None

    columns: list[Column[ProcessState]] = [
        Column(
            f"{'Processes' if state.request.job else 'Workers'} ({len(rows):,})",
            lambda p: p.series if p.number else f"{p.name[:15]} {p.pid}",
            tone=tone,
        ),
        figure("RSS", lambda p: p.rss_bytes),
        Column("On", lambda p: state.gpus.label(p.gpu) if p.gpu else ""),
        figure("GPU", lambda p: p.gpu_bytes),
        Column("Trend", lambda p: wording.process_trend(p) * p.leaks, tone=tone),
        Column("State", lambda p: status(p, now_s).ljust(11) if p.number else p.role),
        Column("Doing", lambda p: task(p) if p.number else "", long="values"),
    ]
    rows = [with_found_rates(state, each) for each in rows]
    return Grid(columns, sorted(rows, key=lambda process: not process.leaks))
