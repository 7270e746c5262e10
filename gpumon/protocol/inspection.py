"""What an inspection found: the lines whose allocations piled up in one process.

Stored runs hold these, so a field may be added, with a default, but never renamed or removed.
"""

import msgspec

from gpumon.protocol.values import Real, Value, Whole, Word

DEFAULT_INSPECTION_S = 20.0
MIN_INSPECTION_S, MAX_INSPECTION_S = 1.0, 3600.0


class SiteFrame(Value, frozen=True):
    """A frame of a stack. A native one has no ``line``."""

    file: str
    line: Whole | None
    function: str
    text: str = ""
    """The source line, for the user's own code."""


class Site(Value, frozen=True):
    """The innermost line of the user's own code, where the stack has one."""

    file: str
    line: Whole | None
    function: str
    bytes: Whole
    """By how much what it had allocated and not freed grew in the window."""
    share: Real
    """Of all the growth that was measured on the same side: the host, or the GPUs."""
    region: Word
    text: str = ""
    library: str | None = None
    """The installed package that the line calls, if the memory was allocated in there."""
    version: str | None = None
    stack: tuple[SiteFrame, ...] = ()
    """The one that kept most, innermost call first."""

    @property
    def is_on_gpu(self) -> bool:
        return self.region.startswith("gpu_")


class CensusRow(Value, frozen=True):
    """A type of object, or one sort of tensor, of which there are more than before."""

    name: str
    count: Whole
    """How many more."""
    bytes: Whole | None = None
    """This and the rest are for tensors."""
    shape: tuple[Whole, ...] | None = None
    dtype: str | None = None
    device: str | None = None
    holds_graph: bool = False


class Inspection(Value, frozen=True):
    pid: Whole
    name: str
    """Of the process, as a sentence begins with it."""
    worker: Whole | None = None
    duration_s: Real = 0.0
    """For how long it was really traced."""
    tracers: tuple[str, ...] = ()
    """Such as ``memray 1.21.1``, ``tracemalloc`` and ``PyTorch 2.14.1``."""
    sites: tuple[Site, ...] = ()
    """Largest first."""
    census: tuple[CensusRow, ...] = ()
    growth: dict[str, Whole] = msgspec.field(default_factory=dict)
    """Bytes by region, for those that grew steadily in the window."""
    note: str = ""
    """Whole sentences on what was not traced, or why the window was cut short."""
    problem: str | None = None
    """A sentence, if nothing was traced at all."""
    part: str | None = None
    """The title of its shard or rank, where several are read as one run."""
