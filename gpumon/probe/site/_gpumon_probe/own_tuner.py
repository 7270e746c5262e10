"""The trials that a job reports itself, with ``gpumon.record``."""

from __future__ import annotations

import itertools
import math
from typing import Any

from . import channel, cuda, values, winners
from .candidate import label
from .values import Json

_ids = itertools.count(1 << 40)  # apart from those of the tuners


def report(kernel: str, config: Json, shape: Json, time_ms: float | None, pre_hook: Any) -> None:
    channel.begin()
    cuda.notice()
    launch: Json = {"function": values.text(kernel), "device_name": winners.device_name()}
    if pre_hook:
        name = getattr(pre_hook, "__qualname__", None)
        launch.update(pre_hook=winners.plain(pre_hook), as_python={"pre_hook": name})
    about = label("own", None, kernel, _plain(shape), _plain(config), launch["device_name"] or "")
    start = {"type": "start", "id": next(_ids), **about, "launches": [launch]}
    end: Json = {"type": "end", "id": start["id"]}
    if time_ms is not None and math.isfinite(time_ms):
        end.update(status="ok", time_ms=time_ms)
    else:
        end.update(status="failed", error=f"The job recorded a time of {time_ms}")
    channel.send_patiently(channel.encode(start) + channel.encode(end))


def _plain(named: Json) -> Json:
    """A tensor of no dimensions is a number here, and not a kernel's pointer."""
    items = ((n, v.item() if getattr(v, "ndim", None) == 0 else v) for n, v in named.items())
    return {values.text(name): winners.plain(value) for name, value in items}
