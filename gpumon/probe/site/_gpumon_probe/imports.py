"""Calling a hook as soon as the job has imported a module, and telling that it imports."""

from __future__ import annotations

import _thread
import os
import sys
from time import monotonic  # the job may replace the one in the module

from . import channel, doorbell

TYPE_CHECKING = False  # importing typing would slow every Python's start
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    OnImport = Callable[[str, ModuleType], None]

_TELL_EVERY_S = 0.5
_STANDARD = {*getattr(sys, "stdlib_module_names", ())} - {*sys.builtin_module_names}


def _place(name: str, target: str, module: ModuleType) -> None:
    from . import wrapping

    def place(module: ModuleType) -> None:
        file, function = target.split(":")
        getattr(__import__(file, globals(), None, [function], 1), function)(module)

    wrapping.hook(name).place(place, module)


def _look_for(inner: str, name: str, package: ModuleType) -> None:
    file = getattr(package, "__file__", None) or ""
    path = os.path.join(os.path.dirname(file), *inner.split("."))
    if os.path.isfile(file) and not any(os.path.exists(path + end) for end in (".py", ".pyc", "")):
        from . import wrapping

        hook = wrapping.hook(name)
        hook.library = package.__name__.partition(".")[0]
        hook.fail(wrapping.Unfamiliar(f"{inner} is missing"))


def _refuse_namesake(name: str, frame: Any) -> None:
    """If the job has a ``dis.py`` or a ``resource.py``, the probe's imports must not run it."""
    while frame and (
        frame.f_code.co_filename.startswith("<frozen importlib")
        or (
            frame.f_code.co_name == "<module>"
            and str(frame.f_globals.get("__name__")).partition(".")[0] in _STANDARD
        )
    ):
        frame = frame.f_back
    is_ours = frame and frame.f_code.co_filename.startswith(os.path.dirname(__file__))
    if is_ours and frame.f_code is not _Loader.exec_module.__code__:
        spec = sys.modules["_frozen_importlib_external"].PathFinder.find_spec(name)
        file = (spec and spec.origin) or ""
        folder = os.path.dirname(file.removesuffix("/__init__.py"))
        is_own = folder == os.path.dirname(os.__file__) or os.path.exists(f"{folder}/os.py")
        if file.endswith(".py") and not is_own:
            raise ImportError(f"{file} hides Python's own {name}", name=name)


class _Loader:
    """Stands in for a module's loader until the module runs. Loaders may be shared."""

    def __init__(self, spec: ModuleSpec, on_import: OnImport) -> None:
        self._real: Any = spec.loader
        self._spec, self._on_import = spec, on_import

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        self._on_import(self._spec.name, module)


class _Finder:
    def __init__(self, names: set[str], on_import: OnImport) -> None:
        self._names, self._on_import = names, on_import
        self._finding: set[tuple[int, str]] = set()  # so that it declines when asked in turn
        self._tell_at_s, self._modules = monotonic() + _TELL_EVERY_S, 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # An import that fails is tried anew each time, and is no warm-up.
        if monotonic() > self._tell_at_s and len(sys.modules) > self._modules:
            self._tell_at_s, self._modules = monotonic() + _TELL_EVERY_S, len(sys.modules)
            # Nor is a tracer's, which would put off the alarm for the leak that it traces.
            if not doorbell.was_inspected_since(monotonic() - _TELL_EVERY_S):
                channel.send_lines(b'{"type":"warming"}\n')
        if name in _STANDARD:
            _refuse_namesake(name, sys._getframe().f_back)
        if name not in self._names or (search := (_thread.get_ident(), name)) in self._finding:
            return None
        self._finding.add(search)
        try:
            for finder in list(sys.meta_path):
                spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
                if spec:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec, self._on_import)
                    return spec  # type: ignore[no-any-return]
            return None
        finally:
            self._finding.discard(search)


class _Gpumon:
    """Comes last, so that a Python with no gpumon of its own can still call ``gpumon.record``."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "gpumon":
            return None
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, [__file__.rsplit(os.sep, 5)[0]])


def watch(hooks: list[tuple[str, str, str]], packages: tuple[str, ...]) -> None:
    def on_import(imported: str, module: ModuleType) -> None:
        for wanted, name, target in hooks:
            try:
                if wanted == imported:
                    _place(name, target, module)
                elif imported in packages and wanted.startswith(f"{imported}."):
                    _look_for(wanted[len(imported) + 1 :], name, module)
            except Exception as error:  # the hooks' own guard could not be imported
                channel.warn("probe", f"The probe did not start in full: {error!r}")

    names = {wanted for wanted, _, _ in hooks}.union(packages)
    sys.meta_path.insert(0, _Finder(names, on_import))
    sys.meta_path.append(_Gpumon())
    for name in sorted(names.intersection(sys.modules)):  # a .pth file came first
        on_import(name, sys.modules[name])
