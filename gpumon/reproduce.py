"""Running one candidate in this process, with no backend. Saved reproducer scripts call this."""

import faulthandler
import sys
from pathlib import Path
from typing import Any

from gpumon import kernels
from gpumon.errors import InputError
from gpumon.units import format_ms
from gpumon.worker import startup
from gpumon.worker.bench import Bench
from gpumon.worker.devices import Cuda
from gpumon.worker.loader import Spec
from gpumon.worker.names import Names
from gpumon.worker.search import Point

__all__ = ["reproduce"]


def reproduce(
    spec: str,
    *,
    kernel: str,
    shape: dict[str, Any],
    config: dict[str, Any],
    device: str = "cpu",
    target: str | None = None,
) -> int:
    """Set up, check and time one candidate, print how it went, and return an exit code.

    ``spec`` is a path or a built-in's name. ``shape`` and ``config`` are as a run recorded them.
    """
    faulthandler.enable(2)
    try:
        if not kernels.path_of(spec):
            spec = str(Path(spec).absolute())
            if not Path(spec).is_file():
                raise InputError(f"{spec}: no such file.")
        loaded = startup.load(spec, None, device, target)
        chosen = startup.device_for(spec, loaded, device, target)
        point = _find(loaded, kernel, shape, config)
    except InputError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    if isinstance(chosen, Cuda):
        chosen.open()
    outcome = Bench(chosen, lambda access: None).measure(point, None)
    if outcome["status"] != "ok":
        stack = outcome.get("stack") or ""
        print(f"{stack}{outcome['status']}: {outcome['error']}", file=sys.stderr)
        return 1
    if chosen.timing == "compile_only":
        print(f"ok: compiled only, in {format_ms(outcome['compile_ms'])}")
    else:
        caveat = "" if outcome.get("checked") else ", unchecked"
        print(f"ok: {format_ms(outcome['time_ms'])} ({chosen.timing}){caveat}")
    return 0


def _find(spec: Spec, name: str, shape: dict[str, Any], config: dict[str, Any]) -> Point:
    """Trade recorded values for the spec's own, such as a dtype for its name."""
    kernel = next((kernel for kernel in spec.kernels if kernel.name == name), None)
    if kernel is None:
        raise InputError(f"{spec.path} no longer has a kernel named {name}.")
    names = Names(kernel)

    def original(recorded: Any, choices: Any) -> Any:
        choices = () if isinstance(choices, range) else choices
        return next((each for each in choices if repr(names.of(each)) == repr(recorded)), recorded)

    if isinstance(kernel.space, list):
        config = original(config, kernel.space)
    else:
        config = {key: original(config[key], kernel.space.get(key, ())) for key in config}
    return Point(kernel, original(shape, kernel.shapes), config)
