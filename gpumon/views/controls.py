"""What a user may do to a live run, what that asks first, and why not where it is unsafe."""

from msgspec import UNSET

from gpumon.protocol.commands import RestartJob, RestartWorkers, SetLimits
from gpumon.protocol.limits import Size
from gpumon.protocol.records import Remedy
from gpumon.state.run import RunState
from gpumon.units import format_size


def remedy_restart(remedy: Remedy) -> RestartJob | RestartWorkers | None:
    if remedy.restart_job:
        return RestartJob()
    return RestartWorkers(remedy.worker) if remedy.restart else None


def remedy_cap(remedy: Remedy) -> SetLimits | None:
    if remedy.max_gpu_bytes:
        return SetLimits(max_gpu_memory=Size(remedy.max_gpu_bytes))
    if remedy.max_rss_bytes:
        return SetLimits(workers=remedy.workers or UNSET, max_rss_bytes=remedy.max_rss_bytes)
    return None


def restart_label(remedy: Remedy) -> str:
    what = " job" if remedy.restart_job else f" worker {remedy.worker}" if remedy.worker else ""
    return f"Restart{what}"


def cap_label(remedy: Remedy, state: RunState) -> str:
    fewer = f"{remedy.workers} " * bool(remedy.workers and remedy.workers != state.limits.workers)
    return f"Cap {fewer}at {format_size(remedy.max_rss_bytes or remedy.max_gpu_bytes)}"


def restart_job_warning(name: str, state: RunState) -> str:
    lost = (
        f"{name} and every process that it started will be ended. What it has not saved is lost, "
        "and the whole command runs again from its start, with all its side effects."
    )
    kept = "No candidate has finished, so none of its work carries over."
    if state.done:
        kept = (
            f"This run keeps its {state.done:,} finished candidate{'s' * (state.done != 1)}. "
            "The job is spared timing again only those that gpumon's probe recorded."
        )
    return f"{lost}\n\n{kept}"
