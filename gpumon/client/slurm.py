"""Handing a sweep's shards to Slurm as a job array, and reaching those still in its queue."""

import contextlib
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import UNSET

from gpumon.client import launch
from gpumon.errors import GpumonError, InputError
from gpumon.protocol import Command, Continue, Pause, SetLimits, Stop
from gpumon.records import Request
from gpumon.runlog import slurm_queue
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import home
from gpumon.runlog.parts import standings
from gpumon.runlog.slurm_queue import SCRIPT, Array, Submission, call

_OURS = re.compile(
    r"-a.*|-W|--(ar|arr|arra|array|wr|wra|wrap|wait|test-only|test)(=.*)?", re.DOTALL
)


def split_options(texts: Sequence[str]) -> list[str]:
    """sbatch's arguments, split as a shell would, though none runs."""
    try:
        words = [word for text in texts for word in shlex.split(text)]
    except ValueError as error:
        raise InputError(f"--sbatch: {error}.") from None
    for before, word in zip(["="] + words, words, strict=False):  # noqa: RUF005
        if _OURS.fullmatch(word):
            raise InputError(
                f"--sbatch cannot have {word}: gpumon makes the array, and waits for it."
            )
        may_be_value = re.fullmatch(r"-[A-Za-z]|--[a-z-]+", before)
        if word in ("--", "-", ":") or not (word.startswith("-") or may_be_value):
            raise InputError(f"--sbatch takes only sbatch's options, and {word!r} is none.")
    return words


def start(request: Request, out: Path | None, options: list[str]) -> RunFolder:
    """Submit a new run. If sbatch refuses it, nothing is left behind."""
    if shutil.which("sbatch") is None:
        raise InputError("There is no sbatch here. Use --slurm on a login node of the cluster.")
    existed = out is not None and out.exists()
    parent = RunFolder.open(launch.create_folder(request, out).path)
    try:
        _submit(parent, Submission(str(parent.path), options), list(range(request.parts or 0)))
    except InputError:
        shutil.rmtree(parent.path, ignore_errors=True)
        with contextlib.suppress(OSError):
            (home() / "runs" / parent.meta.id).unlink()
        if existed:
            parent.path.mkdir()
        raise
    return parent


def resubmit(parent: RunFolder, allow_changes: bool) -> None:
    """Submit again the shards that are neither finished nor live."""
    if (submission := slurm_queue.read_submission(parent.path)) is None:
        raise InputError(f"Cannot read {parent.path / slurm_queue.FILE}.")
    for array in submission.arrays:
        if slurm_queue.tasks_of(parent.path, array, fresh=True) is None:
            raise GpumonError(
                "Slurm cannot be asked from here. Use a login node, or run one shard on this "
                f"machine, as in: gpumon resume {parent.path / 'shard-0'}"
            )
    found = standings(parent)
    ended = [
        each.index for each in found if each.state in ("stopped", "failed", "interrupted", "absent")
    ]
    if not ended and any(each.state != "finished" for each in found):
        raise InputError(f"Run {parent.meta.id} is still going: every shard is live or finished.")
    if ended:
        again = msgspec.structs.replace(
            submission,
            path=str(parent.path),
            allow_changes=allow_changes,
            is_stopped=False,
            is_paused=any(each.state == "paused" for each in found),
        )
        try:
            _submit(parent, again, ended)
        except InputError:
            slurm_queue.write_submission(parent.path, submission)
            raise


def _ranges(numbers: list[int]) -> str:
    spans: list[list[int]] = []
    for number in numbers:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in spans)


def _submit(parent: RunFolder, submission: Submission, shards: list[int]) -> None:
    run = parent.path
    slurm_queue.write_submission(run, submission)  # a shard may start before sbatch answers
    task = shlex.join([sys.executable, "-m", "gpumon.client.slurm_task", str(run)])
    try:
        (run / SCRIPT).write_text(f"#!/bin/sh\ncd /\nexec {task}\n")
    except OSError as error:
        raise InputError(f"Cannot write to {run}: {error.strerror}.") from None
    log = str(run).replace("%", "%%") + "/slurm-%a.log"
    command = [
        "sbatch",
        "--parsable",
        f"--array={_ranges(shards)}",
        f"--job-name=gpumon-{parent.name}",
    ]
    command += [f"--output={log}", "--open-mode=append", "--requeue"]
    try:
        answer = call([*command, *submission.options, str(run / SCRIPT)], 300, launch.environment())
    except GpumonError as error:
        if "gave no answer" in str(error):  # it may yet have been submitted
            raise
        raise InputError(f"Slurm refused the job: {error}") from None
    if (found := re.search(r"^(\d+)(?:;(\S+))?$", answer, re.MULTILINE)) is None:
        raise InputError(f"sbatch gave no job id. It said: {answer.strip()[:200] or 'nothing'}")
    arrays = [*submission.arrays, Array(int(found[1]), shards, found[2])]
    slurm_queue.write_submission(run, msgspec.structs.replace(submission, arrays=arrays))


class Orders:
    """Leaves a command where shards that start later will find it."""

    def __init__(self, parent: RunFolder, command: Command) -> None:
        self._run, self._command = parent.path, command
        self._before = before = slurm_queue.read_submission(self._run)
        if before is None or before.path != str(self._run) or not parent.is_live():
            self._before = None
            return
        after = before
        if isinstance(command, SetLimits):
            given = {k: v for k, v in msgspec.structs.asdict(command).items() if v is not UNSET}
            after = msgspec.structs.replace(
                before, limits=msgspec.structs.replace(before.limits, **given)
            )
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
                call(["scancel", *array.where, "--state=PENDING", str(array.id)])
