"""The names in a ``Sample``. Stored runs and exports hold them, so none may change."""

from typing import NamedTuple

# Of a process, by its source.
RSS = "rss_bytes"
CPU = "cpu_percent"
PROCESS_GPU = "gpu_process_bytes"
OPEN_FILES = "open_files"
FILE_LIMIT = "open_files_limit"

# Of a process and of JOB, once the job has any. The mount's figures are of HOST.
SHM, MEMFD = "shm_bytes", "memfd_bytes"
SHM_SIZE, SHM_FREE = "shm_size_bytes", "shm_free_bytes"

# Of JOB, the whole tree, or of HOST.
JOB, HOST = "job", "host"
PSS = "pss_bytes"
SWAP = "swap_bytes"
AVAILABLE = "available_bytes"
LIMIT = "limit_bytes"
OOM_KILLS = "oom_kills"


class HostMetric(NamedTuple):
    """A row here puts a sampled metric in the state, in merged runs and in every view."""

    name: str
    source: str
    """The figures of JOB add up over shards, and those of HOST do not."""
    reports: tuple[str, ...] = ("latest",)
    """What ``report --json`` has of it: the latest, as NAME, and the peak, as peak_NAME."""
    label: str | None = None
    """With one, it is shown beside the host's memory while it is not 0."""
    is_plotted: bool = False
    """Whether it has a curve among the host's memory. It must then be in bytes."""


OF_HOST = (
    HostMetric(LIMIT, HOST, reports=()),
    HostMetric(AVAILABLE, HOST),
    HostMetric(SWAP, JOB, reports=("peak",), label="In swap"),
    HostMetric(OOM_KILLS, HOST),
)

# Of a GPU, by its UUID.
GPU_USED = "gpu_used_bytes"
GPU_JOB = "gpu_job_bytes"
GPU_OTHERS = "gpu_other_processes"
GPU_BUSY = "gpu_utilisation_percent"
GPU_TEMPERATURE = "gpu_temperature_c"
GPU_POWER = "gpu_power_w"
GPU_CLOCK = "gpu_clock_mhz"
GPU_MEMORY_CLOCK = "gpu_memory_clock_mhz"
GPU_THROTTLE = "gpu_throttle"
OF_GPUS = (
    *(GPU_USED, GPU_JOB, GPU_OTHERS, GPU_BUSY, GPU_TEMPERATURE),
    *(GPU_POWER, GPU_CLOCK, GPU_MEMORY_CLOCK, GPU_THROTTLE),
)
PLOTTED_OF_GPUS = (GPU_USED, GPU_JOB, GPU_BUSY, GPU_TEMPERATURE, GPU_POWER, GPU_THROTTLE)

# Of a process on one GPU, as the driver counts it, by "SOURCE@UUID".
GPU_HELD = "gpu_held_bytes"

# Of PyTorch's allocator, by "SOURCE@UUID".
ALLOCATED = "allocated_bytes"
ACTIVE = "active_bytes"
RESERVED = "reserved_bytes"
INACTIVE_SPLIT = "inactive_split_bytes"
RETRIES = "alloc_retries"
OOMS = "alloc_ooms"
OF_ALLOCATORS = (ALLOCATED, ACTIVE, RESERVED, INACTIVE_SPLIT, RETRIES, OOMS)

WAITING = "waiting_bytes"
"""Active minus allocated. It is judged, but not stored."""
TRACE = "bytes"
"""A column of another tool's log."""
JUDGED = (RSS, PSS, GPU_USED, GPU_JOB, PROCESS_GPU, OPEN_FILES, SHM, MEMFD)
WEIGHTS = {OPEN_FILES: 512 << 10}
"""The detector judges bytes, so a count is weighed: 32 more files are the least that can leak."""

# The bits of GPU_THROTTLE. They are NVML's, and AMD's reasons are mapped to them.
POWER_CAP, HARDWARE, HEAT, HARDWARE_HEAT, POWER_BRAKE = 0x4, 0x8, 0x20, 0x40, 0x80
SLOWDOWNS = HARDWARE | HEAT | HARDWARE_HEAT | POWER_BRAKE
"""The power cap is no slowdown: it is how a busy GPU normally runs."""
_REASONS = {
    HEAT | HARDWARE_HEAT: "heat",
    POWER_CAP: "power cap",
    POWER_BRAKE: "power brake",
    HARDWARE: "hardware slowdown",
}

Figures = dict[str, int | float | None]
"""Readings by metric, or by source."""
Readings = dict[str, Figures]


def throttle_reasons(bits: int) -> str:
    return ", ".join(reason for mask, reason in _REASONS.items() if bits & mask)


def is_noisy(time_ms: float | None, spread_ms: float | None) -> bool:
    """Whether the middle half of a timing's samples spans half of its median, or more."""
    return bool(spread_ms) and 2 * (spread_ms or 0) >= (time_ms or 0)
