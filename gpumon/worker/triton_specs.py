"""Giving a candidate's config to the Triton kernels that its spec launches, as they are decorated.

Every ``kernel[grid]`` goes through one method of Triton's, which is replaced here.
"""

import copy
import dataclasses
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

from gpumon.probe.site._gpumon_probe.winners import OPTIONS, layers
from gpumon.probe.site._gpumon_probe.wrapping import find
from gpumon.spec import Case, Kernel, Values
from gpumon.worker.triton_fit import hook


def _function_of(kernel: Any) -> Any:
    return layers(kernel)[-1]


def _tuner_of(kernel: Any) -> Any:
    """The ``Autotuner`` among a kernel's decorators, if there is one."""
    return next((each for each in layers(kernel) if hasattr(each, "configs")), None)


def _nearest(configs: Sequence[Any], values: Values) -> Any:
    def shared(config: Any) -> int:
        own = config.all_kwargs()
        return sum(name in own and own[name] == value for name, value in values.items())

    return max(configs, key=shared)


class _Configured:
    """A copy of a kernel's decorators, whose tuner has one config. The kernel is not changed.

    The library's nearest config gives what ``chosen`` leaves out, and the ``pre_hook``.
    Heuristics and a subclass's ``run`` still apply.
    """

    def __init__(self, kernel: Any, chosen: Values, overrules: bool = False) -> None:
        """With ``overrules``, its values replace a launch's arguments of the same names."""
        import triton

        if _tuner_of(kernel) is None:
            bare = triton.Config({}, num_warps=None, num_stages=None, num_ctas=None)
            kernel = triton.runtime.Autotuner(kernel, kernel.arg_names, [bare], [], None, None)
        tuner = _tuner_of(kernel)
        config = copy.copy(nearest := _nearest(tuner.configs, chosen))
        config.kwargs = nearest.kwargs | {n: v for n, v in chosen.items() if n not in OPTIONS}
        vars(config).update({name: chosen[name] for name in OPTIONS if name in chosen})
        self.config, self._chosen = config, chosen if overrules else {}
        self._names = _function_of(kernel).arg_names
        added = self._chosen.keys() - nearest.all_kwargs().keys()
        *decorators, self._kernel = layers(kernel)
        for original in reversed(decorators):
            layer = copy.copy(original)
            layer.fn, self._kernel = self._kernel, layer
            if original is tuner:
                layer.configs, layer.cache, self._tuner = [config], {}, layer
            elif isinstance(layer, triton.runtime.Heuristics):  # or it would undo the choice
                layer.values = {n: rule for n, rule in layer.values.items() if n not in added}

    def launch(self, grid: Any, args: Sequence[Any], kwargs: Values) -> Any:
        """As a program does once tuning is over."""
        chosen = self._chosen
        args = [chosen.get(name, value) for name, value in zip(self._names, args, strict=False)]
        kwargs = {name: value for name, value in kwargs.items() if name not in chosen}
        # Triton refuses a value that comes both from the launch and from the config.
        config = self._tuner.configs[0] = copy.copy(self.config)
        for name in (*self._names[: len(args)], *kwargs):
            if name in config.kwargs:
                config.kwargs = {n: v for n, v in config.kwargs.items() if n != name}
            elif name in OPTIONS:
                setattr(config, name, None)
        return self._kernel.run(*args, grid=grid, warmup=False, **kwargs)


class _Launches:
    """Those of one candidate."""

    running: "_Launches | None" = None
    """Set for every thread, since autograd launches from its own."""

    def __init__(self, kernel: Kernel, config: Values) -> None:
        self._config, self._tuners = config, kernel.tuners
        self._hooked: Any = kernel.hooked.get(repr(config))
        self._is_unused = bool(config) and not _uses_config(kernel.function)
        self._known: dict[object, _Configured | None] = {}
        self._misfit: str | None = None
        if self._is_unused and self._tuners:
            name = _function_of(self._tuners[0]).__name__
            self._misfit = f"the space has the configs of {name}, and run() did not launch that"
        self._is_taken = False

    def during(self, run: Callable[[], Any]) -> Callable[[], Any]:
        def configured_run() -> Any:
            _Launches.running = self
            try:
                output = run()
            finally:
                _Launches.running = None
            if self._misfit and not self._is_taken:  # or all configs would time the same thing
                raise TypeError(self._misfit)
            return output

        return configured_run

    def configured(self, kernel: Any, passed: Values) -> _Configured | None:
        if (key := (id(kernel), *passed)) not in self._known:
            self._known[key] = self._configure(kernel, passed)
        return self._known[key]

    def _configure(self, kernel: Any, passed: Values) -> _Configured | None:
        if not self._is_for(kernel, passed):
            return _as_passed(kernel, passed)
        self._is_taken = True
        configured = _Configured(kernel, self._config, overrules=self._is_unused)
        if self._hooked or self._tuners:
            configured.config.pre_hook = self._hooked and self._hooked.pre_hook
        return configured

    def _is_for(self, kernel: Any, passed: Values) -> bool:
        config, function = self._config, _function_of(kernel)
        if self._tuners:
            is_needed = _tuner_of(kernel) or self._hooked or self._is_unused
            return bool(is_needed) and any(_function_of(each) is function for each in self._tuners)
        if not self._is_unused:
            return bool(self._hooked) and self._hooked.kwargs.keys() <= passed.keys()
        unknown = config.keys() - {*function.arg_names, *OPTIONS}
        if 0 < len(unknown) < len(config):
            self._misfit = f"{function.__name__} has no parameter {', '.join(sorted(unknown))}"
        return not unknown


def _as_passed(kernel: Any, passed: Values) -> _Configured | None:
    """A launch that sets what its tuner would choose is not tuned."""
    tuned = tuner.configs[0].all_kwargs() if (tuner := _tuner_of(kernel)) else {}
    chosen = {name: passed[name] for name in tuned if name in passed}
    return _Configured(kernel, chosen) if chosen else None


@functools.cache
def _uses_config(function: Callable[..., Any]) -> bool:
    if not inspect.isfunction(function) or not (code := function.__code__).co_argcount:
        return True
    name = code.co_varnames[0]
    used = (each.argval for each in dis.get_instructions(code) if "LOAD_FAST" in each.opname)
    return name in code.co_cellvars or any(name in (e if type(e) is tuple else (e,)) for e in used)


def _launch(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
    passed = dict(zip(getattr(kernel, "arg_names", ()), args, strict=False), **kwargs)
    running = _Launches.running
    configured = running.configured(kernel, passed) if running else _as_passed(kernel, passed)
    if configured is None and _tuner_of(kernel):
        triton = sys.modules["triton"]
        if not isinstance(_function_of(kernel), triton.JITFunction):
            configured = _Configured(kernel, {})  # the interpreter has no speeds to choose by
        elif getattr(triton.runtime.driver.active, "is_absent", False):
            return None  # nothing runs, and this kernel's needs are not the candidate's
    if configured:
        return configured.launch(grid, args, kwargs)
    return kernel.run(*args, grid=grid, warmup=False, **kwargs)


def route_launches() -> bool:
    """Whether Triton is in use, and fits."""
    if jit := sys.modules.get("triton.runtime.jit"):
        with hook("triton_configs").guarding():
            interface = jit.KernelInterface
            find(interface, "__getitem__")
            interface.__getitem__ = lambda kernel, grid: functools.partial(_launch, kernel, grid)
            return True
    return False


def with_config(case: Case, kernel: Kernel, config: Values) -> Case:
    """Only ``run`` gets it: a set-up or a reference may well call the same kernel."""
    if not route_launches():
        return case
    return dataclasses.replace(case, run=_Launches(kernel, config).during(case.run))
