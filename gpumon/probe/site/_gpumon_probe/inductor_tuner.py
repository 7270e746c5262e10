"""Inductor's choice among templates and library calls: the tables that max-autotune prints."""

from __future__ import annotations

import ast
import functools
import math
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from . import channel, cuda, doorbell, replay, values, wrapping
from .candidate import RunningCandidate, label
from .values import Json
from .wrapping import Function

_SETTING = re.compile(r"(\w+)=('[^']*'|[^,\s]+)")
_TAG = "_gpumon_about"
_UNTRACKED = (
    "Inductor timed some choices, such as those of collectives, where gpumon cannot follow. "
    "Their times are recorded afterwards, and --timeout and replay do not apply to them."
)

_hook = wrapping.hook("inductor")
# A choice does not know which operation it is for, so its table says.
_described: weakref.WeakKeyDictionary[Any, Json] = weakref.WeakKeyDictionary()
_skipped: weakref.WeakSet[Any] = weakref.WeakSet()
_swallowed = threading.local()
_seen: weakref.WeakSet[Any] = weakref.WeakSet()


def device_name(kind: str, ordinal: int | None) -> str:
    return cuda.device_name(ordinal or 0) if kind in ("cuda", "hip") else kind


def hook(module: Any) -> None:
    selector = getattr(module, "AlgorithmSelectorCache", None)
    _hook.wrap(selector, "lookup", _look_up, "self", "choices", "op", "inputs", "benchmark")
    _hook.wrap(selector, "benchmark_choice", _time_choice, "cls", "choice")
    wrapping.require_use(selector, "lookup", "benchmark_choice")


def hook_subprocesses(module: Any) -> None:
    _hook.wrap(module.TuningProcessPool, "target", _time_choice, "self", "choice")
    _hook.wrap(module.TuningProcess, "get", _note_error, "self")
    if hasattr(module, "AsyncAutotuner") or hasattr(module, "AutotuneProcessPool"):  # pipelined
        _hook.wrap(module.AsyncAutotuner, "start", _tag_requests, "cls", "choices")
        _hook.wrap(module, "run_autotune_in_subprocess", _time_request, "benchmark_request")


def hook_precompile(module: Any) -> None:
    if _hook.is_on:
        wrap, selector = wrapping.hook("inductor_precompile").wrap, module.AlgorithmSelectorCache
        parameters = ("self", "choices", "name", "inputs_key")
        wrap(selector, "make_precompile_fn", _precompile_unknown, *parameters)
        wrap(module, "_log_autotune_exceptions", _log_exceptions, "exceptions")


@functools.lru_cache(16)
def _shape(inputs: str) -> Json:
    """Each input is a tuple of its device, dtype, sizes, strides and offset."""
    try:
        parsed = ast.literal_eval(inputs[: inputs.rindex("]") + 1])  # 2.16 adds its policy
        sizes = ("x".join(map(str, each[2 : len(each) // 2 + 1])) for each in parsed)
        dtypes = dict.fromkeys(each[1].rpartition(".")[2] for each in parsed)
        return {"inputs": values.text(", ".join(sizes)), "dtype": ",".join(dtypes)}
    except (AttributeError, LookupError, SyntaxError, TypeError, ValueError):
        return {"inputs": values.text(inputs)}


def _config(choice: Any) -> Json:
    config = {"choice": choice.name}
    for name, value in _SETTING.findall(getattr(choice, "description", "") or ""):
        try:
            config[name] = ast.literal_eval(value)
        except (SyntaxError, ValueError):
            config[name] = value
    return values.flat(config)


def _describe(choice: Any, operation: str, inputs: str, hint: object) -> Json:
    place = choice.input_nodes[0].get_device() if choice.input_nodes else choice.layout.device
    device = device_name(place.type, place.index)
    precision = sys.modules["torch"].get_float32_matmul_precision()
    # These are what Inductor files a timing under. The hash covers the source and the config.
    filed_under = (operation, inputs, str(hint), precision, choice.hash_key())
    key = replay.digest("inductor", wrapping.version_of("torch"), *filed_under, device)
    about = label("inductor", key, operation, _shape(inputs), _config(choice), device)
    _described[choice] = about
    return about


def report(candidate: RunningCandidate, timing: Any) -> None:
    time_ms = values.duration(timing)
    if time_ms is None:  # with no reason known, it may be no fault of this choice
        candidate.failed("Inductor gave it no time", None)
    else:
        candidate.timed(time_ms, timing)


def _look_up(
    lookup: Function,
    self: Any,
    choices: Any,
    op: str,
    inputs: str,
    benchmark: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if benchmark is None:  # only a question about the cache
        return lookup(self, choices, op, inputs, benchmark, *args, **kwargs)
    hint = args[0] if args else kwargs.get("hint_override")
    abouts = [_describe(choice, op, inputs, hint) for choice in choices]
    timings = None

    def benchmark_all(*args: Any, **kwargs: Any) -> Any:
        nonlocal timings
        began_s = time.monotonic()
        timings = benchmark(*args, **kwargs)
        if any(choice in _skipped for choice in choices) or doorbell.was_inspected_since(began_s):
            raise wrapping.Uncacheable
        return timings

    try:
        found = lookup(self, choices, op, inputs, benchmark_all, *args, **kwargs)
    except wrapping.Uncacheable:
        return timings
    for choice, about in zip(choices, abouts):
        if timings is None and choice in found:
            report(RunningCandidate(about, "cached", is_over=True), found[choice])
        elif choice in (timings or ()) and choice not in _seen:
            # Such as a collective's. It has no key: to answer one rank would strand the others.
            report(RunningCandidate({**about, "key": None}, is_over=True), found[choice])
            if math.isfinite(found[choice]):
                channel.warn("untracked_choices", _UNTRACKED)
    return found


def _time_choice(benchmark: Function, owner: Any, choice: Any, *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(benchmark, owner, choice, *args, **kwargs)
    if (about := _described.get(choice)) is None:
        return run()
    _seen.add(choice)
    if replay.is_skipped(about["key"]):
        _skipped.add(choice)
    return _time_or_replay(about, run)


def _time_or_replay(about: Json, run: Callable[[], Any]) -> Any:
    answer = replay.answer(about["key"])
    if answer is not None:
        return math.inf if answer is replay.SKIP else answer
    candidate, _swallowed.error = RunningCandidate(about), None
    try:
        timing = run()
    except BaseException as error:
        if isinstance(error, RuntimeError) or type(error).__name__ == "OutOfResources":
            candidate.failed(error, math.inf)  # `benchmark_choices` goes on after these
        else:
            candidate.raised(error)
        raise
    finally:
        swallowed = vars(_swallowed).pop("error", None)
    if isinstance(swallowed, EOFError):
        candidate.failed("Inductor's tuning process died", None, "crashed")
    elif swallowed:
        candidate.failed(swallowed, None)
    else:
        report(candidate, timing)
    return timing


def _note_error(function: Function, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:  # Inductor is about to turn it into inf
        _swallowed.error = error
        raise


def _tag_requests(start: Function, cls: Any, choices: Any, *args: Any, **kwargs: Any) -> Any:
    for choice in choices:
        if choice not in _described:
            raise wrapping.Unfamiliar("a choice is of no known operation")
        setattr(choice.bmreq, _TAG, _described[choice])
    return start(cls, choices, *args, **kwargs)


def _time_request(run: Function, request: Any, *args: Any, **kwargs: Any) -> Any:
    """In the process that times pipelined choices, on its own copy of the request."""
    about = getattr(request, _TAG)
    request.benchmark = _hook.around(request.benchmark, _note_error)
    return _time_or_replay(about, functools.partial(run, request, *args, **kwargs))


def _precompile_unknown(
    make: Function, self: Any, choices: Any, name: str, inputs_key: str, *args: Any, **kwargs: Any
) -> Any:
    inputs = kwargs.get("benchmark_inputs_key") or inputs_key  # the first is from 2.16
    abouts = [_describe(choice, name, inputs, None) for choice in choices]
    unknown = [choice for choice, about in zip(choices, abouts) if not replay.knows(about["key"])]
    wanted = choices if len(unknown) == len(choices) else unknown
    return make(self, wanted, name, inputs_key, *args, **kwargs)


def _log_exceptions(log: Function, exceptions: Any, *args: Any, **kwargs: Any) -> Any:
    for choice, error in exceptions:
        if about := _described.get(choice):
            # Not for replay: one dead worker fails every compile that was waiting.
            RunningCandidate(about, is_over=True).failed(error, None)
    return log(exceptions, *args, **kwargs)
