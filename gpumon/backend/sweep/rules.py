"""When a sweep's worker is replaced or killed, and what becomes of its task. Pure functions."""

from gpumon.backend.policy import FAR_OVER, Cause, Ending, Usage, out_of_tasks, over_cap
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import Status
from gpumon.units import GIB, format_duration, format_size

_MAX_OUTSIDE_KILLS = 3
_MIN_START_TIMEOUT_S = 60.0


def reason_to_retire(limits: Limits, tasks: int, usage: Usage) -> Ending | None:
    """For a worker between tasks. A fresh one never retires: its successor would be no better."""
    if tasks and (ending := over_cap(limits, usage)):
        return ending
    if limits.max_tasks and tasks >= limits.max_tasks:
        return out_of_tasks(limits)
    return None


def reason_to_kill(limits: Limits, busy_s: float, usage: Usage) -> Ending | None:
    """For a worker in the middle of a candidate."""
    for size_bytes, cap_bytes, words, name in usage.against(limits):
        if size_bytes >= FAR_OVER * cap_bytes:
            return Ending(
                "memory", f"reached {format_size(size_bytes)}, far over the {words}", name
            )
    if limits.timeout_s and busy_s > limits.timeout_s:
        return Ending("timeout", f"no result after {format_duration(limits.timeout_s)}")
    return None


def reason_to_kill_loading(limits: Limits, busy_s: float) -> Ending | None:
    """For a worker that is loading or listing the spec, which a short --timeout must not cut."""
    timeout_s = max(limits.timeout_s or float("inf"), _MIN_START_TIMEOUT_S)
    if busy_s > timeout_s:
        return Ending("timeout", f"no answer after {format_duration(timeout_s)}")
    return None


def verdict(
    cause: Cause, worker_tasks: int, worker_has_raised: bool, setbacks: int
) -> Status | None:
    """The status of a task whose worker died under it, or None to try it in a fresh one.

    A used worker may have been swollen or corrupted by its earlier candidates, one that raised may
    have left a lock held, and a signal from outside may have nothing to do with this task.
    """
    if cause == "timeout":
        return None if worker_has_raised else "timeout"
    if cause == "outside":
        return "crashed" if setbacks + 1 >= _MAX_OUTSIDE_KILLS else None
    if worker_tasks or cause == "guard":
        return None
    if cause in ("memory", "oom_killer"):
        return "out_of_memory" if setbacks else None
    return "out_of_memory" if cause == "cap" else "crashed"


def room_for_spare(room_bytes: int, fresh_rss_bytes: int) -> bool:
    return room_bytes > 3 * fresh_rss_bytes + GIB // 2
