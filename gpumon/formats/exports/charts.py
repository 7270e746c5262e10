"""A run's plots as SVG, with no script and no Qt.

Each colour is written out for a light page, and a dark page swaps it for its own.
"""

import html
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gpumon.findings.kinds import first_alarm_s
from gpumon.formats.exports.stretch import Stretch
from gpumon.protocol import metrics
from gpumon.state import thinning
from gpumon.state.processes import TOTAL
from gpumon.state.run import RunState
from gpumon.state.series import Series
from gpumon.state.steps import TIMES
from gpumon.units import format_clock, format_ms, format_size, printable
from gpumon.views import memory, search
from gpumon.views.colours import LIGHT, ROLES, SEATS
from gpumon.views.gpus import leaks

_WIDTH, _LEFT, _RIGHT, _AREA_HEIGHT, _ROW = 1000, 68, 976, 170, 18
_CHARACTER_PX = 6.9
_MAX_LEGEND = 12
_MAX_LINES = 80
_MAX_MARKS = 60
_TIME_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200)
_COUNT_STEPS = [first * 10**power for power in range(9) for first in (1, 2, 5)]
_ACTIONS = ("restart", "restart_job", "retire", "kill", "crash", "resume")
_TIME_TITLES = {"compile_only": "Compile times", "interpreted": "Interpreted times"}
_FONT = 'font-family="DejaVu Sans, Helvetica, Arial, sans-serif" font-size="12"'


@dataclass(frozen=True)
class Chart:
    title: str
    height: int
    body: str

    @property
    def svg(self) -> str:
        label = f'role="img" aria-label="{_escaped(self.title)}"'
        return f'<svg viewBox="0 0 {_WIDTH} {self.height}" {label} {_FONT}>{self.body}</svg>'


def _escaped(text: str) -> str:
    return html.escape(re.sub("[\ud800-\udfff\ufffe\uffff]", "", printable(text)))


def _text(x: float, y: float, text: str, colour: str = LIGHT.muted, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}" {more}>{_escaped(text)}</text>'


def _path(commands: str, colour: str, width: float = 1, more: str = "") -> str:
    paint = f'fill="none" stroke="{colour}" stroke-width="{width}"'
    return f'<path d="{commands}" {paint} {more}/>' if commands else ""


def _dots(points: Iterable[tuple[float, float]], colour: str, width: float, more: str = "") -> str:
    commands = "".join(f"M{x:.1f} {y:.1f}h.1" for x, y in points)
    return _path(commands, colour, width, f'stroke-linecap="round" {more}')


class _Canvas:
    """A title, a legend, both axes, and room to draw between them."""

    def __init__(self, title: str, legend: Sequence[tuple[str, str]], span: Stretch) -> None:
        self._title, self.span = title, span
        self.parts = [_text(0, 14, title, LIGHT.text, 'font-size="14" font-weight="bold"')]
        x, y = 0.0, 34
        if len(legend) > _MAX_LEGEND:
            legend = [*legend[: _MAX_LEGEND - 1], ("", f"+{len(legend) - _MAX_LEGEND + 1} more")]
        for colour, text in legend:
            text = text if len(text) <= 60 else f"{text[:40]}…{text[-19:]}"
            width = 13 * bool(colour) + len(text) * _CHARACTER_PX
            x, y = (0, y + _ROW) if x and x + width > _WIDTH else (x, y)
            self.parts += [_dots([(x + 4, y - 4)], colour, 8)] if colour else []
            self.parts.append(_text(x + 13 * bool(colour), y, text))
            x += width + 22
        self.top = y + 16
        self.bottom = self.top + _AREA_HEIGHT
        self._low, self._high = 0.0, 1.0
        self.is_count = False
        """Whether trials go across, and not seconds."""

    def x(self, time_s: float) -> float:
        share = (time_s - self.span[0]) / (self.span[1] - self.span[0])
        return _LEFT + min(1, max(0, share)) * (_RIGHT - _LEFT)

    def y(self, value: float) -> float:
        share = (value - self._low) / (self._high - self._low)
        return self.bottom - min(1, max(0, share)) * _AREA_HEIGHT

    def axes(
        self, low: float, high: float, ticks: Iterable[float], show: Callable[[float], str]
    ) -> None:
        self._low, self._high = low, high
        for tick in ticks:
            self.parts.append(_path(f"M{_LEFT} {self.y(tick):.0f}H{_RIGHT}", LIGHT.border))
            label = _text(_LEFT - 8, self.y(tick) + 4, show(tick), more='text-anchor="end"')
            self.parts.append(label)
        least_s = (self.span[1] - self.span[0]) / 10
        steps = _COUNT_STEPS if self.is_count else _TIME_STEPS_S
        step = next((s for s in steps if s >= least_s), math.ceil(least_s / 86400) * 86400)
        for n in range(math.ceil(self.span[0] / step), math.floor(self.span[1] / step) + 1):
            x, clock = (
                self.x(n * step),
                f"{n * step:,}" if self.is_count else format_clock(n * step),
            )
            self.parts.append(_path(f"M{x:.0f} {self.bottom}v4", LIGHT.muted))
            label = _text(min(x, 968), self.bottom + 17, clock, more='text-anchor="middle"')
            self.parts.append(label)
        self.parts.append(_path(f"M{_LEFT} {self.bottom}H{_RIGHT}", LIGHT.muted))

    def line(self, series: Series, colour: str, width: float, pixels: int = 900) -> None:
        series = thinning.thinned(series, (self.span[1] - self.span[0]) / pixels)
        points = zip(series.times_s, series.values, strict=True)
        commands = ""
        for is_known, run in itertools.groupby(points, lambda point: math.isfinite(point[1])):
            pairs = [f"{self.x(t):.1f} {self.y(v):.1f}" for t, v in run] if is_known else []
            commands += f"M{' '.join(pairs)}{'h2' * (len(pairs) == 1)}" if pairs else ""
        self.parts.append(_path(commands, colour, width, 'stroke-linejoin="round"'))

    def marks(self, times_s: Iterable[float], colour: str) -> None:
        """Ticks along the top, where whole lines would hide the curves."""
        columns = {round(self.x(time_s)) for time_s in times_s}
        length = _AREA_HEIGHT if len(columns) <= _MAX_MARKS else 5
        commands = "".join(f"M{x} {self.top}v{length}" for x in sorted(columns))
        self.parts.append(_path(commands, colour, 1, 'stroke-opacity=".45"'))

    def chart(self) -> Chart:
        return Chart(self._title, self.bottom + 26, "".join(self.parts))


def _memory(
    title: str,
    lines: dict[str, Series],
    state: RunState,
    span: Stretch,
    limit: tuple[str, int | None],
) -> Chart | None:
    """The legend has each curve's peak."""
    peaks = {name: peak for name, series in lines.items() if (peak := series.peak)}
    if not peaks:
        return None
    names = sorted(peaks, key=lambda name: -peaks[name])[:_MAX_LINES]
    others = [name for name in lines if name not in SEATS and name not in ROLES]
    places = {name: n for n, name in enumerate(others, len(lines.keys() & SEATS))}
    colours = {name: LIGHT.process(name, places.get(name, 0)) for name in names}
    highest, (limit_name, limit_bytes) = max(max(peaks.values()), 1024), limit
    shows_limit = limit_bytes is not None and 0 < limit_bytes < 1.6 * highest
    alarms_s = [first_alarm_s(each) for each in state.findings.values()]
    alerts_s = [at_s for at_s in alarms_s if at_s is not None and span[0] <= at_s <= span[1]]
    actions_s = [notice.time_s for notice in state.log.notices if notice.kind in _ACTIONS]
    legend = [(colours[name], f"{name}: {format_size(peaks[name])}") for name in names]
    canvas = _Canvas(title, legend, span)
    high = 1.08 * max(highest, (limit_bytes or 0) * shows_limit)
    step = 2 ** math.ceil(math.log2(high / 6))
    canvas.axes(0, high, range(0, int(high), step), lambda size: format_size(size) if size else "0")
    canvas.marks(actions_s, LIGHT.muted)
    canvas.marks(alerts_s, LIGHT.bad)
    keys = [
        "sizes are peaks",
        *[f"{memory.SHARED_ONCE} in the total"] * (TOTAL in lines and memory.shares_pages(state)),
        *["grey marks: restarts"] * bool(actions_s),
        *["red: alerts"] * bool(alerts_s),
    ]
    canvas.parts.append(_text(_RIGHT, 14, " · ".join(keys), more='text-anchor="end"'))
    width, pixels = (0.8, 300) if len(names) > _MAX_LEGEND else (1.5, 900)
    for name in reversed(names):
        canvas.line(lines[name], colours[name], width, pixels)
    if limit_bytes and shows_limit:
        y = canvas.y(limit_bytes)
        canvas.parts += [
            _path(f"M{_LEFT} {y:.0f}H{_RIGHT}", LIGHT.bad, 1, 'stroke-dasharray="5 4"'),
            _text(_LEFT + 6, y - 4, f"{limit_name} {format_size(limit_bytes)}", LIGHT.bad),
        ]
    return canvas.chart()


def _log_axes(canvas: _Canvas, heights: Sequence[float]) -> None:
    """A height is log10 of the milliseconds."""
    low, high = min(heights, default=-1), max(heights, default=1)
    margin = max(0.06 * (high - low), (0.5 - (high - low)) / 2)
    low, high = low - margin, high + 2 * margin
    mantissas = (1, 1.5, 2, 3, 5, 7) if high - low < 1.3 else (1, 2, 5) if high - low < 3 else (1,)
    decades = range(math.floor(low), math.ceil(high), math.ceil((high - low) / 8))
    ticks = (decade + math.log10(mantissa) for decade in decades for mantissa in mantissas)
    canvas.axes(low, high, (t for t in ticks if low <= t <= high), lambda t: format_ms(10**t))


def _times(state: RunState, span: Stretch) -> Chart | None:
    times_s, heights, kernels = (np.array(column) for column in state.curves.dots.columns[:3])
    timed, failed = np.isfinite(heights), np.isnan(heights) & (kernels >= 0)
    if not (timed | failed).any():
        return None
    trials = state.trials
    legend = [(LIGHT.nth(n + 2), name) for name, n in trials.kernels.items()]
    if len(legend) > len(LIGHT.series):
        legend = [("", f"{len(legend):,} kernels")]
    steps = list(trials.best_so_far.values()) if len(trials.best_so_far) <= _MAX_LINES else []
    legend += [(LIGHT.text, "best time")] if steps else []
    legend += [(LIGHT.bad, f"{trials.failed:,} failed (×)")] if failed.any() else []
    title = _TIME_TITLES.get(state.plan.timing if state.plan else "", "Kernel times")
    canvas = _Canvas(title, legend, span)
    _log_axes(canvas, heights[timed].tolist())
    is_dense, cells = timed.sum() > 2000, {}
    for time_s, height, kernel in zip(times_s[timed], heights[timed], kernels[timed], strict=True):
        x, y = canvas.x(time_s), canvas.y(height)
        cells[(x // 3, y // 3) if is_dense else (x, y)] = (LIGHT.nth(int(kernel) + 2), (x, y))
    for colour, same in itertools.groupby(sorted(cells.values()), lambda cell: cell[0]):
        points = (point for _, point in same)
        canvas.parts.append(_dots(points, colour, 3 if is_dense else 5, 'stroke-opacity=".75"'))
    for staircase in steps:
        corners = (f"{canvas.x(time_s):.1f} {canvas.y(height):.1f}" for time_s, height in staircase)
        canvas.parts.append(
            _path(f"M{' '.join(corners)}", LIGHT.text, 1 if len(steps) < 9 else 0.4)
        )
    grain = 1 if failed.sum() < 100 else 9
    columns = {round(canvas.x(time_s) / grain) * grain for time_s in times_s[failed]}
    crosses = "".join(f"M{x - 3} {canvas.top + 1}l6 6m0 -6l-6 6" for x in sorted(columns))
    canvas.parts.append(_path(crosses, LIGHT.bad, 1.4))
    return canvas.chart()


def _gains(state: RunState) -> Chart | None:
    if not (search.is_partial(state) and (curve := search.gains_curve(state)).values):
        return None
    canvas = _Canvas(f"{search.gains_title(state)}, by trials spent", [], (0, state.done))
    canvas.is_count, heights = True, list(map(math.log10, curve.values))
    _log_axes(canvas, heights)
    corners = zip(map(canvas.x, curve.times_s), map(canvas.y, heights), strict=True)
    commands = " ".join(f"{x:.1f} {y:.1f}" for x, y in corners)
    canvas.parts.append(_path(f"M{commands}", LIGHT.text, 1.5))
    return canvas.chart()


def _steps(state: RunState, span: Stretch) -> Chart | None:
    if not state.steps:
        return None
    lines, clock = {name: Series() for name in TIMES.values()}, state.steps.curves["time_s"]
    for key, name in TIMES.items():
        by_step = state.steps.curves[key]
        times_s = np.interp(by_step.times_s, clock.times_s, clock.values).tolist()
        for time_s, time_ms in zip(times_s, by_step.values, strict=True):
            lines[name].add(time_s, math.log10(time_ms) if time_ms > 0 else None)
    lines = {name: series for name, series in lines.items() if series.values}
    if not lines:
        return None
    canvas = _Canvas("Step times", [(LIGHT.nth(n), name) for n, name in enumerate(lines)], span)
    _log_axes(canvas, [v for each in lines.values() for v in each.values if math.isfinite(v)])
    for index, series in enumerate(lines.values()):
        canvas.line(series, LIGHT.nth(index), 1.5)
    return canvas.chart()


def charts(state: RunState, stretch: Stretch | None) -> list[Chart]:
    """Those for which the run has something to show, on one time axis."""
    start_s, end_s = (stretch[0], min(stretch[1], state.time_s)) if stretch else (0, state.time_s)
    start_s, end_s = min(start_s, 1e12), min(end_s, 1e12)
    span = (start_s, max(end_s, start_s + 1))
    rss, used = state.curves.of(metrics.RSS), state.curves.of(metrics.GPU_USED)
    workers = {name: series for name, series in rss.items() if name in SEATS}
    apart = workers if len(workers) > 4 or state.limits.max_rss_bytes else {}
    host = {name: series for name, series in rss.items() if name not in apart}
    notes = {uuid: f" ({each.words})" for uuid, each in leaks(state).items()}
    gpus = {state.gpus.label(uuid) + notes.get(uuid, ""): series for uuid, series in used.items()}
    sizes = {gpu.total_bytes for gpu in state.gpus.cards.values()}
    made = (
        _memory(memory.title(state), host, state, span, ("limit", state.limit_bytes)),
        _memory("Workers' memory", apart, state, span, ("cap", state.limits.max_rss_bytes)),
        _memory("GPU memory", gpus, state, span, ("of", sizes.pop() if len(sizes) == 1 else None)),
        _times(state, span),
        _steps(state, span),
        None if stretch else _gains(state),
    )
    return [chart for chart in made if chart]


def sheet(name: str, state: RunState, stretch: Stretch | None) -> str:
    """All the plots in one picture."""
    parts, y = [_text(0, 0, name[:100], LIGHT.text, 'font-size="18" font-weight="bold"')], 16
    for chart in charts(state, stretch):
        parts.append(f'<g transform="translate(0 {y})">{chart.body}</g>')
        y += chart.height + 14
    parts += [] if len(parts) > 1 else [_text(0, 24, "There is nothing to plot.")]
    size = f'width="{_WIDTH + 40}" height="{y + 50}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} {_FONT}><rect {size} fill="#ffffff"/>'
        f'<g transform="translate(20 34)">{"".join(parts)}</g></svg>'
    )
