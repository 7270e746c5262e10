"""The pool's rules, as pure functions."""

import signal
from dataclasses import dataclass
from typing import Literal

from gpumon.protocol.limits import MAX_WORKERS, Limits
from gpumon.protocol.records import Status
from gpumon.units import GIB, format_duration, format_size

KILL_FACTOR = 1.5
WORKERS_A_DEVICE = 2
"""So that one compiles while the other is timed."""
_FASTEST_FILL_BYTES_PER_S = 8 * GIB
_MAX_OUTSIDE_KILLS = 3
_MIN_START_TIMEOUT_S = 60.0
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

Cause = Literal[
    "planned",
    "quiet",
    "cap",
    "memory",
    "guard",
    "timeout",
    "oom_killer",
    "outside",
    "crash",
    "refused",
]


@dataclass(frozen=True)
class Ending:
    """Why a worker ends. A ``planned`` or ``quiet`` end is no fault of its task's.

    ``cap`` is an orderly end over a cap, and ``memory`` a kill far over one. ``guard`` is a kill
    because all the workers together hold too much.
    """

    cause: Cause
    reason: str
    code: str | None = None
    """For the notice of the end."""

    @property
    def is_orderly(self) -> bool:
        return self.cause in ("planned", "quiet", "cap")


QUIET = Ending("quiet", "no longer needed")
ON_REQUEST = Ending("planned", "on request", "on_request")


@dataclass(frozen=True)
class Usage:
    """A worker's memory, and the size of its GPU."""

    rss_bytes: int | None = None
    gpu_bytes: int | None = None
    gpu_size_bytes: int | None = None

    def against(self, limits: Limits) -> list[tuple[int, int, str, str]]:
        """For each cap that applies: the figure, the cap, the cap in words, and what sets it."""
        gpu_cap = limits.max_gpu_memory.of(self.gpu_size_bytes) if limits.max_gpu_memory else None
        caps = (
            (self.rss_bytes, limits.max_rss_bytes, "cap", "Max RSS (--max-rss)"),
            (self.gpu_bytes, gpu_cap, "GPU cap", "Max GPU (--max-gpu-memory)"),
        )
        return [
            (n, cap, f"{format_size(cap)} {name}", by) for n, cap, name, by in caps if n and cap
        ]


def default_workers(device: str | None, gpus: int, cores: int) -> int:
    """More where nothing is timed."""
    wanted = 8 if device in ("target", "interpreter") else WORKERS_A_DEVICE * max(1, gpus)
    return max(1, gpus, min(wanted, cores))


def limits_problem(limits: Limits, fresh: Usage, backend_bytes: int = 0) -> str | None:
    """``fresh`` is a worker that has only loaded the spec."""
    if limits.workers is not None and not 1 <= limits.workers <= MAX_WORKERS:
        return f"The worker count must be from 1 to {MAX_WORKERS}."
    gpu = limits.max_gpu_memory
    others = (limits.max_tasks, limits.max_rss_bytes, limits.timeout_s, limits.max_total_bytes)
    others_and_gpu = (*others, (gpu.bytes or gpu.share or 0) if gpu else None)
    if any(value is not None and not value > 0 for value in others_and_gpu):
        return "A limit must be above 0."
    for size_bytes, cap_bytes, _, option in fresh.against(limits):
        if cap_bytes <= size_bytes:
            return (
                f"A cap of {format_size(cap_bytes)} cannot hold: a fresh worker already "
                f"takes {format_size(size_bytes)}. Choose a higher {option}."
            )
    least_bytes = fresh.rss_bytes + backend_bytes if fresh.rss_bytes else 0
    if limits.max_total_bytes and limits.max_total_bytes <= least_bytes:
        return (
            f"A total of {format_size(limits.max_total_bytes)} cannot hold: the backend and one "
            f"fresh worker take {format_size(least_bytes)}. Choose a higher --max-total."
        )
    return None


def over_cap(limits: Limits, usage: Usage) -> Ending | None:
    for size_bytes, cap_bytes, words, _ in usage.against(limits):
        if size_bytes > cap_bytes:
            return Ending("cap", f"over the {words}")
    return None


def reason_to_retire(limits: Limits, tasks: int, usage: Usage) -> Ending | None:
    """For a worker between tasks. A fresh one never retires: its successor would be no better."""
    if tasks and (ending := over_cap(limits, usage)):
        return ending
    if limits.max_tasks and tasks >= limits.max_tasks:
        return Ending("planned", f"reached max tasks ({limits.max_tasks:,})")
    return None


def reason_to_kill(limits: Limits, busy_s: float, usage: Usage) -> Ending | None:
    """For a worker in the middle of a candidate."""
    for size_bytes, cap_bytes, words, _ in usage.against(limits):
        if size_bytes >= KILL_FACTOR * cap_bytes:
            return Ending("memory", f"reached {format_size(size_bytes)}, far over the {words}")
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
        return Ending("oom_killer", "killed by the kernel's OOM killer", "oom_killer")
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
    if worker_tasks or cause == "guard":
        return None
    if cause in ("memory", "oom_killer"):
        return "out_of_memory" if setbacks else None
    return "out_of_memory" if cause == "cap" else "crashed"


def room_for_spare(room_bytes: int, fresh_rss_bytes: int) -> bool:
    return room_bytes > 3 * fresh_rss_bytes + GIB // 2


def next_poll_s(headroom_bytes: float, least_s: float) -> float:
    """How long memory may go unread, if it must not rise by more than this unseen."""
    return max(least_s, headroom_bytes / _FASTEST_FILL_BYTES_PER_S)
