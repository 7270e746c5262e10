"""Calling a hook as soon as the job has imported a module, and telling that it imports."""

from __future__ import annotations

import _thread
import sys
from time import monotonic  # the job may replace the one in the module

from . import channel

TYPE_CHECKING = False  # importing typing would slow every Python's start
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_TELL_EVERY_S = 0.5


def _call(hook: tuple[str, str], module: ModuleType) -> None:
    file, function = hook
    try:
        getattr(__import__(file, globals(), None, [function], 1), function)(module)
    except Exception as error:  # the job's import must succeed
        library = sys.modules.get(module.__name__.partition(".")[0])
        version, problem = str(getattr(library, "__version__", "")), repr(error)
        channel.send("hooked", tuner=file.partition(".")[0], version=version, problem=problem)


class _Loader:
    """Stands in for a module's loader until the module runs. Loaders may be shared."""

    def __init__(self, spec: ModuleSpec, hook: tuple[str, str]) -> None:
        self._real: Any = spec.loader
        self._spec, self._hook = spec, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        _call(self._hook, module)


class _Finder:
    def __init__(self, hooks: dict[str, tuple[str, str]]) -> None:
        self._hooks = hooks
        self._finding: set[tuple[int, str]] = set()  # so that it declines when asked in turn
        self._tell_at_s, self._modules = monotonic() + _TELL_EVERY_S, 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # An import that fails is tried anew each time, and is no warm-up.
        if monotonic() > self._tell_at_s and len(sys.modules) > self._modules:
            self._tell_at_s, self._modules = monotonic() + _TELL_EVERY_S, len(sys.modules)
            channel.send_lines(b'{"type":"warming"}\n')
        if name not in self._hooks or (search := (_thread.get_ident(), name)) in self._finding:
            return None
        self._finding.add(search)
        try:
            for finder in list(sys.meta_path):
                spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
                if spec:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec, self._hooks[name])
                    return spec  # type: ignore[no-any-return]
            return None
        finally:
            self._finding.discard(search)


def watch(hooks: dict[str, tuple[str, str]]) -> None:
    sys.meta_path.insert(0, _Finder(hooks))
    for name, hook in hooks.items():
        if name in sys.modules:  # a .pth file came first
            _call(hook, sys.modules[name])
