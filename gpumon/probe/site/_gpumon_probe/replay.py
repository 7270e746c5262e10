"""What earlier attempts at this job learned, by candidate."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from typing import Any

from . import channel

SKIP = object()
"""The answer for a candidate that killed or hung the job."""


def digest(*parts: object) -> str | None:
    """A key, or None if a part is unknown, or is known only by its address in this process."""
    spelled = repr(parts)
    if None in parts or " at 0x" in spelled:
        return None
    return hashlib.sha256(spelled.encode(errors="backslashreplace")).hexdigest()[:32]


def pack(timing: Any) -> str | None:
    """A number, or a list or tuple of them, in a form that keeps its type and its infinities."""
    try:
        if isinstance(timing, (list, tuple)):
            form = "tuple" if isinstance(timing, tuple) else "list"
            return " ".join([form, *map(float.hex, map(float, timing))])
        return f"number {float(timing).hex()}" if isinstance(timing, (int, float)) else None
    except (OverflowError, TypeError, ValueError):
        return None


def _unpack(result: str) -> Any:
    form, *words = result.split()
    numbers = [float.fromhex(word) for word in words]
    return numbers[0] if form == "number" else {"list": list, "tuple": tuple}[form](numbers)


_known: dict[str, Any] | None = None


def _answers() -> dict[str, Any]:
    global _known
    if _known is not None:
        return _known
    found = {}
    try:
        with open(os.environ.get("GPUMON_REPLAY", ""), "rb") as file:
            for line in file:
                with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                    entry = json.loads(line)
                    found[entry["key"]] = SKIP if entry.get("skip") else _unpack(entry["result"])
    except OSError:
        if not os.path.exists(os.environ.get("GPUMON_CONTROL", "")):
            return found  # a cleaner has taken both files, and gpumon will put them back
    _known = found
    return found


def knows(key: str | None) -> bool:
    return key is not None and key in _answers()


def is_skipped(key: str | None) -> bool:
    return _answers().get(key or "") is SKIP


def answer(key: str | None) -> Any:
    """The timing that was packed for this key, or SKIP, or None if the candidate must run."""
    found = None if key is None else _answers().get(key)
    if found is not None:
        channel.send("replayed", key=key)
    return found.copy() if isinstance(found, list) else found
