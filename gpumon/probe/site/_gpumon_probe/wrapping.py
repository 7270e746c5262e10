"""Deciding whether a library can be hooked, and keeping the probe's mistakes out of the job."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from . import channel, values

_Result = TypeVar("_Result")
Function = Callable[..., Any]

SUBJECT = "_gpumon_subject"
"""An attribute of a pool's task function, which says from its argument what it is compiling."""


class Unfamiliar(Exception):
    """This version of a library lacks something that a hook relies on."""


def find(owner: Any, name: str, *parameters: str) -> Any:
    """A function whose parameters begin with the ones given."""
    function = getattr(owner, name, None)
    if function is None:
        raise Unfamiliar(f"{name} is missing")
    inner = function
    while hasattr(inner, "__wrapped__"):
        inner = inner.__wrapped__
    code = getattr(inner, "__code__", None)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
    if names[: len(parameters)] != parameters:
        raise Unfamiliar(f"{name} takes other arguments")
    return function


def around(original: Function, hook: Function) -> Function:
    """A stand-in for ``original``, which calls ``hook`` with it and then with the arguments."""

    @functools.wraps(original)  # pools pickle their functions by name
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return stand_in


@contextlib.contextmanager
def announcing(tuner: str, version: str) -> Iterator[None]:
    """Tell gpumon whether the block placed its hooks. It must find them all before placing any."""
    problem = None
    try:
        yield
    except Unfamiliar as error:
        problem = str(error)
    except Exception as error:
        problem = values.describe(error)
    channel.send("hooked", tuner=tuner, version=version, problem=problem)


def or_none(function: Callable[..., _Result]) -> Callable[..., _Result | None]:
    """For code that reads a library's objects. What it cannot read is counted as dropped."""

    @functools.wraps(function)
    def guarded(*args: Any) -> _Result | None:
        try:
            return function(*args)
        except Exception:
            channel.count_dropped()
            return None

    return guarded


class Uncacheable(Exception):
    """Carries a table of timings past the code that would store it on disk."""
