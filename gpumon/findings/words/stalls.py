"""A candidate, a job, or a part of one that stands still."""

from gpumon.findings.words.facts import FindingFacts, Tense, Wording
from gpumon.protocol.events import Found
from gpumon.protocol.values import Real, Whole
from gpumon.units import format_duration

_BUSY_PERCENT = 20
_WAITS = {
    "stream": ("waiting on a pipe that it was given", "Look at the program at its other end."),
    "clients": ("listening on a port", "A server that has no requests looks like this."),
    "network": ("waiting on the network", "Look at the host that it is connected to."),
    "timer": ("asleep", "It may go on by itself."),
}


def _see_stacks(found: Found, tense: Tense) -> str:
    where = tense("waits", "waited")
    return f" The report's Python stacks show where it {where}." * bool(
        found.evidence.get("stacks")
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
    is_working: bool = False
    """Lately, if only through children that have ended, or with little of a crowded CPU."""
    has_restart: bool = False
    restarts: Whole = 0

    def words(self, found: Found, tense: Tense) -> Wording:
        cpu, usual = self.cpu_percent or 0, format_duration(self.usual_s or 0)
        usually = f", where one usually {tense('takes', 'took')} {usual}" if self.usual_s else ""
        what = "It" if self.command is None else f"Its child {self.pid}, `{self.command}`,"
        state = "busy" if self.is_working else "idle"
        if cpu >= _BUSY_PERCENT:
            state = f"busy, at {cpu:.0f}% of a core"
        return Wording(
            f"{self.worker_name} (PID {self.worker_pid}) {tense('has been', 'was')} on "
            f"{self.candidate} for {format_duration(self.waited_s)}{usually}. "
            f"{what} {tense('is', 'was')} {state}.",
            self._advice(tense) + _see_stacks(found, tense),
        )

    def _advice(self, tense: Tense) -> str:
        can_end = self.has_restart or not self.is_job
        if self.timeout_s and can_end:
            timeout = format_duration(self.timeout_s)
            return tense(f"The timeout ends it after {timeout}, and tuning goes on.", "")
        if can_end:
            return "With --timeout, it would cost only itself."
        if self.restarts:
            return "Every restart has been spent. Take this config out of the search."
        if self.timeout_s:
            return "The timeout can end it only with --restarts N."
        return "With --timeout, and a restart left, it costs only itself."


class JobStall(FindingFacts, frozen=True, tag="job"):
    EVIDENCE = ("pid", "command", "waited_s")
    pid: Whole | None
    command: str
    waited_s: Whole
    is_busy: bool
    """Then the process is a compiler."""
    wait: str = "unknown"
    has_pool: bool = False
    has_heartbeat: bool = False

    def words(self, found: Found, tense: Tense) -> Wording:
        verb = tense("is", "was")
        state, advice = _WAITS.get(self.wait, ("idle", "Look for a deadlock."))
        if self.is_busy:
            state = f"all that {verb} busy"
            advice = f"A compile may {tense('be running', 'have run')} away."
        elif self.has_pool and self.wait not in _WAITS:
            advice = "Look for a deadlock. A pool that lost a worker waits for good."
        return Wording(
            f"The job {tense('has made', 'made')} no progress for "
            f"{format_duration(self.waited_s)}. Process {self.pid}, `{self.command}`, {verb} "
            f"{state}."
            + f" Only a background thread still {tense('reads or writes', 'read or wrote')}."
            * self.has_heartbeat,
            advice + _see_stacks(found, tense),
        )


class SpinningWorker(FindingFacts, frozen=True, tag="spinning_worker"):
    EVIDENCE = ("pid", "waited_s")
    pid: Whole | None
    worker_name: str
    waited_s: Whole
    usual_s: Real | None
    others: Whole
    """That spin too."""

    def words(self, found: Found, tense: Tense) -> Wording:
        usual = format_duration(self.usual_s or 0)
        return Wording(
            f"{self.worker_name} (PID {self.pid}) {tense('has been', 'was')} busy with one task "
            f"for {format_duration(self.waited_s)}, while the rest of the job "
            f"{tense('waits', 'waited')}."
            + f" So {tense('have', 'were')} {self.others:,} more." * bool(self.others)
            + f" Other long tasks took about {usual}." * bool(self.usual_s),
            "Look for a loop that never ends. Killing the worker would lose its task, "
            f"which most pools wait for.{_see_stacks(found, tense)}",
        )


class LostSidecar(FindingFacts, frozen=True, tag="lost_sidecar"):
    EVIDENCE = ("pid", "waited_s")
    pid: Whole | None
    parent_pid: Whole | None
    waited_s: Whole
    orphans: Whole
    is_waiting: bool

    def words(self, found: Found, tense: Tense) -> Wording:
        left = f", and left {self.orphans:,} of its workers behind" * bool(self.orphans)
        how = "died" if self.orphans else "ended"
        waits = f" Process {self.parent_pid} {tense('is', 'was')} waiting." * self.is_waiting
        return Wording(
            f"The sidecar of Inductor's compile pool (PID {self.pid}) {how}{left}.{waits}",
            "Compiles that are sent to it never come back, so start the job again. "
            "With TORCHINDUCTOR_COMPILE_THREADS=1, there is no sidecar.",
        )


class IdleGpu(FindingFacts, frozen=True, tag="idle_gpu"):
    EVIDENCE = ("gpu", "pid", "waited_s")
    label: str
    gpu: str
    pid: Whole | None
    waited_s: Whole
    busy_gpus: Whole
    is_silent: bool

    def words(self, found: Found, tense: Tense) -> Wording:
        verb = tense("are", "were") if self.busy_gpus > 1 else tense("is", "was")
        advice = f"The job {tense('goes', 'went')} on without it. Check how its work is shared out."
        if self.is_silent:
            advice = "Its rank may have hung. Ranks that wait for one keep their own GPUs busy."
        return Wording(
            f"{self.label} {tense('has been', 'was')} idle for {format_duration(self.waited_s)}, "
            f"while {self.busy_gpus:,} of the job's GPUs {verb} busy."
            + f" Process {self.pid} {tense('holds', 'held')} memory on it."
            * bool(self.pid),
            advice + _see_stacks(found, tense),
        )


Stall = CandidateStall | JobStall | SpinningWorker | LostSidecar | IdleGpu
