"""Sizes, durations and text, as people type and read them."""

import json
import re
import time
from collections.abc import Container, Mapping

from gpumon.errors import InputError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SHAPE_WIDTH = 50
_NUMBER = r"([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:(%)|([kmgt])(?:i?b?)|b?)")
_DURATION_PART = re.compile(rf"{_NUMBER}\s*([a-z]*)\s*")
_SECONDS_IN = {
    name: seconds
    for seconds, names in (
        (0.001, "ms"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for name in names.split()
}
_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\(B)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def is_none(text: str) -> bool:
    """Whether the user means no limit."""
    return text.strip().lower() in ("", "none", "off")


def parse_size(text: str, whole_bytes: int | None = None) -> int:
    """Read ``512M``, ``1.5 GiB`` or ``80%`` (of ``whole_bytes``). Every unit is binary."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise InputError(f"{text!r} is not a size. Write it like 512M, 1.5 GiB or 80%.")
    number, percent, unit = float(match[1]), match[2], match[3]
    if not percent:
        size = round(number * (KIB << 10 * "kmgt".index(unit) if unit else 1))
    elif whole_bytes is None:
        raise InputError("This machine's memory size is unknown. Give a size such as 8G.")
    elif number > 100:
        raise InputError(f"{text!r} is more than all of the memory.")
    else:
        size = round(whole_bytes * number / 100)
    if not 0 < size < 1 << 60:
        raise InputError(f"{text!r} is out of range: a size is above 0 and below 1 EiB.")
    return size


def parse_memory(text: str, whole_bytes: int | None = None) -> int:
    """A size of memory. One that is tiny was most likely typed without its unit."""
    if (size_bytes := parse_size(text, whole_bytes)) < MIB:
        raise InputError(f"{text!r} is under 1 MiB. Give a unit, as in 512M or 8G.")
    return size_bytes


def parse_count(text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,15}", text.strip()) and int(text.strip())):
        raise InputError(f"{text!r} is not a count. Give a whole number, 1 or more.")
    return int(text.strip())


def parse_duration(text: str) -> float:
    """Read ``30``, ``90s``, ``2h`` or ``1h30m`` as seconds."""
    rest, parts = text.strip().lower(), []
    while match := _DURATION_PART.match(rest):
        parts.append((float(match[1]), match[2]))
        rest = rest[match.end() :]
    if len(parts) == 1:
        parts = [(parts[0][0], parts[0][1] or "s")]
    if rest or not parts or any(unit not in _SECONDS_IN for _, unit in parts):
        raise InputError(f"{text!r} is not a duration. Write it like 30, 90s, 5m or 2h.")
    seconds = sum(number * _SECONDS_IN[unit] for number, unit in parts)
    if seconds <= 0:
        raise InputError(f"{text!r} is no time at all. Give a duration above 0.")
    return seconds


def _three_figures(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def format_size(size_bytes: float | None) -> str:
    """``412 MiB``, or a dash for an unknown size."""
    if size_bytes is None:
        return "–"
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(size_bytes) >= 0.9995 * 1024**power:
            return f"{_three_figures(size_bytes / 1024**power).replace(',', '')} {unit}"
    return f"{size_bytes:.0f} B"


def typed_size(size_bytes: int) -> str:
    """As an option takes it: ``8G`` or ``768M``."""
    return f"{size_bytes // GIB}G" if size_bytes % GIB == 0 else f"{max(1, size_bytes // MIB)}M"


def format_duration(seconds: float) -> str:
    """``45 s``, ``3 min 20 s`` or ``2 h 14 min``."""
    if 0 < seconds < 10:
        return f"{seconds:.2g} s"
    whole = round(seconds)
    for large, large_unit, small, small_unit in (
        (86400, "d", 3600, "h"),
        (3600, "h", 60, "min"),
        (60, "min", 1, "s"),
    ):
        if whole >= large:
            rest = whole % large // small
            return f"{whole // large} {large_unit}" + (f" {rest} {small_unit}" if rest else "")
    return f"{whole} s"


def format_clock(seconds: float) -> str:
    """Time into a run: ``3:07`` or ``2:14:00``."""
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def format_ms(time_ms: float | None) -> str:
    """A kernel's time in the unit that suits it, or a dash."""
    if time_ms is None:
        return "–"
    for scale, unit in ((1000, "s"), (1, "ms"), (1e-3, "µs")):
        if time_ms >= scale * 0.9995:
            return f"{_three_figures(time_ms / scale)} {unit}"
    return f"{_three_figures(time_ms * 1e6)} ns"


def format_rate(value: float | None) -> str:
    """A rate or a ratio to three figures, or nothing if it is unknown."""
    return "" if value is None else _three_figures(value)


def format_values(values: Mapping[str, object]) -> str:
    """A config or shape as ``rows=64 layout=nhwc``."""
    return " ".join(
        f"{name}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for name, value in values.items()
    )


def format_shape(shape: Mapping[str, object], telling: Container[str] = ()) -> str:
    """A Triton launch's has dozens of values. The first that fit are shown, and the ``telling``."""
    if len(whole := format_values(shape)) <= 2 * _SHAPE_WIDTH:
        return whole
    room, shown = _SHAPE_WIDTH, dict[str, object]()
    for name, value in shape.items():
        room -= len(format_values({name: value})) + 1
        if room >= 0 or name in telling or not shown:
            shown[name] = value
    return format_values(shown) + " …" * (len(shown) < len(shape))


def format_kernel(kernel: str, values: Mapping[str, object]) -> str:
    """A kernel with its shape or config: ``matmul m=512 n=512``."""
    return f"{kernel} {format_values(values)}".strip()


def format_date(unix_s: float) -> str:
    return time.strftime("%d %b %H:%M", time.localtime(unix_s))


def format_moment(unix_s: float) -> str:
    """``2026-01-14 09:30 CET``, for a reader who may be in another year or zone."""
    try:
        return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(unix_s))
    except (OverflowError, OSError, ValueError):
        return "–"


def printable(text: str) -> str:
    """A job's text without colour codes or anything else that a terminal would obey."""
    return _CONTROL.sub("", _ESCAPE_SEQUENCE.sub("", text))
