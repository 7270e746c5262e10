"""A GPU that idles among a job's busy ones. Ranks that wait for another keep their GPUs busy."""

import math
import statistics

from gpumon.findings.lookups import Lookups
from gpumon.findings.stalls.evidence import PATIENCE_S, stacks_of, stall
from gpumon.findings.stalls.progress import IDLE_GPU_PERCENT, Progress
from gpumon.findings.words.stalls import IdleGpu
from gpumon.protocol import metrics
from gpumon.protocol.events import Event, Found, Sample
from gpumon.state.current import CurrentState
from gpumon.state.processes import ProcessState

_BUSY_PERCENT = 50
_LINGERS_S = 10.0
_FAIR_SHARE = 0.25


class IdleGpus:
    def __init__(self, current: CurrentState, lookups: Lookups, progress: Progress) -> None:
        self._current, self._lookups, self._progress = current, lookups, progress
        self._busy_s: dict[str, float] = {}
        """When each of the job's GPUs was last busy."""
        self._idle_since_s: dict[str, float] = {}

    def apply(self, event: Event) -> None:
        if isinstance(event, Sample):
            for uuid, percent in event.values.get(metrics.GPU_BUSY, {}).items():
                if percent is None or percent > IDLE_GPU_PERCENT:
                    self._idle_since_s.pop(uuid, None)
                if (percent or 0) >= _BUSY_PERCENT:
                    self._busy_s[uuid] = self._progress.now_s

    def find(self) -> list[Found]:
        now_s, own = self._progress.now_s, sorted(self._current.gpus_in_use())
        self._busy_s = {uuid: self._busy_s[uuid] for uuid in own if uuid in self._busy_s}
        percents = {uuid: self._figure(uuid, metrics.GPU_BUSY, math.inf) for uuid in own}
        busy = [uuid for uuid in own if now_s - self._busy_s.get(uuid, -math.inf) < _LINGERS_S]
        idle = [uuid for uuid in own if percents[uuid] <= IDLE_GPU_PERCENT]
        busy = [uuid for uuid in busy if uuid not in idle]
        if len(idle) > len(busy) or self._progress.excused_s == now_s:
            idle = []
        self._idle_since_s = {uuid: self._idle_since_s.get(uuid, now_s) for uuid in idle}
        return [found for uuid in idle if (found := self._judge(uuid, busy))]

    def _judge(self, uuid: str, busy: list[str]) -> Found | None:
        progress, since_s = self._progress, self._idle_since_s[uuid]
        waited_s = progress.now_s - since_s
        usual_bytes = statistics.median(self._figure(each, metrics.GPU_USED, 0) for each in busy)
        has_share = self._figure(uuid, metrics.GPU_USED, 0) >= _FAIR_SHARE * usual_bytes
        is_stray_context = uuid not in self._busy_s and not has_share
        if is_stray_context or waited_s < max(PATIENCE_S, 3 * progress.usual_gap_s):
            return None
        users = self._users_of(uuid)
        is_silent = progress.now_s - progress.advanced_s >= waited_s / 2
        label, pid = self._current.gpus.label(uuid), users[0].pid if users else None
        facts = IdleGpu(label, uuid, pid, round(waited_s), len(busy), is_silent)
        processes = [*users, *self._current.processes.alive.values()]
        return stall(label, facts, stacks_of(processes, since_s, self._lookups), is_silent)

    def _users_of(self, uuid: str) -> list[ProcessState]:
        """The one that holds most comes first."""
        held, alive = self._lookups.gpu_holders_of(uuid), self._current.processes.alive.values()
        users = [each for each in alive if each.source in held or uuid in each.allocators]
        return sorted(users, key=lambda each: -held.get(each.source, 0))

    def _figure(self, uuid: str, metric: str, unknown: float) -> float:
        figure = self._current.gpus.latest.get(uuid, {}).get(metric)
        return unknown if figure is None else figure
