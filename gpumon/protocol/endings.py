"""How a run ended. Stored runs hold these, so a field may be added, but never renamed."""

from gpumon.protocol.values import Value, Whole, Word

ABNORMAL = ("exit_code", "signal", "oom_kill", "failed", "lost")
"""The other causes are ``finished``, ``stopped`` and ``detached``."""


class Survivor(Value, frozen=True):
    """A process that outlived its job, and holds GPU memory."""

    pid: Whole
    name: str
    gpu_bytes: Whole


class RunEnding(Value, frozen=True):
    cause: Word
    reason: str | None = None
    """gpumon's own explanation, where it was not the job that ended."""
    exit_code: Whole | None = None
    signal: str | None = None
    exception: str | None = None
    last_line: str | None = None
    """Of the job's errors, where there was no Python exception."""
    in_flight: tuple[str, ...] = ()
    last_step: Whole | None = None
    total_bytes: Whole | None = None
    limit_bytes: Whole | None = None
    survivors: tuple[Survivor, ...] = ()


def standing(state: str, cause: str | None) -> str:
    """A run in one word. Its stored state says less: a job that gpumon left was not stopped."""
    if cause == "detached":
        return cause
    return "died" if cause in ABNORMAL and state in ("finished", "stopped") else state
