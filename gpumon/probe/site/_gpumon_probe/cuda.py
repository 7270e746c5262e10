"""PyTorch's allocator, and the ways of starting workers that GPUs do not survive.

Nothing here initialises CUDA, or resets the allocator's peaks.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from . import channel, values, wrapping
from .values import Json

_BYTES = ("allocated_bytes", "active_bytes", "reserved_bytes", "inactive_split_bytes")
_COUNTS = {"alloc_retries": "num_alloc_retries", "alloc_ooms": "num_ooms"}
_CHOOSERS = ("CUDA_DEVICE_ORDER", *(f"{each}_VISIBLE_DEVICES" for each in ("CUDA", "HIP", "ROCR")))
_SHORTEST_INTERVAL_S = 0.01

_hook = wrapping.hook("cuda")
when_started: list[Callable[[], None]] = []
_torch: Any = None
_sampled_pid: int | None = None


def hook(torch: Any) -> None:
    global _torch
    if _torch is None and hasattr(torch, "cuda"):
        wrapping.find(torch.cuda, "is_initialized")
        _torch = torch
        os.register_at_fork(after_in_child=_hook.guard(_watch_fork))
        wrapping.find(torch.cuda, "_lazy_call")(_start_sampling)  # called as CUDA starts
        wrapping.find(torch.cuda, "memory_stats_as_nested_dict")


def is_started() -> bool:
    with _hook.guarding():
        return _torch is not None and bool(_torch.cuda.is_initialized())
    return False


def notice() -> None:
    """Start sampling if CUDA was started in a way that the hook did not see."""
    if is_started():
        _start_sampling()


@functools.cache
def device_name(ordinal: int) -> str:
    """Only for a GPU that the job is about to use, which gpumon should know of before it does."""
    _report()
    return values.text(_torch.cuda.get_device_properties(ordinal).name)


def _start_sampling() -> None:
    global _sampled_pid
    if _sampled_pid == os.getpid():
        return
    _sampled_pid = os.getpid()
    with _hook.guarding():
        for listener in when_started:
            listener()
        interval_s = values.finite(os.environ.get("GPUMON_INTERVAL")) or 1.0
        reading = _thread.allocate_lock()
        _thread.start_new_thread(_sample, (max(interval_s, _SHORTEST_INTERVAL_S), reading))
        atexit.register(_stop_sampling, reading, _sampled_pid)


def _stop_sampling(reading: _thread.LockType, pid: int) -> None:
    """A thread that is inside torch when Python finalises can abort the process."""
    if pid == os.getpid() and reading.acquire(timeout=1):
        _report()


def _sample(interval_s: float, reading: _thread.LockType) -> None:
    while reading.acquire(blocking=False):
        _report()
        reading.release()
        time.sleep(interval_s)


def _report() -> None:
    devices: Json = {}
    gpus: Json = {}
    with _hook.guarding(), contextlib.suppress(RuntimeError):  # CUDA's, in a poisoned context
        cuda = _torch.cuda
        for ordinal in range(cuda.device_count() if cuda.is_initialized() else 0):
            stats = cuda.memory_stats_as_nested_dict(ordinal)
            if not stats["reserved_bytes"]["all"]["peak"]:
                continue
            figures = {name: stats[name]["all"]["current"] for name in _BYTES}
            figures |= {name: stats[key] for name, key in _COUNTS.items()}
            if cuda.get_allocator_backend() != "native":  # it leaves these at 0
                figures |= dict.fromkeys(("inactive_split_bytes", *_COUNTS))
            devices[str(ordinal)] = figures
            gpus[str(ordinal)] = _identity(ordinal)
    if devices:
        channel.send("allocators", devices=devices, gpus=gpus)


@functools.cache
def _identity(ordinal: int) -> Json:
    """Which GPU this is. The job may have chosen its GPUs since it started, or in a launcher."""
    about = _torch.cuda.get_device_properties(ordinal)
    place: list[Any] = [getattr(about, f"pci_{p}_id", None) for p in ("domain", "bus", "device")]
    uuid = getattr(about, "uuid", None)  # from PyTorch 2.5
    return {
        "uuid": f"GPU-{uuid}" if uuid else f"cuda:{ordinal}",
        "name": values.text(about.name),
        "environment": {name: os.environ[name] for name in _CHOOSERS if name in os.environ},
        "vendor": "amd" if _torch.version.hip else "nvidia",
        "bus": None if None in place else "{:04x}:{:02x}:{:02x}".format(*place),
        "total_bytes": about.total_memory,
    }


def _watch_fork() -> None:
    """Most forks, such as a DataLoader's or Inductor's, never want the GPU that they cannot have.

    One that does is refused by ``_lazy_init``, which asks this first, or else by the driver.
    """
    is_in_bad_fork = wrapping.find(_torch.cuda, "_is_in_bad_fork")
    if hasattr(is_in_bad_fork, "__wrapped__") or not is_in_bad_fork():
        return

    @functools.wraps(is_in_bad_fork)
    def warn_and_answer(*args: Any) -> Any:
        if sys._getframe(1).f_code.co_name == "_lazy_init":
            _warn_of_fork()
        return is_in_bad_fork(*args)

    def warn_and_init(error: RuntimeError, *args: object) -> None:
        _warn_of_fork()
        RuntimeError.__init__(error, *args)

    _torch.cuda._is_in_bad_fork = warn_and_answer
    if hasattr(_torch, "AcceleratorError"):  # it has a class from PyTorch 2.8
        _torch.AcceleratorError.__init__ = warn_and_init


def _warn_of_fork() -> None:
    channel.warn(
        "fork_after_cuda",
        "A child of the job tried to use the GPU, and cannot: it was forked after CUDA began. "
        'Start workers with multiprocessing.get_context("spawn"), or before the first CUDA call.',
    )


def hook_forkserver(module: Any) -> None:
    def warn_and_launch(launch: wrapping.Function, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(getattr(_torch, "version", None), "hip", None):
            channel.warn(
                "forkserver_on_rocm",
                "The job starts workers with forkserver, under which ROCm's allocator fails. "
                'Start them with multiprocessing.get_context("spawn").',
            )
        return launch(*args, **kwargs)

    wrapping.hook("forkserver").wrap(module.Popen, "_launch", warn_and_launch, "self")
