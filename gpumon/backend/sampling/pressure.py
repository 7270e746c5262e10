"""The warning that a job is near its memory limit."""

from gpumon.backend import guard
from gpumon.backend.sampling.monitor import Monitor
from gpumon.findings.kinds import finding
from gpumon.findings.log import FindingLog
from gpumon.findings.words.host import AtLimit, LimitSetter, NearLimit
from gpumon.state.current import ceiling_of
from gpumon.state.processes import TOTAL

_SQUEEZED = 0.85


def is_squeezed(reachable_bytes: int | None, *limits: int | None) -> bool:
    """Whether other programs hold a good part of what the job's limits would allow it."""
    return (reachable_bytes or 1 << 62) < _SQUEEZED * (ceiling_of(0, None, *limits) or 0)


class Pressure:
    def __init__(self, findings: FindingLog) -> None:
        self._findings = findings
        self._is_warned = False

    def check(
        self,
        monitor: Monitor,
        max_total_bytes: int | None,
        at_limit: AtLimit,
        reachable_bytes: int | None,
    ) -> None:
        """``reachable_bytes`` is what the machine, the cgroup and other programs allow."""
        room, total_bytes = monitor.room, monitor.total_bytes
        limit_bytes = ceiling_of(0, None, reachable_bytes, max_total_bytes)
        share = total_bytes / limit_bytes if limit_bytes else 0
        self._is_warned = share >= (guard.WATCH if self._is_warned else guard.WARN)
        if not (self._is_warned and limit_bytes):
            self._findings.withdraw("pressure", TOTAL)
            return
        setter: LimitSetter = "cgroup" if room.by_cgroup else "machine"
        if limit_bytes == max_total_bytes:
            setter = "max_total"
        elif is_squeezed(reachable_bytes, room.limit_bytes, max_total_bytes):
            setter = "others"
        self._findings.post(finding(TOTAL, NearLimit(total_bytes, limit_bytes, setter, at_limit)))
