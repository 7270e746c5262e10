"""Handing a sweep's shards to Slurm as a job array."""

import contextlib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gpumon import redact
from gpumon.errors import GpumonError, InputError, explaining
from gpumon.launch import starting
from gpumon.protocol.records import Request
from gpumon.runlog import slurm_queue
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import home
from gpumon.runlog.parts import standings
from gpumon.runlog.slurm_queue import SCRIPT, Array, NoAnswerError, Submission, call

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
    parent = RunFolder.open(starting.create_folder(request, out).path)
    try:
        submission = Submission(str(parent.path), _without_secrets(options))
        _submit(parent, submission, list(range(request.parts or 0)), options)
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
        options = _with_secrets(submission.options)
        again = msgspec.structs.replace(
            submission,
            path=str(parent.path),
            allow_changes=allow_changes,
            is_stopped=False,
            is_paused=any(each.state == "paused" for each in found),
        )
        try:
            _submit(parent, again, ended, options)
        except InputError:
            slurm_queue.write_submission(parent.path, submission)
            raise


def _without_secrets(options: list[str]) -> list[str]:
    """``--export=ALL,HF_TOKEN=x,N=2`` keeps all but the ``x``."""
    pieces = [piece for option in options for piece in option.split(",")]
    hide = redact.Secrets(pieces, os.environ).hide

    def hidden(piece: str) -> str:
        *names, value = piece.split("=", 2 if piece.startswith("-") else 1)
        is_secret = names and redact.is_named(names[-1], value) and not os.path.lexists(value)
        return "=".join([*names, redact.HIDDEN if is_secret else hide(value)])

    return [",".join(map(hidden, option.split(","))) for option in options]


def _with_secrets(options: list[str]) -> list[str]:
    """A variable whose value was not stored takes it from this process."""

    def exported(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(
                f"--sbatch gave the shards {match[1]}, which is a secret and was not stored. "
                "Export it in this shell, and resume again."
            )
        return f"{match[1]}={os.environ[match[1]]}"

    hidden = rf"(?<![^=,])(\w+)=[^,]*{re.escape(redact.HIDDEN)}[^,]*"
    return [re.sub(hidden, exported, option) for option in options]


def _ranges(numbers: list[int]) -> str:
    spans: list[list[int]] = []
    for number in numbers:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in spans)


def _submit(
    parent: RunFolder, submission: Submission, shards: list[int], options: list[str]
) -> None:
    run = parent.path
    slurm_queue.write_submission(run, submission)  # a shard may start before sbatch answers
    task = shlex.join(
        [sys.executable, "-m", "gpumon", "slurm-task", str(run), f"--id={parent.meta.id}"]
    )
    with explaining(f"write to {run}"):
        (run / SCRIPT).write_text(f"#!/bin/sh\ncd /\nexec {task}\n")
    log = str(run).replace("%", "%%") + "/slurm-%a.log"
    command = ["sbatch", "--parsable", f"--array={_ranges(shards)}", "--requeue"]
    command += [f"--job-name=gpumon-{parent.name}", f"--output={log}", "--open-mode=append"]
    command += [*options, str(run / SCRIPT)]
    try:
        answer = call(command, 300, starting.environment())
    except NoAnswerError:  # it may yet have been submitted
        raise
    except GpumonError as error:
        raise InputError(f"Slurm refused the job: {error}") from None
    if (found := re.search(r"^(\d+)(?:;(\S+))?$", answer, re.MULTILINE)) is None:
        raise InputError(f"sbatch gave no job id. It said: {answer.strip()[:200] or 'nothing'}")
    arrays = [*submission.arrays, Array(int(found[1]), shards, found[2])]
    slurm_queue.write_submission(run, msgspec.structs.replace(submission, arrays=arrays))
