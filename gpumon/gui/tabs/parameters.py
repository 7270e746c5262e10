"""How a kernel's time depends on each parameter of its config."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from gpumon.gui.model.trial_store import Rows, TrialStore

MAX_VALUES = 24
"""A parameter with more is an index, or needs a plot of its own."""
_MAX_DOTS = 60


@dataclass(frozen=True)
class Level:
    """The trials with one value of one parameter."""

    value: str
    trials: int
    failed: int
    quartiles_ms: tuple[float, ...]
    """The best, the three quartiles and the worst. Empty if none was timed."""
    dots_ms: list[float]
    """Each time, if they are few."""
    best_trial: int | None


@dataclass(frozen=True)
class Parameter:
    name: str
    levels: list[Level]

    @property
    def effect(self) -> float:
        """The slowest value's median over the quickest's."""
        medians = [each.quartiles_ms[2] for each in self.levels if each.quartiles_ms]
        return max(medians) / min(medians) if medians else 1


def groups(store: "TrialStore") -> tuple[NDArray[np.int64], dict[tuple[str, str], int]]:
    """Each row's group, and the groups by kernel and shape, in the order that they came."""
    kernels, shapes = store.words["kernel"], store.words["shape"]
    keys = kernels.ranks().astype(np.int64) << 32 | shapes.ranks().astype(np.int64)
    firsts = np.sort(np.unique(keys, return_index=True)[1])
    return keys, {(kernels[row], shapes[row]): int(keys[row]) for row in firsts.tolist()}


def values_in(text: str) -> dict[str, Any]:
    """A stored shape or config."""
    try:
        config = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def _order(value: Any) -> tuple[bool, Any]:
    return (False, value) if isinstance(value, int | float) else (True, str(value))


def parameters(store: "TrialStore", rows: "Rows", column: str = "time_ms") -> list[Parameter]:
    """Those that vary among these rows, the one that matters most first."""
    words, statuses = store.words["config"], store.words["status"]
    codes, config_of = np.unique(words.codes[rows], return_inverse=True)
    configs = [values_in(text) for text in words.entries(codes)]
    is_ok = np.isin(statuses.codes[rows], statuses.codes_of("ok"))
    times_ms = np.where(is_ok & (store[column][rows] > 0), store[column][rows], np.nan)
    found = []
    for name in dict.fromkeys(name for config in configs for name in config):
        values = {repr(config[name]): config[name] for config in configs if name in config}
        if not 1 < len(values) <= MAX_VALUES:
            continue
        places = {key: n for n, key in enumerate(sorted(values, key=lambda k: _order(values[k])))}
        of_configs = [places[repr(config[name])] if name in config else -1 for config in configs]
        place_of = np.array(of_configs)[config_of]
        levels = []
        for key, place in places.items():
            mine = place_of == place
            timed = np.flatnonzero(mine & ~np.isnan(times_ms))
            sample, value = times_ms[timed], values[key]
            levels.append(
                Level(
                    value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
                    int(mine.sum()),
                    int((mine & ~is_ok).sum()),
                    tuple(np.percentile(sample, (0, 25, 50, 75, 100))) if len(timed) else (),
                    sample.tolist() if len(sample) <= _MAX_DOTS else [],
                    int(store["trial"][rows[timed[sample.argmin()]]]) if len(timed) else None,
                )
            )
        found.append(Parameter(name, levels))
    return sorted(found, key=lambda each: -each.effect)
