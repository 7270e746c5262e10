"""How a spec's values are recorded. What JSON cannot hold is named, the same in every worker."""

import math
import re
from collections.abc import Mapping
from typing import Any

from gpumon.spec import Kernel

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Names:
    """For one kernel. Different objects with one name, such as lambdas, are numbered."""

    def __init__(self, kernel: Kernel) -> None:
        self._numbers: dict[str, dict[int, int]] = {}
        self.described = self.of([kernel.shapes, kernel.space])

    def of(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if isinstance(value, Mapping):
            return {str(key): self.of(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.of(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted((self.of(item) for item in value), key=repr)
        if getattr(value, "shape", None) == () and hasattr(value, "item"):  # NumPy's or torch's
            return self.of(value.item())
        name = getattr(value, "__name__", None)
        if not isinstance(name, str):
            name, addresses = _ADDRESS.subn("", str(value))
            if not addresses:  # it describes itself, so equal texts are equal values
                return name[:200]
        numbers = self._numbers.setdefault(name, {})
        number = numbers.setdefault(id(value), len(numbers) + 1)
        return name[:200] if number == 1 else f"{name[:200]} #{number}"
