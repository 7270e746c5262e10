"""Hooks on another library, which check that they fit and keep their mistakes out of the job.

A hook that does not fit, when it is placed or in any later call, reports that once and is then
off: the library runs as it would without gpumon. gpumon words what is lost from the hook's name.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from . import channel, values

_Result = TypeVar("_Result")
Function = Callable[..., Any]
_TAKES_MORE = 0x4  # the flag of code that has *args

SUBJECT = "_gpumon_subject"
"""An attribute of a pool's task function, which says from its argument what it is compiling."""


class Unfamiliar(Exception):
    """This version of a library lacks something that a hook relies on."""


class Deliberate(Exception):
    """A hook means the library or the job to get this, so it is no mistake of the hook's."""


class Uncacheable(Deliberate):
    """Carries a table of timings past the code that would store it on disk."""


def find(owner: Any, name: str, *parameters: str) -> Any:
    """A function whose parameters begin with the ones given."""
    function = getattr(owner, name, None)
    if function is None:
        raise Unfamiliar(f"{name} is missing")
    names, code = parameters_of(function), _code_of(function)
    if code and code.co_flags & _TAKES_MORE:  # such as a decorator's wrapper: only a call can tell
        parameters = parameters[: len(names)]
    if names[: len(parameters)] != parameters:
        raise Unfamiliar(f"{name} takes other arguments")
    return function


def parameters_of(function: Any) -> tuple[str, ...]:
    code = _code_of(function)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()


def require_use(owner: Any, *names: str) -> None:
    """That this function, or some method of this class, names these: hooks on them get called."""
    members = vars(owner).values() if isinstance(owner, type) else [owner]
    codes = [code for each in members if (code := _code_of(each))]
    for code in codes:  # it grows with the functions inside them
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    for name in names:
        if not any(name in code.co_names for code in codes):
            raise Unfamiliar(f"{owner.__name__} does not use {name}")


def _code_of(function: Any) -> types.CodeType | None:
    function = getattr(function, "__func__", function)
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return getattr(function, "__code__", None)


@functools.cache
def version_of(library: str) -> str:
    """tinygrad has no ``__version__``, and importlib.metadata would slow each worker's start."""
    if library in ("concurrent", "multiprocessing"):
        return sys.version.split()[0]
    module = sys.modules.get(library)
    if version := getattr(module, "__version__", None):
        return str(version)
    with contextlib.suppress(OSError):  # it is in an archive
        for name in os.listdir(os.path.dirname(os.path.dirname(getattr(module, "__file__", "")))):
            if name.startswith(f"{library}-") and name.endswith(".dist-info"):
                return name[len(library) + 1 : -len(".dist-info")]
    return ""


class Hook:
    def __init__(self, name: str, report: Callable[..., None]) -> None:
        """``report`` is given the name, the library's version, and the problem if there is one."""
        self.name, self._report = name, report
        self.library = ""
        self.is_on = True

    def place(self, place: Callable[[Any], None], module: Any) -> None:
        self.library = module.__name__.partition(".")[0]
        self.guard(place)(module)
        if self.is_on:
            self._report(self.name, version_of(self.library), None)

    def wrap(self, owner: Any, name: str, stand_in: Function, *parameters: str) -> None:
        """Put ``around`` a function of a class or a module, whose parameters begin with these."""
        function = find(owner, name, *parameters)
        if isinstance(owner, type) and isinstance(function, types.MethodType):
            setattr(owner, name, classmethod(self.around(function.__func__, stand_in)))
        elif isinstance(vars(owner).get(name), staticmethod):
            setattr(owner, name, staticmethod(self.around(function, stand_in)))
        else:
            setattr(owner, name, self.around(function, stand_in))

    def around(self, original: Function, stand_in: Function) -> Function:
        """Calls ``stand_in`` with ``original`` and then the arguments.

        If that fails, the caller still gets what ``original`` returns or raises, from one call.
        """

        @functools.wraps(original)  # pools pickle their functions by name
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if not self.is_on:
                return original(*args, **kwargs)
            results: list[Any] = []
            errors: list[BaseException] = []

            def call(*args: Any, **kwargs: Any) -> Any:
                try:
                    results.append(original(*args, **kwargs))
                except BaseException as error:
                    if not _is_refusal(error, original):
                        errors.append(error)
                    raise
                return results[-1]

            try:
                try:
                    return stand_in(call, *args, **kwargs)
                except Exception as error:
                    if any(error is each for each in errors):
                        raise
                    self.fail(error, original.__name__)
                if errors:
                    raise errors[-1]
                return results[-1] if results else original(*args, **kwargs)
            finally:
                errors.clear()  # a traceback holds this frame, and the job's tensors

        return hooked

    def guard(self, function: Callable[..., _Result]) -> Callable[..., _Result | None]:
        """For a function that the library calls back. It gives None if it fails, or once off."""

        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> _Result | None:
            with self.guarding():
                return function(*args, **kwargs) if self.is_on else None
            return None

        return guarded

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception, within: str = "") -> None:
        if isinstance(error, Deliberate) or _is_from_signal_handler(error):
            raise error
        if self.is_on:
            self.is_on = False
            problem = str(error) if isinstance(error, Unfamiliar) else values.describe(error)
            problem = f"in {within}, {problem}" if within else problem
            self._report(self.name, version_of(self.library), problem)


def _is_refusal(error: BaseException, function: Function) -> bool:
    """Whether the function never began, since it does not take the arguments that it was given."""
    has_begun = error.__traceback__ and error.__traceback__.tb_next
    return isinstance(error, TypeError) and hasattr(function, "__code__") and not has_begun


def _is_from_signal_handler(error: Exception) -> bool:
    """Such as the job's own timeout, which only happened to interrupt a hook."""
    import signal
    import traceback

    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _send(name: str, version: str, problem: str | None) -> None:
    channel.send("hooked", tuner=name, version=version, problem=problem)


@functools.cache
def hook(name: str) -> Hook:
    """The probe's one hook of this name."""
    return Hook(name, _send)
