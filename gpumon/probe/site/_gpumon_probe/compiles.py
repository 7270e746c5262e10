"""Tells gpumon of the first runs of ``torch.compile``, whose growth is warm-up."""

from __future__ import annotations

from typing import Any

from . import channel

_FIRST_COMPILES = 2


def hook(module: Any) -> None:
    left = _FIRST_COMPILES

    def on_start(*_: Any, **__: Any) -> None:
        if left > 0:
            channel.send("warming", is_compiling=True)

    def on_end(*_: Any, **__: Any) -> None:
        nonlocal left
        if left > 0:
            channel.send("warming", is_compiling=False)
        left -= 1

    module.callback_handler.register_start_callback(on_start)
    module.callback_handler.register_end_callback(on_end)
