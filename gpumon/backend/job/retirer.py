"""Asking a wrapped job's pool workers to retire. They do so themselves, between two tasks."""

import errno
import time

import msgspec

from gpumon.backend import control, policy
from gpumon.backend.context import RunContext
from gpumon.backend.job.messages import Kept, PoolWorker, Retired
from gpumon.backend.job.monitor import JobMonitor
from gpumon.backend.job.probes import Probe, Probes
from gpumon.backend.policy import ON_REQUEST, Ending
from gpumon.backend.recorder import Freed
from gpumon.backend.sampling.gpu_watch import GpuWatch
from gpumon.findings.kinds import finding
from gpumon.findings.words.caps import WorkerKept
from gpumon.protocol.commands import Reply, RestartWorkers
from gpumon.protocol.limits import CAPS
from gpumon.protocol.records import CONTROL_FILE
from gpumon.runlog.files import write_whole
from gpumon.state.processes import ProcessState
from gpumon.units import format_size

_WORTH_A_RESTART = 0.05


class Retirer:
    def __init__(
        self, context: RunContext, monitor: JobMonitor, gpus: GpuWatch, probes: Probes
    ) -> None:
        self._recorder, self._current = context.recorder, context.current
        self._monitor, self._gpus, self._probes = monitor, gpus, probes
        self._findings = context.findings
        self._path = context.children.scratch / CONTROL_FILE
        self._asked: dict[int, tuple[float, Ending]] = {}
        """By PID: when, and why."""
        self._all_before_s: float | None = None
        self.is_unpublished = False
        self._forked_with_bytes: dict[int, int] = {}
        """By PID: what a worker began with, which stays with its parent."""

    def publish(self) -> None:
        members = self._monitor.tree.members
        self._asked = {pid: each for pid, each in self._asked.items() if pid in members}
        orders = {
            **self._current.limits.for_probes,
            "retire": {pid: asked_s for pid, (asked_s, _) in self._asked.items()},
            "retire_all_before": self._all_before_s,
        }
        try:
            write_whole(self._path, msgspec.json.encode(orders))
        except OSError as error:
            if not self.is_unpublished and error.errno in (errno.ENOSPC, errno.EDQUOT):
                message = f"Cannot write to {self._path.parent}: {error.strerror}. Until there is"
                message += " room, the job's workers hear of no new cap or restart."
                self._recorder.notice("disk", message, "temp folder full")
            self.is_unpublished = True
        else:
            self.is_unpublished = False

    def restart(self, command: RestartWorkers) -> Reply | None:
        """None if the worker in question cannot be asked, or is to be killed."""
        if command.force:
            return None
        workers, willing = self._monitor.workers, {probe.pid for probe in self._willing()}
        when = "a job's workers retire only between tasks" if command.now else "between tasks"
        if command.worker is None:
            if workers and not willing:
                return Reply(False, "This job's workers are in no pool that gpumon can restart.")
            self._all_before_s = time.monotonic()
            self.publish()
            return Reply(True, f"Restarting every worker: {when}.")
        if command.worker not in workers:
            return control.no_such_worker(command.worker, workers)
        if workers[command.worker].pid not in willing:
            return None
        self._ask(workers[command.worker].pid, ON_REQUEST)
        return Reply(True, f"Restarting worker {command.worker}: {when}.")

    def check(self) -> None:
        """What a worker cannot see for itself: the driver's figure, and the job's total."""
        limits = self._current.limits
        total_bytes = limits.max_total_bytes if limits.guard else None
        if not total_bytes and not limits.max_gpu_memory:
            return
        swelling: dict[int, int] = {}
        for probe in self._willing():
            member = self._monitor.tree.members.get(probe.pid)
            if member is None or not member.rss_bytes:
                continue
            probe.first_rss_bytes = probe.first_rss_bytes or member.rss_bytes
            swelling[probe.pid] = member.rss_bytes - probe.first_rss_bytes
            sizes = filter(None, (gpu.total_bytes for gpu in self._gpus.gpus_of(probe)))
            usage = policy.Usage(None, self._gpu_bytes(probe.pid), min(sizes, default=None))
            if probe.pid not in self._asked and (ending := policy.over_cap(limits, usage)):
                self._ask(probe.pid, ending)
        relief_bytes = sum(size for pid, size in swelling.items() if pid in self._asked)
        held_bytes = self._monitor.counted_bytes(total_bytes)
        if total_bytes and held_bytes - relief_bytes >= policy.RELIEVE * total_bytes:
            unasked = {pid: size for pid, size in swelling.items() if pid not in self._asked}
            pid = max(unasked, key=unasked.__getitem__, default=None)
            if pid and unasked[pid] * len(swelling) >= _WORTH_A_RESTART * total_bytes:
                why = f"the job neared its limit of {format_size(total_bytes)}"
                self._ask(pid, Ending("planned", why, "max_total"))

    def note_worker(self, pid: int, worker: PoolWorker) -> None:
        self._monitor.add_pool_worker(pid, worker.pool)
        members = self._monitor.tree.members
        self._forked_with_bytes = {p: n for p, n in self._forked_with_bytes.items() if p in members}
        if worker.rss_bytes and pid in members and members[pid].process.forked:
            self._forked_with_bytes[pid] = worker.rss_bytes
        if process := self._process(pid):
            self._monitor.caps.measure(process, policy.Usage(worker.rss_bytes), is_fresh=True)

    def note_kept(self, kept: Kept) -> None:
        member = self._monitor.tree.members.get(kept.pid)
        if member and self._monitor.number_of(kept.pid):
            self._monitor.add_pool_worker(kept.pid, self._monitor.pool_of(member), False)
        if (cap := self._ending_of(kept).code or "") in CAPS:
            self._monitor.caps.note_declined(cap, self._process(kept.pid), kept.why, kept.remedy)
        else:
            self._findings.post(finding("worker_kept", WorkerKept(kept.why, kept.remedy)))

    def note_retired(self, retired: Retired) -> None:
        ending = self._ending_of(retired)
        if process := self._process(retired.pid):
            self._monitor.caps.measure(process, policy.Usage(retired.rss_bytes))
        number = self._monitor.number_of(retired.pid)
        shared_bytes = self._forked_with_bytes.pop(retired.pid, 0)
        freed = Freed(max(0, (retired.rss_bytes or 0) - shared_bytes), self._gpu_bytes(retired.pid))
        message = f"{f'Worker {number}' if number else 'A worker'} restarted: {ending.reason}."
        self._recorder.notice("restart", message, ending.reason, number, freed, ending.code)

    def _process(self, pid: int) -> ProcessState | None:
        return self._current.processes.alive.get(self._monitor.source_of(pid) or "")

    def _ending_of(self, message: Retired | Kept) -> Ending:
        limits = self._current.limits
        if message.reason == "max_rss":
            return Ending("cap", f"over the {format_size(limits.max_rss_bytes)} cap", "max_rss")
        if message.reason == "max_tasks":
            return policy.out_of_tasks(limits)
        return self._asked.get(message.pid, (0, ON_REQUEST))[1]

    def _gpu_bytes(self, pid: int) -> int | None:
        own = (probe for probe in self._probes.connected if probe.pid == pid)
        return self._gpus.held_or_reserved([pid], own)

    def _willing(self) -> list[Probe]:
        return [probe for probe in self._probes.connected if probe.is_worker]

    def _ask(self, pid: int, why: Ending) -> None:
        self._asked[pid] = time.monotonic(), why
        self.publish()
