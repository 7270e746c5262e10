"""tinygrad's BEAM search. Workers compile its candidates, and the parent times them.

A candidate has two keys. Compiling is keyed by its options. Timing is keyed by its binary, because
tinygrad times each binary once, under the options of whichever worker finished first.
"""

from __future__ import annotations

import functools
import hashlib
import sys
import threading
import time
from typing import Any

from . import doorbell, replay, values, wrapping
from .candidate import RunningCandidate, label
from .values import Json
from .wrapping import Function

_TAG = "_gpumon_about"  # on a candidate, which carries it to the worker
_FAILURE: list[float] = []  # the answer for a candidate that has no times
_hook = wrapping.hook("tinygrad")


class _Skipped(wrapping.Deliberate, RuntimeError):
    """The search goes on after a RuntimeError."""


class _Search:
    def __init__(self, scheduler: Any, buffers: Any, variables: Json) -> None:
        self.began_s = time.monotonic()
        target, tree = scheduler.ren.target, scheduler.ast.key.hex()
        sizes = [str(size) if isinstance(size, int) else "n" for size in scheduler.full_shape]
        self._kernel = "_".join(["E" if scheduler.reduceop is None else "r", *sizes])
        # Kernels that compute different things may have the same name.
        self._shape = values.flat({"ast": tree[:8], **variables})
        is_cpu = target.device == "CPU"
        self._device = "cpu" if is_cpu else f"{target.device} {target.arch}".strip()
        self._digest = replay.digest(
            *("tinygrad", wrapping.version_of("tinygrad"), tree, sorted(variables.items())),
            *(repr(target), type(scheduler.ren).__name__),
            sorted({buffer.device for buffer in buffers if buffer is not None}),
        )

    def describe(self, options: Any, *key: object) -> Json:
        spelled = " ".join(f"{each.op.name}({each.axis},{each.arg})" for each in options)
        digest = replay.digest(self._digest, *(key or [spelled]))
        config = {"opts": values.text(spelled)}
        return label("tinygrad", digest, self._kernel, self._shape, config, self._device)


class _Current(threading.local):
    search: _Search | None = None
    compile_error: BaseException | None = None
    is_estimate = False
    """Whether the latest launch was shrunk, and its time scaled back up."""
    has_failed = False
    """Whether the latest launch did."""


_current = _Current()


def hook(module: Any) -> None:
    wrap = functools.partial(_hook.wrap, module)
    parameters = wrapping.parameters_of(wrapping.find(module, "beam_search", "s", "rawbufs"))
    third = "amt" if parameters[2:3] == ("amt",) else "var_vals"  # up to 0.13, and from 0.14
    wrap("beam_search", functools.partial(_search, third), "s", "rawbufs", third)
    wrap("get_kernel_actions", _tag_actions, "s")
    wrap("to_program", _note_error, "ast")
    wrap("_try_compile", _compile, "x")
    wrap("get_test_global_size", _note_scale)
    wrap("_time_program", _time, "prg", "var_vals", "rawbufs")
    wrap("diskcache_put", _store, "table")
    wrapping.require_use(module.beam_search, "get_kernel_actions", "_try_compile", "_time_program")
    vars(module._try_compile)[wrapping.SUBJECT] = _hook.guard(_tag_of)


def _search(third: str, search: Function, *args: Any, **kwargs: Any) -> Any:
    given = {**dict(zip(("s", "rawbufs", third), args)), **kwargs}
    inner = _Search(given["s"], given["rawbufs"], given.get("var_vals", {}))
    outer, _current.search = _current.search, inner
    try:
        return search(*args, **kwargs)
    finally:
        _current.search = outer


def _store(put: Function, *args: Any, **kwargs: Any) -> Any:
    is_traced = _current.search and doorbell.was_inspected_since(_current.search.began_s)
    return None if is_traced else put(*args, **kwargs)


def _tag_actions(get_actions: Function, *args: Any, **kwargs: Any) -> Any:
    """Also leaves out what is known not to compile, so that no worker reads the replay file."""
    actions = get_actions(*args, **kwargs)
    if search := _current.search:
        for number, scheduler in list(actions.items()):
            about = search.describe(scheduler.applied_opts)
            setattr(scheduler, _TAG, about)
            if replay.answer(about["key"]) is not None:
                del actions[number]
    return actions


def _note_error(compile_program: Function, *args: Any, **kwargs: Any) -> Any:
    try:
        return compile_program(*args, **kwargs)
    except Exception as error:  # _try_compile is about to swallow it
        _current.compile_error = error
        raise


def _tag_of(numbered: Any) -> Json | None:
    return getattr(numbered[1], _TAG, None)


def _compile(try_compile: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    about, began_s = _tag_of(x), time.perf_counter()
    try:
        outcome = try_compile(x, *args, **kwargs)
    except Exception as error:  # BEAM_STRICT_MODE
        if about:
            _uncompiled(about, began_s).raised(error)
        raise
    finally:
        cause, _current.compile_error = _current.compile_error, None
    _, program = outcome
    if about and program is None:
        reason = cause or "tinygrad rejected it, as it does past BEAM_UOPS_MAX operations"
        _uncompiled(about, began_s).failed(reason, _FAILURE)
    return outcome


def _uncompiled(about: Json, began_s: float) -> RunningCandidate:
    candidate = RunningCandidate(about, is_over=True)
    candidate.compile_ms = (time.perf_counter() - began_s) * 1000
    return candidate


def _describe_program(search: _Search, program: Any, kwargs: Json) -> Json:
    binary = hashlib.sha256(program.src[-1].arg).hexdigest()
    scaled = bool(kwargs.get("allow_test_size", True))
    return search.describe(program.src[0].arg.applied_opts, binary, scaled)


def _note_scale(shrink: Function, *args: Any, **kwargs: Any) -> Any:
    shrunk = shrink(*args, **kwargs)
    _current.is_estimate = shrunk[1] > 1
    return shrunk


def _report(candidate: RunningCandidate, times_s: Any) -> None:
    time_ms = values.duration(min(times_s), 1000)
    if time_ms is None:
        candidate.failed("It could not be launched", times_s)
    else:
        spread_ms = values.finite(max(times_s) - min(times_s), 1000) if times_s[1:] else None
        candidate.timed(time_ms, times_s, spread_ms)


def _time(time_program: Function, prg: Any, *args: Any, **kwargs: Any) -> Any:
    about = _current.search and _describe_program(_current.search, prg, kwargs)
    if not about:
        return time_program(prg, *args, **kwargs)
    answer = replay.answer(about["key"])
    if answer is replay.SKIP or answer == _FAILURE:
        raise _Skipped("gpumon skipped this candidate, which failed in an earlier attempt")
    if answer is not None:
        return answer
    candidate = RunningCandidate(about)
    search_frame = sys._getframe(2)  # the stand-in's caller
    candidate.compile_ms = values.finite(search_frame.f_locals.get("compile_et"), 1000)
    followed_failure, _current.has_failed, _current.is_estimate = _current.has_failed, True, False
    try:
        times_s = time_program(prg, *args, **kwargs)
    except RuntimeError as error:  # the search goes on without it
        # A lost device fails every launch, in any driver's words, so only the first is to blame.
        is_its_own = not followed_failure or values.poisons_context(error)
        candidate.failed(error, _FAILURE if is_its_own else None)
        raise
    except BaseException as error:
        candidate.raised(error)
        raise
    _current.has_failed = False
    candidate.timing = "estimated" if _current.is_estimate else "measured"
    _report(candidate, times_s)
    return times_s
