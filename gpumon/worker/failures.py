"""Turning exceptions into statuses and sentences, and leaving a stack behind at a death."""

import ctypes
import faulthandler
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from gpumon.probe.site._gpumon_probe import values
from gpumon.worker import LAST_STACK_SIGNAL, STACK_SIGNAL
from gpumon.worker.channel import Json

_WORKER_FOLDER = str(Path(__file__).parent)
# As PyTorch, Triton, the drivers, and cuBLAS, cuDNN and their kin spell it.
_NO_GPU_MEMORY = re.compile(
    r"(?i:cuda|hip|gpu).*(out of memory|OUT_OF_MEMORY|OutOfMemory|MemoryAllocation)"
    r"|_ALLOC(ATION)?_FAILED|^OutOfMemoryError"
)
_REQUEST = re.compile(r"Tried to allocate ([\d.]+) (bytes|[KMG]iB)")
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}

# A sweep and a job word their errors alike.
shorten, describe, poisons_context = values.text, values.describe, values.poisons_context


def record_stack_at_death(descriptor: int) -> None:
    """Write every thread's Python stack on a crash, on any kind of exit, and on request."""
    os.set_inheritable(descriptor, False)
    faulthandler.enable(descriptor)
    signal.signal(STACK_SIGNAL, signal.SIG_IGN)  # for when faulthandler has stood down
    faulthandler.register(STACK_SIGNAL, descriptor)
    faulthandler.register(LAST_STACK_SIGNAL, descriptor, chain=True)
    # LLVM ends the process with C's exit(), which Python never hears of. As an exit handler,
    # raise(STACK_SIGNAL) gets the stack without running Python code in a dying process.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(STACK_SIGNAL), None)
    real_exit, pid = os._exit, os.getpid()

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == pid:
            signal.raise_signal(STACK_SIGNAL)
        real_exit(status)

    os._exit = exit_with_stack


def missing_module_advice(error: BaseException) -> str | None:
    if not isinstance(error, ModuleNotFoundError) or error.name not in ("torch", "triton"):
        return None
    return (
        f"{error.name} is not installed in {sys.executable}. Install it with "
        f"`{sys.executable} -m pip install {error.name}`, or choose another Python (--python)."
    )


def locate(error: BaseException, path: str) -> str:
    """``file:line: cause`` for an error in the spec at ``path``."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno or 1}: {type(error).__name__}: {error.msg}"
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
    cause = missing_module_advice(error) or " ".join(describe(error).split())[:500]
    return f"{path}:{lines[-1] if lines else 1}: {cause}"


def outcome_of(error: BaseException) -> Json:
    names = {kind.__name__ for kind in type(error).__mro__}
    text = missing_module_advice(error) or describe(error)
    if "OutOfResources" in names:
        status = "out_of_resources"
    elif "MemoryError" in names or "can't allocate memory" in text or lacks_gpu_memory(error):
        status = "out_of_memory"
    else:
        status = "failed"
    if "0 active drivers" in text:
        text = f"Triton found no GPU. Use --device interpreter or --target cuda:90.\n{text}"
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_WORKER_FOLDER)]
    stack = shorten("".join(traceback.format_list(own)))
    return {"status": status, "error": text, "stack": stack or None}


def _causes(error: BaseException | None) -> Iterator[str]:
    """The first line of an error, and of those that it was raised from."""
    for _ in range(10):
        if error is None:
            return
        yield describe(error).partition("\n")[0]
        error = error.__cause__


def lacks_gpu_memory(error: BaseException) -> bool:
    return any(map(_NO_GPU_MEMORY.search, _causes(error)))


def requested_bytes(error: BaseException) -> int:
    """The least that the allocation which failed can have been."""
    found = next(filter(None, map(_REQUEST.search, _causes(error))), None)
    return int(0.99 * float(found[1]) * _UNITS[found[2]]) if found else 0


def is_refused_context(error: BaseException) -> bool:
    """Whether the GPU has no room for this process, or is another's alone."""
    return lacks_gpu_memory(error) or any("busy or unavailable" in each for each in _causes(error))
