"""Telling a job's GPU memory from other people's, without trusting the wrong PIDs."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from gpumon.protocol import metrics
from gpumon.sensors.readings import GpuReading
from gpumon.units import GIB

FOREIGN_PIDS = "The driver's PIDs are not this container's, so it cannot say whose GPU memory it is"
NO_FIGURES = "The driver does not say how much GPU memory each process has"
_NEGLIGIBLE_SHARE = 0.05


@dataclass(frozen=True)
class Shares:
    """``job_bytes`` is None where it cannot be known, and ``why_not`` then says why."""

    by_pid: dict[int, int | None]
    job_bytes: int | None = None
    why_not: str | None = None
    others: int | None = None
    """How many other processes use the GPU."""


def attribute(
    listed: dict[int, int | None] | None,
    ours: Container[int],
    users: set[int],
    exists: Callable[[int], bool],
    in_container: bool,
) -> Shares:
    """``users`` are those of our processes that are known to hold memory on this GPU."""
    if listed is None:
        return Shares({}, why_not=NO_FIGURES)
    mine = {pid: size for pid, size in listed.items() if pid in ours}
    others = [pid for pid in listed if pid and pid not in mine]
    if not all(map(exists, others)) and (in_container or not mine):
        # These are the host's PIDs, so any that matches one of ours does so by chance.
        return Shares({}, why_not=FOREIGN_PIDS if in_container or users else None)
    if None in mine.values() or (users and not mine):
        return Shares(mine, why_not=NO_FIGURES, others=len(others))
    return Shares(mine, sum(size or 0 for size in mine.values()), others=len(others))


def lists_another(reading: GpuReading, shares: Shares, contexts: int) -> bool | None:
    """Whether another program computes on the GPU. One that only draws a screen does not.

    ``contexts`` is the most that the job can have there. None if the driver does not list ours.
    """
    listed = {pid for pid in reading.by_pid or () if pid} - set(reading.displays)
    if shares.by_pid or shares.job_bytes is not None:
        return bool(listed - shares.by_pid.keys())
    is_told = listed or (not contexts and reading.values.get(metrics.GPU_USED) is not None)
    return len(listed) > contexts if is_told else None


def hides_another(reading: GpuReading, shares: Shares, contexts: int) -> bool:
    """Whether much is in use that is neither the job's nor a screen's, as a container sees it."""
    used_bytes, job_bytes = reading.values.get(metrics.GPU_USED), shares.job_bytes
    if used_bytes is None or (job_bytes is None and contexts):
        return False
    drawn_bytes = sum((reading.by_pid or {}).get(pid) or 0 for pid in reading.displays)
    least_bytes = max(GIB, _NEGLIGIBLE_SHARE * (reading.gpu.total_bytes or 0))
    return used_bytes - (job_bytes or 0) - drawn_bytes > least_bytes
