"""What ``activity`` reads of a process. Findings use these on systems that have no /proc, too."""

from dataclasses import dataclass
from typing import Literal

BUSY_SHARE = 0.1

WaitKind = Literal[
    "terminal", "stream", "clients", "network", "timer", "blocked", "parent", "unknown"
]
"""``stream`` is a pipe that the job was given. ``blocked`` is a lock, a child or any other pipe.

A process that has ended waits for its ``parent``.
"""


@dataclass(frozen=True)
class Activity:
    """What one process did between two readings."""

    is_busy: bool = False
    """It took a tenth of a core or more, with its children that have ended."""
    has_computed: bool = False
    """It used the CPU for more than polling."""
    read_bytes: int = 0
    written_bytes: int = 0
    shows_io: bool = False
    """Another user's process does not, nor does any in a sandbox."""
    has_reaped: bool = False
    is_stopped: bool = False
    is_aside: bool = False
    """It read or wrote, but its first thread did neither."""


@dataclass(frozen=True)
class ThreadWait:
    """Of a process's first thread."""

    kind: WaitKind = "unknown"
    wakes: int = 0
