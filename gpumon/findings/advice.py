"""The sentences of a leak, and the limits that would contain it."""

import math

from gpumon.protocol.records import Forecast
from gpumon.state.present import ProcessState
from gpumon.units import GIB, MIB, format_duration, format_size

_USABLE = 0.7
_ROOM_TO_GROW = 1.25
_NEVER_S = 365 * 86400


def rate_in_words(bytes_per_s: float, bytes_per_trial: float | None) -> str:
    per_trial = f" ({format_size(bytes_per_trial)} a trial)" if bytes_per_trial else ""
    return f"{format_size(bytes_per_s * 3600)} an hour{per_trial}"


def who_leaks(processes: list[ProcessState]) -> str:
    """``Workers 1 and 3 leak``, or ``python (PID 8) leaks``."""
    first, count = processes[0], len(processes)
    numbers = [str(number) for number in sorted(each.number or 0 for each in processes)]
    if all(each.role in ("worker", "spare") for each in processes):
        if count > 4 or (count > 1 and "0" in numbers):
            return f"{count} workers leak"
        listed = f"Workers {', '.join(numbers[:-1])} and {numbers[-1]} leak"
        return listed if count > 1 else f"{first.series} leaks"
    if count > 1:
        return f"{count} processes, such as {first.name} (PID {first.pid}), leak"
    return (
        "The backend leaks" if first.role == "backend" else f"{first.name} (PID {first.pid}) leaks"
    )


def roughly(seconds: float) -> str:
    """A forecast has two figures at best."""
    if seconds > _NEVER_S:
        return "over a year"
    steps = ((60, 1), (300, 10), (3600, 60), (6 * 3600, 600), (2 * 86400, 3600), (math.inf, 86400))
    step = next(step for below, step in steps if seconds < below)
    return format_duration(max(step, round(seconds / step) * step))


def forecast_in_words(forecast: Forecast | None, what: str) -> str:
    if forecast is None:
        return ""
    limit = f"{what} reaches its limit of {format_size(forecast.limit_bytes)}"
    if forecast.level_bytes >= forecast.limit_bytes:
        return (
            f" {what[0].upper()}{what[1:]} is at its limit of {format_size(forecast.limit_bytes)}."
        )
    rates = (forecast.bytes_per_s, forecast.high_bytes_per_s, forecast.low_bytes_per_s)
    likely, soonest, latest = (roughly(forecast.reached_in_s(rate)) for rate in rates)
    span = "" if soonest == latest else f" ({soonest} to {latest})"
    return f" At this rate, {limit} in {likely}{span}."


def round_down(size_bytes: float) -> int:
    """To a size that people would type."""
    step = next(each for each in (GIB, 128 * MIB, 16 * MIB, MIB, 1) if size_bytes >= 4 * each)
    return int(size_bytes // step * step)


def fitting_cap(
    ceiling_bytes: float, others_bytes: float, fresh_bytes: float, peak_bytes: float, workers: int
) -> tuple[int, int] | None:
    """The most workers, up to ``workers``, that fit the limit, and the cap to give them.

    A worker retires only after its candidate, so it may hold its cap plus that candidate's peak.
    The cap also leaves it room to work, and keeps such a peak under the kill at 1.5 times.
    """
    least_bytes = max(_ROOM_TO_GROW * (fresh_bytes + peak_bytes), 2 * peak_bytes, MIB)
    for count in range(workers, 0, -1):
        cap_bytes = (_USABLE * ceiling_bytes - others_bytes) / count - peak_bytes
        if cap_bytes >= least_bytes:
            rounded = round_down(cap_bytes)
            return count, rounded if rounded >= least_bytes else int(cap_bytes // MIB * MIB)
    return None
