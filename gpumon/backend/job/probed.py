"""Hearing from a job under `gpumon run`: its probes, its output and its supervisor."""

import contextlib
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence

from gpumon.backend.context import RunContext
from gpumon.backend.job.attached import AttachedJob
from gpumon.backend.job.inbox import ProbeInbox
from gpumon.backend.job.output import JobOutput
from gpumon.backend.job.supervisor_link import SupervisorLink
from gpumon.backend.sampling.allocators import Holder
from gpumon.formats.tuner_logs.entries import Entry, LoggedTrial
from gpumon.protocol import supervision
from gpumon.protocol.records import CONTROL_FILE, PROBE_SOCKET, REPLAY_FILE
from gpumon.sensors import memory_files, processes


class ProbedJob(AttachedJob, ABC):
    def __init__(
        self, context: RunContext, supervisor: int, probe_socket: int, outputs: list[int]
    ) -> None:
        context.children.restore_scratch()
        super().__init__(context, context.children.scratch / REPLAY_FILE)
        self._supervisor = SupervisorLink(supervisor, self._recorder, self._on_supervisor)
        self._inbox = ProbeInbox(
            context, probe_socket, self.monitor, self.gpus, self._ledger, self._adopt
        )
        self._probes, self._retirer = self._inbox.probes, self._inbox.retirer
        self._streams = [JobOutput(each, context, self._add_logged) for each in outputs]
        self._handovers = itertools.cycle("1234")  # stacks and heaps may be asked for at once

    def begin(self) -> None:
        self._plan("wrapped")
        self._retirer.publish()

    def holders(self) -> Sequence[Holder]:
        return [probe for probe in self._probes.connected if probe.allocators]

    def printed_bytes(self) -> int | None:
        return self._recorder.printed_bytes

    @abstractmethod
    def _on_supervisor(self, message: supervision.FromSupervisor) -> None: ...

    def _open_memory(self, targets: memory_files.Targets) -> memory_files.Opened:
        if self._supervisor.is_gone:
            return memory_files.open_each(targets)
        address = self._context.children.scratch / f"mem{next(self._handovers)}"
        opened = memory_files.await_handover(address)
        self._supervisor.send(supervision.OpenMemory(targets, str(address)))
        return opened

    def _restore_files(self) -> None:
        """Those that the job's probes need, if the temp folder has been cleaned."""
        scratch = self._context.children.scratch
        if not self._context.children.has_scratch:
            return
        if not (scratch / REPLAY_FILE).exists():  # first: a probe waits for it only until the next
            self._ledger.write_replay(is_new_start=False)
        if self._retirer.is_unpublished or not (scratch / CONTROL_FILE).exists():
            self._retirer.publish()
        if not (scratch / PROBE_SOCKET).exists():
            with contextlib.suppress(OSError):
                self._probes.listen_again(scratch / PROBE_SOCKET)

    def _record_output(self) -> None:
        if any(stream.unreported for stream in self._streams):
            self._probes.drain()  # they may have told of a secret
        self._inbox.output_log.clean_more()
        self._recorder.output(self._logger.source, "".join(each.take() for each in self._streams))

    def _hear_out(self) -> None:
        self._probes.drain()
        for stream in self._streams:
            stream.finish()
        self._record_output()
        while self._inbox.output_log.clean_more():
            pass
        self._recorder.last_output(self._logger.source)

    def _add_logged(self, entries: list[Entry]) -> None:
        if entries:
            self._probes.drain()  # a tuner is hooked before it prints, but we may hear of it later
        super()._add_logged([entry for entry in entries if not self._is_probed(entry)])

    def _is_probed(self, entry: Entry) -> bool:
        return (
            isinstance(entry, LoggedTrial)
            and entry.tuner in self._inbox.hooked
            and entry.is_candidate
        )

    def _adopt(self, pid: int) -> None:
        """One whose parent ended before it was seen is still the job's, if it bears our mark."""
        tree = self.monitor.tree
        if pid not in tree.members and self._is_root_gone():  # it can speak before its supervisor
            root = processes.read_process(pid)
            while root and root.parent_pid != self._supervisor.pid:
                root = processes.read_process(root.parent_pid)
            if root:
                self._take_root(root.pid, root.start_ticks)
        if pid not in tree.members:
            tree.discover()
        process = None if pid in tree.members else processes.read_process(pid)
        mark = b"GPUMON_PROBE=" + os.fsencode(self._context.children.scratch / PROBE_SOCKET)
        if process and mark in processes.read_environment(pid):
            tree.add_stray(process)
