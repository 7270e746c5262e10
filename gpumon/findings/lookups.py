"""What a finding may ask about a live process, beyond what its run's events say."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpumon.sensors.signs import Activity, ThreadWait
from gpumon.sensors.stacks.listing import Stacks


@dataclass(frozen=True)
class Lookups:
    command_of: Callable[[int], str] = lambda pid: ""
    busy_s_of: Callable[[str], float | None] = lambda source: None
    """For how long a process has worked on its task, not counting waits for a turn or a pause."""
    gpu_holders_of: Callable[[str], dict[str, int]] = lambda uuid: {}
    """What the driver says that each process holds on one GPU. Samples have only their sums."""
    meter_of: Callable[[int], Callable[[], Activity]] = lambda pid: Activity
    """A new meter. Each call of it tells what the process has done since the last."""
    wait_of: Callable[[int, int], ThreadWait] = lambda pid, root_pid: ThreadWait()
    printed_bytes: Callable[[], int | None] = lambda: None
    """It changes when the job prints. It is None if gpumon cannot see the job's output."""
    stacks_of: Callable[[Sequence[int], float], Stacks] = lambda pids, since_s: Stacks()
    """They are read once for each stall, which is known by the time of its beginning."""
    droppable_bytes: Callable[[], int] = lambda: 0
    """The part of the job's total that is pages of files, which the kernel can take back."""
    pattern_of: Callable[[str, int | None], str | None] = lambda metric, pid: None
    """What most of the newest files that a metric counts are called."""
    shares_of: Callable[[int, float], dict[str, float]] = lambda pid, since_s: {}
    """The share of a process's growth that each kind of memory has, largest first."""
