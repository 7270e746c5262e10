"""Seeding Python's, NumPy's and PyTorch's generators, so that all set-ups draw the same inputs."""

import importlib.util
import random
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

_SEED = 0
_SEEDERS: dict[str, Callable[[Any], object]] = {
    "numpy.random": lambda module: module.seed(_SEED),
    "torch": lambda module: module.manual_seed(_SEED),
}


class _SeedOnImport:
    """A spec may import a library, and draw from it, before gpumon has control again."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in _SEEDERS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            found: Any = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if found and found.loader:
            execute = found.loader.exec_module

            def execute_and_seed(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    _SEEDERS[name](module)

            found.loader.exec_module = execute_and_seed
        return found  # type: ignore[no-any-return]


_HOOK = _SeedOnImport()


def seed() -> None:
    """It imports neither library."""
    if _HOOK not in sys.meta_path:
        sys.meta_path.insert(0, _HOOK)
    random.seed(_SEED)
    for name in _SEEDERS.keys() & sys.modules.keys():
        _SEEDERS[name](sys.modules[name])


def position() -> int:
    """Differs if the generators have been drawn from differently."""
    states: list[object] = [random.getstate()]
    if numpy_random := sys.modules.get("numpy.random"):
        _, words, *rest = numpy_random.get_state()
        states += [words.tobytes(), *rest]
    if torch := sys.modules.get("torch"):
        on_gpu = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        states += [bytes(each.tolist()) for each in (torch.get_rng_state(), *on_gpu)]
    return hash(tuple(states))
