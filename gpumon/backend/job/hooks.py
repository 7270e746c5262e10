"""Which of the probe's hooks fit the job's libraries, and what is lost where one does not."""

from gpumon.backend.job.ledger import Ledger
from gpumon.backend.job.messages import Hooked
from gpumon.backend.sampling.caps import CapMeter
from gpumon.findings.kinds import finding
from gpumon.findings.log import FindingLog
from gpumon.findings.words.jobs import FailedHook

_WORKER_CAPS = ("max_rss", "max_tasks", "max_gpu_memory")


class HookReports:
    def __init__(self, findings: FindingLog, caps: CapMeter, ledger: Ledger) -> None:
        self._findings, self._caps, self._ledger = findings, caps, ledger
        self._placed: set[str] = set()
        self._failed: dict[str, FailedHook] = {}

    def __contains__(self, name: object) -> bool:
        """Whether this hook reports, so that what its tuner prints would be a second copy."""
        return name in self._placed and name not in self._failed

    def note(self, pid: int, message: Hooked) -> None:
        if message.problem is None:
            self._placed.add(message.tuner)
            return
        facts = FailedHook(message.tuner, message.version, message.problem)
        if facts.use.has_trials:
            self._ledger.abandon(pid)
        if self._failed.setdefault(facts.hook, facts) is facts:
            self._findings.post(finding(f"Hook {facts.hook}", facts))
            self.check_caps()

    def check_caps(self) -> None:
        """Again and again, since a cap can be set at any time."""
        for facts in self._failed.values():
            for cap in _WORKER_CAPS if facts.use.has_caps else ():
                self._caps.note_declined(cap, None, facts.misfit, "none")
