"""A candidate that takes too much memory."""

from typing import Literal

from gpumon.findings.words.facts import FindingFacts, Tense, Wording
from gpumon.protocol.events import Found
from gpumon.protocol.records import Candidate
from gpumon.protocol.values import Whole
from gpumon.units import format_shape, format_size, format_values

RunawayStage = Literal["running", "ended", "killed"]


def candidate_name(candidate: Candidate) -> str:
    """A long shape must not crowd out the config."""
    config = candidate.config
    shape = {name: value for name, value in candidate.shape.items() if name not in config}
    kernel = "" if candidate.kernel == "unknown" else candidate.kernel
    return " ".join(filter(None, (kernel, format_shape(shape), format_values(config))))[:300]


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
