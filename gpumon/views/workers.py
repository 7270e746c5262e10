"""What each live worker is doing."""

from gpumon.protocol.events import TrialStarted
from gpumon.state.processes import ProcessState
from gpumon.units import format_duration, format_kernel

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
