"""What a finding may ask about a live process, beyond what its run's events say."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Lookups:
    command_of: Callable[[int], str] = lambda pid: ""
    busy_s_of: Callable[[str], float | None] = lambda source: None
    """For how long a process has worked on its task, not counting waits for a turn or a pause."""
    gpu_holders_of: Callable[[str], dict[str, int]] = lambda uuid: {}
    """What the driver says that each process holds on one GPU. Samples have only their sums."""
