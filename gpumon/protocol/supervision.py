"""What a wrapped job's supervisor and its backend say to each other. Both are of one release."""

import msgspec


class _Line(msgspec.Struct, frozen=True, tag=True):
    def encoded(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


class JobStarted(_Line, frozen=True):
    pid: int
    start_ticks: int
    oom_kills: int | None
    """The count before it started. The backend may be slower to start than the job to die."""


class Interrupted(_Line, frozen=True):
    """The user has signalled the job to end, or has stopped reading its output."""

    signal: int | None = None


class InputUsed(_Line, frozen=True):
    """The job has read from an input that a second start could not read again."""

    name: str


class JobExited(_Line, frozen=True):
    exit_code: int
    """Negative for a signal."""
    peak_rss_bytes: int | None = None
    """Of the largest process that the job waited for, or was."""
    problem: str | None = None
    """Why the job could not be started."""


class Say(_Line, frozen=True):
    """A line for the user's terminal."""

    text: str


class OpenMemory(_Line, frozen=True):
    """See ``sensors.memory_files``."""

    targets: list[tuple[int, int]]
    address: str


class Decision(_Line, frozen=True):
    """The answer to ``JobExited``."""

    again: bool
    workers: int | None = None
    is_cut_short: bool = False
    """gpumon ended the job at a limit, so even an exit code of 0 is no success."""


FromSupervisor = JobStarted | Interrupted | InputUsed | JobExited
ToSupervisor = Say | OpenMemory | Decision
