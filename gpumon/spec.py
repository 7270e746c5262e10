"""What a tuning spec is written with. Standard library only."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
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
    if callable(space):
        raise TypeError("@gpumon.kernel needs a space: @gpumon.kernel(space={'block': [32, 64]})")
    if where is not None and not callable(where):
        raise TypeError("where must be a function of (config, shape)")
    configs: dict[str, Sequence[Any]] | list[Values]
    if isinstance(space, Mapping):
        configs = {name: _listed(values, f"space[{name!r}]") for name, values in space.items()}
        _require_names(configs, "space")
    else:
        configs = [_as_dict(config, "space") for config in _listed(space, "space")]
    all_shapes = [_as_dict(shape, "shapes") for shape in _listed(shapes or [{}], "shapes")]

    def mark(function: _Function) -> _Function:
        marked = Kernel(function.__name__, function, configs, all_shapes, where)
        MARKED.append(marked)
        return function

    return mark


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
        if entry.pre_hook is not None:
            raise ValueError("a triton.Config's pre_hook cannot be run here; do its work in run()")
        entry = entry.all_kwargs()
    if not isinstance(entry, Mapping):
        raise TypeError(f"each entry of {what} must be a dict, not {entry!r}")
    _require_names(entry, what)
    return dict(entry)


def _require_names(values: Mapping[Any, Any], what: str) -> None:
    for name in values:
        if not isinstance(name, str):
            raise TypeError(f"the names in {what} must be strings, not {name!r}")
