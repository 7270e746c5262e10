"""Turning the job's values and exceptions into what JSON can hold."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

Json = dict[str, Any]

_MAX_TEXT = 4000
_NO_MEMORY = ("can't allocate memory", "out of memory", " alloc failed", " allocation failed")
_POISON = (
    "illegal memory access",
    "misaligned address",
    "illegal instruction",
    "unspecified launch failure",
    "device-side assert",
)


def text(value: object) -> str:
    whole = str(value)
    if not whole.isascii():
        whole = whole.encode(errors="backslashreplace").decode()  # lone surrogates
    half = _MAX_TEXT // 2 - 3
    return whole if len(whole) <= _MAX_TEXT else f"{whole[:half]}\n[…]\n{whole[-half:]}"


def finite(value: Any, scale: float = 1.0) -> float | None:
    try:
        number = float(value) * scale
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def duration(value: Any, scale: float = 1.0) -> float | None:
    """A tuner's timing, or None for its "failed". What is no number at all raises."""
    return finite(float(value), scale)


def _scalar(value: Any) -> Any:
    kind = type(value)
    if kind is int:
        return value if abs(value) < 1 << 63 else str(value)
    if value is None or kind is bool or (kind is float and math.isfinite(value)):
        return value
    if shape := getattr(value, "shape", None):  # printing a tensor would wait for its device
        return "x".join(map(str, shape))
    return text(getattr(value, "__name__", value))


def flat(values: Mapping[str, Any]) -> Json:
    return {str(name): _scalar(value) for name, value in values.items()}


def describe(error: BaseException) -> str:
    try:
        said = str(error).strip()
    except Exception:
        said = ""
    if reason := getattr(error, "error_message", None):
        # Triton quotes the source first, and the first line is the one that tables show.
        cause = str(reason).strip()
        said = said if said.startswith(cause) else f"{cause}\n{said}"
    return text(f"{type(error).__name__}: {said}" if said else type(error).__name__)


def status_of(error: BaseException, description: str) -> str:
    names = {kind.__name__ for kind in type(error).__mro__}
    if "OutOfResources" in names or "out of resource" in description:
        return "out_of_resources"
    said = description.partition("\n")[0].lower().replace("_", " ")
    if names & {"MemoryError", "OutOfMemoryError"} or any(words in said for words in _NO_MEMORY):
        return "out_of_memory"
    return "timeout" if names & {"TimeoutError", "TimeoutException"} else "failed"


def poisons_context(description: str) -> bool:
    """Whether every later GPU call in this process will fail too."""
    return any(phrase in description.lower() for phrase in _POISON)
