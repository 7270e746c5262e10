"""The pool's rules, as pure functions."""

import signal
from dataclasses import dataclass
from typing import Literal

from gpumon.protocol import MAX_WORKERS, Limits, Status
from gpumon.units import GIB, format_duration, format_size

KILL_FACTOR = 1.5
_MAX_OUTSIDE_KILLS = 3
_MIN_START_TIMEOUT_S = 60.0
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

Cause = Literal[
    "planned", "quiet", "cap", "memory", "timeout", "oom_killer", "outside", "crash", "refused"
]


@dataclass(frozen=True)
class Ending:
    """Why a worker ends. A ``planned`` or ``quiet`` end is no fault of its task's.

    ``cap`` is an orderly end over --max-rss, and ``memory`` a kill far over it.
    """

    cause: Cause
    reason: str

    @property
    def is_orderly(self) -> bool:
        return self.cause in ("planned", "quiet", "cap")


def default_workers(device: str | None, gpus: int, cores: int) -> int:
    """Two to a device, so that one compiles while the other is timed. More where nothing is."""
    wanted = 8 if device in ("target", "interpreter") else 2 * max(1, gpus)
    return max(1, gpus, min(wanted, cores))


def limits_problem(limits: Limits, fresh_rss_bytes: int | None) -> str | None:
    if limits.workers is not None and not 1 <= limits.workers <= MAX_WORKERS:
        return f"The worker count must be from 1 to {MAX_WORKERS}."
    others = (limits.max_tasks, limits.max_rss_bytes, limits.timeout_s)
    if any(value is not None and not value > 0 for value in others):
        return "A limit must be above 0."
    if limits.max_rss_bytes and fresh_rss_bytes and limits.max_rss_bytes <= fresh_rss_bytes:
        return (
            f"A cap of {format_size(limits.max_rss_bytes)} cannot hold: a fresh worker already "
            f"takes {format_size(fresh_rss_bytes)}. Choose a higher Max RSS (--max-rss)."
        )
    return None


def over_cap(limits: Limits, rss_bytes: int | None) -> Ending | None:
    if limits.max_rss_bytes and (rss_bytes or 0) > limits.max_rss_bytes:
        return Ending("cap", f"over the {format_size(limits.max_rss_bytes)} cap")
    return None


def reason_to_retire(limits: Limits, tasks: int, rss_bytes: int | None) -> Ending | None:
    """For a worker between tasks. A fresh one never retires: its successor would be no better."""
    if tasks and (ending := over_cap(limits, rss_bytes)):
        return ending
    if limits.max_tasks and tasks >= limits.max_tasks:
        return Ending("planned", f"reached max tasks ({limits.max_tasks:,})")
    return None


def reason_to_kill(limits: Limits, busy_s: float, rss_bytes: int | None) -> Ending | None:
    """For a worker in the middle of a candidate."""
    if limits.max_rss_bytes and (rss_bytes or 0) >= KILL_FACTOR * limits.max_rss_bytes:
        cap = format_size(limits.max_rss_bytes)
        return Ending("memory", f"reached {format_size(rss_bytes)}, far over the {cap} cap")
    if limits.timeout_s and busy_s > limits.timeout_s:
        return Ending("timeout", f"no result after {format_duration(limits.timeout_s)}")
    return None


def reason_to_kill_loading(limits: Limits, busy_s: float) -> Ending | None:
    """For a worker that is loading or listing the spec, which a short --timeout must not cut."""
    timeout_s = max(limits.timeout_s or float("inf"), _MIN_START_TIMEOUT_S)
    if busy_s > timeout_s:
        return Ending("timeout", f"no answer after {format_duration(timeout_s)}")
    return None


def signal_name(exit_code: int | None) -> str | None:
    if exit_code is None or exit_code >= 0:
        return None
    try:
        return signal.Signals(-exit_code).name
    except ValueError:
        return f"signal {-exit_code}"


def unplanned_ending(exit_code: int, oom_killer_struck: bool) -> Ending:
    if exit_code >= 0:
        return Ending("crash", f"exited with code {exit_code}")
    if -exit_code == signal.SIGKILL and oom_killer_struck:
        return Ending("oom_killer", "killed by the kernel's OOM killer")
    cause: Cause = "outside" if -exit_code in _FROM_OUTSIDE else "crash"
    return Ending(cause, f"killed by {signal_name(exit_code)}")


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
    if worker_tasks:
        return None
    if cause in ("memory", "oom_killer"):
        return "out_of_memory" if setbacks else None
    return "out_of_memory" if cause == "cap" else "crashed"


def room_for_spare(available_bytes: int | None, fresh_rss_bytes: int) -> bool:
    return available_bytes is not None and available_bytes > 4 * fresh_rss_bytes + GIB
