"""Checking a request, and starting a backend for it as a child of this process."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpumon import kernels
from gpumon.errors import GpumonError, InputError, explaining
from gpumon.launch.environments import likely_pythons
from gpumon.protocol.records import WINNERS_FILE, Request
from gpumon.runlog.folder import RunFolder, Summary
from gpumon.runlog.home import create_run
from gpumon.runlog.spec_file import read_spec

if TYPE_CHECKING:  # a wrapped job does not wait for a viewer's code
    from gpumon.runlog.source import Source
    from gpumon.sources.connection import Connection
    from gpumon.sources.folder import FolderSource

_DEVICE = re.compile(r"auto|cpu|interpreter|cuda(:[0-9]{1,3}(,[0-9]{1,3})*)?")
_TARGET = re.compile(r"cuda:[0-9]{2,3}|hip:gfx[0-9a-f]{3,4}")


@dataclass(frozen=True)
class Launched:
    feed: "FolderSource"
    pipe: "Connection"
    pid: int


def find_spec(name: str | None) -> str | None:
    """A built-in's name, or the absolute path of a spec file that can be read."""
    if name is None or name in kernels.BUILT_IN:
        return name
    path = Path(name).expanduser().absolute()
    if path.suffix == "" and os.sep not in name and not os.path.lexists(path):
        raise InputError(
            f"{name}: no such file or built-in. The built-ins are {', '.join(kernels.BUILT_IN)}."
        )
    read_spec(path)
    return str(path)


def _open_earlier(name: str, purpose: str) -> "contextlib.closing[Source]":
    from gpumon.sources import opening, remote

    if remote.is_remote(name):
        remedy = f"gpumon export {name} -o run.gpumon"
        raise InputError(f"To {purpose} {name}, first copy it here: {remedy}")
    return contextlib.closing(opening.open_source(name))


def find_earlier_sweep(name: str | None) -> str | None:
    """The absolute path of a sweep to reuse."""
    if name is None:
        return None
    with _open_earlier(name, "reuse") as source:
        if source.request.job or not source.request.python:
            raise InputError(f"{name} cannot be reused: it is not a run of `gpumon tune`.")
        return source.origin.place


def check_search(request: Request) -> Request:
    """With the absolute paths of its warm starts."""
    search = request.search or ("model" if request.warm_start else None)
    if request.warm_start and search != "model":
        raise InputError(f"--warm-start teaches a model, and --search {search} has none.")
    if search == "grid" and request.seed is not None:
        raise InputError("--search grid has one order, so it takes no --seed.")
    if search == "model" and request.target:
        raise InputError("--search model learns from times, and --target times nothing.")
    if search == "model" and request.parts:
        raise InputError(
            "--search model cannot be split into shards: each choice rests on all the results "
            "before it. Give one run several GPUs and workers, or use --search random."
        )
    places = []
    for name in request.warm_start:
        with _open_earlier(name, "start from") as source:
            if not any(group.fastest for group in source.snapshot().trials.groups.values()):
                raise InputError(f"--warm-start: {name} has no timed trial to learn from.")
            places.append(source.origin.place)
    return replace(request, search=search, warm_start=tuple(dict.fromkeys(places)))


def find_python(name: str | None) -> str:
    """A Python, given as a path, a command, or an environment's folder. Links are kept."""
    if not name:
        if pythons := likely_pythons():
            return pythons[0]
        raise InputError("Workers need a Python, and none was found. Name one with --python.")
    path = Path(name).expanduser()
    found = shutil.which(path / "bin" / "python" if os.path.isdir(path) else path)  # noqa: PTH112
    if found is None:
        raise InputError(
            f"{name} is neither a Python that can be run, nor an environment's folder."
        )
    return str(Path(found).absolute())


def check_device(device: str, target: str | None) -> tuple[str, str | None]:
    device = device.replace(" ", "").lower()
    if not _DEVICE.fullmatch(device):
        raise InputError(
            f"{device!r} is not a device. Use auto, cpu, cuda, cuda:0,1 or interpreter."
        )
    if len(set(ordinals := [int(n) for n in re.findall("[0-9]+", device)])) < len(ordinals):
        raise InputError(f"{device} names a GPU twice.")
    if target is not None:
        target = target.strip().lower()
        if not _TARGET.fullmatch(target):
            raise InputError(f"{target!r} is not a target. Write it like cuda:90 or hip:gfx942.")
        if device != "auto":
            raise InputError("--target only compiles, so it cannot be used with --device.")
    return device, target


def require_linux() -> None:
    if sys.platform != "linux":
        raise GpumonError("gpumon records runs only on Linux. From here, watch one as HOST:RUN.")


def create_folder(request: Request, out: Path | None) -> RunFolder:
    require_linux()
    logs = job.logs if (job := request.job) else ()
    for path in (request.spec or "", request.python, request.cwd, str(out or ""), *logs):
        if re.search("[\ud800-\udfff]", path):
            raise InputError(f"The path {path!a} is not UTF-8. Rename it.")
    if re.search("[\ud800-\udfff]", f"{request.on_alert}{request.on_end}"):
        raise InputError("The command of --on-alert or --on-end is not UTF-8.")
    winners = None
    if job and job.winners:  # a name, or `latest`, may mean another run tomorrow
        place, winners = _winners_of(job.winners, job.kernel)
        request = replace(request, job=replace(job, winners=place))
    folder = create_run(request, out)
    if winners:
        with explaining(f"write to {folder.path}"):
            (folder.path / WINNERS_FILE).write_text(winners)
    return folder


def _winners_of(name: str, left_out: str | None) -> tuple[str, str]:
    """Their place, and their JSON. ``left_out`` is a kernel that the job is to tune anew."""
    import json

    from gpumon.sources.opening import open_source
    from gpumon.views.portable_winners import portable

    with contextlib.closing(open_source(name)) as source:
        winners = portable(source.origin, source.snapshot())
    if losses := source.damage.losses:  # what is lost may have shown a winner to be wrong
        raise InputError(f"--winners: {name} is damaged, so its winners are in doubt: {losses[0]}")
    if not (winners := [each for each in winners if each["launches"]]):
        raise InputError(f"--winners: {name} has no winner of a Triton kernel.")
    kept = [each for each in winners if left_out not in each["launches"]]
    return source.origin.place, json.dumps(kept)


def start_run(request: Request, out: Path | None = None) -> Launched:
    """A sweep, or the watching of a job that is already running."""
    return start_backend(create_folder(request, out), [])


def start_wrapped(
    request: Request, command: list[str], out: Path | None = None, inputs: Sequence[int] = ()
) -> "FolderSource":
    """A job with no terminal, which inherits ``inputs``, and prints to its run's folder."""
    from gpumon.sources.folder import FolderSource

    folder = create_folder(request, out)
    _require_room(folder)
    try:
        supervisor = _spawn(
            "gpumon.launch.supervisor", [str(folder.path), *command], folder.job_output, inputs
        )
    except (OSError, ValueError) as error:
        raise GpumonError(f"Cannot start the job: {error}.") from None
    while not folder.journal.stat().st_size and supervisor.returncode is None:
        time.sleep(0.01)
    if not folder.journal.stat().st_size:
        raise GpumonError(f"The job could not be watched. See {folder.job_output}")
    return FolderSource(folder)


def _require_room(folder: RunFolder) -> None:
    """A job with no terminal would lose its output, and have no way to say so."""
    import tempfile

    from gpumon.runlog.deletion import delete_run

    try:
        with tempfile.TemporaryFile(dir=folder.path) as file:  # a quota shows in no other way
            file.write(bytes(64 << 10))
    except OSError as error:
        message = f"Cannot write to {folder.path}: {error.strerror}."
        with contextlib.suppress(GpumonError):
            delete_run(folder)
        raise InputError(f"{message} The job was not started: its output would be lost.") from None


def resume_run(folder: RunFolder, allow_changes: bool = False) -> Launched:
    require_linux()
    if folder.meta.request.job:
        raise InputError("Only a sweep can be resumed. Run the job, or attach to it, again.")
    return start_backend(folder, ["--allow-changes"] if allow_changes else [])


def start_backend(folder: RunFolder, options: list[str]) -> Launched:
    """With this process as its first viewer."""
    from gpumon.sources.connection import Connection
    from gpumon.sources.folder import FolderSource

    ours, theirs = socket.socketpair()
    with theirs, contextlib.ExitStack() as failed:
        failed.enter_context(ours)
        pid = spawn_backend(folder, [*options, f"--viewer={theirs.fileno()}"], [theirs.fileno()])
        failed.pop_all()
    pipe = Connection(ours)
    return Launched(FolderSource(folder, pipe), pipe, pid)


def spawn_backend(folder: RunFolder, options: list[str], handed: Sequence[int]) -> int:
    lock = folder.lock()  # taken here and handed down, so the run is never seen without it
    words = [str(folder.path), *options, f"--lock={lock}"]
    try:
        with explaining("start the backend", GpumonError):
            folder.raise_format()
            folder.write_summary(Summary("running"))
            return _spawn("gpumon.backend", words, folder.backend_log, (lock, *handed)).pid
    finally:
        os.close(lock)


def callers_environment() -> dict[str, str]:
    """As this process was given it. In the C locale, Python sets LC_CTYPE as it starts."""
    variables = dict(os.environ)
    with contextlib.suppress(OSError):
        given = Path("/proc/self/environ").read_bytes().split(b"\0")
        variables.pop("LC_CTYPE", None)
        for name, _, value in (os.fsdecode(entry).partition("=") for entry in given):
            if name == "LC_CTYPE":
                variables[name] = value
    return variables


def environment() -> dict[str, str]:
    """The caller's, for a child that starts in another folder."""
    variables = callers_environment()
    if paths := variables.get("PYTHONPATH"):
        absolute = (str(Path(path).absolute()) for path in paths.split(os.pathsep))
        variables["PYTHONPATH"] = os.pathsep.join(absolute)
    return variables


def _spawn(
    module: str, words: list[str], log_path: Path, handed: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """A process of gpumon's that outlives this one."""
    with os.fdopen(os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as log:
        child = subprocess.Popen(
            [sys.executable, "-m", module, *words],
            stdin=None if 0 in handed else subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",  # `-m` imports from here, and the user's folder may hold a random.py
            env=environment(),
            pass_fds=handed,
            start_new_session=True,
        )
    with contextlib.suppress(RuntimeError):  # threads have run out
        threading.Thread(target=child.wait, daemon=True).start()  # leave no zombie
    return child
