"""A candidate that takes too much memory, or too long."""

from typing import Literal

from gpumon.findings.words.facts import FindingFacts, Tense, Wording
from gpumon.protocol.events import Found
from gpumon.protocol.values import Real, Whole
from gpumon.units import format_duration, format_size

_BUSY_PERCENT = 20

RunawayStage = Literal["running", "ended", "killed"]


class Runaway(FindingFacts, frozen=True, tag="runaway"):
    EVIDENCE = ("candidate", "peak_bytes", "usual_peak_bytes", "pid", "candidates")
    candidate: str
    stage: RunawayStage
    peak_bytes: Whole | None
    usual_peak_bytes: Whole | None
    pid: Whole
    candidates: Whole
    is_job: bool
    error: str | None = None
    worker_name: str | None = None
    child_name: str | None = None
    """Set if the memory is in a child of the worker."""

    def words(self, found: Found, tense: Tense) -> Wording:
        peak, usual = format_size(self.peak_bytes), self.usual_peak_bytes
        where = f"{self.child_name}, under " * bool(self.child_name) + (self.worker_name or "")
        how = {
            "running": f"{tense(f'has taken {peak} so far', f'had taken {peak}')}, in {where}",
            "ended": f"took {peak}",
            "killed": f"was ended: {self.error}",
        }[self.stage]
        others = f" Recent candidates took {format_size(usual)} at most." if usual else ""
        return Wording(
            f"{self.candidate} {how}.{others}",
            "Take such configs out of the search."
            if self.is_job
            else "Rule such configs out with `where`, or set --max-rss so that they end early.",
        )


class CandidateStall(FindingFacts, frozen=True, tag="candidate"):
    """``pid`` is the busiest of the worker and its children. Only a child has a ``command``."""

    EVIDENCE = ("candidate", "pid", "command", "cpu_percent", "waited_s")
    candidate: str
    pid: Whole | None
    command: str | None
    cpu_percent: Real | None
    waited_s: Whole
    usual_s: Real | None
    worker_name: str
    worker_pid: Whole | None
    timeout_s: Real | None
    is_job: bool

    def words(self, found: Found, tense: Tense) -> Wording:
        cpu, usual = self.cpu_percent or 0, format_duration(self.usual_s or 0)
        usually = f", where one usually {tense('takes', 'took')} {usual}" if self.usual_s else ""
        what = "It" if self.command is None else f"Its child {self.pid}, `{self.command}`,"
        state = f"busy, at {cpu:.0f}% of a core" if cpu >= _BUSY_PERCENT else "idle"
        advice = "With --timeout, it would cost only itself."
        if self.is_job:
            advice = "With --timeout, and a restart left, it costs only itself."
        elif self.timeout_s:
            timeout = format_duration(self.timeout_s)
            advice = tense(f"The timeout ends it after {timeout}, and tuning goes on.", "")
        return Wording(
            f"{self.worker_name} (PID {self.worker_pid}) {tense('has been', 'was')} on "
            f"{self.candidate} for {format_duration(self.waited_s)}{usually}. "
            f"{what} {tense('is', 'was')} {state}.",
            advice,
        )
