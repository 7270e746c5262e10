"""What a user may do to a live run, what that asks first, and why not where it is unsafe."""

from typing import NamedTuple

from msgspec import UNSET

from gpumon.errors import InputError
from gpumon.protocol.commands import Command, RestartJob, RestartWorkers, SetLimits
from gpumon.protocol.limits import LIMITS, Size, Switch
from gpumon.protocol.records import Remedy
from gpumon.state.run import RunState
from gpumon.units import format_size
from gpumon.views import wording, workers


class Offer(NamedTuple):
    label: str
    command: Command | None = None
    note: str = ""
    """With neither a command nor a limit, it says why this is refused."""
    warning: str = ""
    """What the user must agree to first."""
    limit: str | None = None
    """The limit for which a value may be typed."""
    process: str | None = None
    """The source that must still be alive: a worker's number may go to another."""


def remedy_restart(remedy: Remedy) -> RestartJob | RestartWorkers | None:
    if remedy.restart_job:
        return RestartJob()
    return RestartWorkers(remedy.worker) if remedy.restart else None


def remedy_cap(remedy: Remedy) -> SetLimits | None:
    if remedy.max_gpu_bytes:
        return SetLimits(max_gpu_memory=Size(remedy.max_gpu_bytes))
    if remedy.max_rss_bytes:
        return SetLimits(workers=remedy.workers or UNSET, max_rss_bytes=remedy.max_rss_bytes)
    return None


def restart_label(remedy: Remedy) -> str:
    what = " job" if remedy.restart_job else f" worker {remedy.worker}" if remedy.worker else ""
    return f"Restart{what}"


def cap_label(remedy: Remedy, state: RunState) -> str:
    fewer = f"{remedy.workers} " * bool(remedy.workers and remedy.workers != state.limits.workers)
    return f"Cap {fewer}at {format_size(remedy.max_rss_bytes or remedy.max_gpu_bytes)}"


def restart_job_warning(name: str, state: RunState) -> str:
    lost = (
        f"{name} and every process that it started will be ended. What it has not saved is lost, "
        "and the whole command runs again from its start, with all its side effects."
    )
    kept = "No candidate has finished, so none of its work carries over."
    if state.done:
        kept = (
            f"This run keeps its {wording.counted(state.done, 'finished candidate')}. "
            "The job is spared timing again only those that gpumon's probe recorded."
        )
    return f"{lost}\n\n{kept}"


def restarts(name: str, state: RunState, remedy: Remedy) -> list[Offer]:
    """The remedy of the finding that is shown comes first."""
    kind, seats = state.request.kind, {} if state.parts else state.processes.workers
    every, job = "Restart every worker", "Restart the job"
    when = "After its candidate." if kind == "sweep" else "Between two tasks."
    offers = {
        "sweep": [
            Offer(every, RestartWorkers(), when),
            Offer(f"{every} now", RestartWorkers(now=True), "Its candidate is tried again."),
        ],
        "wrapped": [
            *[Offer(every, RestartWorkers(), when)] * bool(seats or state.parts),
            Offer(job, RestartJob(), "It asks first.", restart_job_warning(name, state)),
        ],
        "attached": [Offer("Restart", note=wording.ONLY_WRAPPED)],
    }[kind]
    for number, process in seats.items():
        if workers.can_restart(process):
            offers.append(Offer(f"Restart worker {number}", RestartWorkers(number), when))
        else:
            kill, warning = (
                RestartWorkers(number, True, True),
                wording.end_worker_warning(process.pool or ""),
            )
            why = "gpumon cannot restart it safely, only kill it."
            offers.append(Offer(f"End worker {number}", kill, why, warning, process=process.source))
    advised = remedy_restart(remedy)
    return sorted(offers, key=lambda offer: advised is not None and offer.command != advised)


def caps(state: RunState, remedy: Remedy) -> list[Offer]:
    kind, offers = state.request.kind, []
    if advised := remedy_cap(remedy):
        name = "max_gpu_memory" if remedy.max_gpu_bytes else "max_rss_bytes"
        note = f"The finding's remedy, as {LIMITS[name].option}."
        offers.append(Offer(cap_label(remedy, state), advised, note, limit=name))
    for name in sorted(
        LIMITS, key=lambda name: (kind not in LIMITS[name].kinds, name == "workers")
    ):
        limit, value = LIMITS[name], getattr(state.limits, name)
        label = limit.label.replace("&", "")
        if limit.panel_hint and not isinstance(limit, Switch):
            now = limit.format(value) if value else limit.panel_hint
            is_taken = kind in limit.kinds
            offers.append(
                Offer(label, note=now, limit=name)
                if is_taken
                else Offer(label, note=wording.limit_refusal(kind))
            )
    return offers


def typed_limit(name: str, text: str, state: RunState) -> SetLimits:
    """A percentage is of the run's machine, which need not be this one."""
    value = LIMITS[name].parse(text, lambda: state.began.memory_bytes if state.began else None)
    if name == "workers" and value is None:
        raise InputError("The number of workers can be changed, but not lifted.")
    return SetLimits(**{name: value})
