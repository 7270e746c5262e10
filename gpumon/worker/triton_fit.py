"""Whether this Triton fits a worker's hooks, and can do what the sweep asks of it."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from gpumon.errors import InputError
from gpumon.probe.site._gpumon_probe import values, winners, wrapping

listeners: list[Callable[..., None]] = []
"""Each is told of a hook that does not fit."""


def _tell(name: str, version: str, problem: str | None) -> None:
    for listener in listeners:
        listener(hook=name, version=version, problem=problem)


@functools.cache
def hook(name: str) -> wrapping.Hook:
    made = wrapping.Hook(name, _tell)
    made.library = "triton"
    return made


def _nothing() -> None:
    pass


def prove_target(target: str, judge: Callable[[Any, str], None]) -> None:
    """Compile an empty kernel, so that candidates are not blamed for what Triton cannot do."""
    triton = sys.modules["triton"]
    try:
        judge(triton.jit(_nothing)[(1,)](), target)
    except Exception as error:
        cause = values.describe(error).partition("\n")[0]
        raise InputError(
            f"Triton {triton.__version__} cannot compile even an empty kernel for {target}: "
            f"{cause.rstrip('.')}. Choose another target, or another version of Triton."
        ) from error


def _release(library: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", wrapping.version_of(library))[:2]]


def mend_interpreter() -> None:
    """Before Triton 3.7.1 a loop's bound is ``int`` of an array, which NumPy refuses from 2.4."""

    def patch_tensor(patch: wrapping.Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        result = patch(tensor, *args, **kwargs)
        tensor.__index__ = lambda self: int(self.handle.data.item())
        return result

    if (module := sys.modules.get("triton.runtime.interpreter")) is None:
        return
    if _release("triton") <= [3, 1] and _release("numpy") >= [2]:
        raise InputError(
            "Before Triton 3.2, its interpreter computes wrong results with NumPy 2. "
            "Install a newer Triton, or NumPy 1.26."
        )
    if _release("triton") <= [3, 7]:
        with (mend := hook("triton_interpreter")).guarding():
            winners.interpreted_class(module)
            mend.wrap(module, "_patch_lang_tensor", patch_tensor, "tensor")
