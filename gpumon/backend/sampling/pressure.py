"""The warning that a job is near its memory limit."""

from gpumon.backend import guard
from gpumon.backend.board import Board
from gpumon.backend.sampling.monitor import Monitor
from gpumon.protocol.events import Found
from gpumon.protocol.records import Evidence
from gpumon.state.present import TOTAL, ceiling_of
from gpumon.units import format_size

_SQUEEZED = 0.85


def is_squeezed(reachable_bytes: int | None, *limits: int | None) -> bool:
    """Whether other programs hold a good part of what the job's limits would allow it."""
    return (reachable_bytes or 1 << 62) < _SQUEEZED * (ceiling_of(0, None, *limits) or 0)


class Pressure:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._is_warned = False

    def mind(
        self,
        monitor: Monitor,
        max_total_bytes: int | None,
        advice: str,
        reachable_bytes: int | None,
    ) -> None:
        """``reachable_bytes`` is what the machine, the cgroup and other programs allow."""
        room, total_bytes = monitor.room, monitor.total_bytes
        limit_bytes = ceiling_of(0, None, reachable_bytes, max_total_bytes)
        share = total_bytes / limit_bytes if limit_bytes else 0
        self._is_warned = share >= (guard.WATCH if self._is_warned else guard.WARN)
        if not self._is_warned:
            self._board.withdraw("pressure", TOTAL)
            return
        setter = "its cgroup allows" if room.by_cgroup else "the machine has"
        if limit_bytes == max_total_bytes:
            setter = "--max-total allows"
        elif is_squeezed(reachable_bytes, room.limit_bytes, max_total_bytes):
            setter = "other programs leave it"
        held = f"{format_size(total_bytes)} of the {format_size(limit_bytes)}"
        message = f"The job holds {held} that {setter}."
        evidence: Evidence = {"total_bytes": total_bytes, "limit_bytes": limit_bytes}
        self._board.post(Found(0, "pressure", TOTAL, message, advice, evidence=evidence))
