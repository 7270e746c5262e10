"""One command, to every part of a run."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import msgspec

from gpumon.errors import GpumonError, InputError
from gpumon.protocol.commands import Command, Continue, Pause, RestartWorkers, SetLimits, Stop
from gpumon.protocol.records import LIVE_STATES
from gpumon.runlog import slurm_queue
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.parts import is_live, summary_of
from gpumon.runlog.source import Source
from gpumon.sources.merged.members import Members
from gpumon.state.placement import PartKind

_AT_ONCE = 64
_NAMED = 4


def _listed(labels: list[str]) -> str:
    more = f" and {len(labels) - _NAMED:,} more" if len(labels) > _NAMED else ""
    return ", ".join(labels[:_NAMED]) + more


def _deliver(source: Source, command: Command) -> str | GpumonError | None:
    """None if it ended meanwhile."""
    folder = source.own_folder
    try:
        return source.send(command)
    except GpumonError as error:
        return None if folder and summary_of(folder).state not in LIVE_STATES else error


def broadcast(members: Members, command: Command, kind: PartKind) -> str:
    """Orders for the queue are left first: a shard that starts meanwhile gets one or the other."""
    queued = sum(each.standing == "queued" for each in members.survey())
    left = [QueuedCommand(parent, command) for parent in members.parents]
    live = {
        each.label: each.follower.source
        for each in members.survey()
        if each.follower and each.is_live()
    }
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        results = list(pool.map(lambda source: _deliver(source, command), live.values()))
    answers: defaultdict[str, list[str]] = defaultdict(list)
    refusals: defaultdict[str, list[str]] = defaultdict(list)
    for label, result in zip(live, results, strict=True):
        if result is not None:
            (answers if isinstance(result, str) else refusals)[str(result)].append(label)
    is_refused = all(isinstance(each, InputError | None) for each in results) and bool(refusals)
    for orders in left:
        if is_refused:
            orders.withdraw()
        else:
            orders.carry_out()
    lines = [
        f"{len(labels):,} {kind}{'s' * (len(labels) > 1)}: {answer}"
        for answer, labels in answers.items()
    ]
    if queued and not is_refused:
        what = "will start with that"
        what = "will start with fresh workers" if isinstance(command, RestartWorkers) else what
        what = "cancelled" if isinstance(command, Stop) else what
        lines.append(f"{queued:,} in the queue: {what}.")
    if refusals:
        lines += [f"{_listed(labels)}: {problem}" for problem, labels in refusals.items()]
        raise (InputError if is_refused else GpumonError)(" ".join(lines))
    if not lines:
        raise InputError(f"No {kind} of this run is live.")
    return " ".join(lines)


class QueuedCommand:
    """Leaves a command where shards that start later will find it."""

    def __init__(self, parent: RunFolder, command: Command) -> None:
        self._run, self._command = parent.path, command
        self._before = before = slurm_queue.read_submission(self._run)
        if before is None or before.path != str(self._run) or not is_live(parent):
            self._before = None
            return
        after = before
        if isinstance(command, SetLimits):
            limits = SetLimits(**before.limits.changes | command.changes)
            after = msgspec.structs.replace(before, limits=limits)
        elif isinstance(command, Pause | Continue):
            after = msgspec.structs.replace(before, is_paused=isinstance(command, Pause))
        elif isinstance(command, Stop):
            after = msgspec.structs.replace(before, is_stopped=True)
        if after != before:
            slurm_queue.write_submission(self._run, after)

    def withdraw(self) -> None:
        if self._before:
            slurm_queue.write_submission(self._run, self._before)

    def carry_out(self) -> None:
        """A stop takes the rest out of the queue. Any that Slurm still starts will end at once."""
        if self._before is None or not isinstance(self._command, Stop):
            return
        for array in self._before.arrays:
            tasks = slurm_queue.tasks_of(self._run, array, fresh=True) or {}
            if any(task.state == "PENDING" for task in tasks.values()):
                slurm_queue.call(["scancel", *array.where, "--state=PENDING", str(array.id)])
