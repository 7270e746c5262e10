"""What a trial remembers of a Triton launch, so that its winner can be put to work."""

from __future__ import annotations

import contextlib
import enum
from typing import Any

from . import winners
from .winners import Json


class LaunchNotes:
    """Of one kernel, on the current device."""

    def __init__(self, kernel: Any) -> None:
        jit = winners.layers(kernel)[-1]
        self._scope = jit.fn.__globals__
        self._known = {"function": jit.fn.__name__, "device_name": winners.device_name(jit)}
        with contextlib.suppress(OSError, ValueError):  # its file is gone, or a cell is empty
            self._known["code"] = winners.code_digest(jit)

    def of(self, values: Json, pre_hook: Any) -> Json:
        """A ``TimedLaunch`` of gpumon's protocol. A config may have set any of ``values``."""
        launch: Json = dict(self._known)
        objects = {n: v for n, v in values.items() if not (_is_literal(v) or hasattr(v, "shape"))}
        if pre_hook:
            launch["pre_hook"], objects["pre_hook"] = winners.plain(pre_hook), pre_hook
        if objects:
            launch["as_python"] = {name: self._as_python(each) for name, each in objects.items()}
        return launch

    def _as_python(self, value: Any) -> str | None:
        """As it could be written in the kernel's module."""
        if _is_literal(value) or type(value) is int or type(value).__name__ == "dtype":
            return repr(value)
        if type(value) is float:  # an infinity, or NaN
            return {"inf": "1e999", "-inf": "-1e999"}.get(repr(value))
        if type(value).__name__ == "constexpr":
            return self._as_python(value.value)
        if type(value) in (tuple, list):
            items = [self._as_python(each) for each in value]
            return None if None in items else f"({''.join(f'{each}, ' for each in items)})"
        if isinstance(value, enum.Enum) and (kind := self._as_python(type(value))):
            return f"{kind}.{value.name}"
        return next((name for name, each in list(self._scope.items()) if each is value), None)


def _is_literal(value: Any) -> bool:
    return value is None or (
        type(value) in (bool, int, float, str) and winners.plain(value) == value
    )
