"""``slurm.json``: the job arrays that a run was submitted as, and what Slurm says of them."""

import os
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpumon.errors import GpumonError, InputError, explaining
from gpumon.protocol.commands import SetLimits
from gpumon.protocol.values import Value
from gpumon.runlog.files import read_json_or_none, write_whole

FILE, SCRIPT = "slurm.json", "job.sh"
_ASK_EVERY_S = 5.0
_PATIENCE_S = 5.0
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
)


class NoAnswerError(GpumonError):
    """Slurm did not answer in time, and may yet do what it was asked."""


class Array(Value, frozen=True):
    id: int
    shards: list[int]
    cluster: str | None = None

    @property
    def where(self) -> list[str]:
        return [f"--clusters={self.cluster}"] if self.cluster else []


class Submission(Value, frozen=True):
    """The last three fields are orders that a shard still in the queue will find when it starts."""

    path: str
    """Of the run. A copy of it is not in the queue."""
    options: list[str]
    arrays: list[Array] = msgspec.field(default_factory=list)
    allow_changes: bool = False
    limits: SetLimits = SetLimits()
    is_paused: bool = False
    is_stopped: bool = False

    def array_of(self, shard: int) -> Array | None:
        return next((array for array in reversed(self.arrays) if shard in array.shards), None)


@dataclass(frozen=True)
class ArrayTask:
    state: str
    reason: str
    host: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


_answers: dict[tuple[Path, int], tuple[float, dict[int, ArrayTask] | None]] = {}


def read_submission(run: Path) -> Submission | None:
    return read_json_or_none(run / FILE, Submission)


def write_submission(run: Path, submission: Submission) -> None:
    with explaining(f"write to {run}"):
        write_whole(run / FILE, msgspec.json.encode(submission) + b"\n")


def call(
    command: Sequence[str], patience_s: float = 60, environment: Mapping[str, str] | None = None
) -> str:
    """What one of Slurm's programs prints. No shell runs."""
    program = command[0]
    if environment is None:  # the user's defaults could hide a job, or ask a question
        defaults = ("SQUEUE_", "SCANCEL_", "SCONTROL_")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(defaults)}
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=patience_s,
            env=environment,
            check=False,
        )
    except FileNotFoundError:
        raise InputError(f"There is no {program} here. Use a login node of the cluster.") from None
    except subprocess.TimeoutExpired:
        raise NoAnswerError(f"Slurm's {program} gave no answer in {patience_s:g} s.") from None
    except (OSError, ValueError) as error:
        raise GpumonError(f"Cannot run {program}: {error}.") from None
    if done.returncode:
        said = " ".join(os.fsdecode(done.stderr).split())
        raise GpumonError(said or f"{program} ended with code {done.returncode}.")
    return os.fsdecode(done.stdout)


def tasks_of(run: Path, array: Array, *, fresh: bool = False) -> dict[int, ArrayTask] | None:
    """By shard, those that Slurm still knows. None if it cannot be asked."""
    asked_s, tasks = _answers.get((run, array.id), (-_ASK_EVERY_S, None))
    if fresh or (time.monotonic() - asked_s >= _ASK_EVERY_S and tasks != {}):
        tasks = _ask(run, array)
        _answers[run, array.id] = time.monotonic(), tasks
    return tasks


def _ask(run: Path, array: Array) -> dict[int, ArrayTask] | None:
    command = ["squeue", *array.where, "--noheader", "--array", "--states=all"]
    try:
        listed = call([*command, f"--jobs={array.id}", "--format=%K|%T|%r|%N|%o"], _PATIENCE_S)
    except GpumonError as error:
        return {} if "Invalid job id" in str(error) else None
    # Ids are reused, and differ between clusters: only a job with this run's script is its own.
    script = re.escape(str(run / SCRIPT))
    rows = re.findall(rf"^(\d+)\|(\w+)\|([^|]*)\|([^|]*)\|{script} ?$", listed, re.MULTILINE)
    return {int(shard): ArrayTask(state, reason, host) for shard, state, reason, host in rows}
