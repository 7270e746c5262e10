"""The rules that a sweep's workers and a job's are both held to, as pure functions."""

import signal
from dataclasses import dataclass
from typing import Literal

from gpumon.protocol.limits import LIMITS, MAX_WORKERS, Limits, Size, Switch
from gpumon.units import GIB, format_size

WATCH, GROW, WARN, RELIEVE, KILL = 0.6, 0.7, 0.75, 0.85, 0.95
"""Shares of the job's memory limit."""
KILLED_WHOLE = 0.9
"""The share of its memory that is a job's limit, where one overrun would end all of it."""
FAR_OVER = 1.5
"""Times a worker's cap."""
_SET_BY = {"max_rss": "Max RSS (--max-rss)", "max_gpu_memory": "Max GPU (--max-gpu-memory)"}
_FASTEST_FILL_BYTES_PER_S = 8 * GIB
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
        """For each cap that applies: the figure, the cap, the cap in words, and its name."""
        gpu_cap = limits.max_gpu_memory.of(self.gpu_size_bytes) if limits.max_gpu_memory else None
        caps = (
            (self.rss_bytes, limits.max_rss_bytes, "cap", "max_rss"),
            (self.gpu_bytes, gpu_cap, "GPU cap", "max_gpu_memory"),
        )
        return [
            (size, cap, f"{format_size(cap)} {noun}", name)
            for size, cap, noun, name in caps
            if size and cap
        ]


def limits_problem(limits: Limits, fresh: Usage, backend_bytes: int = 0) -> str | None:
    """``fresh`` is a worker that has only loaded the spec."""
    if limits.workers is not None and not 1 <= limits.workers <= MAX_WORKERS:
        return f"The worker count must be from 1 to {MAX_WORKERS}."
    for name, limit in LIMITS.items():
        value = getattr(limits, name)
        amount = (value.bytes or value.share or 0) if isinstance(value, Size) else value
        if amount is not None and not isinstance(limit, Switch) and not amount > 0:
            return "A limit must be above 0."
    for size_bytes, cap_bytes, _, name in fresh.against(limits):
        if cap_bytes <= size_bytes:
            return (
                f"A cap of {format_size(cap_bytes)} cannot hold: a fresh worker already "
                f"takes {format_size(size_bytes)}. Choose a higher {_SET_BY[name]}."
            )
    least_bytes = fresh.rss_bytes + backend_bytes if fresh.rss_bytes else 0
    if limits.max_total_bytes and limits.max_total_bytes <= least_bytes:
        return (
            f"A total of {format_size(limits.max_total_bytes)} cannot hold: the backend and one "
            f"fresh worker take {format_size(least_bytes)}. Choose a higher --max-total."
        )
    return None


def over_cap(limits: Limits, usage: Usage) -> Ending | None:
    for size_bytes, cap_bytes, words, name in usage.against(limits):
        if size_bytes > cap_bytes:
            return Ending("cap", f"over the {words}", name)
    return None


def out_of_tasks(limits: Limits) -> Ending:
    return Ending("planned", f"reached max tasks ({limits.max_tasks or 0:,})", "max_tasks")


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


def next_poll_s(headroom_bytes: float, least_s: float) -> float:
    """How long memory may go unread, if it must not rise by more than this unseen."""
    return max(least_s, headroom_bytes / _FASTEST_FILL_BYTES_PER_S)
