"""Acts on what the probes in a wrapped job say."""

from collections.abc import Callable

from gpumon.backend.context import RunContext
from gpumon.backend.job import messages
from gpumon.backend.job.hooks import HookReports
from gpumon.backend.job.ledger import Author, Ledger
from gpumon.backend.job.monitor import JobMonitor
from gpumon.backend.job.probes import Probe, Probes
from gpumon.backend.job.retirer import Retirer
from gpumon.backend.job.warm_ups import WarmUps
from gpumon.backend.job.winner_use import WinnerUse
from gpumon.backend.sampling.allocators import Allocators
from gpumon.backend.sampling.gpu_watch import GpuWatch
from gpumon.findings.kinds import finding
from gpumon.findings.words.jobs import NoProbe, ProbeWarning
from gpumon.runlog.output_log import OutputLog

_PROBE = "Probe"


class ProbeInbox:
    def __init__(
        self,
        context: RunContext,
        descriptor: int,
        monitor: JobMonitor,
        gpus: GpuWatch,
        ledger: Ledger,
        adopt: Callable[[int], None],
    ) -> None:
        """``adopt`` makes a process that has spoken a member of the job's tree."""
        self._recorder, self._findings = context.recorder, context.findings
        self._monitor, self._gpus, self._ledger, self._adopt = monitor, gpus, ledger, adopt
        self.output_log = OutputLog(context.folder)
        self.probes = Probes(descriptor, self._on_message)
        self.retirer = Retirer(context, monitor, gpus, self.probes)
        self._warm_ups = WarmUps(context.recorder, monitor.source_of)
        self.hooked = HookReports(context.findings, monitor.caps, ledger)
        self.on_launch: Callable[[Probe, messages.OfLaunch], None] = lambda probe, message: None
        self.is_job_ending = False
        """gpumon is ending it, so a candidate that fails now is not at fault."""
        self._orders = context.orders
        self._winners = WinnerUse(context)
        self._has_hello = False
        self._replayed = self._dropped = 0
        self._warned: set[str] = set()

    def check_hello(self) -> None:
        if not self._has_hello:
            self._findings.post(finding(_PROBE, NoProbe()))
            # No sample can show a worker to be over its count of tasks.
            self._monitor.caps.note_declined("max_tasks", None, "the job has no probe", "none")

    def report_counts(self, now: bool) -> None:
        """And whatever else is not recorded as each message comes."""
        self.hooked.check_caps()
        self._warm_ups.check(self.probes.connected)
        if self._replayed and (now or self._ledger.open):
            message = f"{self._replayed:,} candidate(s) were answered from this run's log."
            self._recorder.notice("replay", message)
            self._replayed = 0
        if now:
            self._winners.sum_up()
        if self._dropped:
            message = f"The probe dropped {self._dropped:,} event(s), so as not to hold the job up."
            self._recorder.notice("dropped", message)
            self._dropped = 0

    def _author(self, probe: Probe) -> Author:
        member = self._monitor.tree.members.get(probe.pid)
        probe.source = self._monitor.name(probe.pid, probe.is_worker)
        gpus = self._gpus.gpus_of(probe)
        gpus = gpus if len(gpus) == 1 else self._gpus.gpus_of(probe, probe.device)
        gpu = gpus[0] if len(gpus) == 1 else None
        order = self._orders.get(probe.pid)
        return Author(
            probe.source,
            probe.pid,
            self._monitor.number_of(probe.pid),
            member.read_memory() if member else None,
            gpu.uuid if gpu else None,
            self._gpus.throttled(gpu),
            self._gpus.contended(gpu),
            probe.is_worker,
            order if order and order.has_begun else None,
        )

    def _on_message(self, probe: Probe, message: messages.FromProbe) -> None:
        self._warm_ups.note(probe, message)
        match message:
            case messages.CandidateStarted():
                probe.device = message.device
                self._ledger.start(self._author(probe), message)
            case messages.CandidateEnded() if message.status == "ok" or not self.is_job_ending:
                self._ledger.end(self._author(probe), message)
            case messages.ProbeHello():
                self._has_hello = True
                self._findings.withdraw("sensor", _PROBE)
                self._adopt(probe.pid)
            case messages.VariableSet():
                self._recorder.secrets.learn_variables(message.read())
                self.output_log.learn(message.read())
            case messages.Hooked():
                self.hooked.note(probe.pid, message)
            case Allocators():
                probe.allocators, probe.source = message.devices, self._monitor.name(probe.pid)
                probe.gpus |= message.gpus
            case messages.PoolWorker():
                probe.is_worker = True
                self._adopt(probe.pid)
                self.retirer.note_worker(probe.pid, message)
            case messages.Keeper():
                probe.is_worker = False
                self._adopt(probe.pid)
                self._monitor.add_keeper(probe.pid)
            case messages.Kept():
                self.retirer.note_kept(message)
            case messages.PoolTask():
                author = Author(self._monitor.name(probe.pid, True), probe.pid, in_pool=True)
                self._ledger.compile(author, message.compiling)
            case messages.Retired():
                self.retirer.note_retired(message)
            case messages.Warned() if message.kind not in self._warned:
                self._warned.add(message.kind)
                self._findings.post(finding(message.kind, ProbeWarning(message.message)))
            case messages.Launch() | messages.LaunchKept() | messages.KernelLaunched():
                self.on_launch(probe, message)
            case messages.WinnerTried():
                self._winners.note(message.kernel, message.problem)
            case messages.Replayed():
                self._replayed += 1
            case messages.MessagesDropped():
                self._dropped += message.count
