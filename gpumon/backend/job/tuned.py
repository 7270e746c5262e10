"""A job under `gpumon run --tune`, whose Triton kernels are tuned by gpumon's own workers."""

import difflib
import math
from collections.abc import Sequence

from gpumon.backend import policy
from gpumon.backend.context import RunContext
from gpumon.backend.job import messages
from gpumon.backend.job.launch_queue import LaunchQueue
from gpumon.backend.job.monitor import JobMonitor
from gpumon.backend.job.probes import Probe
from gpumon.backend.job.wrapped import WrappedJob
from gpumon.backend.sampling.allocators import Holder
from gpumon.backend.sampling.monitor import Monitor
from gpumon.backend.sweep.pool_monitor import PoolMonitor
from gpumon.backend.sweep.tuning import await_exits
from gpumon.findings.kinds import finding
from gpumon.findings.words.host import Fate
from gpumon.findings.words.jobs import ProbeWarning
from gpumon.protocol import commands
from gpumon.protocol.commands import Reply
from gpumon.protocol.endings import RunEnding
from gpumon.protocol.events import Event, ProcessStarted, Trial
from gpumon.protocol.records import State
from gpumon.sensors.tree import Member

_MAX_NAMED = 12


class TunedMonitor(JobMonitor, PoolMonitor):
    """One tree with two roots: the job, and the backend with its workers."""

    first_number = 101

    def announce_end(self, pid: int) -> None:
        (PoolMonitor if pid in self._children.names else Monitor).announce_end(self, pid)

    def _introduce(self, member: Member) -> str:
        return (PoolMonitor if self._children.owns(member) else JobMonitor)._introduce(self, member)

    def _is_over(self, member: Member) -> bool:
        return (JobMonitor if member in self._roles else Monitor)._is_over(self, member)

    def _is_orphan(self, member: Member) -> bool:
        return (PoolMonitor if self._children.owns(member) else Monitor)._is_orphan(self, member)

    def _fate_of(self, orphans: list[Member]) -> Fate:
        return super()._fate_of(orphans) if self._children.owns(orphans[0]) else "adopted"

    def _forget(self, member: Member) -> None:
        (JobMonitor if member in self._roles else PoolMonitor)._forget(self, member)


class TunedJob(WrappedJob):
    monitor_class = TunedMonitor
    monitor: TunedMonitor

    def __init__(
        self, context: RunContext, supervisor: int, probe_socket: int, outputs: list[int]
    ) -> None:
        super().__init__(context, supervisor, probe_socket, outputs)
        self._launches = LaunchQueue(context, self.monitor, self.gpus, self._ledger.reserve_ids)
        self._inbox.on_launch = self._on_launch
        self._ids_used = 0
        self._launched: set[str] = set()
        self._said: set[messages.LaunchKept] = set()

    def recall(self, event: Event) -> None:
        self._launches.note(event)
        if isinstance(event, ProcessStarted):
            self.monitor.last_serial = max(self.monitor.last_serial, int(event.source[1:]))
        elif isinstance(event, Trial):
            self._ids_used = max(self._ids_used, event.candidate.id + 1)

    def begin(self) -> None:
        ends = (each.ids.stop for each in self._launches.families.values())
        if used := max([self._ids_used, *ends]):  # before a resume
            self._ledger.reserve_ids(used)
        super().begin()

    def step(self) -> float:
        return min(self._launches.step(), super().step())

    def poll(self) -> None:
        super().poll()
        with self._launches.giving_back():
            if self._launches.pool:
                self._launches.pool.watch()

    def reap(self) -> None:
        with self._launches.giving_back():
            if self._launches.pool:
                self._launches.pool.reap()

    def holders(self) -> Sequence[Holder]:
        return [*super().holders(), *self._launches.workers]

    def busy_s(self, source: str) -> float | None:
        own = (each.task_s for each in self._launches.workers if each.source == source)
        return next(own, super().busy_s(source))

    def extend_deadlines(self, seconds: float) -> None:
        super().extend_deadlines(seconds)
        for worker in self._launches.workers:
            worker.extend_deadlines(seconds)

    def handle_command(self, command: commands.Command) -> Reply:
        launches, pool = self._launches, self._launches.pool
        if pool and pool.workers and isinstance(command, commands.RestartWorkers):
            if command.worker is None:
                self._retirer.restart(command)
            if (command.worker or 0) < self.monitor.first_number:
                return pool.restart(command)
        if not isinstance(command, commands.SetLimits):
            return super().handle_command(command)
        reply = pool.set_limits(command) if pool and pool.workers else self._set_limits(command)
        if reply.ok:
            launches.limits = command.applied_to(launches.limits)
            self._retirer.publish()
        return reply

    async def close(self) -> None:
        await super().close()
        self._launches.dismiss()
        await await_exits(self._launches.workers, self._context.children)

    def _check_total(self) -> None:
        """The job is never stopped or restarted for what the workers hold. They make way."""
        monitor, workers = self.monitor, self._launches.workers
        limit_bytes = self._current.limits.max_total_bytes or monitor.reachable_bytes or math.inf
        if self._launches.is_idle and monitor.total_bytes >= policy.WARN * limit_bytes:
            self._launches.dismiss()
        own_bytes = monitor.counted_bytes(None) - sum(each.held_bytes for each in workers)
        if not workers or own_bytes >= limit_bytes:
            super()._check_total()

    def _on_launch(self, probe: Probe, message: messages.OfLaunch) -> None:
        match message:
            case messages.Launch(folder):
                self._launches.add(folder, lambda: probe in self._probes.connected)
            case messages.KernelLaunched(kernel):
                self._launched.add(kernel)
            case messages.LaunchKept(kernel, reason, is_tuned) if message not in self._said:
                self._said.add(message)
                fate = "is tuned in place" if is_tuned else "is not tuned over --space"
                words = ProbeWarning(f"{kernel} {fate}, since {reason.rstrip('.')}.")
                self._context.findings.post(finding(f"--tune {len(self._said)}", words))

    def _finish(self, state: State, ending: RunEnding, reason: str | None = None) -> None:
        if words := self._what_was_missed() if state == "finished" else None:
            self._context.findings.post(finding("--tune", ProbeWarning(words)))
        super()._finish(state, ending, reason)

    def _what_was_missed(self) -> str | None:
        kernel, launched = self._job.kernel, self._launched
        if kernel and kernel not in launched:
            nearest = difflib.get_close_matches(kernel, launched, _MAX_NAMED, cutoff=0)
            more = ", and others" * (len(launched) > _MAX_NAMED)
            others = f"It launched {', '.join(nearest)}{more}" if launched else "It launched none"
            return f"--kernel {kernel}: the job launched no Triton kernel of that name. {others}."
        if not (self._launches.families or self._said or self._job.winners):
            return (
                "Nothing was tuned in workers: the job reached no @triton.autotune kernel with "
                "configs to choose from. For any other kernel, give --kernel and --space."
            )
        return None
