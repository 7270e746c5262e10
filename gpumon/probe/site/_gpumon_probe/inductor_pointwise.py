"""The configs that Inductor tries for its own pointwise and reduction kernels, at first launch."""

from __future__ import annotations

import math
import time
from typing import Any

from . import doorbell, inductor_tuner, replay, values, wrapping
from .candidate import RunningCandidate, label
from .values import Json


def _describe(tuner: Any, launcher: Any, args: Any) -> Json:
    device = inductor_tuner.device_name(tuner.device_props.type, tuner.device_props.index)
    config = values.flat(launcher.config.all_kwargs())
    tensors = [(str(each.dtype), *each.shape) for each in args if hasattr(each, "shape")]
    source = tuner.fn.src
    key = replay.digest("inductor", wrapping.version_of("torch"), source, tensors, config, device)
    hints = tuner.size_hints
    shape = values.flat(hints if isinstance(hints, dict) else {"size_hints": hints})
    kernel = tuner.inductor_meta.get("kernel_name") or tuner.fn.__name__
    return label("inductor", key, kernel, shape, config, device)


def hook(module: Any) -> None:
    tuner = module.CachingAutotuner
    wrapping.hook("inductor_pointwise").wrap(tuner, "bench", _time_config, "self", "launcher")


def _time_config(
    bench: wrapping.Function, self: Any, launcher: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if kwargs.get("with_profiler"):
        return bench(self, launcher, *args, **kwargs)
    about = _describe(self, launcher, args)
    answer = replay.answer(about["key"])
    if answer is not None:
        return math.inf if answer is replay.SKIP else answer
    candidate, began_s = RunningCandidate(about), time.monotonic()
    try:
        timing = bench(self, launcher, *args, **kwargs)
    except BaseException as error:
        candidate.raised(error)
        raise
    if doorbell.was_inspected_since(began_s):
        self.save_cache_hook = None
    if reason := getattr(self, "benchmark_failure_reasons", {}).get(launcher):
        candidate.failed(f"Inductor ruled it out: {getattr(reason, 'name', reason)}", None)
    else:
        inductor_tuner.report(candidate, timing)
    return timing
