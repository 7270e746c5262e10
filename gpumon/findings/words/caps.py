"""A cap that does not hold, and what would."""

from typing import Literal

from gpumon.findings.words.facts import FindingFacts, Tense, Wording
from gpumon.protocol.events import Found
from gpumon.protocol.limits import option_of
from gpumon.protocol.records import Setup
from gpumon.protocol.values import Whole
from gpumon.units import format_size, typed_size

Why = Literal[
    "no_pool", "no_tasks", "declined", "one_task", "fresh", "unseen", "no_action", "still_over"
]

_REMEDIES = {
    "opt_in": "If no result depends on that, add --stateless-workers. Otherwise, ",
    "cap_from_start": "A cap that is set before the job starts would work. Otherwise, ",
}


def _instead(cap: str, setup: Setup) -> str:
    """What would limit the whole job, where its workers cannot be capped."""
    if cap == "max_gpu_memory":
        how = setup.lacking("--restarts N") or "gpumon"
        return f"{how} starts the job again if it runs out of GPU memory."
    total = "--max-total SIZE" if setup.lacking("--max-total") else "gpumon's max total"
    if setup.lacking("--restarts") and setup.lacking("--on-limit"):
        total += " with --restarts N, or with --on-limit stop,"
    return f"{total} limits the whole job."


def _at_the_limit(setup: Setup) -> str:
    if not setup.lacking("--restarts"):
        return "gpumon could not restart it. Choose a higher limit."
    return (
        "With --on-limit, gpumon would pause or stop it. " * bool(setup.lacking("--on-limit"))
        + "Under `gpumon run --restarts N`, it is started again while that can help."
    )


class CapBreach(FindingFacts, frozen=True, tag="cap"):
    EVIDENCE = ("cap", "limit_bytes", "peak_bytes")
    cap: str
    why: Why
    limit_bytes: Whole | None = None
    peak_bytes: Whole | None = None
    who: str = "a process"
    obstacle: str = ""
    """In the probe's words, why a worker cannot be replaced."""
    remedy: str = "none"

    def words(self, found: Found, tense: Tense) -> Wording:
        cap = f"{option_of(self.cap)} {typed_size(self.limit_bytes) if self.limit_bytes else ''}"
        cannot = f"{cap.strip()} {tense('cannot', 'could not')} be enforced"
        fails = f"{cap.strip()} {tense('does', 'did')} not hold"
        peak, verb = format_size(self.peak_bytes), tense("is", "was")
        reached = f"{self.who} reached {peak}"
        instead = _REMEDIES.get(self.remedy, "") + _instead(self.cap, found.setup)
        wordings: dict[Why, tuple[str, str]] = {
            "no_pool": (
                f"{cannot}: {reached}, and {verb} no worker of a pool that gpumon knows.",
                instead,
            ),
            "no_tasks": (
                f"{cannot}: the job {tense('has', 'had')} workers, but no pool that gpumon knows"
                f"{tense(' has begun so far', ' had begun')}.",
                instead,
            ),
            "declined": (
                f"{cannot}: {self.who} {verb} not replaced, because {self.obstacle}.",
                instead,
            ),
            "one_task": (
                f"{fails}: {reached} within one task.",
                "Workers are replaced only between tasks. Use a smaller chunksize or batch size.",
            ),
            "fresh": (
                f"{fails}: a fresh worker already {tense('takes', 'took')} {peak}.",
                "Choose a higher cap.",
            ),
            "unseen": (f"{fails}: {reached} before gpumon could act.", instead),
            "no_action": (
                f"The job {tense('has passed', 'passed')} {cap}, and reached {peak}.",
                _at_the_limit(found.setup),
            ),
            "still_over": (
                f"{fails}: the run reached {peak}.",
                "Choose a higher limit" + ", or fewer workers" * found.setup.has_workers + ".",
            ),
        }
        return Wording(*wordings[self.why])


class WorkerKept(FindingFacts, frozen=True, tag="worker_kept"):
    """The user asked for its restart."""

    obstacle: str
    remedy: str

    def words(self, found: Found, tense: Tense) -> Wording:
        message = f"A worker was not replaced, because {self.obstacle}."
        return Wording(message, f"{_REMEDIES.get(self.remedy, '')}`ctl restart-job` frees it.")
