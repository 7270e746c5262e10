"""The configs that Inductor tries for its own pointwise and reduction kernels, at first launch."""

from __future__ import annotations

import functools
import math
from typing import Any

from . import inductor_tuner, replay, values, wrapping
from .candidate import RunningCandidate, label
from .values import Json


@wrapping.or_none
def _describe(tuner: Any, launcher: Any, args: Any) -> Json:
    device = inductor_tuner.device_name(tuner.device_props.type, tuner.device_props.index)
    config = values.flat(launcher.config.all_kwargs())
    tensors = [(str(each.dtype), *each.shape) for each in args if hasattr(each, "shape")]
    source = tuner.fn.src
    key = replay.digest("inductor", inductor_tuner.version(), source, tensors, config, device)
    hints = tuner.size_hints
    shape = values.flat(hints if isinstance(hints, dict) else {"size_hints": hints})
    kernel = tuner.inductor_meta.get("kernel_name") or tuner.fn.__name__
    return label("inductor", key, kernel, shape, config, device)


def hook(module: Any) -> None:
    bench = wrapping.find(module.CachingAutotuner, "bench", "self", "launcher")

    @functools.wraps(bench)
    def time_config(self: Any, launcher: Any, *args: Any, **kwargs: Any) -> Any:
        about = None if kwargs.get("with_profiler") else _describe(self, launcher, args)
        if about is None:
            return bench(self, launcher, *args, **kwargs)
        answer = replay.answer(about["key"])
        if answer is not None:
            return math.inf if answer is replay.SKIP else answer
        candidate = RunningCandidate(about)
        try:
            timing = bench(self, launcher, *args, **kwargs)
        except BaseException as error:
            candidate.raised(error)
            raise
        if reason := getattr(self, "benchmark_failure_reasons", {}).get(launcher):
            candidate.failed(f"Inductor ruled it out: {getattr(reason, 'name', reason)}", None)
        else:
            inductor_tuner.report(candidate, timing)
        return timing

    module.CachingAutotuner.bench = time_config
