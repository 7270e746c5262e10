"""The monitor of another program's tree, in which roles are guessed and workers are numbered."""

import itertools
import os

from gpumon.backend.context import RunContext
from gpumon.backend.sampling.caps import KEEPER
from gpumon.backend.sampling.monitor import Monitor
from gpumon.protocol.events import WorkerChanged
from gpumon.protocol.limits import MAX_WORKERS
from gpumon.protocol.records import Role
from gpumon.sensors import processes, roles
from gpumon.sensors.memory import HostMemory
from gpumon.sensors.tree import Member


class JobMonitor(Monitor):
    first_number = 1
    """Of the job's workers."""

    def __init__(self, context: RunContext, host: HostMemory) -> None:
        super().__init__(context, host)
        self.tree.ignored = {os.getpid(), os.getppid()}  # a job may attach gpumon to itself
        self.workers: dict[int, Member] = {}
        self._roles: dict[Member, tuple[roles.GuessedRole, int, str]] = {}
        """Its role, the program that this was told from, and whom its children belong to."""

    def sample_host(self) -> None:
        super().sample_host()
        self.caps.measure_processes()
        self.caps.measure_tasks()

    def name(self, pid: int, is_worker: bool = False) -> str:
        """The source of a process that has spoken, even if it ended before it was seen."""
        if member := self.tree.members.get(pid):
            return self._source_of(member)
        role: Role = "worker" if is_worker else "main"
        return self.announce(pid, role, "worker" if is_worker else "python")

    def number_of(self, pid: int) -> int | None:
        return next((number for number, each in self.workers.items() if each.pid == pid), None)

    def mains(self) -> list[Member]:
        self.tree.read()
        members = [each for each in self.tree.members.values() if self._source_of(each)]
        return [each for each in members if self._roles[each][0].role == "main"]

    def pool_of(self, member: Member) -> str:
        return self._roles[member][0].pool or "other"

    def add_pool_worker(self, pid: int, pool: str, cooperative: bool = True) -> None:
        """A process says that it is a pool's worker, and whether it can be asked to retire."""
        self.caps.note_known_pool()
        if member := self.tree.members.get(pid):
            self._forget_ended_workers()
            source = self._source_of(member)
            role = roles.GuessedRole("worker", "worker", pool, True)
            self._roles[member] = (role, member.process.code_address, source)
            self._give_number(member, source, pool, cooperative)

    def add_keeper(self, pid: int) -> None:
        """What was taken for a worker says that it only forks its pool's workers."""
        if member := self.tree.members.get(pid):
            if member in self._sources:
                self._forget(member)
            parent = self.tree.members.get(member.first_parent_pid)
            owner = self._source_of(parent) if parent else None
            self._sources[member] = source = self._record_start(pid, "helper", KEEPER, owner)
            role = roles.GuessedRole("helper", KEEPER, is_python=True)
            self._roles[member] = (role, member.process.code_address, owner or source)

    def _forget_ended_workers(self) -> None:
        """So that a successor takes its predecessor's number."""
        for member in list(self.workers.values()):
            if member.is_ending() and member in self._sources:
                self._forget(member)
                if self.tree.members.get(member.pid) is member:
                    self.tree.remove(member)

    def _is_orphan(self, member: Member) -> bool:
        """PyTorch's keeper of shared files outlives the worker that started it, by design."""
        return super()._is_orphan(member) and member.process.name != "torch_shm_manag"

    def _is_over(self, member: Member) -> bool:
        """A process that has run another program since is told of as a new one."""
        _, program, _ = self._roles[member]
        has_changed = program != member.process.code_address and not member.process.is_ending
        return super()._is_over(member) or has_changed

    def _introduce(self, member: Member) -> str:
        parent = self.tree.members.get(member.first_parent_pid) if member.branch else None
        if parent:
            self._source_of(parent)
        parent_role, _, owner = self._roles[parent] if parent else (None, None, None)
        if member.branch and parent is None:
            parent_role = roles.GuessedRole("main", "", is_python=member.process.forked)
        arguments = processes.read_arguments(member.pid)
        executable = processes.read_executable(member.pid)
        guess = roles.classify(member.process, arguments, executable, parent_role)
        source = self._record_start(member.pid, guess.role, guess.name, owner)
        is_head = guess.role in ("main", "worker") or owner is None
        self._roles[member] = (
            guess,
            member.process.code_address,
            source if is_head else owner or source,
        )
        if guess.pool:
            self._give_number(member, source, guess.pool, cooperative=False)
        return source

    def _give_number(self, member: Member, source: str, pool: str, cooperative: bool) -> None:
        free = (each for each in itertools.count(self.first_number) if each not in self.workers)
        number = self.number_of(member.pid) or next(free)
        if number <= MAX_WORKERS:
            self.workers[number] = member
            now_s = self._recorder.now()
            changed = WorkerChanged(now_s, source, "ready", number, None, pool, cooperative)
            self._recorder.record(changed)

    def _forget(self, member: Member) -> None:
        del self._roles[member]
        self.workers = {n: each for n, each in self.workers.items() if each is not member}
        super()._forget(member)
