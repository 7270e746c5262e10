"""Starting one shard or rank, in a parent folder that the first of them to arrive creates."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from gpumon.errors import InputError
from gpumon.launch import starting
from gpumon.launch.starting import Launched
from gpumon.protocol.records import MAX_SHARDS, Request
from gpumon.runlog import heartbeat
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import listed_as
from gpumon.sensors.files import read_stat
from gpumon.sensors.processes import read_process

_JOIN_PATIENCE_S = 10.0
_TERMINAL = 4
_TORCHRUN = ("RANK", "WORLD_SIZE")
_SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")  # a batch script itself has no step


def parse_shard(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)):
        raise InputError(f"{text!r} is not a shard. Write it like 0/4, the first of four.")
    index, count = int(found[1]), int(found[2])
    if not 1 <= count <= MAX_SHARDS:
        raise InputError(f"a sweep has from 1 to {MAX_SHARDS:,} shards.")
    if index >= count:
        raise InputError(f"shards count from 0, so the last of {count} is {count - 1}/{count}.")
    return index, count


def _number(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(name, "")
    return int(text) if re.fullmatch("[0-9]{1,6}", text) else None


def _is_in_srun_shell(environment: Mapping[str, str]) -> bool:
    """Under ``srun --pty``, only task 0 has the terminal, and the other shells exit.

    The tasks of an srun that is typed in that shell inherit its mark, but not its terminal.
    """
    if "SLURM_PTY_PORT" not in environment or _number(environment, "SLURM_PROCID"):
        return False
    task = read_process(os.getpid())
    while task and (parent := read_process(task.parent_pid)):
        if parent.name.startswith("slurmstepd"):
            return read_stat(f"/proc/{task.pid}")[_TERMINAL : _TERMINAL + 1] != [b"0"]
        task = parent
    return True


def as_rank(request: Request, environment: Mapping[str, str] = os.environ) -> Request:
    """The same request, marked as one rank if a launcher has started several."""
    for names in (_TORCHRUN,) if _is_in_srun_shell(environment) else (_TORCHRUN, _SRUN):
        rank, count = (_number(environment, name) for name in names)
        if rank is not None and count is not None and rank < count and count > 1:
            return replace(request, part=rank, parts=count)
    return request


def _is_restarted() -> bool:
    names = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
    return any(_number(os.environ, name) for name in names)


def _join(request: Request, out: Path) -> RunFolder:
    from gpumon.runlog.parts import sameness

    try:
        return starting.create_folder(replace(request, part=None), out)
    except InputError as refusal:
        deadline_s = time.monotonic() + _JOIN_PATIENCE_S
        while True:
            try:
                parent = RunFolder.open(out)
                break
            except InputError:  # another part may be writing it just now
                names = os.listdir(out) if out.is_dir() and os.access(out, os.R_OK) else []  # noqa: PTH208
                if "meta.json" not in names or time.monotonic() > deadline_s:
                    raise refusal from None
                time.sleep(0.05)
        if not parent.meta.request.is_parent:
            raise
    if sameness(parent.meta.request) != sameness(request):
        what = "command and number of ranks" if request.job else "spec, N, --trials and --seed"
        raise InputError(
            f"{out} holds another run. Its {request.part_kind}s must have the same {what}."
        )
    return parent


def place_of(request: Request, out: Path | None) -> Path | None:
    """The folder for a run, given the ``--out`` that all of its parts are given."""
    if out is None or request.part is None:
        return out
    from gpumon.runlog.parts import part_path  # a job of one rank must not wait for it

    parent, restart = _join(request, out).path, 0
    while (
        request.job
        and _is_restarted()
        and part_path(parent, "rank", request.part, restart).exists()
    ):
        restart += 1
    return part_path(parent, request.part_kind, request.part, restart)


def start_sweep(request: Request, out: Path | None) -> Launched:
    """A shard whose Slurm job has been requeued goes on where it was."""
    place = place_of(request, out)
    if place and request.part is not None and (place / "meta.json").exists():
        if not _is_restarted():
            raise InputError(f"{place} already exists. To continue it: gpumon resume {place}")
        return take_over(RunFolder.open(place).held())
    return starting.start_run(request, place)


def take_over(folder: RunFolder, allow_changes: bool = False) -> Launched:
    """Resume it, once a backend that died on another node has been silent for long enough."""
    deadline_s = time.monotonic() + 2 * heartbeat.SILENCE_S
    while folder.has_backend() and time.monotonic() < deadline_s:
        time.sleep(0.2)
    return starting.resume_run(folder, allow_changes)


def listed_id(folder: RunFolder) -> str:
    return listed_as(folder).meta.id
