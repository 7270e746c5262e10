"""Where runs are kept, and how an id or a path leads to one."""

import contextlib
import os
import re
import time
from pathlib import Path

import platformdirs

from gpumon.errors import InputError
from gpumon.protocol.records import LIVE_STATES, Request
from gpumon.runlog import hooks, provenance
from gpumon.runlog.files import free_bytes
from gpumon.runlog.folder import FORMAT, Meta, RunFolder, Summary
from gpumon.units import MIB
from gpumon.version import VERSION

_MAX_SOCKET_FOLDER = 70  # a socket's whole path must fit 107 bytes
_MAX_NAMED = 5
_ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{4}")
RUN_FILES = ("meta.json", "journal.jsonl")
"""Naming one of these is naming its run."""


def home() -> Path:
    chosen = os.environ.get("GPUMON_HOME")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_data_path("gpumon")


def make_scratch() -> Path:
    """A private, node-local folder for a run's sockets, in the first place that has room."""
    name = f"gpumon-{os.urandom(6).hex()}"
    for place in filter(None, (os.environ.get("TMPDIR"), "/tmp")):
        with contextlib.suppress(OSError):
            scratch = Path(place, name).absolute()
            if len(os.fsencode(scratch.parent)) <= _MAX_SOCKET_FOLDER and free_bytes(place) >= MIB:
                scratch.mkdir(mode=0o700)
                return scratch
    (scratch := Path("/dev/shm", name)).mkdir(mode=0o700)
    return scratch


def _claim_id(is_there: bool) -> tuple[str, Path]:
    """Many ranks can start in one second, so a folder in the home is claimed by making it."""
    while True:
        run_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        listed = home() / "runs" / run_id
        if os.path.lexists(listed):
            continue
        with contextlib.suppress(OSError):  # creating the run says what is wrong
            if is_there:
                listed.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                try:
                    listed.mkdir(mode=0o700)
                except FileExistsError:
                    continue
        return run_id, listed


def create_run(request: Request, out: Path | None = None) -> RunFolder:
    """Make a run's folder. One made elsewhere is linked from the home, so that it is listed."""
    run_id, listed = _claim_id(is_there=out is None)
    if request.part is None:  # a run that is started again gets a file of its own
        with contextlib.suppress(InputError):
            request = hooks.restored(request, home())
    stored = hooks.set_aside(request, home())
    meta = Meta(FORMAT, run_id, time.time(), VERSION, stored)
    try:
        folder = RunFolder.create((out or listed).resolve(), meta).held()
    except InputError:
        with contextlib.suppress(OSError):
            listed.rmdir()
        hooks.forget(stored, home(), unless_in=request)
        raise
    with contextlib.suppress(OSError):  # it may have been there, empty, and be another user's
        folder.path.chmod(folder.path.stat().st_mode & ~0o077)
        for name in RUN_FILES:
            (folder.path / name).chmod(0o600)
    provenance.store(folder.path, provenance.gather(request, meta.version))
    if out is not None and request.part is None:  # a part is listed through its parent
        with contextlib.suppress(OSError):  # a read-only home must not stop a run with --out
            listed.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            listed.symlink_to(folder.path)
    return folder


def listed_as(folder: RunFolder) -> RunFolder:
    """The run itself, or the parent through which a shard or rank is listed."""
    with contextlib.suppress(InputError):
        parent = RunFolder.open(folder.path.parent) if folder.meta.request.parts else folder
        if parent.meta.request.is_parent:
            return parent
    return folder


def lasting_path(folder: RunFolder) -> Path:
    """One that follows a live run when it is moved: through its link in the home, if it has one."""
    run = listed_as(folder)
    path = home() / "runs" / run.meta.id / folder.path.relative_to(run.path)
    return path if os.path.realpath(path) == str(folder.path) else folder.path


def relist(folder: RunFolder) -> None:
    """Have a moved run's id lead to it again. A copy never takes the id from its original."""
    run = listed_as(folder)
    listed = home() / "runs" / run.meta.id
    if _ID.fullmatch(run.meta.id) and run.meta.request.part is None:
        with contextlib.suppress(InputError):
            _open_listed(listed)
            return
        with contextlib.suppress(OSError):  # which leaves a real folder of that name as it is
            listed.unlink(missing_ok=True)
            listed.symlink_to(run.path)


def _open_listed(path: Path) -> RunFolder:
    """Once a run has been moved, another can be where its id points."""
    folder = RunFolder.open(path)
    if _ID.fullmatch(path.name) and folder.meta.id != path.name:
        raise InputError(
            f"Run {path.name} has been moved or deleted, and {folder.path} now holds another run. "
            "If it was moved, name its folder."
        )
    return folder


def find_run(name: str) -> RunFolder:
    """The run at a path or with an id, or else the one listed run that ``name`` fits."""
    problem = None
    for path in (Path(name), home() / "runs" / name) if name else ():
        if os.path.exists(path):  # noqa: PTH110 - Path.exists() raises on a name that is too long
            run = path.parent if path.name in RUN_FILES and path.is_file() else path
            is_listed = path != Path(name) or run.is_symlink()
            try:
                return (_open_listed if is_listed else RunFolder.open)(run).held()
            except InputError as error:
                if os.path.lexists(run / "meta.json"):
                    raise
                problem = problem or error  # a run may be named after a script or a folder here
    if not (found := runs_called(name)):
        raise problem or InputError(
            f"There is no run folder or run id {name!r}, and no run has that name. See: gpumon list"
        )
    if len(found) > 1:
        ids = [each.meta.id for each in found]
        listed = ", ".join(ids[:_MAX_NAMED]) + ", …" * (len(ids) > _MAX_NAMED)
        raise InputError(f"{name!r} fits {len(ids):,} runs: {listed}. Name one by its id.")
    return found[0].held()


def runs_called(name: str) -> list[RunFolder]:
    """By ``latest``, by the name that ``list`` shows, or by the start of an id. Newest first."""
    from gpumon.runlog.labels import name_of  # a wrapped job must not wait for it

    runs = sorted(_listed_folders() if name else (), key=lambda run: -run.meta.created_unix_s)
    newest = runs[0] if runs and name == "latest" else None
    return [r for r in runs if r is newest or r.meta.id.startswith(name) or name_of(r) == name]


def _listed_folders() -> list[RunFolder]:
    folders = {}
    with contextlib.suppress(OSError):
        for path in (home() / "runs").iterdir():
            with contextlib.suppress(InputError):  # deleted, or not a run
                folder = _open_listed(path)
                folders[folder.path] = folder
    return list(folders.values())


def list_runs() -> list[tuple[RunFolder, Summary]]:
    """Live runs, then the rest, newest first."""
    from gpumon.runlog.parts import summary_of  # a wrapped job must not wait for it

    runs = [(folder, summary_of(folder)) for folder in _listed_folders()]
    runs.sort(key=lambda run: (run[1].state not in LIVE_STATES, -run[0].meta.created_unix_s))
    return runs
