"""A worker's life: load the spec, open its device, then do tasks until it is killed."""

import base64
import contextlib
import functools
import gc
import io
import os
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from gpumon import prctl
from gpumon.errors import InputError
from gpumon.worker import failures, startup, triton_fit
from gpumon.worker.channel import Channel, Json
from gpumon.worker.devices import Cuda, Device
from gpumon.worker.loader import Spec
from gpumon.worker.tasks import Tasks


def main(pipe: "Connection[Any, Any]", stacks: "Connection[Any, Any]", backend_pid: int) -> None:
    prctl.die_with_parent(backend_pid)
    prctl.adopt_orphans()  # so that a compiler's daemon stays in this worker's tree
    os.setpgid(0, 0)
    with contextlib.suppress(OSError):  # the kernel's OOM killer is to take this, not the backend
        score = Path("/proc/self/oom_score_adj")
        score.write_text(str(min(1000, int(score.read_text()) + 500)))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a death from outside, not the candidate's error
    failures.record_stack_at_death(stacks.fileno())
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, errors="backslashreplace")
    channel = Channel(os.dup(pipe.fileno()))
    pipe.close()
    triton_fit.listeners.append(functools.partial(channel.send, "misfit"))
    try:
        load = channel.receive()
        channel.tell_of_secrets()
        os.chdir(load["cwd"])
        name = load["spec"] or startup.default_spec(load["device"], load["target"])
        if loaded := (_load_on_gpu if load["pinned"] else _load)(channel, name, load):
            Tasks(channel, load, *loaded).serve(name)
    except InputError as error:
        channel.send("refused", message=str(error), bad_input=True)
    except Exception as error:
        channel.send("refused", message=failures.describe(error), bad_input=False)
    channel.receive()


def _spec(name: str, load: Json) -> Spec:
    source = None if load["source"] is None else base64.b64decode(load["source"])
    return startup.load(name, source, load["device"], load["target"])


def _load(channel: Channel, name: str, load: Json) -> tuple[Spec, Device] | None:
    """A worker that finds GPUs only names them. Its successors see one each."""
    device: Device
    try:
        spec = _spec(name, load)
    except InputError as error:
        is_for_gpus = load["device"] == "auto" or load["device"].startswith("cuda")
        if not (is_for_gpus and failures.is_refused_context(error)):
            raise
        device, starts_gpu = Cuda(load["device"]), True  # cuda:0 refused it, and others may not
    else:
        starts_gpu = startup.has_started_gpu()
        device = startup.device_for(name, spec, load["device"], load["target"])
        if not isinstance(device, Cuda):
            return spec, device
    channel.send("scouted", spec=name, gpus=device.gpus(), starts_gpu=starts_gpu)
    return None


def _load_on_gpu(channel: Channel, name: str, load: Json) -> tuple[Spec, Device] | None:
    """As much as can be is done before the context is made, so that a spare holds none."""
    gc.disable()  # collections are a tenth of this import, and free almost nothing
    import torch  # noqa: F401

    gc.freeze()
    gc.enable()
    pins = {key: value for key, value in os.environ.items() if key.endswith("_VISIBLE_DEVICES")}
    if load["starts_gpu"]:
        channel.request("context")
    spec = None
    try:
        spec = _spec(name, load)
        os.environ.update(pins)  # the spec may have chosen GPUs, of which this worker has one
        if not load["starts_gpu"]:
            channel.request("context")
        device = Cuda("cuda")
        device.open()
    except Exception as error:
        if spec is None and not failures.is_refused_context(error):
            raise
        cause = error.__cause__ or error
        message = failures.describe(cause).partition("\n")[0]
        channel.send("no_context", message=message, lacks_memory=failures.lacks_gpu_memory(error))
        return None
    return spec, device
