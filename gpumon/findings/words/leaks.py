"""Memory that keeps growing: who leaks, how fast, when it runs out, and what would cure it."""

import math
from typing import Literal

from gpumon.findings.words.facts import FindingFacts, Tense, Wording
from gpumon.findings.words.inspections import allocated_at
from gpumon.leaks.room import PATIENCE_S, ends_first
from gpumon.protocol.events import Found
from gpumon.protocol.values import Real, Value, Whole
from gpumon.state.processes import ProcessState
from gpumon.units import format_duration, format_size, typed_size

_NEVER_S = 365 * 86400
_MAX_LISTED = 4
_DOUBT = "a leak or only warm-up"

Cure = Literal[
    "cap",
    "max_tasks",
    "own_recycling",
    "cap_ahead",
    "max_tasks_ahead",
    "wrap",
    "restart_job",
    "resume",
    "restart_all",
    "restart",
]
"""The first three have been seen to hold the leak, and the next two have yet to be reached."""
Band = Literal["tensors", "cache", "outside"]
HeldBy = Literal["guard", "max_tasks"] | None


class Leakers(Value, frozen=True):
    """How many processes leak, and the first of them."""

    count: Whole
    role: str
    name: str
    pid: Whole | None
    workers: tuple[Whole, ...] = ()
    """The lowest numbers, if all of the processes are workers. 0 is a worker with no number."""

    @classmethod
    def of(cls, processes: list[ProcessState]) -> "Leakers":
        first, numbers = processes[0], sorted(each.number or 0 for each in processes)
        are_workers = all(each.role in ("worker", "spare") for each in processes)
        workers = tuple(numbers[:_MAX_LISTED]) if are_workers else ()
        return cls(len(processes), first.role, first.name, first.pid, workers)

    def __str__(self) -> str:
        count, workers, first = self.count, self.workers, f"{self.name} (PID {self.pid})"
        if not workers and count > 1:
            return f"{count} processes, such as {first},"
        if not workers:
            return "The backend" if self.role == "backend" else first
        if count > _MAX_LISTED or (count > 1 and 0 in workers):
            return f"{count} workers"
        if count > 1:
            return f"Workers {', '.join(map(str, workers[:-1]))} and {workers[-1]}"
        return f"Worker {workers[0]}" if workers[0] else self.role.capitalize()


Who = Leakers | Literal["workers", "job", "total"]
_GROUPS = {"workers": "Workers", "job": "The job", "total": "The job as a whole"}


def _named(who: Who) -> tuple[str, bool]:
    """And whether that is a plural."""
    return (_GROUPS[who], who == "workers") if isinstance(who, str) else (str(who), who.count > 1)


def _rate(found: Found) -> str:
    per_trial = f" ({format_size(found.bytes_per_trial)} a trial)" if found.bytes_per_trial else ""
    return f"{format_size(found.bytes_per_s and found.bytes_per_s * 3600)} an hour{per_trial}"


def roughly(seconds: float) -> str:
    """A forecast has two figures at best."""
    if seconds > _NEVER_S:
        return "over a year"
    steps = ((60, 1), (300, 10), (3600, 60), (6 * 3600, 600), (2 * 86400, 3600), (math.inf, 86400))
    step = next(step for below, step in steps if seconds < below)
    return format_duration(max(step, round(seconds / step) * step))


def _is_young(found: Found) -> bool:
    since_s = found.evidence.get("since_s")
    return isinstance(since_s, int | float) and found.time_s - since_s < PATIENCE_S


def _outlook(found: Found, what: str, tense: Tense, is_shared: bool = False) -> str:
    if (forecast := found.forecast) is None or found.has_levelled:
        return ""
    size, leave = format_size(forecast.limit_bytes), tense("leave", "left")
    limit = f"the {size} that other programs {leave}" if is_shared else f"its limit of {size}"
    if forecast.level_bytes >= forecast.limit_bytes:
        return f" {what[:1].upper()}{what[1:]} {tense('is', 'was')} at {limit}."
    rates = (forecast.bytes_per_s, forecast.high_bytes_per_s, forecast.low_bytes_per_s)
    likely, soonest, latest = (roughly(forecast.reached_in_s(rate)) for rate in rates)
    when = likely if soonest == latest else f"{likely} ({soonest} to {latest})"
    would = f" At that rate, {what} would have reached {limit} in another {when}."
    if found.level == "note":
        will = f" If it goes on, {what} reaches {limit} in about {likely}."
    else:
        will = f" At this rate, {what} reaches {limit} in {when}."
    return tense(will, would if found.active else "")


class GrowthFacts(FindingFacts, frozen=True, kw_only=True):
    """What is said alike of growth in any memory."""

    sweep_ends_in_s: Real | None = None
    """Set if that may be before the memory runs out."""

    def is_in_doubt(self, found: Found) -> bool:
        return found.level == "note" and found.alarm_s is None and _is_young(found)

    def _grows(self, who: tuple[str, bool], found: Found, tense: Tense, place: str = "") -> str:
        (name, is_plural), rate = who, f"{_rate(found)}{place}"
        end = f"; {allocated_at(found.sites[0], tense)}." if found.sites else "."
        if found.has_levelled:
            return f"{name} grew by {rate} for a while, then levelled off{end}"
        if self.is_in_doubt(found):
            grows = tense("are growing" if is_plural else "is growing", "grew")
            return f"{name} {grows} by {rate}, which may {tense('be', 'have been')} {_DOUBT}{end}"
        return f"{name} {tense('leak' if is_plural else 'leaks', 'leaked')} {rate}{end}"

    def _wording(self, found: Found, tense: Tense, message: str, advice: str) -> Wording:
        if left_s := self.sweep_ends_in_s:
            should = "should" if ends_first(left_s, found.forecast) else "may"
            message += tense(f" The sweep {should} end first, in about {roughly(left_s)}.", "")
        return Wording(message, "" if found.has_levelled else advice)


class HostLeak(GrowthFacts, frozen=True, tag="host"):
    who: Who
    cure: Cure
    place: Literal["parent", "compiler"] | None = None
    """Set where the leak is above the workers, or below them."""
    cap_bytes: Whole | None = None
    """The cap that holds the leak, or one that would fit this many ``workers``."""
    workers: Whole | None = None
    max_tasks: Whole | None = None
    is_limit_shared: bool = False
    """The forecast is of what other programs leave, which is less than the run's limit."""

    def is_in_doubt(self, found: Found) -> bool:
        """Not once it has filled a cap."""
        return super().is_in_doubt(found) and self.cure != "cap"

    def words(self, found: Found, tense: Tense) -> Wording:
        cap, is_parent, setup = format_size(self.cap_bytes), self.place == "parent", found.setup
        held = tense("holds it, so nothing needs doing.", "held it.")
        tasks, unreached = f"{self.max_tasks or 0:,} tasks", "No worker had reached its cap."
        size = typed_size(self.cap_bytes) if self.cap_bytes else "SIZE"
        options = f"--max-rss {size}"
        if is_parent or not setup.has_workers:
            options = setup.lacking("--restarts N", "--max-total SIZE")
        restart_job = "Restarting the job frees it, but runs the script from its start."
        if setup.has_candidates:
            restart_job = (
                "Restarting the job frees it, and its finished candidates are not run again."
            )
        look = "If it is a leak, look" if self.is_in_doubt(found) else "Look"
        if not setup.lacking("--restarts", "--max-total"):
            restart_job += " gpumon does that at the limit, if it can."
        elif self.who == "total":
            restart_job = f"{look} for child processes that pile up. {restart_job}"
        elif not (setup.has_workers or setup.has_candidates or found.regions):
            restart_job = f"{look} for a list or a cache that keeps growing. {restart_job}"
        restart = f"A restart frees it{' with its worker' if self.place == 'compiler' else ''}."
        if self.cap_bytes:
            workers = f"{self.workers} worker{'' if self.workers == 1 else 's'}"
            restart += f" A cap of {cap} on {workers} fits this machine."
        cures: dict[Cure, str] = {
            "cap": f"The {cap} cap {held}",
            "max_tasks": f"Recycling after {tasks} {held}",
            "cap_ahead": tense(f"Workers will be replaced at the {cap} cap.", unreached),
            "max_tasks_ahead": tense(f"Workers will be replaced after {tasks}.", unreached),
            "own_recycling": f"The job's own recycling {held}",
            "wrap": f"To hold it, start the job with: gpumon run {options}",
            "restart_job": tense(restart_job, ""),
            "resume": tense("Stop the run, and resume it.", ""),
            "restart_all": tense(
                "No one process explains it. Restarting the workers ends what they started.",
                "No one process explained it.",
            ),
            "restart": tense(restart, ""),
        }
        advice = "Restarting workers cannot cure their parent. " * (is_parent and setup.has_workers)
        message = self._grows(_named(self.who), found, tense)
        message += _outlook(found, "host memory", tense, self.is_limit_shared)
        return self._wording(found, tense, message, advice + cures[self.cure])


class GpuLeak(GrowthFacts, frozen=True, tag="gpu"):
    who: Who
    label: str
    bands: tuple[Band, ...] = ()
    """Only those that were seen to grow."""
    held_by: HeldBy = None
    cap_bytes: Whole | None = None

    def is_in_doubt(self, found: Found) -> bool:
        """A leak that is held was measured between trials, with warm-up left out."""
        return super().is_in_doubt(found) and not self.held_by

    def words(self, found: Found, tense: Tense) -> Wording:
        inside = outside = ""
        if "tensors" in self.bands:
            inside = f"Live tensors {tense('grow', 'grew')}: "
            inside += "look for a list or a cache that keeps them."
        elif "cache" in self.bands:
            inside = f"PyTorch's cache {tense('grows', 'grew')}, "
            inside += "not its tensors: torch.cuda.empty_cache() may help."
        if "outside" in self.bands:
            outside = f"More {tense('is', 'was')} taken" if inside else tense("It is", "It was")
            outside += " outside PyTorch's allocator, as compiled kernels and libraries are."
        cap = f" A cap of {format_size(self.cap_bytes)} a worker fits this GPU."
        cure = {
            "guard": tense("The guard restarts a worker before the GPU fills.", ""),
            "max_tasks": f"Each restart {tense('frees', 'freed')} it.",
            None: tense(f"A restart frees it.{cap if self.cap_bytes else ''}", ""),
        }[self.held_by]
        message = self._grows(_named(self.who), found, tense, f" on {self.label}")
        message += _outlook(found, self.label, tense)
        return self._wording(found, tense, message, " ".join(filter(None, (inside, outside, cure))))


class UnownedGpuLeak(GrowthFacts, frozen=True, tag="unowned_gpu"):
    label: str
    are_owners_listed: bool

    def words(self, found: Found, tense: Tense) -> Wording:
        whom = "its workers" if found.setup.has_workers else "the job"
        not_ours = tense(
            f"It is not listed under this job, so restarting {whom} may not help.",
            "It was not listed under this job.",
        )
        message = self._grows((f"{self.label}'s memory", False), found, tense)
        advice = not_ours if self.are_owners_listed else "The driver does not say whose it is."
        return self._wording(found, tense, message + _outlook(found, self.label, tense), advice)


class ColumnLeak(GrowthFacts, frozen=True, tag="column"):
    """In another tool's log, which does not say what role the process has."""

    name: str

    def words(self, found: Found, tense: Tense) -> Wording:
        message = self._grows((self.name, False), found, tense) + _outlook(found, "it", tense)
        advice = "Only restarting the process that holds it frees it."
        return self._wording(found, tense, message, advice)


class AllocatorGap(GrowthFacts, frozen=True, tag="allocator_gap"):
    label: str
    waiting_bytes: Real

    def words(self, found: Found, tense: Tense) -> Wording:
        restart = tense(", or restart the workers", "") * found.setup.has_workers
        return self._wording(
            found,
            tense,
            f"On {self.label}, freed blocks that {tense('wait', 'waited')} for another stream "
            f"{tense('hold', 'held')} {format_size(self.waiting_bytes)}, and "
            f"{tense('grow', 'grew')} by {_rate(found)}.{_outlook(found, self.label, tense)}",
            "They were used with record_stream(). Synchronise that stream and call "
            f"torch.cuda.empty_cache(){restart}.",
        )
