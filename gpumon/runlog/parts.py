"""A parent folder: a run folder for each shard or rank, and how each of them stands."""

import contextlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from gpumon.errors import InputError
from gpumon.protocol.endings import ABNORMAL
from gpumon.protocol.records import LIVE_STATES, MAX_SHARDS, PartState, Request
from gpumon.runlog import heartbeat, slurm_queue
from gpumon.runlog.folder import RunFolder, Summary
from gpumon.runlog.slurm_queue import ArrayTask, Submission
from gpumon.state.parts import state_of_all

_NAME = re.compile(r"(shard|rank|source)-(\d{1,6})(?:\.(\d{1,6}))?")


@dataclass(frozen=True)
class Standing:
    index: int
    restart: int
    """A rank that its launcher starts again gets a new folder."""
    state: PartState
    folder: RunFolder | None = None
    summary: Summary | None = None
    reason: str | None = None
    """What Slurm adds to the part's own account."""
    host: str | None = None


def part_path(parent: Path, kind: str, index: int, restart: int = 0) -> Path:
    return parent / (f"{kind}-{index}.{restart}" if restart else f"{kind}-{index}")


def sameness(request: Request) -> object:
    """What the shards of one sweep, or the ranks of one job, have in common."""
    name = request.job.name if request.job else Path(request.spec or "").name
    return request.parts, name, request.sample_seed, request.trials


def log_path(parent: Path, index: int) -> Path:
    return parent / f"slurm-{index}.log"


def _paths(parent: Path) -> dict[tuple[int, int], Path]:
    try:
        names = os.listdir(parent)  # noqa: PTH208
    except OSError:
        return {}
    found = filter(None, map(_NAME.fullmatch, names))
    return dict(sorted(((int(m[2]), int(m[3] or 0)), parent / m[0]) for m in found))


def part_folders(parent: RunFolder) -> list[RunFolder]:
    folders = []
    for path in _paths(parent.path).values():
        with contextlib.suppress(InputError):
            folders.append(_open_part(parent, path))
    return folders


def _open_part(parent: RunFolder, path: Path) -> RunFolder:
    folder = parent.open_inner(path.name)
    if folder.meta.request.is_parent:
        raise InputError(f"{path} is not one part of a run.")
    return folder


def _own_standing(parent: RunFolder, index: int, restart: int, path: Path) -> Standing:
    try:
        folder = _open_part(parent, path)
    except InputError as error:
        with contextlib.suppress(OSError):
            if not any(each.stat().st_size for each in path.iterdir()):  # it is being made
                return Standing(index, restart, "absent")
        return Standing(index, restart, "failed", reason=str(error))
    summary = folder.status()
    return Standing(index, restart, summary.state, folder, summary)


def standings(parent: RunFolder) -> list[Standing]:
    """Of every part, in order. Slurm is asked only about those that are neither live nor done."""
    count = min(parent.meta.request.parts or 0, MAX_SHARDS)
    paths, submission = _paths(parent.path), slurm_queue.read_submission(parent.path)
    for path in paths.values():
        heartbeat.read(path)  # where several must be watched for a beat, all are watched at once
    found = {key: _own_standing(parent, *key, path) for key, path in paths.items()}
    started = {index for index, _ in found}
    found |= {(n, 0): Standing(n, 0, "absent") for n in range(count) if n not in started}
    if submission:
        found = {key: _by_slurm(parent, submission, each) for key, each in found.items()}
    return [found[key] for key in sorted(found)]


def _by_slurm(parent: RunFolder, submission: Submission, own: Standing) -> Standing:
    if own.state in (*LIVE_STATES, "finished") or (array := submission.array_of(own.index)) is None:
        return own
    if submission.path != str(parent.path):
        reason = "The folder was moved or copied before its job could start."
        return replace(own, state="interrupted", reason=reason) if own.state == "absent" else own
    if (tasks := slurm_queue.tasks_of(parent.path, array)) is None:
        if own.state != "absent":
            return own
        if submission.is_stopped:
            return replace(own, state="stopped")
        return replace(own, state="queued", reason="Slurm cannot be asked from here.")
    task = tasks.get(own.index)
    if task and not task.has_ended:
        is_ending = own.state in ("stopped", "failed") and task.state != "PENDING"
        if is_ending and array is submission.arrays[0]:
            return own
        if submission.is_stopped:
            return replace(own, state="stopped")
        return replace(own, state="queued", reason=_waiting(task), host=task.host or None)
    if (path := part_path(parent.path, "shard", own.index)).exists():  # it may have come and gone
        own = _own_standing(parent, own.index, 0, path)
    if submission.is_stopped and own.state in ("absent", "interrupted"):
        return replace(own, state="stopped")
    how = f" as {task.state}" if task else ""
    if own.state == "absent":
        if task and task.state == "CANCELLED":
            return replace(own, state="interrupted", reason="It was cancelled in the queue.")
        reason = f"Its job ended{how} before it began. See {log_path(parent.path, own.index)}"
        return replace(own, state="failed", reason=reason)
    is_news = own.state == "interrupted" and task
    return replace(own, reason=f"Its job ended{how}.") if is_news else own


def _waiting(task: ArrayTask) -> str:
    if task.state == "RUNNING":
        return "Its job is running, and it is about to begin."
    why = "" if task.reason in ("", "None") else f" ({task.reason})"
    return f"Its job is {task.state}{why}."


def latest(found: list[Standing]) -> list[Standing]:
    """Without the ranks that were started again."""
    return list({each.index: each for each in found}.values())


def is_live(folder: RunFolder) -> bool:
    return summary_of(folder).state in LIVE_STATES or folder.has_backend()


def summary_of(folder: RunFolder) -> Summary:
    """Of any run: a parent's is the sum of its parts."""
    if not folder.meta.request.is_parent:
        return folder.status()
    found = standings(folder)
    summaries = [each.summary for each in found if each.summary]
    totals = [each.total for each in summaries if each.total]
    unknown = sum(
        each.state not in ("absent", "finished") and not (each.summary and each.summary.total)
        for each in found
    )
    standing = [*latest(found)]
    state = state_of_all(each.state for each in standing)
    worst = max(standing, key=_gravity, default=None)
    told = (worst and worst.summary) or Summary(state)
    message = worst and (told.message or worst.reason)
    who = worst and f"{folder.meta.request.part_kind.capitalize()} {worst.index}"
    has_lost_one = state in LIVE_STATES and worst and _gravity(worst)[0]
    return Summary(
        state,
        None,
        sum(each.done for each in summaries),
        sum(totals) + round(unknown * sum(totals) / len(totals)) if totals else None,
        _live_s(found),
        cause=None if state in LIVE_STATES else told.cause,
        step=told.step,
        health=f"{folder.meta.request.part_kind} lost" if has_lost_one else told.health,
        level="alarm" if has_lost_one else told.level,
        message=f"{who}: {message}" if message else None,
    )


def _gravity(part: Standing) -> tuple[bool, ...]:
    told = part.summary or Summary("running")
    has_died = told.cause in ABNORMAL or part.state in ("failed", "interrupted")
    is_lost = has_died and part.state not in (*LIVE_STATES, "queued")
    return is_lost, told.level == "alarm", bool(told.level), bool(told.health), bool(told.message)


def _live_s(found: list[Standing]) -> float:
    """For how long any part was live, as far as that can be told without their journals."""
    spans = sorted(
        (each.folder.meta.created_unix_s, each.summary.duration_s)
        for each in found
        if each.folder and each.summary
    )
    live_s = end_s = 0.0
    for start_s, duration_s in spans:
        live_s += max(0.0, start_s + duration_s - max(start_s, end_s))
        end_s = max(end_s, start_s + duration_s)
    return round(live_s, 4)
