"""The tracers, none of which is gpumon's own."""

from __future__ import annotations

import _tracemalloc
import collections
import contextlib
import ctypes
import functools
import importlib.machinery
import importlib.util
import os
import re
import struct
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from . import foreign

Json = dict[str, Any]
Frame = tuple[str, int, str]
"""File, line and function. tracemalloc does not know the function."""
Sizes = collections.Counter[tuple[str, tuple[Frame, ...]]]
"""Bytes that are allocated, by region and by stack, innermost call first."""

_EXTENSION = f"_memray{importlib.machinery.EXTENSION_SUFFIXES[0]}"
OLDEST_MEMRAY = (1, 21)  # that is tested, among threads and forks
_RAW_DOMAIN = 0
_MAX_FRAMES = 128
_MAX_TRACEMALLOC_BYTES = 64 << 20
_SNAPSHOTS = 200
_TURN_S = 1.0
_MIN_SNAPSHOT_S, _MAX_SNAPSHOT_S = 0.02, 0.1


class Tracer:
    name = ""
    snapshot_s = 0.0
    """The time between the samples that it takes by itself."""

    def start(self) -> None:
        pass

    def sizes(self) -> Sizes:
        return Sizes()

    def figures(self) -> Json:
        return {}

    def is_full(self) -> bool:
        return False

    def stop(self) -> None:
        pass


def find_memray(gpumons: str | None) -> str | None:
    """The folder of the job's own, or else of gpumon's, that was built for this Python."""
    spec = importlib.machinery.PathFinder.find_spec("memray")
    folders = (spec and spec.origin and os.path.dirname(spec.origin), gpumons)
    return next((each for each in folders if each and _is_usable(each)), None)


def _is_usable(folder: str) -> bool:
    with contextlib.suppress(OSError, ValueError), open(f"{folder}/_version.py") as file:
        version = tuple(map(int, re.findall(r"\d+", file.read())))
        return version >= OLDEST_MEMRAY and os.path.exists(f"{folder}/{_EXTENSION}")
    return False


@functools.cache
def _memray_modules(folder: str) -> dict[str, Any]:
    return {}


class PrivateMemray:
    """memray, which is in ``sys.modules`` only within this block. The job imports what it could."""

    def __init__(self, folder: str) -> None:
        self._folder, self._modules = folder, _memray_modules(folder)

    def __enter__(self) -> Any:
        sys.modules.update(self._modules)
        try:
            if not self._modules:
                spec: Any = importlib.util.spec_from_file_location(
                    "memray", f"{self._folder}/__init__.py"
                )
                sys.modules["memray"] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules["memray"])
        except BaseException:
            self.__exit__()
            self._modules.clear()
            raise
        return sys.modules["memray"]

    def __exit__(self, *error: object) -> None:
        for name in [each for each in list(sys.modules) if each.partition(".")[0] == "memray"]:
            self._modules[name] = sys.modules.pop(name)


@contextlib.contextmanager
def _keeping_the_gil() -> Iterator[None]:
    """memray walks Python's list of threads, and each step runs audit hooks, such as filelock's.
    If another thread got a turn there and ended, the process would crash."""
    usual_s = sys.getswitchinterval()
    sys.setswitchinterval(_TURN_S)
    try:
        time.sleep(min(usual_s, _TURN_S))  # until no thread waits by the usual interval
        yield
    finally:
        if sys.getswitchinterval() == _TURN_S:
            sys.setswitchinterval(usual_s + 1e-7)  # it is cut to whole microseconds


class Memray(Tracer):
    """It writes every allocation to a file, which takes none of the process's own memory."""

    def __init__(self, package: str, capture: str, order: Json) -> None:
        self._capture, self._max_bytes = capture, int(order["max_bytes"])
        self.snapshot_s = min(max(_MIN_SNAPSHOT_S, order["for_s"] / _SNAPSHOTS), _MAX_SNAPSHOT_S)
        with PrivateMemray(package) as memray:
            self.name = f"memray {memray.__version__}"
            memray.set_log_level(100)  # it would write to the job's stderr
            self._tracker = memray.Tracker(
                destination=memray.FileDestination(capture, compress_on_exit=False),
                native_traces=order["is_native"],
                # Without these, whoever fills an arena is blamed for all of it.
                trace_python_allocators=order.get("has_small_objects", True),
                memory_interval_ms=int(self.snapshot_s * 1000),
            )
        self._redirections = []
        with contextlib.suppress(OSError, struct.error):  # a system that is not glibc on 64 bits
            self._redirections = foreign.redirections(f"{package}/{_EXTENSION}")

    def start(self) -> None:
        with _keeping_the_gil():
            self._tracker.__enter__()
        for address, hook in self._redirections:  # only now are the hooks sure to work
            address.value = hook

    def is_full(self) -> bool:
        return os.stat(self._capture).st_size > self._max_bytes

    def stop(self) -> None:
        with _keeping_the_gil():
            self._tracker.__exit__(None, None, None)


class Tracemalloc(Tracer):
    """If the job has it on, that is only read."""

    name = "tracemalloc"

    def __init__(self) -> None:
        self._is_ours = not _tracemalloc.is_tracing()
        self._python, self._allocator = ctypes.PyDLL(None), (ctypes.c_void_p * 5)()

    def start(self) -> None:
        """What is allocated without the GIL is left out.

        Before Python 3.12.9, a thread that does so as tracemalloc stops can crash (gh-128679).
        """
        if self._is_ours:
            self._python.PyMem_GetAllocator(_RAW_DOMAIN, self._allocator)
            put_back = self._python.PyMem_SetAllocator
            _tracemalloc.start(_MAX_FRAMES)
            put_back(_RAW_DOMAIN, self._allocator)

    def sizes(self) -> Sizes:
        stacks: dict[tuple[int, int], list[Any]] = {}  # hashing each trace's frames would be slow
        traces: Any = _tracemalloc._get_traces()
        for domain, size, frames, _ in traces:
            stacks.setdefault((domain, id(frames)), [frames, 0])[1] += size
        sizes = Sizes()
        for (domain, _), (frames, size) in stacks.items():  # NumPy's arrays have their own domain
            sizes["heap" if domain else "python", tuple((f, n, "") for f, n in frames)] += size
        return sizes

    def figures(self) -> Json:
        return {"tracer": _tracemalloc.get_tracemalloc_memory()}

    def is_full(self) -> bool:
        """Reading the traces takes as much memory again."""
        return bool(_tracemalloc.get_tracemalloc_memory() > _MAX_TRACEMALLOC_BYTES)

    def stop(self) -> None:
        if self._is_ours:
            _tracemalloc.stop()


class TorchHistory(Tracer):
    """PyTorch's allocator notes the stack of each block that is in use."""

    def __init__(self, torch: Any) -> None:
        self._cuda, self._names, self.name = torch.cuda, vars(torch), f"PyTorch {torch.__version__}"
        self._figures: Json = {}

    def start(self) -> None:
        self._cuda.memory._record_memory_history(
            "state", context="state", stacks="python", max_entries=1
        )

    def sizes(self) -> Sizes:
        sizes, segments = Sizes(), self._segments()
        for block in (block for each in segments for block in each["blocks"]):
            if block["state"] == "active_allocated" and block["frames"]:
                frames = ((f["filename"], f["line"], f["name"]) for f in block["frames"])
                sizes["gpu_tensors", tuple(frames)] += block["size"]
        self._figures = {
            "gpu_tensors": sum(each["allocated_size"] for each in segments),
            "gpu_reserved": sum(each["total_size"] for each in segments),
        }
        return sizes

    def figures(self) -> Json:
        return self._figures

    def stop(self) -> None:
        self._cuda.memory._record_memory_history(None)

    def _segments(self) -> Any:
        """A snapshot looks for ``torch._inductor``, which would import it, and Dynamo with it."""
        look_up, thread = self._names["__getattr__"], threading.get_ident()

        def look_up_for_the_job(name: str) -> Any:
            if name == "_inductor" and threading.get_ident() == thread:
                raise AttributeError(name)
            return look_up(name)

        self._names["__getattr__"] = look_up_for_the_job
        try:
            return self._cuda.memory._snapshot()["segments"]
        finally:
            self._names["__getattr__"] = look_up
