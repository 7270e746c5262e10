"""Noting which Triton kernels a candidate launches, and with what."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from gpumon.probe.site._gpumon_probe import launches, winners
from gpumon.spec import Case
from gpumon.worker.channel import Json
from gpumon.worker.observed import Observed
from gpumon.worker.triton_fit import hook

_hook = hook("triton_launches")
_MAX_KERNELS = 8
_CLASSES = {"autotuner": "Autotuner", "jit": "JITFunction", "interpreter": "InterpretedFunction"}


@contextlib.contextmanager
def noting_launches(case: Case, outcome: Json) -> Iterator[None]:
    """Each kernel's first. They are described afterwards, since the block may be timed."""
    if isinstance(case, Observed):  # the job has described it
        outcome["launches"] = [case.launch]
        yield
        return
    seen: dict[int, tuple[Any, Json]] = {}
    configs: dict[int, Any] = {}

    def watched_run(run: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        result, jit = run(kernel, *args, **kwargs), winners.layers(kernel)[-1]
        if jit is not kernel:
            configs.setdefault(id(jit), kernel.best_config)
        elif len(seen) < _MAX_KERNELS:
            seen.setdefault(id(jit), (jit, dict(zip(jit.arg_names, args, strict=False)) | kwargs))
        return result

    with contextlib.ExitStack() as undo:
        with _hook.guarding():
            for module, name in _CLASSES.items():
                if loaded := sys.modules.get(f"triton.runtime.{module}"):
                    kind = getattr(loaded, name)
                    undo.callback(setattr, kind, "run", kind.run)
                    _hook.wrap(kind, "run", watched_run, "self")
        yield
    outcome.pop("launches", None)
    for jit, given in seen.values():
        with _hook.guarding():  # it is still a result, which apply() cannot check
            grid, _ = given.pop("grid"), given.pop("warmup", None)
            config = configs.get(id(jit))
            launch = launches.LaunchNotes(jit).of(given, config and config.pre_hook)
            launch["tuned"] = config and list(config.kwargs)
            launch |= {"arguments": winners.arguments_of(jit, given)}
            outcome.setdefault("launches", []).append(launch)
            launch["grid"] = winners.grid_of(grid, given)
