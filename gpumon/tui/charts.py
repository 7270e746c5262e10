"""Memory over the whole run. A column spans its least and greatest value, so no spike is lost."""

import math

import numpy as np

from gpumon.state.run import RunState
from gpumon.state.thinning import Floats
from gpumon.tui.text import TextLine, beside, fit, has_unicode, span
from gpumon.units import MIB, format_clock, format_size
from gpumon.views.memory_curves import MemoryCurve

_BLOCKS = " ▁▂▃▄▅▆▇█"
_DOTS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])
"""The bit of each dot in a braille character, which has four rows of two."""
_SIZE = 9
_LEAST_WIDTH, _LEAST_HEIGHT = 30, 4


def _columns(curve: MemoryCurve, state: RunState, count: int) -> Floats:
    """The least and the greatest that the curve reaches in each. NaN where it is absent."""
    times_s, values = np.frombuffer(curve.series.times_s), np.frombuffer(curve.series.values)
    edges_s = np.linspace(0, state.time_s, max(2, count) + 1)
    at = (np.searchsorted(times_s, edges_s, "right") - 1).clip(0)
    until_s = times_s[-1] + 2 * state.request.interval_s
    is_known = (edges_s[1:] >= times_s[0]) & (edges_s[:-1] <= until_s)
    ends = [each(each.reduceat(values, at[:-1]), values[at[1:]]) for each in (np.fmin, np.fmax)]
    return np.where(is_known, ends, np.nan)


def _top(curves: list[MemoryCurve], columns: list[Floats]) -> float:
    """A round size with some room above the curves, so that the scale mostly holds still."""
    least = float(MIB)
    if len(curves) > 1 and not any(each.trouble for each in curves):  # or idle GPUs would look full
        least = max(least, *((each.limit_bytes or 0) / 4 for each in curves))
    highest = max(least, 1.05 * np.fmax.reduce(columns, axis=None, initial=0))
    step = 2.0 ** (math.floor(math.log2(highest)) - 2)
    return float(math.ceil(highest / step) * step)


def _line(columns: Floats, top: float, height: int) -> list[str]:
    (lows, highs), rows = np.floor(columns * (4 * height / top)), np.arange(4 * height)[::-1, None]
    dots = ((lows <= rows) & (rows <= highs)).reshape(height, 4, -1, 2)
    if has_unicode():
        cells = np.einsum("ydxe,de->yx", dots, _DOTS)
        codes = np.where(cells, 0x2800 + cells, ord(" "))
    else:
        upper, lower = dots[:, :2].any((1, 3)), dots[:, 2:].any((1, 3))
        codes = np.array([*b" _-*"])[2 * upper + lower]
    return [row.tobytes().decode("utf-32-le") for row in codes.astype("<u4")]


def _marks(curve: MemoryCurve) -> tuple[str | None, str]:
    """The tone and the words that set a curve in trouble apart, also with no colours."""
    return (curve.trouble.tone, f"▲ {curve.trouble.words}") if curve.trouble else (None, "")


def _chart(curve: MemoryCurve, state: RunState, rows: list[str], top: float) -> list[TextLine]:
    (tone, trouble), width = _marks(curve), _SIZE + len(rows[0])
    level, limit = f"  {curve.level(state.is_live)}", f" of {format_size(curve.limit_bytes)}"
    has_limit = bool(curve.limit_bytes) and len(curve.name + level + limit) <= width
    lines = [[span(curve.name, tone or "strong"), span(level + limit * has_limit)]]
    labels = {len(rows) - 1: "0", 0: format_size(top)}
    for n, row in enumerate(rows):
        axis = span(f"{labels.get(n, '')}│".rjust(_SIZE), "muted")
        lines.append([axis, span(row, tone or "note")])
    end = f" {format_clock(state.time_s)}"
    start = span(trouble, tone) if trouble else span(" " * _SIZE + format_clock(0), "muted")
    return [*lines, [*fit([start], max(0, width - len(end))), span(end, "muted")]]


def _list(
    title: str, curves: list[MemoryCurve], state: RunState, width: int, height: int
) -> list[TextLine]:
    """A row each. If they do not all fit, those in trouble come first."""
    shown = curves if len(curves) < height else sorted(curves, key=lambda c: not c.trouble)
    shown = shown[: height - 1]
    name_width = min(width // 3, max(len(each.name) for each in shown))
    trouble_width = min(width // 2 - 2, max(len(_marks(each)[1]) for each in shown))
    columns = [_columns(c, state, width - name_width - _SIZE - 2 - trouble_width) for c in shown]
    top = _top(shown, columns)
    count = f"{len(shown)} of {len(curves):,}, " * (len(shown) < len(curves))
    about = f"  {count}0 to {format_size(top)}{'' if state.is_live else ', and the peak'}"
    lines = [[span(title, "strong"), span(about, "muted")]]
    for curve, (_, highs) in zip(shown, columns, strict=True):
        tone, trouble = _marks(curve)
        eighths = np.ceil(np.fmax(highs, 0) * (8 / top)).astype(int).tolist()
        bars = span(" " + "".join([_BLOCKS[n] for n in eighths]), tone or "note")
        level = format_size(curve.series.last if state.is_live else curve.series.peak)
        name = fit([span(curve.name, tone)], name_width)
        lines.append([*name, bars, span(f"{level:>{_SIZE}} {trouble}", tone)])
    return lines


def charts(
    title: str, curves: list[MemoryCurve], state: RunState, width: int, height: int
) -> list[TextLine]:
    """A chart for each curve if there is room, and otherwise a row. They share their scale."""
    if not curves or height < 2:
        return []
    down = math.ceil(len(curves) / max(1, (width + 2) // (_LEAST_WIDTH + 2)))
    across = math.ceil(len(curves) / down)
    if height // down < _LEAST_HEIGHT:
        return _list(title, curves, state, width, height)
    width = (width + 2) // across - 2
    columns = [_columns(each, state, 2 * (width - _SIZE)) for each in curves]
    top = _top(curves, columns)
    drawn = [
        _chart(curve, state, _line(each, top, height // down - 2), top)
        for curve, each in zip(curves, columns, strict=True)
    ]
    return [line for n in range(down) for line in beside(drawn[n * across :][:across], width)]
