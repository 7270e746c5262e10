"""``gpumon.record``. It runs in a job's own Python, with the standard library of 3.9."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Mapping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, SupportsFloat


def record(
    kernel: str,
    config: Mapping[str, Any] | Any,
    time_ms: SupportsFloat | None,
    shape: Mapping[str, Any] | None = None,
) -> None:
    """Add a trial to the ``gpumon run`` that this process belongs to. Outside one, do nothing.

    ``config`` is a dict or a ``triton.Config``. A time of None, NaN or infinity is a failure.
    """
    if not isinstance(kernel, str) or not kernel:
        raise TypeError(f"kernel must be a name, such as 'matmul', not {kernel!r}")
    pre_hook = getattr(config, "pre_hook", None)
    config = config.all_kwargs() if hasattr(config, "all_kwargs") else config
    shape = {} if shape is None else shape
    for what, values in (("config", config), ("shape", shape)):
        if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
            raise TypeError(f"{what} must be a dict of names, such as {{'n': 64}}, not {values!r}")
    try:
        if isinstance(time_ms, (bool, str, bytes)):
            raise TypeError
        number = None if time_ms is None else float(time_ms)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"time_ms must be one number or None, not {time_ms!r}") from None
    if number is not None and number < 0:
        raise ValueError(f"time_ms must be 0 or more, not {number!r}")
    if os.environ.get("GPUMON_PROBE"):
        # A Python that was started with -I, or with a PYTHONPATH of its own, has no probe yet.
        package = "" if "_gpumon_probe" in sys.modules else "gpumon.probe.site."
        own_tuner = importlib.import_module(f"{package}_gpumon_probe.own_tuner")
        own_tuner.report(kernel, config, shape, number, pre_hook)
