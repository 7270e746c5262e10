"""A run's parts: a sweep's shards, a job's ranks, or sources that were named together."""

from collections.abc import Iterable
from dataclasses import dataclass

from gpumon.protocol.records import PartState, State
from gpumon.state.placement import PartKind

_GRAVEST_FIRST: tuple[State, ...] = ("failed", "interrupted", "stopped", "finished")


@dataclass(frozen=True)
class Part:
    kind: PartKind
    index: int
    label: str
    state: PartState
    reason: str | None = None
    place: str | None = None
    """What opens it alone. None until it has started."""
    host: str | None = None
    backend_pid: int | None = None
    starts: int = 0
    device: str | None = None
    done: int = 0
    failed: int = 0
    total: int | None = None
    left_s: float | None = None
    total_bytes: int | None = None
    peak_total_bytes: int | None = None
    limit_bytes: int | None = None
    exit_code: int | None = None


def state_of_all(states: Iterable[PartState]) -> State:
    """Live while any part is, and then the worst of their endings."""
    found = set(states)
    if "running" in found or ("queued" in found and "paused" not in found):
        return "running"
    if "paused" in found:
        return "paused"
    return next((state for state in _GRAVEST_FIRST if state in found), "interrupted")
