"""Configs and errors as Triton and Inductor print them."""

import re
from typing import Any

from gpumon.protocol.records import Status

MAX_ERROR = 1000
MAX_SETTINGS = 100

_WORDS = {"True": True, "False": False, "None": None}
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_DECIMAL = re.compile(r"-?[0-9]{1,18}(?:\.[0-9]{1,20})?(?:e[-+]?[0-9]{1,2})?")


def parse_config(text: str, sign: str) -> dict[str, Any]:
    """``A=1, B=(2, 3)``, with ``sign`` for ``=``. What is not a plain value stays as text."""
    settings: dict[str, list[str]] = {}
    parts: list[str] = []
    depth = 0
    for part in text.split(","):
        name, found, value = part.partition(sign)
        if depth <= 0 and found and name.strip().isidentifier():
            if len(settings) == MAX_SETTINGS:
                break
            parts = settings[name.strip()] = [value]
            depth = 0
        else:
            parts.append(part)
        depth += sum(map(part.count, "([{")) - sum(map(part.count, ")]}"))
    return {name: _parse_value(",".join(parts).strip()) for name, parts in settings.items()}


def _parse_value(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text):
        return float(text)
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    return _WORDS.get(text, text)


def status_of(error: str) -> Status:
    words = error.lower()
    # Inductor reports too much shared memory as "OutOfMemoryError: out of resource".
    if "out of resource" in words or "outofresources" in words:
        return "out_of_resources"
    if re.search(r"out[ _]?of[ _]?memory|_alloc(ation)?_failed", words):
        return "out_of_memory"
    return "failed"
