"""The job may start a tracer or a profiler of its own at any time. Ours then goes first."""

from __future__ import annotations

import _tracemalloc
import functools
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

_MODULES = ("memray", "cProfile", "greenlet")
_OF_TRACEMALLOC = ("start", "stop", "is_tracing", "get_traced_memory", "clear_traces")


def _functions() -> list[Any]:
    of_torch = getattr(sys.modules.get("torch._C"), "__dict__", {})
    functions = [f for name, f in of_torch.items() if name.startswith("_cuda_record_memory_hist")]
    if not _tracemalloc.is_tracing():  # or else it is the job's, and only read
        functions += [getattr(_tracemalloc, name) for name in _OF_TRACEMALLOC]
    return [*functions, sys.setprofile, threading.setprofile, os.closerange]


class Lookout:
    """Calls ``give_way`` before the job calls or imports such a tool."""

    def __init__(self, give_way: Callable[[str], None]) -> None:
        self._stand_ins = {id(each): _stand_in(each, give_way) for each in _functions()}
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []
        for name, module in list(sys.modules.items()):  # a job may have imported them by name
            if issubclass(type(module), ModuleType) and "_gpumon_probe" not in name:
                names = object.__getattribute__(module, "__dict__")  # which wakes no lazy module
                for key, value in list(names.items()):
                    if id(value) in self._stand_ins:
                        self._replaced.append((names, key, value))
                        names[key] = self._stand_ins[id(value)]
        self._profile: Any = getattr(sys.modules.get("cProfile"), "Profile", None)
        if self._profile:
            self._profile.enable = _stand_in(self._profile.__base__.enable, give_way)
        if (finder := _finder(give_way)) not in sys.meta_path:
            sys.meta_path.insert(0, finder)  # for good: an import may be going through the list

    def close(self) -> None:
        if self._profile:
            del self._profile.enable
        for names, key, value in self._replaced:
            if names.get(key) is self._stand_ins[id(value)]:
                names[key] = value


@functools.cache
def _finder(give_way: Callable[[str], None]) -> Any:
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name in _MODULES:
            give_way(f"the job imported {name}")

    return SimpleNamespace(find_spec=find_spec)


@functools.cache  # a module that is imported meanwhile keeps it, for the next window too
def _stand_in(function: Any, give_way: Callable[[str], None]) -> Any:
    deed = "used a tracer or a profiler of its own"
    if function.__name__ == "closerange":  # memray would write to the next file with that number
        deed = "closed its files"

    @functools.wraps(function)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals is not vars(threading):  # a new thread takes memray's hook
            give_way(f"the job {deed}")
        return function(*args, **kwargs)

    return stand_in
