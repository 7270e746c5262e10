"""Measures whether each cap holds. What is done for a cap is counted from its notices."""

import time
from collections.abc import Iterator

from gpumon.backend import policy
from gpumon.backend.context import RunContext
from gpumon.findings.kinds import finding
from gpumon.findings.words.caps import CapBreach, Why
from gpumon.protocol.events import CapMeasured, Found
from gpumon.protocol.limits import option_of
from gpumon.state.processes import ProcessState

KEEPER = "keeper"
_PLAIN_WORKERS = {"fork", "multiprocessing"}
_OVER_PATIENCE_S = 20.0
_POOL_PATIENCE_S = 30.0  # a pool's worker speaks only after its imports and its initializer
_KINDS: dict[Why, str] = {"no_pool": "outside", "no_tasks": "outside", "declined": "declined"}
_TELLING: tuple[Why, ...] = ("no_tasks", "unseen", "no_pool", "one_task", "fresh", "declined")
"""From the reason that says least to the one that says most."""


def _rank(breach: CapBreach) -> tuple[int, int]:
    return _TELLING.index(breach.why) if breach.why in _TELLING else 0, breach.peak_bytes or 0


def _named(process: ProcessState) -> str:
    return f"{process.label} (PID {process.pid})"


class CapMeter:
    """A breach stands until its cap is changed, since the cap did not hold for the whole time."""

    def __init__(self, context: RunContext) -> None:
        self._recorder, self._current = context.recorder, context.current
        self._findings = context.findings
        self._values: dict[str, tuple[object, bool]] = {}
        self._breaches: dict[str, CapBreach] = {}
        self._excused: dict[str, set[str]] = {}
        """For a cap that was changed live: the processes that had grown under the old one."""
        self._over_since_s: float | None = None
        self._has_known_pool = False
        self._has_workers_since_s: float | None = None

    def follow_limits(self) -> None:
        limits = self._current.limits
        values = {name: (value, limits.stateless_workers) for name, value in limits.caps.items()}
        for name in self._values.keys() | values.keys():
            if self._values.get(name) != values.get(name):
                self._breaches.pop(name, None)
                if self._values or limits != self._current.request.limits:
                    self._excused[name] = set(self._current.processes.alive)
                if name in values:
                    self._recorder.record(CapMeasured(self._recorder.now(), name))
        self._values = values

    def measure_processes(self) -> None:
        """Of another program's job. A sweep kills a worker that is far over a cap."""
        current = self._current
        if not (current.limits.max_rss_bytes or current.limits.max_gpu_memory):
            return
        in_use = current.gpus_in_use()
        sizes = [card.total_bytes for card in current.gpus.cards.values() if card.uuid in in_use]
        size_bytes = min(filter(None, sizes), default=None)
        for each in current.processes.alive.values():
            if each.name != KEEPER and not each.is_own_worker:
                self.measure(each, policy.Usage(each.rss_bytes, each.gpu_bytes, size_bytes))

    def measure_tasks(self, is_over: bool = False) -> None:
        """Nothing counts the tasks of a DataLoader's workers, say, so none would reach the cap."""
        current, job = self._current, self._current.request.job
        if self._has_known_pool or not current.limits.max_tasks or (job and job.tune):
            return
        since_s = self._has_workers_since_s
        if since_s is None:
            pools = {each.pool for each in current.processes.workers.values()}
            self._has_workers_since_s = current.time_s if pools & _PLAIN_WORKERS else None
        elif is_over or current.time_s - since_s > _POOL_PATIENCE_S:
            self._note(CapBreach("max_tasks", "no_tasks"))

    def note_known_pool(self) -> None:
        self._has_known_pool = True
        if (breach := self._breaches.get("max_tasks")) and breach.why == "no_tasks":
            del self._breaches["max_tasks"]
            self._recorder.record(CapMeasured(self._recorder.now(), "max_tasks"))

    def measure(self, process: ProcessState, usage: policy.Usage, is_fresh: bool = False) -> None:
        for size_bytes, cap_bytes, _, name in usage.against(self._current.limits):
            is_far = size_bytes > policy.FAR_OVER * cap_bytes
            why: Why = "fresh" if is_fresh else "one_task" if process.cooperative else "no_pool"
            if why == "one_task" and (not is_far or process.source in self._excused.get(name, ())):
                continue
            if size_bytes > cap_bytes:
                self._note(CapBreach(name, why, cap_bytes, size_bytes, _named(process)))

    def note_declined(self, name: str, process: ProcessState | None, why: str, remedy: str) -> None:
        limit_bytes = self._current.limits.max_rss_bytes if name == "max_rss" else None
        who = _named(process) if process else "a worker"
        self._note(CapBreach(name, "declined", limit_bytes, None, who, why, remedy))

    def note_peak(self, peak_bytes: int) -> None:
        """The kernel's figure for a job that has ended, which no sample may have caught."""
        self.follow_limits()
        cap_bytes, cap = self._current.limits.max_rss_bytes, self._current.caps.known.get("max_rss")
        if cap is None or cap_bytes is None or "max_rss" in self._excused:
            return
        if peak_bytes > cap_bytes * (policy.FAR_OVER if cap.acted else 1):
            self._note(CapBreach("max_rss", "unseen", cap_bytes, peak_bytes))

    def measure_total(self, held_bytes: int, is_acted_on: bool) -> None:
        """What gpumon does at the limit is given a while to work."""
        limit_bytes, now_s = self._current.limits.max_total_bytes, time.monotonic()
        if not limit_bytes or held_bytes <= limit_bytes or self._current.state != "running":
            self._over_since_s = None
            return
        self._over_since_s = self._over_since_s or now_s
        if not is_acted_on or now_s - self._over_since_s > _OVER_PATIENCE_S:
            why: Why = "still_over" if is_acted_on or not self._current.request.job else "no_action"
            self._note(CapBreach("max_total", why, limit_bytes, held_bytes))

    def findings(self) -> Iterator[Found]:
        return map(_found, self._breaches.values())

    def _note(self, breach: CapBreach) -> None:
        self.follow_limits()
        known = self._breaches.get(breach.cap)
        if breach.cap not in self._values or (known and _rank(known) >= _rank(breach)):
            return
        self._breaches[breach.cap] = breach
        if known is None or known.why != breach.why:
            kind = _KINDS.get(breach.why, "beyond")
            self._recorder.record(CapMeasured(self._recorder.now(), breach.cap, kind))
            self._findings.post(_found(breach))


def _found(breach: CapBreach) -> Found:
    return finding(option_of(breach.cap), breach)
