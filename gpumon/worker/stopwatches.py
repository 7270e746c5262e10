"""Ways to take samples of a function that need no PyTorch."""

import contextlib
import ctypes
import math
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpumon.worker.native import loaded_library

Run = Callable[[], Any]

_MIN_SAMPLE_S = 10e-6  # a hundred times the cost of reading the clock


@dataclass(frozen=True)
class Stopwatch:
    """``take`` takes that many samples of one function, each in milliseconds a call."""

    method: str
    take: Callable[[int], list[float]]
    most: float = math.inf
    """How many samples there is memory for, where each call leaks."""


def in_order(*steps: Run | None) -> Run:
    """One function that calls those that are given, and returns what the last returns."""
    given = [step for step in steps if step]
    return given[0] if len(given) == 1 else lambda: [None, *(step() for step in given)][-1]


def awaited(run: Run) -> Run:
    """JAX returns at once, and computes on a thread of its own, on the CPU too."""
    jax: Any = sys.modules.get("jax")
    if jax and any(isinstance(each, jax.Array) for each in jax.tree_util.tree_leaves(run())):
        return lambda: jax.block_until_ready(run())
    return run


def by_clock(run: Run, before: Run | None = None, wait: Run | None = None) -> Stopwatch:
    """``before`` precedes each call, untimed. ``wait`` returns when the GPU has nothing left."""
    prepare, call = (before or wait) and in_order(before, wait), in_order(run, wait)

    def take(count: int) -> list[float]:
        samples: list[float] = []
        calls = 1
        while len(samples) < count:
            if prepare:
                prepare()
            began = time.perf_counter()
            for _ in range(calls):
                call()
            elapsed_s = time.perf_counter() - began
            if elapsed_s < _MIN_SAMPLE_S and not prepare:
                calls = math.ceil(1.3 * calls * _MIN_SAMPLE_S / max(elapsed_s, _MIN_SAMPLE_S / 100))
            else:
                samples.append(elapsed_s * 1000 / calls)
        return samples

    return Stopwatch("gpu_wait" if wait else "clock", take)


def by_timer(timer: Callable[[Run], float], run: Run, reset: Run | None) -> Stopwatch:
    def sample() -> float:
        if reset:
            reset()
        answer: Any = timer(run)
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            if not isinstance(answer, str | bytes | bool) and 0 < float(answer) < 1e10:
                return float(answer)
        raise TypeError(f"timer must return a time in milliseconds, above 0, not {answer!r}")

    return Stopwatch("timer", lambda count: [sample() for _ in range(count)])


def gpu_wait() -> Run | None:
    """A wait for what this thread has launched on a GPU, by any library. None if it uses no GPU.

    It starts no driver that the spec has not started itself.
    """
    waits = [_cuda_wait(), _hip_wait(), *_tinygrad_waits()]
    return in_order(*waits) if any(waits) else None


def _cuda_wait() -> Run | None:
    context = ctypes.c_void_p()
    with contextlib.suppress(OSError, AttributeError):
        driver = loaded_library("libcuda.so.1")
        if not driver.cuCtxGetCurrent(ctypes.byref(context)) and context:
            return _checked(driver.cuCtxSynchronize, driver.cuGetErrorString)
    return None


def _hip_wait() -> Run | None:
    if not Path("/dev/kfd").exists():
        return None
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    library = re.search(r"/.*libamdhip64\S*$", mapped, re.MULTILINE)
    if not library or not re.search("/dev/(kfd|dri/renderD)", mapped):
        return None
    runtime = loaded_library(library[0])
    return _checked(runtime.hipDeviceSynchronize, runtime.hipDrvGetErrorString)


def _tinygrad_waits() -> list[Run]:
    """tinygrad talks to a GPU's kernel driver itself, and queues its CPU work too."""
    devices: Any = getattr(sys.modules.get("tinygrad"), "Device", None)
    return [devices[name].synchronize for name in getattr(devices, "_opened_devices", ())]


def _checked(synchronize: Any, explain: Any) -> Run:
    def wait() -> None:
        if status := synchronize():
            words = ctypes.c_char_p()
            explain(status, ctypes.byref(words))
            raise RuntimeError(f"GPU error {status}: {(words.value or b'').decode()}")

    return wait
