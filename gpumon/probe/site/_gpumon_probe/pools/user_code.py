"""Telling the user's own code from libraries, whose private state is taken to be a cache."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from . import uses

Namespace = dict[str, Any]

MAINS = ("__main__", "__mp_main__")
_STANDARD = os.path.dirname(os.__file__) + os.sep
_PROBE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_PLUMBING = ("joblib", "loky", "numpy", "torch")
_MAX_NOTED = 4096

task_modules: set[str] = set()
"""A module that defines a task counts as the user's, even if it is installed."""
task_uses: uses.Uses = {}
"""Those of tasks that came by value, as loky sends the main module's."""
_noted: set[CodeType] = set()


def loaded() -> dict[str, Namespace]:
    """Each module's variables, read so as not to wake a lazy module."""
    return {
        name: object.__getattribute__(module, "__dict__")
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType)
    }


def is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


def is_users(namespace: Namespace) -> bool:
    name, file = namespace.get("__name__"), namespace.get("__file__")
    if name in MAINS:  # loky's workers have one of loky's as their main module
        return not (isinstance(file, str) and "/loky/" in file)
    if not isinstance(file, str) or not file.endswith(".py") or file.startswith(_PROBE):
        return False
    if is_installed(file):
        return name in task_modules
    return os.path.isabs(file) and not file.startswith(_STANDARD)


def is_users_class(kind: type) -> bool:
    name = vars(kind).get("__module__")
    if not isinstance(name, str):
        return False
    return name in MAINS or is_users(getattr(sys.modules.get(name), "__dict__", {}))


def namespaces() -> dict[str, Namespace]:
    """As ``loaded``, each once. Under spawn, the main module is a copy of its code's globals."""
    found = loaded()
    found.pop("__mp_main__", None)
    main = found.get("__main__", {})
    for value in list(main.values()):
        for each in vars(value).values() if type(value) is type else [value]:
            own = each.__globals__ if type(each) is FunctionType else main
            if own is not main and own.get("__name__") == "__mp_main__":
                found["__mp_main__"] = own
    return found


def note_task(task: Any, depth: int = 5) -> None:
    """Find the functions in a task, inside whatever its pool has wrapped them in."""
    kind = type(task)
    if kind is FunctionType:
        _note_function(task)
        return
    if kind is tuple or kind is list:
        parts = task[:3] + task[3:][-1:] if len(task) < 100 else task[:1]
    elif kind is functools.partial:
        parts = task.func, task.args
    elif kind is MethodType:
        parts = (task.__func__,)
    elif callable(task) and not isinstance(task, type):
        parts = kind.__call__, *getattr(task, "__dict__", {}).values()
    else:
        return
    for part in parts if depth else ():
        note_task(part, depth - 1)


def _note_function(function: FunctionType) -> None:
    if function.__code__ in _noted:
        return
    if len(_noted) > _MAX_NOTED:
        _noted.clear()
    _noted.add(function.__code__)
    name = function.__globals__.get("__name__") or ""
    if function.__globals__ is getattr(sys.modules.get(name), "__dict__", None):
        if name.partition(".")[0] not in _PLUMBING:
            task_modules.add(name)
    elif "__spec__" not in function.__globals__:
        uses.note(task_uses, function.__code__)
        for value in list(function.__globals__.values()):
            note_task(value, 1)


def asks_for_pid(function: Any, depth: int = 2) -> bool:
    """Whether it does, or one of the functions of its module that it names."""
    function = getattr(function, "func", function)  # a partial
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    if "getpid" in names or ("pid" in names and "current_process" in names):
        return True
    named = [function.__globals__.get(name) for name in names if depth]
    own = [each for each in named if type(each) is FunctionType]
    return any(asks_for_pid(each, depth - 1) for each in own if is_users(each.__globals__))


@functools.cache
def note_script() -> None:
    """loky's workers do not import the job's script, but any function in it may yet be sent."""
    errors = (OSError, IndexError, SyntaxError, ValueError)
    with contextlib.suppress(*errors):
        if os.path.isfile(sys.argv[0]):
            with open(sys.argv[0], "rb") as file:
                uses.note(task_uses, compile(file.read(), "", "exec", dont_inherit=True))


def library_modules(namespace: Namespace, used: uses.Uses) -> Iterator[str]:
    """The names of the modules that this code has imported, and mentions."""
    for name, value in list(namespace.items()):
        if name in used and issubclass(type(value), ModuleType):
            yield object.__getattribute__(value, "__dict__").get("__name__", "")
