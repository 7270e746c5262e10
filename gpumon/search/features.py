"""Configs as points, so that the distance between two says how alike their times may be."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

_MAX_CATEGORIES = 48
# How much each kind of difference is first taken to matter. The fit goes on from these.
_ORDER, _VALUE, _SWITCH, _POWER_OF_TWO = 2.5, 0.4, 2.5, 1.0


def _flattened(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A tile such as ``(64, 128)`` counts as two parameters."""
    for name, value in config.items():
        if isinstance(value, list) and len(value) <= 8:
            yield from _flattened({f"{name}[{n}]": each for n, each in enumerate(value)})
        else:
            yield name, repr(value) if isinstance(value, list | dict) else value


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else math.nan


def _is_power_of_two(value: Any) -> bool:
    return isinstance(value, int) and value > 0 and value & (value - 1) == 0


def _scales(numbers: list[float]) -> list[Floats]:
    """Places from 0 to 1: by rank, and by ratio too where that differs."""
    ranks = np.linspace(0, 1, len(numbers))
    if numbers[0] <= 0:
        return [ranks]
    logs = np.log(numbers) - math.log(numbers[0])
    ratios = logs / max(logs[-1], 1e-12)
    return [ratios] if np.abs(ratios - ranks).max() < 0.2 else [ranks, ratios]


class Encoder:
    """Made from a sample of one kernel's configs. It takes others too, such as another run's.

    Columns come in blocks, each with one weight: a parameter's place in its order, whether it is a
    power of two, as the GPU's own sizes are, and which value it has.
    """

    def __init__(self, configs: Sequence[dict[str, Any]]) -> None:
        self.sample_size = len(configs)
        self._levels: dict[str, list[Any]] = {}
        for name, column in self._columns(configs).items():
            if len(levels := list(dict.fromkeys(column))) > 1:
                self._levels[name] = levels
        blocks = list(self._blocks(configs[:1]))
        self.weights = np.array([weight for weight, _ in blocks]) / max(1, len(self._levels))
        self.block_of = np.repeat(np.arange(len(blocks)), [each.shape[1] for _, each in blocks])

    def encode(self, configs: Sequence[dict[str, Any]]) -> Floats:
        """A row for each. After the blocks comes its count of powers of two, where those vary."""
        blocks = [np.empty((len(configs), 0)), *(each for _, each in self._blocks(configs))]
        columns, powers = self._columns(configs), np.zeros(len(configs))
        for name in filter(self._has_powers, self._levels):
            powers += np.array([_is_power_of_two(each) for each in columns[name]], float)
        return np.column_stack([*blocks, powers]).astype(np.float32)

    def _has_powers(self, name: str) -> bool:
        sizes = [each for each in self._levels[name] if isinstance(each, int) and each > 0]
        return len(self._levels[name]) > 2 and 0 < sum(map(_is_power_of_two, sizes)) < len(sizes)

    def _blocks(self, configs: Sequence[dict[str, Any]]) -> Iterator[tuple[float, Floats]]:
        columns = self._columns(configs)
        for name, levels in self._levels.items():
            column = columns[name]
            numbers = sorted(each for each in map(_number, levels) if not math.isnan(each))
            if len(numbers) > 2 and numbers[0] < numbers[-1]:
                found = np.array([_number(each) for each in column])
                for scale in (scales := _scales(numbers)):
                    places = np.nan_to_num(np.interp(found, numbers, scale), nan=0.5)
                    yield _ORDER / len(scales), places[:, None]
            if self._has_powers(name):
                yield _POWER_OF_TWO, np.array([[_is_power_of_two(v)] for v in column], float)
            if len(numbers) <= _MAX_CATEGORIES:
                slots = {level: n % _MAX_CATEGORIES for n, level in enumerate(levels)}
                width = min(len(levels), _MAX_CATEGORIES)
                one_hot = np.eye(width + 1, width)[[slots.get(each, width) for each in column]]
                yield _VALUE if len(numbers) > 2 else _SWITCH, one_hot / math.sqrt(2)

    @staticmethod
    def _columns(configs: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = defaultdict(lambda: [None] * len(configs))
        for row, config in enumerate(configs):
            for name, value in _flattened(config):
                columns[name][row] = value
        return columns
