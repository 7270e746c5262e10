"""Launching a Triton kernel, however it is decorated, with one config in place of its tuning."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Hook = Callable[[dict[str, Any]], object]
OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")
"""What a ``triton.Config`` holds beside the kernel's own parameters."""


def _layers(kernel: Any) -> Iterator[Any]:
    """From the outermost decorator to the ``@triton.jit`` function."""
    while hasattr(kernel, "run"):
        yield kernel
        kernel = getattr(kernel, "fn", None)


def function_of(kernel: Any) -> Any:
    return list(_layers(kernel))[-1]


def tuner_of(kernel: Any) -> Any:
    """The ``Autotuner`` among a kernel's decorators, if there is one."""
    return next((each for each in _layers(kernel) if hasattr(each, "configs")), None)


def _nearest(configs: Sequence[Any], values: Mapping[str, Any]) -> Any:
    def shared(config: Any) -> int:
        own = config.all_kwargs()
        return sum(name in own and own[name] == value for name, value in values.items())

    return max(configs, key=shared)


class ConfiguredKernel:
    """A copy of a kernel's decorators, whose tuner has one config. The kernel is not changed.

    What ``values`` leaves out comes from the library's nearest config, and so does the ``pre_hook``
    unless a whole ``triton.Config`` is given. Heuristics and a subclass's ``run`` still apply.
    """

    def __init__(self, kernel: Any, values: Any, overrules: bool = True) -> None:
        """With ``overrules``, ``values`` replace a launch's arguments of the same names."""
        import triton

        if tuner_of(kernel) is None:
            bare = triton.Config({}, num_warps=None, num_stages=None, num_ctas=None)
            kernel = triton.runtime.Autotuner(kernel, kernel.arg_names, [bare], [], None, None)
        tuner, is_whole = tuner_of(kernel), hasattr(values, "all_kwargs")
        chosen = values.all_kwargs() if is_whole else values
        nearest = _nearest(tuner.configs, chosen)
        config = copy.copy(values if is_whole else nearest)
        config.kwargs = nearest.kwargs | {n: v for n, v in chosen.items() if n not in OPTIONS}
        vars(config).update({name: chosen[name] for name in OPTIONS if name in chosen})
        self.config, self._chosen = config, chosen if overrules else {}
        self._names = function_of(kernel).arg_names
        added = self._chosen.keys() - nearest.all_kwargs().keys()
        *decorators, self._kernel = _layers(kernel)
        for original in reversed(decorators):
            layer = copy.copy(original)
            layer.fn, self._kernel = self._kernel, layer
            if original is tuner:
                layer.configs, layer.cache, self._tuner = [config], {}, layer
            elif isinstance(layer, triton.runtime.Heuristics):  # or it would undo the choice
                layer.values = {n: rule for n, rule in layer.values.items() if n not in added}

    def launch(self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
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

    def hook_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """What the tuner's own ``pre_hook`` and ``post_hook`` are given, around each trial."""
        return {**dict(zip(self._names, args, strict=False)), **kwargs, **self.config.all_kwargs()}
