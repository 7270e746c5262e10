"""What belongs to a whole process, and a task may change for the tasks after it."""

from __future__ import annotations

import collections
import ctypes
import gc
import importlib
import os
import pickle
import resource
import signal
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import cuda
from . import Obstacle, plain, user_code
from .fingerprint import is_generator_class, name_of
from .resources import libc

_C_STATE_BYTES = 128
_LIMITS = sorted({value for name, value in vars(resource).items() if name[:7] == "RLIMIT_"})


class _Setting(NamedTuple):
    module: str
    """It exists once this is imported, and both functions are given this."""
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object] | None = None


def _umask(_: Any) -> int:
    os.umask(mask := os.umask(0o077))
    return mask


def _put_environment(_: Any, variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _handlers(_: Any) -> dict[int, Any]:
    return {number: signal.getsignal(number) for number in signal.valid_signals()}


def _put_handlers(_: Any, handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        if handler != signal.getsignal(number):
            signal.signal(number, handler)


def _put_limits(_: Any, limits: list[tuple[int, int]]) -> None:
    for which, limit in zip(_LIMITS, limits):
        resource.setrlimit(which, limit)


def _c_generator(_: Any, new: bytes = b"") -> bytes:
    """C gives out where its generator's state is only in exchange for another."""
    start = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_uint, ctypes.c_char_p, ctypes.c_size_t)
    other = ctypes.create_string_buffer(_C_STATE_BYTES)
    address = start(("initstate", libc))(1, other, _C_STATE_BYTES)
    is_usual = ctypes.c_int.from_address(address).value % 5 == 3  # glibc's code for that size
    if is_usual:
        ctypes.memmove(address, new, len(new))
    state = ctypes.string_at(address, _C_STATE_BYTES) if is_usual else b""
    libc.setstate(ctypes.c_void_p(address))
    return state


def _loggers(logging: Any) -> dict[str, Any]:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {
        name: (each.level, [name_of(type(handler)) for handler in each.handlers])
        for name, each in loggers.items()
        if getattr(each, "handlers", None) or getattr(each, "level", None)
    }


def _held_records(logging: Any) -> list[Any]:
    """What handlers have yet to write, as a MemoryHandler has. A record is known by its time."""
    handlers = filter(None, (each() for each in logging._handlerList))
    held = [each for own in handlers for name, each in vars(own).items() if name != "filters"]
    buffers = [each for each in held if isinstance(each, (list, collections.deque)) and each]
    return [[getattr(record, "created", None) for record in each] for each in buffers]


def _attribute(module: str, name: str) -> _Setting:
    return _Setting(
        module,
        lambda own: [*getattr(own, name)],
        lambda own, new: plain.refill(getattr(own, name), new),
    )


def _pair(module: str, getter: str, setter: str) -> _Setting:
    return _Setting(
        module, lambda own: getattr(own, getter)(), lambda own, new: getattr(own, setter)(new)
    )


def _keywords(module: str, getter: str, setter: str) -> _Setting:
    return _Setting(
        module, lambda own: getattr(own, getter)(), lambda own, new: getattr(own, setter)(**new)
    )


def _gpu_state(torch: Any) -> Any:
    if not cuda.is_started():
        return None
    states = [bytes(each.tolist()) for each in torch.cuda.get_rng_state_all()]
    return torch.cuda.current_device(), states


def _put_gpu_state(torch: Any, state: Any) -> None:
    if state and torch.cuda._is_in_bad_fork():
        raise Obstacle("its parent has since started CUDA", "cap_from_start")
    for device, data in enumerate(state[1] if state else ()):  # these wait for CUDA's start
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(data), dtype=torch.uint8), device)
    if state and state[0]:
        torch.cuda.set_device(state[0])


# These bear on imports, so a successor gets them first.
FOR_IMPORTS = {
    "the environment": _Setting("os", lambda _: dict(os.environ), _put_environment),
    "the working folder": _pair("os", "getcwd", "chdir"),
    "`sys.path`": _attribute("sys", "path"),
}
OTHERS = {
    "the time zone": _Setting("time", lambda own: own.tzname, lambda own, _: own.tzset()),
    "the state of C's `rand`": _Setting("os", _c_generator, _c_generator),
    "the umask": _Setting("os", _umask, lambda _, mask: os.umask(mask)),
    "the priority": _Setting("os", lambda _: os.nice(0), lambda _, new: os.nice(new - os.nice(0))),
    "the CPU affinity": _Setting(
        "os", lambda _: os.sched_getaffinity(0), lambda _, cpus: os.sched_setaffinity(0, cpus)
    ),
    "the user": _Setting("os", lambda _: (os.getresuid(), os.getresgid())),
    "the process group": _Setting("os", lambda _: os.getpgrp()),
    "a resource limit": _Setting(
        "os",
        lambda _: [resource.getrlimit(each) for each in _LIMITS],
        _put_limits,
    ),
    "a signal handler": _Setting("os", _handlers, _put_handlers),
    "the exit handlers": _Setting("os", lambda _: _count_exit_handlers()),
    "the recursion limit": _pair("sys", "getrecursionlimit", "setrecursionlimit"),
    "garbage collection": _Setting(
        "os", lambda _: gc.isenabled(), lambda _, is_on: gc.enable() if is_on else gc.disable()
    ),
    "the warning filters": _attribute("warnings", "filters"),
    "the locale": _Setting(
        "_locale",
        lambda own: own.setlocale(own.LC_ALL),
        lambda own, new: own.setlocale(own.LC_ALL, new),
    ),
    "the decimal context": _pair("decimal", "getcontext", "setcontext"),
    "the sockets' timeout": _pair("_socket", "getdefaulttimeout", "setdefaulttimeout"),
    "the set-up of logging": _Setting("logging", _loggers),
    "the records that a log handler holds back": _Setting("logging", _held_records),
    "NumPy's error handling": _keywords("numpy", "geterr", "seterr"),
    "NumPy's print options": _keywords("numpy", "get_printoptions", "set_printoptions"),
    "PyTorch's default dtype": _pair("torch", "get_default_dtype", "set_default_dtype"),
    "PyTorch's grad mode": _pair("torch", "is_grad_enabled", "set_grad_enabled"),
    "PyTorch's threads": _pair("torch", "get_num_threads", "set_num_threads"),
    "PyTorch's precision": _pair(
        "torch", "get_float32_matmul_precision", "set_float32_matmul_precision"
    ),
    "PyTorch's determinism": _pair(
        "torch", "are_deterministic_algorithms_enabled", "use_deterministic_algorithms"
    ),
    "PyTorch's GPU": _Setting("torch", _gpu_state, _put_gpu_state),
}


def _count_exit_handlers() -> int:
    """Those of ``weakref.finalize``, such as a TemporaryDirectory's."""
    calls = vars(weakref.finalize)["_registry"].values()
    return sum(each.atexit and "joblib" not in (each.func.__module__ or "") for each in calls)


def read(table: dict[str, _Setting]) -> dict[str, bytes | str]:
    """Each one's pickle. One that has none is only spelled, which serves to compare it."""
    found: dict[str, bytes | str] = {}
    for name, setting in table.items():
        if setting.module in sys.modules:
            value = setting.get(sys.modules[setting.module])
            try:
                found[name] = pickle.dumps(value)
            except Exception:
                found[name] = repr(value)
    return found


def adopt(table: dict[str, _Setting], theirs: dict[str, bytes | str]) -> None:
    ours = read(table)
    for name in (name for name in table if name in theirs and theirs[name] != ours.get(name)):
        setting, wanted = table[name], theirs[name]
        if isinstance(wanted, bytes):
            module, value = importlib.import_module(setting.module), pickle.loads(wanted)
            if value == setting.get(module):
                continue
            if setting.put:
                setting.put(module, value)
                continue
        raise Obstacle(f"its tasks have changed {name}")


def generators() -> list[tuple[str, str, Any]]:
    """The states of libraries' own generators, such as that behind ``random.random``."""
    found: dict[int, tuple[str, str, Any]] = {}
    modules = {name: own for name, own in user_code.loaded().items() if not user_code.is_users(own)}
    kinds = {kind for own in modules.values() for kind in set(map(type, own.values()))}
    kinds = set(filter(is_generator_class, kinds))
    for module, own in modules.items():
        if not kinds.isdisjoint(map(type, own.values())):
            for name, value in own.items():
                if type(value) in kinds and id(value) not in found:
                    found[id(value)] = module, name, plain.contents(value)
    return list(found.values())


def adopt_generators(states: list[tuple[str, str, Any]]) -> None:
    for module, name, state in states:
        if (generator := vars(importlib.import_module(module)).get(name)) is not None:
            plain.refill(generator, state)


def warnings_shown() -> dict[str, dict[Any, Any]]:
    """So that a warning that is shown once is not shown again by each successor."""
    return {
        module: {key: each for key, each in shown.items() if _is_standard(key)}
        for module, own in user_code.namespaces().items()
        if len(shown := own.get("__warningregistry__") or {}) > 1
    }


def _is_standard(key: Any) -> bool:
    return key == "version" or "<locals>" not in key[1].__qualname__


def adopt_warnings_shown(shown: dict[str, dict[Any, Any]]) -> None:
    for module, own in user_code.namespaces().items():
        if module in shown:
            own["__warningregistry__"] = shown[module]
