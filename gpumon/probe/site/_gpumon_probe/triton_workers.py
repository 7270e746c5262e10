"""Under ``--tune``, Triton's autotuner is given the times that gpumon's workers have taken."""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from . import channel, handover, replay, triton_tuner, values, wrapping
from .shipping import Unmovable, refuse_addresses
from .triton_tuner import KeyTuning, Worst
from .values import Json
from .wrapping import Function

Call = tuple[tuple[Any, ...], Json]
_hook = wrapping.hook("triton_workers")
_thread = threading.local()
_hooked: set[type] = set()


def hook(triton: Any) -> None:
    tuner = triton.runtime.Autotuner
    _hook.wrap(tuner, "_bench", _bench, "self", "config")
    _hook.wrap(tuner, "prune_configs", _prune, "self")
    _hook.wrap(tuner, "__init__", _init, "self")
    _hooked.update(tuner.__mro__)


def named(kernel: Any, call: Call) -> Json:
    return {**dict(zip(kernel.arg_names, call[0])), **call[1]}


def configured(names: Sequence[str], call: Call, settings: Json) -> Call:
    """The arguments of a launch, with ``settings`` in the place of any of the same names."""
    args, kwargs = call
    places = names[: len(args)]
    others = {name: value for name, value in settings.items() if name not in places}
    return (*map(settings.get, places, args), *args[len(places) :]), {**kwargs, **others}


def tune(
    kernel: Any, tuning: KeyTuning, call: Call, configs: list[Any], tuner: Any = None, **plan: Any
) -> Json:
    """The workers' answer, in which ``best`` is None if the launch is left to the job.

    ``kernel`` is what ``tuner`` wraps. ``plan`` replaces fields of the ask.
    """
    keys = [tuning.describe(each)[0] for each in configs]
    key = replay.digest(*keys, *plan.values()) or os.urandom(16).hex()
    settings = [each.all_kwargs() for each in configs]
    about = {
        "family": key,
        "kernel": tuning.about["kernel"],
        "shape": tuning.about["shape"],
        "configs": list(map(values.flat, settings)),
        "listed": list(range(len(configs))),
        "ids": len(configs),
        "reference": None,
        **plan,
    }
    allocator: Any = getattr(sys.modules.get("triton.runtime._allocation"), "_allocator", None)
    launch = {
        "kernel": kernel,
        "calls": [configured(kernel.arg_names, call, each) for each in settings],
        "config_hooks": [each.pre_hook for each in configs],
        "notes": [tuning.notes.of(each.kwargs, each.pre_hook) for each in configs],
        "hooks": (tuner.pre_hook, tuner.post_hook) if tuner else None,
        "hooks_take_names": hasattr(tuner, "keys"),  # Triton 3.1 gives them a list
        "allocator": allocator.get() if hasattr(allocator, "get") else allocator,
    }
    try:
        refuse_addresses(named(kernel, call))
        answer = handover.ask(key, about, launch, is_interpreted=tuning.about["device"] == "cpu")
    except Unmovable as error:
        answer = {"problem": str(error)}
    if answer["problem"]:
        keep(tuning.about["kernel"], answer["problem"], is_tuned=plan.get("reference") is None)
    return {"best": None, "times_ms": [], "fatal": [], **answer}


def keep(kernel: str, reason: str, is_tuned: bool = True) -> None:
    channel.send("launch_kept", kernel=kernel, reason=reason.partition("\n")[0], is_tuned=is_tuned)


def is_benching() -> bool:
    """Whether this thread is inside a tuning in place."""
    return bool(getattr(_thread, "is_benching", False))


def _init(init: Function, self: Any, /, *args: Any, **kwargs: Any) -> None:
    init(self, *args, **kwargs)
    self.cache_results = False  # a winner on disk was never checked against the others
    for kind in set(type(self).__mro__) - _hooked:
        _hooked.add(kind)
        if "prune_configs" in vars(kind):
            _hook.wrap(kind, "prune_configs", _prune)
        code = getattr(vars(kind).get("_bench"), "__code__", None)
        if code and "_bench" not in code.co_names:  # it does not call the one that is hooked
            _hook.wrap(kind, "_bench", _own_bench)


def _prune(prune: Function, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    configs = prune(self, *args, **kwargs)
    _thread.pruned, _thread.timings = (self, configs), None
    return configs


def _own_bench(bench: Function, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    keep(self.base_fn.__name__, f"{type(self).__name__} times its configs in a way of its own")
    if "config" in kwargs:
        return _in_place(triton_tuner.time_config, bench, self, *args, **kwargs)
    return _in_place(bench, self, *args, **kwargs)


def _in_place(bench: Function, /, *args: Any, **kwargs: Any) -> Any:
    was_benching, _thread.is_benching = is_benching(), True
    try:
        return bench(*args, **kwargs)
    finally:
        _thread.is_benching = was_benching


def _bench(bench: Function, self: Any, /, *args: Any, config: Any, **kwargs: Any) -> Any:
    timing = _timing(self, config, (args, kwargs))
    self.nargs = dict(zip(self.arg_names, args))  # another thread may have cleared it
    if not timing and triton_tuner.is_interpreted(self) and not getattr(self, "_do_bench", True):
        self.do_bench = _time_once  # Triton's own needs a GPU
    return timing or _in_place(bench, self, *args, config=config, **kwargs)


def _time_once(call: Function, quantiles: Sequence[float]) -> list[float]:
    began = time.perf_counter()
    call()
    return [(time.perf_counter() - began) * 1000] * len(quantiles)


def _timing(tuner: Any, config: Any, call: Call) -> list[float] | None:
    """The first config of a key has all of them tuned. None if it is to be timed in place."""
    tuning = triton_tuner.tuning_of(tuner, named(tuner, call))
    known = getattr(_thread, "timings", None)
    if not (known and known[0] == (id(tuner), tuning.about) and config in known[1]):
        owner, pruned = getattr(_thread, "pruned", (None, ()))
        choices = (pruned if owner is tuner else (), tuner.configs, [config])
        configs = list(dict.fromkeys(next(each for each in choices if config in each)))
        timings = _timings(tune(tuner.fn, tuning, call, configs, tuner), len(configs))
        known = _thread.timings = (id(tuner), tuning.about), dict(zip(configs, timings))
    timing: list[float] | None = known[1][config]
    return timing


def _timings(answer: Json, count: int) -> list[list[float] | None]:
    """As ``_bench`` gives them. The finals decide, so no other may be as low as the winner's."""
    best, fatal, worst = answer["best"], answer["fatal"], Worst([math.inf] * 3)
    if best is None:  # the job must launch something, but not what has ended a worker
        return [worst if n in fatal and len(fatal) < count else None for n in range(count)]
    best_ms = answer["times_ms"][best]
    above_ms = math.nextafter(best_ms, math.inf)
    return [
        worst if time_ms is None else [best_ms if n == best else max(time_ms, above_ms)] * 3
        for n, time_ms in enumerate(answer["times_ms"])
    ]
