"""``--kernel`` and ``--space``: one kernel's launches are tuned over values that it does not ship.

The launch that the job would have made is the reference. For an autotuned kernel that is the winner
of its own configs, which are therefore tuned first.
"""

from __future__ import annotations

import copy
import inspect
import itertools
import math
import os
import sys
import threading
from typing import Any

from . import channel, replay, triton_tuner, triton_workers, winners, wrapping
from .shipping import ASKED
from .triton_tuner import KeyTuning
from .triton_workers import Call, configured, named
from .values import Json
from .wrapping import Function

_OF_CONFIG = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_OPTIONS = (*_OF_CONFIG, "waves_per_eu", "matrix_instr_nonkdim", "kpack", "enable_fp_fusion")
_MAX_KEYS = 64
"""For a kernel that is tuned by its arguments, which may count steps."""

_name: str = ASKED["kernel"]
_space: dict[str, list[Any]] = ASKED["space"]
_hook = wrapping.hook("triton_space")
_seen: set[str] = set()
_winners: dict[object, tuple[Any, Any] | None] = {}
"""By kernel and key: what to launch and its config, or None for the launch as it was made."""
_thread = threading.local()


def hook(triton: Any) -> None:
    for kind in (triton.runtime.Autotuner, triton.runtime.Heuristics, triton.JITFunction):
        if _name:
            _hook.wrap(kind, "run", _run, "self")


def hook_interpreter(interpreter: Any) -> None:
    if _name:
        _hook.wrap(winners.interpreted_class(interpreter), "run", _run, "self")


def _run(run: Function, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A launch is taken at its autotuner, or else at its outermost decorator."""
    *layers, innermost = winners.layers(self)
    if kwargs.get("warmup"):  # it only compiles
        return run(self, *args, **kwargs)
    if (name := innermost.fn.__name__) not in _seen:
        _seen.add(name)
        channel.send("kernel_launched", kernel=name)
    is_inside = getattr(_thread, "is_inside", False) or triton_workers.is_benching()
    is_above = any(hasattr(each, "configs") for each in layers[1:])
    if name != _name or is_inside or is_above:
        return run(self, *args, **kwargs)
    _thread.is_inside = True
    try:
        if not (winner := _winner(self, (args, kwargs))):
            return run(self, *args, **kwargs)
        kernel, config = winner
        args, kwargs = configured(self.arg_names, (args, kwargs), config.all_kwargs())
        if hasattr(self, "configs"):
            self.best_config = config
        return run(kernel, *args, **kwargs)
    finally:
        _thread.is_inside = False


def _winner(kernel: Any, call: Call) -> tuple[Any, Any] | None:
    given, tuner = named(kernel, call), kernel if hasattr(kernel, "configs") else None
    # A block size can be wrong for the very next size, whatever a tuner's key says. An option
    # changes only the speed.
    has_sizes, names = _space.keys() - _OPTIONS, [*winners.key_names(kernel)]
    if is_by_arguments := has_sizes or not tuner:
        names += [n for n in kernel.arg_names if _is_part_of_key(given.get(n))]
        names += [] if callable(given["grid"]) else ["grid"]  # which will not follow the config
    tuning = _tuning_of(kernel, given if tuner or has_sizes else _rounded(kernel, given), names)
    place = (kernel, tuning.digest or str(tuning.about), *map(given.get, _space))
    if place not in _winners:
        if is_by_arguments and len(_winners) >= _MAX_KEYS:
            if (why := f"it was tuned for {_MAX_KEYS} sets of arguments, the most") not in _seen:
                _seen.add(why)
                triton_workers.keep(_name, why, is_tuned=False)
            return None
        _winners[place] = _tune(kernel, tuner, _tuning_of(kernel, given, names), call)
    return _winners[place]


def _tuning_of(kernel: Any, given: Json, names: list[str]) -> KeyTuning:
    grid = "" if callable(given["grid"]) else "x".join(map(str, given["grid"]))
    return triton_tuner.tuning_of(kernel, {**given, "grid": grid}, names)


def _rounded(kernel: Any, given: Json) -> Json:
    """Sizes between two powers of two are alike, unless Triton compiles them apart."""
    kinds = winners.layers(kernel)[-1].fn.__annotations__
    sizes = (n for n in kernel.arg_names if "constexpr" not in str(kinds.get(n)))
    numbers = {n: given[n] for n in sizes if type(given.get(n)) is int}
    rounded: Json = {n: (each.bit_length(), each % 16 == 0) for n, each in numbers.items()}
    if not callable(grid := given["grid"]):
        rounded["grid"] = [int(each).bit_length() for each in grid]
    return {**given, **rounded}


def _is_part_of_key(value: Any) -> bool:
    """A float is more often a rate or a scale, which changes no kernel's speed."""
    return isinstance(value, (int, str)) or type(value).__name__ in ("dtype", "constexpr")


def _tune(kernel: Any, tuner: Any, tuning: KeyTuning, call: Call) -> tuple[Any, Any] | None:
    known = [*kernel.arg_names, *_OPTIONS]
    if unknown := [name for name in _space if name not in known]:
        scalars = [n for n in kernel.arg_names if not hasattr(named(kernel, call).get(n), "dtype")]
        why = f"it has no parameter {unknown[0]}. It has {', '.join([*scalars, *_OF_CONFIG])}"
        triton_workers.keep(_name, why, is_tuned=False)
        return None
    below, shipped, best = tuner.fn if tuner else kernel, [], 0
    if tuner:
        tuner.nargs = dict(zip(tuner.arg_names, call[0]))
        shipped = tuner.prune_configs(call[1]) if len(tuner.configs) > 1 else tuner.configs
        tuner.nargs = None
    else:
        shipped = [_empty_config()]
    configs = [_as_launched(below, call, each) for each in dict.fromkeys(shipped)]
    below, count = winners.without_heuristics(below, _space), len(configs)
    plan = {
        "family": replay.digest(tuning.digest, *map(str, configs)) or os.urandom(16).hex(),
        "ids": count + math.prod(map(len, _space.values())),
    }
    if count > 1:
        best = triton_workers.tune(below, tuning, call, configs, tuner, **plan)["best"]
        if best is None:
            return None
    wider = (dict(zip(_space, each)) for each in itertools.product(*_space.values()))
    configs = list(dict.fromkeys([*configs, *(_with(configs[best], each) for each in wider)]))
    plan |= {"reference": best, "listed": [best, *range(count, len(configs))]}
    winner = triton_workers.tune(below, tuning, call, configs, tuner, **plan)["best"]
    if winner is None and count == 1:
        return None
    config = configs[best if winner is None else winner]
    if not tuner:
        return below, config
    own_key = f"{id(tuner)} {triton_tuner.tuning_of(tuner, named(kernel, call)).about}"
    if len(tuner.configs) > 1 and hasattr(tuner, "keys") and own_key not in _seen:
        _seen.add(own_key)  # Triton does this once for each key, when it has tuned
        tuner.pre_hook({**named(kernel, call), **config.all_kwargs()}, reset_only=True)
    single = copy.copy(tuner)  # which times nothing, and calls the config's hook
    single.fn, single.configs, single.nargs = below, [_empty_config(config.pre_hook)], None
    return single, config


def _empty_config(pre_hook: Any = None) -> Any:
    unset = dict.fromkeys(("num_warps", "num_stages", "num_ctas"))
    return sys.modules["triton"].Config({}, pre_hook=pre_hook, **unset)


def _with(config: Any, settings: Json) -> Any:
    changed = copy.copy(config)
    changed.kwargs = config.kwargs | {n: v for n, v in settings.items() if n not in _OF_CONFIG}
    vars(changed).update({n: v for n, v in settings.items() if n in _OF_CONFIG})
    return changed


def _as_launched(kernel: Any, call: Call, config: Any) -> Any:
    """With each value of the space that the launch, a heuristic or a default gives it."""
    *layers, innermost = winners.layers(kernel)
    given = {**named(kernel, call), **config.all_kwargs()}
    for layer in layers:
        if not _space.keys().isdisjoint(rules := getattr(layer, "values", {})):
            for name, rule in rules.items():
                given[name] = rule(given)
    for name, parameter in inspect.signature(innermost.fn).parameters.items():
        if parameter.default is not parameter.empty:
            given.setdefault(name, parameter.default)
    return _with(config, {name: given[name] for name in _space if name in given})
