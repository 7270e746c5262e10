"""One candidate's start and end, as all three tuners report them."""

from __future__ import annotations

import itertools
import os
from typing import Any

from . import channel, cuda, replay, values
from .values import Json

_ids = itertools.count(1)
_is_poisoned = False


def label(tuner: str, key: str | None, kernel: str, shape: Json, config: Json, device: str) -> Json:
    """What a start says. ``shape`` and ``config`` are already flat."""
    return {
        "key": key,
        "tuner": tuner,
        "kernel": values.text(kernel),
        "shape": shape,
        "config": config,
        "device": device,
    }


class RunningCandidate:
    """Making one reports its start. Exactly one of its methods then reports its end."""

    def __init__(
        self, about: Json | str, timing: str = "measured", *, is_over: bool = False
    ) -> None:
        """``about`` is a ``label``, or its members already spelled as JSON."""
        self._id, self.timing, self._pid = next(_ids), timing, os.getpid()
        self.compile_ms: float | None = None
        cuda.notice()
        if isinstance(about, str):
            start = f'{{"type":"start","id":{self._id},{about}}}\n'.encode()
        else:
            start = channel.encode({"type": "start", "id": self._id, **about})
        # A start that cannot go ahead of its candidate goes with its end.
        self._unsent = start if is_over or not channel.send_start(start) else None

    def timed(self, time_ms: float, answer: Any, spread_ms: float | None = None) -> None:
        """The times are finite. This is the common case, so it is spared the JSON encoder."""
        global _is_poisoned
        _is_poisoned &= self.timing == "cached"  # some drivers reset a device that has hung
        result = replay.pack(answer)
        line = (
            f'{{"type":"end","id":{self._id},"status":"ok","time_ms":{time_ms},'
            f'"spread_ms":{"null" if spread_ms is None else spread_ms},'
            f'"compile_ms":{self.compile_ms or "null"},"error":null,"timing":"{self.timing}"'
        )
        self._send((f'{line},"result":"{result}"}}\n' if result else f"{line}}}\n").encode())

    def failed(self, cause: BaseException | str, answer: Any, status: str = "") -> None:
        """The tuner goes on, with ``answer`` for this candidate."""
        global _is_poisoned
        was_poisoned = _is_poisoned
        if isinstance(cause, str):
            status, error = status or "failed", cause
        else:
            error = values.describe(cause)
            status = values.status_of(cause, error)
            _is_poisoned |= values.poisons_context(cause)
        # Neither a full device nor an earlier candidate's damage says anything of this one.
        is_its_own = status != "out_of_memory" and not was_poisoned
        self._end(status, answer if is_its_own else None, error=error)

    def raised(self, error: BaseException) -> None:
        """The exception is on its way out of the tuner."""
        if isinstance(error, KeyboardInterrupt):
            self._end("skipped", None, error="Interrupted")
        elif _is_poisoned:
            self._end("failed", None, error=values.describe(error))
        else:
            text = values.describe(error)
            self._end(values.status_of(error, text), None, error=text, fatal=True)

    def _end(self, status: str, answer: Any, **fields: Any) -> None:
        message = {
            "type": "end",
            "id": self._id,
            "status": status,
            "time_ms": None,
            "spread_ms": None,
            "compile_ms": self.compile_ms,
            "error": None,
            "timing": self.timing,
            **fields,
        }
        if answer is not None and (result := replay.pack(answer)):
            message["result"] = result
        self._send(channel.encode(message))

    def _send(self, end: bytes) -> None:
        if os.getpid() != self._pid:  # the candidate forked, and its child came back here
            return
        if self._unsent is None:
            channel.send_end(end)
        else:
            channel.send_lines(self._unsent + end)
