"""Handing a launch to gpumon's workers, and waiting for their answer. Only under ``--tune``.

The launch goes into a folder of its own, and the answer comes as a file that is named for its key.
So a process that asks what another has asked, or what it asked before a restart, only reads that.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from . import channel, cuda, shipping, values
from .shipping import Unmovable
from .values import Json

_FOLDER = os.path.join(os.path.dirname(os.environ["GPUMON_PROBE"]), "launches")
_POLL_S = 0.02


def ask(key: str, about: Json, launch: object, is_interpreted: bool) -> Json:
    """Raises ``Unmovable``. The fields of both are in ``backend/job/launch_queue.py``."""
    _require_gpumon()
    with contextlib.suppress(FileExistsError):
        os.mkdir(_FOLDER)
    answer = os.path.join(_FOLDER, f"{key}.json")
    with _alone(key):
        if not os.path.exists(answer):
            folder = tempfile.mkdtemp(dir=_FOLDER)
            try:
                _pack(folder, {**about, "key": key}, launch, is_interpreted)
                channel.send("launch", folder=os.path.basename(folder))
                if not is_interpreted:
                    _prepare_compiler()
                while os.path.exists(folder) and not os.path.exists(answer):
                    _require_gpumon()
                    time.sleep(_POLL_S)
                if not os.path.exists(answer):  # which is written before the folder goes
                    _require_gpumon()
                    raise Unmovable("the temp folder was emptied")
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    with open(answer) as file:
        return dict(json.load(file))


def _pack(folder: str, about: Json, launch: object, is_interpreted: bool) -> None:
    try:
        with open(os.path.join(folder, "ask.json"), "w") as file:
            json.dump({**about, **_surroundings(is_interpreted)}, file)
        shipping.pack(launch, folder, "cpu" if is_interpreted else "cuda")
    except Unmovable:
        raise
    except Exception as error:
        raise Unmovable(f"it cannot be sent to a worker: {values.describe(error)}") from None


def _prepare_compiler() -> None:
    """Triton hashes all of its own files before it looks for the winner in its cache."""
    for module in ("triton.runtime.cache", "triton.compiler.compiler"):  # it moved in 3.5
        getattr(sys.modules.get(module), "triton_key", bool)()


def _require_gpumon() -> None:
    if not (channel.is_heard() and channel.is_own_users()):
        raise Unmovable("gpumon cannot be reached")


@contextlib.contextmanager
def _alone(key: str) -> Iterator[None]:
    with open(os.path.join(_FOLDER, f"{key}.lock"), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a fork may have it open too


def _surroundings(is_interpreted: bool) -> Json:
    """What makes a worker like this process."""
    if "torch" not in sys.modules:
        raise Unmovable("the job does not use PyTorch")
    environment = {name: value for name, value in os.environ.items() if name != "GPUMON_PROBE"}
    # A worker imports these before it sees the job's path, which may hold a checkout of one.
    roots = (sys.modules[name].__path__[0].rpartition("/")[0] for name in ("triton", "torch"))
    paths = [each for each in roots if not each.endswith("-packages")]
    paths += environment.get("PYTHONPATH", "").split(os.pathsep)
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, filter(None, paths)))
    return {
        "python": sys.executable,
        "path": [os.path.abspath(each) for each in sys.path],
        "cwd": os.getcwd(),
        "environment": environment,
        "gpu": None if is_interpreted else _gpu(sys.modules["torch"]),
    }


def _gpu(torch: Any) -> Json:
    """With the environment in which a worker sees only this one."""
    if not cuda.is_started():
        raise Unmovable("it runs on neither a GPU of PyTorch's nor the interpreter")
    if torch.cuda.is_current_stream_capturing():
        raise Unmovable("a CUDA graph is being captured")
    torch.cuda.synchronize()
    ordinal = torch.cuda.current_device()
    names = ["HIP_VISIBLE_DEVICES"] * bool(torch.version.hip) + ["CUDA_VISIBLE_DEVICES"]
    listed = next(filter(None, map(os.environ.get, names)), None)
    own = listed.split(",")[ordinal].strip() if listed else str(ordinal)
    return {**cuda._identity(ordinal), "environment": dict.fromkeys(names, own)}
