"""Inductor's choice among templates and library calls: the tables that max-autotune prints."""

from __future__ import annotations

import ast
import contextlib
import functools
import math
import re
import sys
import weakref
from typing import Any

from . import cuda, replay, values, wrapping
from .candidate import RunningCandidate, label
from .values import Json
from .wrapping import Function, around

_SETTING = re.compile(r"(\w+)=('[^']*'|[^,\s]+)")

# A choice does not know which operation it is for, so its table says.
_described: weakref.WeakKeyDictionary[Any, Json] = weakref.WeakKeyDictionary()
_skipped: weakref.WeakSet[Any] = weakref.WeakSet()


def version() -> str:
    return str(sys.modules["torch"].__version__)


def device_name(kind: str, ordinal: int | None) -> str:
    return cuda.device_name(ordinal or 0) if kind in ("cuda", "hip") else kind


def hook(module: Any) -> None:
    with wrapping.announcing("inductor", version()):
        selector: Any = getattr(module, "AlgorithmSelectorCache", None)
        lookup = wrapping.find(selector, "lookup", "self", "choices", "op", "inputs", "benchmark")
        benchmark = wrapping.find(selector, "benchmark_choice", "cls", "choice")
        selector.lookup = around(lookup, _look_up)
        selector.benchmark_choice = classmethod(around(benchmark.__func__, _time_choice))
        with contextlib.suppress(wrapping.Unfamiliar):
            parameters = ("self", "choices", "name", "inputs_key")
            precompile = wrapping.find(selector, "make_precompile_fn", *parameters)
            selector.make_precompile_fn = around(precompile, _precompile_unknown)
            log = wrapping.find(module, "_log_autotune_exceptions", "exceptions")
            module._log_autotune_exceptions = around(log, _log_exceptions)


def hook_subprocesses(module: Any) -> None:
    pool = module.TuningProcessPool
    pool.target = around(wrapping.find(pool, "target", "self", "choice"), _time_choice)


@functools.lru_cache(16)
def _shape(inputs: str) -> Json:
    """Each input is a tuple of its device, dtype, sizes, strides and offset."""
    try:
        parsed = ast.literal_eval(inputs)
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


@wrapping.or_none
def _describe(choice: Any, operation: str, inputs: str, hint: object) -> Json:
    place = choice.input_nodes[0].get_device() if choice.input_nodes else choice.layout.device
    device = device_name(place.type, place.index)
    precision = sys.modules["torch"].get_float32_matmul_precision()
    # These are what Inductor files a timing under. The hash covers the source and the config.
    filed_under = (operation, inputs, str(hint), precision, choice.hash_key())
    key = replay.digest("inductor", version(), *filed_under, device)
    about = label("inductor", key, operation, _shape(inputs), _config(choice), device)
    _described[choice] = about
    return about


@wrapping.or_none
def report(candidate: RunningCandidate, timing: Any) -> None:
    time_ms = values.finite(timing)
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
        timings = benchmark(*args, **kwargs)
        if any(choice in _skipped for choice in choices):
            raise wrapping.Uncacheable
        return timings

    try:
        found = lookup(self, choices, op, inputs, benchmark_all, *args, **kwargs)
    except wrapping.Uncacheable:
        return timings
    if timings is None:
        for choice, about in zip(choices, abouts):
            if about and choice in found:
                report(RunningCandidate(about, "cached", is_over=True), found[choice])
    return found


def _time_choice(benchmark: Function, owner: Any, choice: Any, *args: Any, **kwargs: Any) -> Any:
    about = _described.get(choice)
    if about is None:
        return benchmark(owner, choice, *args, **kwargs)
    answer = replay.answer(about["key"])
    if answer is replay.SKIP:
        _skipped.add(choice)
        return math.inf
    if answer is not None:
        return answer
    candidate = RunningCandidate(about)
    try:
        timing = benchmark(owner, choice, *args, **kwargs)
    except BaseException as error:
        if isinstance(error, RuntimeError) or type(error).__name__ == "OutOfResources":
            candidate.failed(error, math.inf)  # `benchmark_choices` goes on after these
        else:
            candidate.raised(error)
        raise
    report(candidate, timing)
    return timing


def _precompile_unknown(
    make: Function, self: Any, choices: Any, name: str, inputs_key: str, *args: Any, **kwargs: Any
) -> Any:
    abouts = [_describe(choice, name, inputs_key, None) or {} for choice in choices]
    unknown = [
        choice for choice, about in zip(choices, abouts) if not replay.knows(about.get("key"))
    ]
    wanted = choices if len(unknown) == len(choices) else unknown
    return make(self, wanted, name, inputs_key, *args, **kwargs)


@wrapping.or_none
def _report_uncompiled(failures: Any) -> None:
    for choice, error in failures:
        if about := _described.get(choice):
            # Not for replay: one dead worker fails every compile that was waiting.
            RunningCandidate(about, is_over=True).failed(error, None)


def _log_exceptions(log: Function, exceptions: Any, *args: Any, **kwargs: Any) -> Any:
    _report_uncompiled(exceptions)
    return log(exceptions, *args, **kwargs)
