"""The warning that a job is near its memory limit."""

from gpumon.analysis.present import TOTAL, ceiling_of
from gpumon.backend import guard
from gpumon.backend.board import Board
from gpumon.backend.monitor import Monitor
from gpumon.protocol import Found
from gpumon.records import Evidence
from gpumon.units import format_size


class Pressure:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._is_warned = False

    def mind(self, monitor: Monitor, max_total_bytes: int | None, advice: str) -> None:
        room, total_bytes = monitor.room, monitor.total_bytes
        limit_bytes = ceiling_of(total_bytes, room.available_bytes, room.limit_bytes, max_total_bytes)
        share = total_bytes / limit_bytes if limit_bytes else 0
        self._is_warned = share >= (guard.WATCH if self._is_warned else guard.WARN)
        if not self._is_warned:
            self._board.withdraw("pressure", TOTAL)
            return
        setters = {
            max_total_bytes: "--max-total allows",
            room.limit_bytes: "its cgroup allows" if room.by_cgroup else "the machine has",
        }
        message = (
            f"The job holds {format_size(total_bytes)} of the {format_size(limit_bytes)} that "
            f"{setters.get(limit_bytes, 'other programs leave it')}."
        )
        evidence: Evidence = {"total_bytes": total_bytes, "limit_bytes": limit_bytes}
        self._board.post(Found(0, "pressure", TOTAL, message, advice, evidence=evidence))
