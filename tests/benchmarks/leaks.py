"""The leak detector's scores beside four known rules, and what it costs."""

import math
import random
import time

import numpy as np
from leak_scores import Verdict, judge, score, stored
from traces import HARDER, KNOWN, MIB, generate

from gpumon.formats.imports.memory_csv import read_table
from gpumon.formats.imports.reading import Reading
from gpumon.leaks.detector import LeakDetector

# The detector's constants were chosen on seeds below 1,000.
HELD_OUT = range(9000, 9060)
# The known rules read the whole past each time, so they are asked only this often in a trace.
LOOKS = 50
SERIES, SAMPLES = 72, 1800


def _line(times_s, values):
    """The slope and R² of a least-squares line."""
    x, y = times_s - times_s.mean(), values - values.mean()
    return (x @ y / (x @ x), (x @ y) ** 2 / (x @ x) / (y @ y)) if y.any() else (0, 0)


def growth(times_s, values):
    grown = values[-1] - values[0]
    return grown / (times_s[-1] - times_s[0]) if grown > 300e6 else None


def regression(times_s, values):
    slope, fit = _line(times_s, values)
    return slope if slope > 0 and fit >= 0.6 else None


def mann_kendall(times_s, values):
    """A rising trend at the 5% level, with Sen's slope, on at most 200 points."""
    stride = math.ceil(len(values) / 200)
    times_s, values = times_s[::stride], values[::stride]
    count = len(values)
    early, late = np.triu_indices(count, 1)
    slopes = (values[late] - values[early]) / (times_s[late] - times_s[early])
    z = (np.sign(slopes).sum() - 1) / math.sqrt(count * (count - 1) * (2 * count + 5) / 18)
    return np.median(slopes) if z > 1.96 else None


def backward_regression(times_s, values):
    """The longest window that ends now, spans a tenth of the past or more, and has R² ≥ 0.8."""
    for tenths in range(10, 0, -1):
        count = max(len(values) * tenths // 10, 10)
        slope, fit = _line(times_s[-count:], values[-count:])
        if slope > 0 and fit >= 0.8:
            return slope
    return None


RULES = {
    "growth over 300 MB": growth,
    "regression, R² ≥ 0.6": regression,
    "Mann-Kendall": mann_kendall,
    "backward regression": backward_regression,
}


def _by_rule(rule, trace):
    times_s, values = np.array(trace.times_s, float), np.array(trace.values, float)
    # No rule is charged for the start-up of a process.
    warm = np.searchsorted(times_s, times_s[0] + 30)
    alerts_s, rate = [], None
    for end in np.linspace(0, len(values), LOOKS + 1).astype(int):
        if end >= warm + 10:
            was, rate = rate, rule(times_s[warm:end], values[warm:end])
            if was is None and rate is not None:
                alerts_s.append(times_s[end - 1])
    return Verdict(alerts_s[0] if alerts_s else None, rate, len(alerts_s))


def _compare(title, traces, by_family):
    verdicts = [judge(trace) for trace in traces]
    yield f"{title}, {len(traces):,} series"
    yield f"  {'gpumon':22}{score(traces, verdicts)}"
    for name, rule in RULES.items():
        yield f"  {name:22}{score(traces, [_by_rule(rule, trace) for trace in traces])}"
    for family in by_family:
        pairs = [pair for pair in zip(traces, verdicts, strict=True) if pair[0].family == family]
        scores = score(*zip(*pairs, strict=True))
        right = sum(trace.leak == (verdict.bytes_per_s is not None) for trace, verdict in pairs)
        line = f"    {family:20}{right} of {len(pairs)} end right"
        for name in ("delay", "false_alarms", "rate_error"):
            if not math.isnan(figure := getattr(scores, name)):
                line += f", {name.replace('_', ' ')} {figure:.2f}"
        yield line


def _real():
    traces = stored("real")
    right = sum(trace.leak == (judge(trace).alerts > 0) for trace in traces)
    yield f"real series: {right} of {len(traces)} right"
    for name, rule in RULES.items():
        right = sum(trace.leak == (_by_rule(rule, trace).alerts > 0) for trace in traces)
        yield f"  {name:22}{right} right"


def _file(folder):
    traces = [trace for trace in generate(KNOWN, HELD_OUT) if len(trace.values) == SAMPLES]
    columns = [trace.values for trace in random.Random(0).sample(traces, SERIES)]
    lines = [",".join(["time_s", *(f"s{index}_bytes" for index in range(SERIES))])]
    for index, row in enumerate(zip(*columns, strict=True)):
        lines.append(",".join(f"{value:.0f}" for value in (2 * index, *row)))
    path = folder / "wide.csv"
    path.write_text("\n".join(lines) + "\n")

    start_s = time.perf_counter()
    traces = read_table(Reading(path, None)).traces
    read_s = time.perf_counter() - start_s
    for trace in traces.series.values():
        detector = LeakDetector()
        for time_s, value in zip(trace.times_s, trace.values, strict=True):
            detector.add(time_s, value)
    total_s = time.perf_counter() - start_s
    yield f"a file of {SERIES} × {SAMPLES:,}: {total_s:.2f} s, of which {read_s:.2f} s to read it"


def _costs():
    week, stretch = 7 * 86400, 20_000
    for name, curve in (
        ("flat", lambda t: 0),
        ("sawtooth", lambda t: t % 100 * 10),
        ("leaking", lambda t: t / 2),
    ):
        noise, detector, costs = random.Random(0), LeakDetector(), []
        for first in range(0, week, stretch):
            times_s = range(first, first + stretch)
            samples = [(t, (1000 + curve(t) + noise.gauss(0, 1)) * MIB) for t in times_s]
            start_s = time.process_time()
            for time_s, value in samples:
                detector.add(time_s, value)
            costs.append((time.process_time() - start_s) / stretch * 1e6)
        yield f"{name} at 1 Hz: {costs[0]:.1f} µs a sample at first, {costs[-1]:.1f} after a week"


def run(folder):
    yield from _compare("stored", stored("synthetic"), by_family=())
    yield from _compare("held-out, same families", generate(KNOWN, HELD_OUT), by_family=KNOWN)
    yield from _compare("held-out, harder shapes", generate(HARDER, HELD_OUT[:30]), HARDER)
    yield from _real()
    yield from _file(folder)
    yield from _costs()
