"""Turning the job's values and exceptions into what JSON can hold."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Mapping
from traceback import extract_tb
from typing import Any

Json = dict[str, Any]

_MAX_TEXT = 4000
_NO_MEMORY = ("can't allocate memory", "out of memory", " alloc failed", " allocation failed")
_DEVICE_LOST = "|".join(
    (
        # CUDA and HIP
        r"illegal (memory access|address|instruction)|misaligned address|device-side assert",
        r"(unspecified launch|hardware stack) (failure|error)|invalid program counter",
        r"launch timed out|uncorrectable (ecc|nvlink)|memory access fault",
        # tinygrad's own drivers for AMD, NVIDIA and Qualcomm
        r"wait timeout: \d|hang detected|fault detected|(mmu|hw|sm \d+) fault|is in error state",
        # Metal, OpenCL and WebGPU
        r"gpu (timeout|hang|address fault) error|excessive gpu errors|invalid command queue",
        r"exec status error|device ?(is |was )?lost",
    )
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
    """Its first line, which is the one that tables show, gives the cause."""
    try:
        said = str(error).strip()
    except Exception:  # the job's own __str__
        said = ""
    reason = getattr(error, "error_message", None)
    if reason == "" and isinstance(node := getattr(error, "node", None), ast.Call):
        reason = ast.unparse(node)  # a static_assert with no message
    if reason == "AssertionError('')" and error.__cause__:  # the same, in the interpreter
        lines = (each.line or "" for each in extract_tb(error.__cause__.__traceback__))
        said = next((line for line in lines if "_assert(" in line), said)
    elif reason:  # Triton quotes the source first
        cause = describe(error.__cause__) if error.__cause__ else str(reason).strip()
        said = said if said.startswith(cause) else f"{cause}\n{said}"
    elif type(error).__name__ == "CompilationError" and error.__cause__:
        said = f"{describe(error.__cause__)}\n{said}"
    elif type(error).__name__ == "SubprocException":
        return text(f"{_last_error(said)}\n{said}")
    return text(f"{type(error).__name__}: {said}" if said else type(error).__name__)


def _last_error(traceback: str) -> str:
    """Of the text of a traceback. A first line that ends in a colon only says where."""
    lines = re.split(r'(?m)^  File ".*\n(?: .*\n)*', traceback)[-1].splitlines()
    return f"{lines[0]} {lines[-1].strip()}" if lines[0].endswith(":") else lines[0]


def status_of(error: BaseException, description: str) -> str:
    names = {kind.__name__ for kind in type(error).__mro__}
    if "OutOfResources" in names or "out of resource" in description:
        return "out_of_resources"
    said = description.partition("\n")[0].lower().replace("_", " ")
    if names & {"MemoryError", "OutOfMemoryError"} or any(words in said for words in _NO_MEMORY):
        return "out_of_memory"
    return "timeout" if names & {"TimeoutError", "TimeoutException"} else "failed"


def poisons_context(error: BaseException) -> bool:
    """Whether later GPU calls in this process fail too, unless the driver resets the device."""
    # tinygrad's report of a hang may be empty, and is raised while it handles the timeout.
    said = " ".join(describe(each) for each in (error, error.__context__) if each)
    return bool(re.search(_DEVICE_LOST, said.lower().replace("_", " ")))
