"""Numbers for several parts' trials: from 1, with no gap, and kept as more arrive."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

_NONE = np.zeros(0, np.int64)


class Numbering:
    """What is there at the outset goes part by part, so a finished run always reads the same."""

    def __init__(self) -> None:
        self.count = 0
        self.at_outset: dict[str, int] | None = None
        self._numbers: dict[str, NDArray[np.int64]] = {}

    def extend(self, done: Mapping[str, int]) -> None:
        if self.at_outset is None:
            self.at_outset = dict(done)
        for key, count in done.items():
            if (new := count - len(self.of(key))) > 0:
                fresh = np.arange(self.count + 1, self.count + new + 1, dtype=np.int64)
                self._numbers[key] = np.append(self.of(key), fresh)
                self.count += new

    def of(self, key: str) -> NDArray[np.int64]:
        """Of a part's trials, in their own order. The array is never changed."""
        return self._numbers.get(key, _NONE)
