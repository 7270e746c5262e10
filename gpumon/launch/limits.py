"""Limits as they are typed, in a terminal or a dialog. ``none`` lifts one."""

from gpumon.errors import InputError
from gpumon.protocol.limits import Size
from gpumon.sensors import memory
from gpumon.units import MIB, parse_duration, parse_size

_MILLION = 10**6


def _is_none(text: str) -> bool:
    return text.strip().lower() in ("", "none", "off")


def parse_host_size(text: str) -> int | None:
    return parse_size_of(text, memory.host().read().limit_bytes)


def parse_size_of(text: str, whole_bytes: int | None) -> int | None:
    """For a machine with that much memory, which may be another than this one."""
    if _is_none(text):
        return None
    size_bytes = parse_size(text, whole_bytes)
    if size_bytes < MIB:
        raise InputError(f"{text!r} is under 1 MiB. Give a unit, as in 512M or 8G.")
    return size_bytes


def parse_gpu_size(text: str) -> Size | None:
    """A percentage is of each worker's own GPU."""
    if text.strip().endswith("%"):
        return Size(share=parse_size(text, _MILLION) / _MILLION)
    size_bytes = parse_host_size(text)
    return Size(size_bytes) if size_bytes else None


def parse_time_limit(text: str) -> float | None:
    return None if _is_none(text) else parse_duration(text)


def parse_count(text: str) -> int | None:
    if _is_none(text):
        return None
    digits = text.strip()
    if not (digits.isascii() and digits.isdigit() and len(digits) <= 15 and int(digits) > 0):
        raise InputError(f"{text!r} is not a count. Give a whole number, 1 or more.")
    return int(digits)
