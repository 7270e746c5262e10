"""What earlier backends of this run recorded, as far as a resume needs it."""

from dataclasses import dataclass

from gpumon.backend.sweep.schedule import Schedule
from gpumon.backend.sweep.shards import Shard
from gpumon.protocol.events import Began, LimitsChanged, Planned, ProcessStarted, StateChanged
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import LIVE_STATES, State
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.reader import FolderReader
from gpumon.state.findings import Findings
from gpumon.state.progress import WorkClock


@dataclass
class History:
    schedule: Schedule
    limits: Limits
    clock: WorkClock
    findings: Findings
    planned: Planned | None = None
    state: State = "interrupted"
    is_resume: bool = False
    last_s: float = 0.0
    processes: int = 0


def read_history(folder: RunFolder) -> History:
    request = folder.meta.request
    is_shard = request.parts is not None and request.part is not None
    shard = Shard(request.part or 0, request.parts or 1) if is_shard else None
    schedule = Schedule(request.trials, shard)
    history = History(schedule, request.limits, WorkClock(), Findings())
    for event in FolderReader(folder.path, samples=False).events():
        history.last_s = max(history.last_s, event.time_s)
        history.schedule.recall(event)
        history.clock.apply(event)
        history.findings.apply(event)
        if isinstance(event, Began):
            history.is_resume, history.state = True, "interrupted"
        elif isinstance(event, StateChanged) and event.state not in LIVE_STATES:
            history.state = event.state
        elif isinstance(event, Planned):
            history.planned = event
        elif isinstance(event, LimitsChanged):
            history.limits = event.limits
        elif isinstance(event, ProcessStarted):
            history.processes = max(history.processes, int(event.source[1:]))
    return history
