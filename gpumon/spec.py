"""What a tuning spec is written with. Standard library only."""

from __future__ import annotations

import gc
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar

Values = dict[str, Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

MAX_LISTED = 1_000_000
_FUNCTIONS = {
    "reference": "lambda: a @ b",
    "timer": "triton.testing.do_bench",
    "reset": "out.zero_",
}


@dataclass(frozen=True)
class Case:
    """One candidate, set up and ready to time.

    ``run`` is what gets timed. If ``reference`` is given, the value that ``run`` returns is checked
    against it, within ``rtol`` and ``atol``. ``flops`` and ``bytes`` count the work of one call.
    ``reset`` is called before each call, untimed. ``timer`` is given ``run``, and returns its time
    in milliseconds, in place of gpumon's own timing.
    """

    run: Callable[[], Any]
    reference: Callable[[], Any] | None = None
    _: KW_ONLY
    flops: float | None = None
    bytes: float | None = None
    rtol: float | None = None
    atol: float | None = None
    timer: Callable[[Callable[[], Any]], float] | None = None
    reset: Callable[[], Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.run):
            raise TypeError("Case needs a function to time: pass run, not run()")
        for name, example in _FUNCTIONS.items():
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"{name} must be a function, such as {example}")
        for name in ("flops", "bytes", "rtol", "atol"):
            value = getattr(self, name)
            if value is not None and (isinstance(value, str) or not 0 <= value < math.inf):
                raise ValueError(f"{name} must be a number, 0 or more, not {value!r}")


@dataclass(frozen=True)
class Kernel:
    """A decorated function with its search space: a grid of values, or a list of configs."""

    name: str
    function: Callable[[Values, Values, str], Any]
    space: dict[str, Sequence[Any]] | list[Values]
    shapes: list[Values]
    where: Callable[[Values, Values], Any] | None
    hooked: dict[str, Any] = field(default_factory=dict)
    """Each ``triton.Config`` that has a ``pre_hook``, by the ``repr`` of its values."""
    tuners: list[Any] = field(default_factory=list)
    """The ``@triton.autotune`` kernels whose configs are in the space."""


MARKED: list[Kernel] = []
"""Every kernel that this process has seen, in any module."""


def kernel(
    space: Mapping[str, Iterable[Any]] | Iterable[Any],
    shapes: Iterable[Mapping[str, Any]] | None = None,
    where: Callable[[Values, Values], Any] | None = None,
) -> Callable[[_Function], _Function]:
    """Mark ``function(config, shape, device)`` as a kernel to tune.

    ``space`` maps each parameter to its values, or lists configs as dicts or ``triton.Config``.
    Each config is tried on each of ``shapes``, unless ``where(config, shape)`` is false. The
    function returns a ``Case``, or just the callable to time.
    """
    while hasattr(space, "run") and hasattr(space, "fn"):  # a Triton kernel stands for its configs
        space = getattr(space, "configs", space.fn)
    if callable(space):
        raise TypeError("@gpumon.kernel needs a space: @gpumon.kernel(space={'block': [32, 64]})")
    if where is not None and not callable(where):
        raise TypeError("where must be a function of (config, shape)")
    configs: dict[str, Sequence[Any]] | list[Values]
    tritons = []
    if isinstance(space, Mapping):
        configs = {name: _listed(values, f"space[{name!r}]") for name, values in space.items()}
        _require_names(configs, "space")
    else:
        entries = _listed(space, "space")
        configs = [_as_dict(config, "space") for config in entries]
        tritons = [each for each in entries if hasattr(each, "all_kwargs")]
    hooked, tuners = _hooked(tritons), _tuners_with(tritons)
    all_shapes = [_as_dict(shape, "shapes") for shape in _listed(shapes or [{}], "shapes")]

    def mark(function: _Function) -> _Function:
        marked = Kernel(function.__name__, function, configs, all_shapes, where, hooked, tuners)
        MARKED.append(marked)
        return function

    return mark


def _hooked(configs: list[Any]) -> dict[str, Any]:
    by_values: dict[str, Any] = {}
    for config in configs:
        if by_values.setdefault(repr(config.all_kwargs()), config).pre_hook is not config.pre_hook:
            raise ValueError(f"two configs differ only in their pre_hook: {config}")
    return {values: config for values, config in by_values.items() if config.pre_hook}


def _tuners_with(configs: list[Any]) -> list[Any]:
    """A config does not know its kernel."""
    if not configs or not (module := sys.modules.get("triton.runtime.autotuner")):
        return []
    ids = set(map(id, configs))
    tuners = (each for each in gc.get_objects() if issubclass(type(each), module.Autotuner))
    return [each for each in tuners if not ids.isdisjoint(map(id, each.configs))]


def _listed(values: Any, what: str) -> Sequence[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list, such as [{values!r}]")
    listed: Sequence[Any]
    if isinstance(values, range):
        listed = values
    elif isinstance(values, set | frozenset):  # a set's order differs from worker to worker
        listed = sorted(values, key=lambda v: (v if isinstance(v, int | float) else 0, repr(v)))
    else:
        listed = [value for _, value in zip(range(MAX_LISTED + 1), values, strict=False)]
        if len(listed) > MAX_LISTED:
            raise ValueError(f"{what} lists over {MAX_LISTED:,} entries; use a dict of ranges")
    if not listed:
        raise ValueError(f"{what} is empty")
    return listed


def _as_dict(entry: Any, what: str) -> Values:
    if hasattr(entry, "all_kwargs"):  # triton.Config, recognised without importing Triton
        entry = entry.all_kwargs()
    if not isinstance(entry, Mapping):
        raise TypeError(f"each entry of {what} must be a dict, not {entry!r}")
    _require_names(entry, what)
    return dict(entry)


def _require_names(values: Mapping[Any, Any], what: str) -> None:
    for name in values:
        if not isinstance(name, str):
            raise TypeError(f"the names in {what} must be strings, not {name!r}")
