"""Other programs' jobs: describing a command to wrap, and finding a process to attach to."""

import ast
import contextlib
import importlib.util
import json
import math
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpumon import redact
from gpumon.errors import InputError
from gpumon.protocol.records import Job
from gpumon.sensors import processes, roles
from gpumon.sensors.files import field, read_bytes
from gpumon.sensors.processes import Process
from gpumon.units import printable

_TUNER_WORDS = re.compile(r"triton|tinygrad|inductor|autotun|\btune|torchrun|\bbeam", re.IGNORECASE)
_TUNER_VARIABLES = (b"BEAM=", b"JITBEAM=", b"TRITON_", b"TORCHINDUCTOR_")
_TUNER_LIBRARIES = {b"libtriton": "Triton", b"libtorch": "PyTorch"}
_MAX_SPACE = 10_000
_OURS = re.compile(r"gpumon(\.[a-z_.]+)?$")


@dataclass(frozen=True)
class Attachable:
    """``hint`` says why it is likely to be a tuner."""

    pid: int
    start_ticks: int
    name: str
    command: str
    role: str
    hint: str
    rss_bytes: int
    """Of it and its descendants, summed."""
    family: tuple[int, ...]


def _job_name(arguments: list[str], fallback: str) -> str:
    if arguments and Path(arguments[0]).name == "env":
        rest = [each for each in arguments[1:] if "=" not in each]
        arguments, fallback = rest, Path(rest[0]).name if rest else fallback
    name = roles.name_of(fallback, arguments, roles.is_python(arguments, ""))
    return printable(name.encode(errors="replace").decode())


def split_command(text: str) -> list[str]:
    """As a shell would, but no shell runs. Leading variables are set by env."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"Command: {error}.") from None
    if operator := next((each for each in words if each in ("|", ">", ">>", "<", "&&", ";")), None):
        raise InputError(f"Command: no shell runs it. For {operator}, write: sh -c '…'")
    return ["env", *words] if words and "=" in words[0] else words


def describe_command(command: list[str], cwd: Path, restarts: int) -> Job:
    if not command or not command[0]:
        raise InputError("Give a command to run, as in: gpumon run -- python tune.py")
    program = command[0]
    if shutil.which(cwd / program if os.sep in program else program) is None:
        is_script = program.endswith(".py") or (cwd / program).is_file()
        remedy = f" Try: python {program}" if is_script else ""
        remedy = " To set a variable, begin with `env`." if "=" in program else remedy
        raise InputError(
            f"Cannot run {program}: there is no such program, or it is not executable.{remedy}"
        )
    name, shown = _job_name(command, Path(program).name), redact.shown(command)
    return Job(name, shown, restarts=restarts, is_whole=shown == shlex.join(command))


def parse_space(text: str) -> tuple[str, list[Any]]:
    """``PARAM=V1,V2,…``. A value is a number, True, False or None if it can be, and else text."""
    name, _, listed = (part.strip() for part in text.partition("="))
    words = [word.strip() for word in listed.split(",")]
    if not name.isidentifier() or not all(words):
        raise InputError(f"write it as PARAM=V1,V2, such as BLOCK=64,128, not as {text[:80]!r}.")
    return name, list({repr(value): value for value in map(_value, words)}.values())


def _value(word: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(word.title() if word in ("true", "false") else word)
        if value is None or isinstance(value, str) or abs(float(value)) < 2**63:
            return value
    return word


def with_tuning(job: Job, kernel: str | None, spaces: Sequence[tuple[str, list[Any]]]) -> Job:
    space = dict(spaces)
    if bool(kernel) != bool(space):
        raise InputError(
            "--kernel and --space go together, as in --kernel add --space BLOCK=64,128"
        )
    if len(space) < len(spaces):
        raise InputError("--space names a parameter twice. List all of its values in one --space.")
    if (size := math.prod(map(len, space.values()))) > _MAX_SPACE:
        raise InputError(f"--space makes {size:,} configs, and the limit is {_MAX_SPACE:,}.")
    return replace(job, tune=True, kernel=kernel, space=space or None)


def tuning_for_probes(job: Job) -> str:
    """The job's Python may have no cloudpickle, so it is told where gpumon's is."""
    package = importlib.util.find_spec("cloudpickle")
    assert package and package.origin
    cloudpickle = str(Path(package.origin).with_name("cloudpickle.py"))
    return json.dumps({"cloudpickle": cloudpickle, "kernel": job.kernel, "space": job.space})


def _is_mine(status: bytes) -> bool:
    mine = {os.getuid(), *([int(uid)] if (uid := os.environ.get("SUDO_UID", "")).isdigit() else [])}
    return field(status, b"Uid:") in mine


def describe_process(pid: int, start_ticks: int | None, logs: list[Path]) -> Job:
    """With ``start_ticks``, only the process that was listed will do."""
    process, status = processes.read_process(pid), read_bytes(f"/proc/{pid}/status")
    if process is None:
        raise InputError(
            f"There is no process {pid}. It may have ended, or be in another container."
        )
    if start_ticks not in (None, process.start_ticks):
        raise InputError(f"Process {pid} has ended, and its PID now belongs to {process.name}.")
    if process.zombie:
        raise InputError(f"Process {pid} has ended: it is a zombie.")
    if process.is_thread:
        raise InputError(f"{pid} is a thread. Attach to its process, {field(status, b'Tgid:')}.")
    if not _is_mine(status):
        raise InputError(
            f"Process {pid} belongs to another user ({user_name(field(status, b'Uid:'))}). "
            "gpumon attaches only to your own."
        )
    if not (arguments := processes.read_arguments(pid)) and processes.read_rss_bytes(pid) is None:
        raise InputError(f"Process {pid} is part of the kernel.")
    from gpumon.formats.tuner_logs.follow import LogFollower  # a wrapped job must not wait for it

    for path in logs:
        if not path.exists():
            raise InputError(f"{path}: there is no such log.")
        follower = LogFollower(path)
        follower.close()
    paths = tuple(str(path.absolute()) for path in logs)
    name = _job_name(arguments, process.name)
    return Job(name, processes.read_command(pid), pid, process.start_ticks, paths)


def user_name(uid: int | None) -> str:
    import pwd

    try:
        return pwd.getpwuid(-1 if uid is None else uid).pw_name
    except KeyError:
        return f"uid {uid}"


def _hint(pid: int, command: str) -> str:
    maps = read_bytes(f"/proc/{pid}/maps")
    if library := next((name for part, name in _TUNER_LIBRARIES.items() if part in maps), None):
        return library
    has_variable = any(
        each.startswith(_TUNER_VARIABLES) for each in processes.read_environment(pid)
    )
    return "tuner" if has_variable or _TUNER_WORDS.search(command) else "Python"


def attachable() -> list[Attachable]:
    """The user's own processes, but for gpumon's."""
    mine = [
        process
        for process in sorted(
            processes.all_processes(), key=lambda each: (each.start_ticks, each.pid)
        )
        if not process.zombie and _is_mine(read_bytes(f"/proc/{process.pid}/status"))
    ]
    parts: dict[int, roles.GuessedRole] = {}
    ours, listed = set(), []
    for process in mine:
        arguments = processes.read_arguments(process.pid)
        if process.parent_pid in ours or any(_OURS.match(Path(a).name) for a in arguments[:3]):
            ours.add(process.pid)
        elif arguments and process.pid != os.getpid():
            listed.append((process, arguments, _part(process, arguments, parts)))
    sizes = {process.pid: processes.read_rss_bytes(process.pid) or 0 for process, *_ in listed}
    families = {pid: [pid] for pid in sizes}
    for process, _, part in reversed(listed):
        if part.role != "main" and process.parent_pid in families:
            families[process.parent_pid] += families[process.pid]
    return [
        Attachable(
            process.pid,
            process.start_ticks,
            printable(part.name),
            command := processes.read_command(process.pid),
            part.role,
            _hint(process.pid, command) if part.is_python and part.role == "main" else "",
            sum(sizes[pid] for pid in families[process.pid]),
            tuple(families[process.pid]),
        )
        for process, arguments, part in listed
    ]


def _part(
    process: Process, arguments: list[str], parts: dict[int, roles.GuessedRole]
) -> roles.GuessedRole:
    """Only a Python's descendants are a job's parts: a shell's children are jobs of their own."""
    parent = parts.get(process.parent_pid)
    part = roles.classify(process, arguments, processes.read_executable(process.pid), parent)
    if part.is_python or parent:
        parts[process.pid] = part
    return part
