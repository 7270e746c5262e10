"""A run's memory: its peaks, what caused them, its processes, and the verdict on each."""

from collections.abc import Callable

from gpumon.findings.kinds import kind_of
from gpumon.findings.rates import with_found_rates
from gpumon.protocol import metrics
from gpumon.state.causes import Cause
from gpumon.state.processes import TOTAL, ProcessState, summed
from gpumon.state.run import RunState
from gpumon.units import format_size
from gpumon.views import wording
from gpumon.views.columns import Column, Grid, figure

_MAX_CAUSES = 5
_CLEARLY_MORE = 1.2
_MAX_ENDED = 500
_ROLE_ORDER = {"main": -1, "worker": 0, "spare": 1, "compiler": 2, "backend": 3}
SHARED_ONCE = "shared pages count once"
TOTAL_HELP = (
    "Each process's RSS counts every page that it shares with others, such as a library's or its "
    "parent's. The total is PSS, which counts such a page once, so it can be less than their sum."
)
_whole = "{:,.0f}".format


def title(*states: RunState) -> str:
    """Of the RSS curves. The columns of another tool's log are among them, and may be a GPU's."""
    has_columns = any(metric == metrics.TRACE for state in states for metric, _ in state.verdicts)
    return "Memory" if has_columns else "Host memory"


def shares_pages(state: RunState) -> bool:
    """Whether the processes add up to clearly more than the total, at any of a few moments."""
    curves = state.curves.of(metrics.RSS)
    times_s = curves[TOTAL].times_s if TOTAL in curves else ()
    for time_s in times_s[:: -(len(times_s) // 4 or 1)]:
        sizes = {name: series.at(time_s) or 0 for name, series in curves.items()}
        if 0 < 1.02 * sizes.pop(TOTAL) < sum(sizes.values()):
            return True
    return False


def beside_peak(state: RunState) -> str:
    """What follows the host's peak: its limit, and the peak of each metric that has a label."""
    text = f" of {format_size(state.limit_bytes)}" if state.limit_bytes else ""
    for metric in metrics.OF_HOST:
        if metric.label and (peak := state.host.peaks.get(metric.name)):
            amount = format_size(peak) if metric.name.endswith("_bytes") else _whole(peak)
            is_acronym = metric.label[:2].isupper()
            text += f", {amount} {metric.label if is_acronym else metric.label.lower()}"
    return text


def gpu_peaks(state: RunState) -> dict[str, float]:
    curves = state.curves.of(metrics.GPU_USED)
    return {uuid: peak for uuid, series in curves.items() if (peak := series.peak)}


def is_judged(state: RunState) -> bool:
    return any(verdict.shape != wording.TOO_EARLY for verdict in state.verdicts.values())


CAUSES: list[Column[Cause]] = [
    Column("Cause", lambda cause: cause.label, help="A kernel, or one of its values"),
    figure("Trials", lambda cause: cause.trials, _whole),
    figure(
        "Left by a trial",
        lambda cause: cause.left_bytes_per_trial,
        bar=lambda cause: cause.left_bytes_per_trial,
        help="RSS that a trial left behind, on average. A worker's first trial is left out",
    ),
    figure("Left in all", lambda c: c.left_bytes if c.counted else None, in_reports=False),
    figure(
        "Mean peak",
        lambda cause: cause.mean_peak_bytes,
        bar=lambda cause: cause.mean_peak_bytes,
        help="RSS that a trial added to its worker at its height, on average",
        in_reports=False,
    ),
    figure("Peak", lambda cause: cause.peak_bytes, help="The most RSS that a trial added"),
    figure(
        "GPU left",
        lambda cause: cause.gpu_left_bytes_per_trial,
        optional=True,
        help="Live tensors that a trial left behind, on average",
    ),
    figure(
        "Mean GPU peak",
        lambda cause: cause.mean_gpu_peak_bytes,
        optional=True,
        bar=lambda cause: cause.mean_gpu_peak_bytes,
        in_reports=False,
    ),
    figure("GPU peak", lambda cause: cause.gpu_peak_bytes, optional=True, help="Live tensors"),
]


def _takings(cause: Cause) -> tuple[float, float]:
    """What a trial leaves and its peak, on average, on the host and the GPU together."""
    left_bytes = (cause.left_bytes_per_trial or 0) + (cause.gpu_left_bytes_per_trial or 0)
    return left_bytes, cause.peaks_bytes / cause.trials


def worst_causes(state: RunState) -> Grid[Cause]:
    """Only where memory was a problem."""
    chosen = []
    if any(kind_of(each.found).has_causes for each in state.findings.values()):
        known = state.trials.causes()

        def stands_out(cause: Cause) -> bool:
            """A value that takes what its parameter's others do is no cause."""
            every = [known.parameters[cause.kernel][name].values() for name in cause.values]
            least = map(min, zip(*(_takings(each) for of in every for each in of), strict=True))
            pairs = zip(_takings(cause), least, strict=False)
            return not cause.values or any(
                own > _CLEARLY_MORE * max(usual, 0) for own, usual in pairs
            )

        by_left, by_peak = ([*filter(stands_out, known.ranked(each))] for each in (False, True))
        chosen = [*by_left[:_MAX_CAUSES], *by_peak[:2]]
    return Grid(CAUSES, list({cause.label: cause for cause in chosen}.values()))


def _allocator(header: str, metric: str, show: Callable[[float], str]) -> Column[ProcessState]:
    def number(process: ProcessState) -> float | None:
        return summed(list(process.allocators.values())).get(metric)

    return figure(header, number, show, optional=True, help="Of PyTorch's allocator")


def _role(process: ProcessState) -> str:
    """The total has none, so its cell says why it can be less than the rows below."""
    return SHARED_ONCE if process.source == metrics.JOB else process.role if process.pid else ""


PROCESSES: list[Column[ProcessState]] = [
    Column(
        "Process",
        lambda each: each.series if each.number else each.name,
        swatch=lambda each: TOTAL if each.source == metrics.JOB else each.series,
    ),
    Column("Role", _role, tone=lambda each: "muted"),
    figure("PID", lambda each: each.pid or None, str, unknown=""),
    figure("Memory", lambda each: each.rss_bytes, help=TOTAL_HELP),
    figure("Peak", lambda each: each.peak_rss_bytes),
    figure(
        "CPU",
        lambda each: each.cpu_percent if each.alive else None,
        "{:.0f}%".format,
        optional=True,
        help="100% is one core",
    ),
    figure("GPU", lambda each: each.gpu_bytes, optional=True, help="The driver's figure"),
    _allocator("Allocated", metrics.ALLOCATED, format_size),
    _allocator("Active", metrics.ACTIVE, format_size),
    _allocator("Reserved", metrics.RESERVED, format_size),
    _allocator("Fragments", metrics.INACTIVE_SPLIT, format_size),
    _allocator("Retries", metrics.RETRIES, _whole),
    _allocator("OOMs", metrics.OOMS, _whole),
    Column("Trend", wording.process_trend, tone=lambda each: None if each.leaks else "muted"),
]


def process_rows(state: RunState) -> list[ProcessState]:
    """The total, then copies of the living or, for a run that has ended, of its last processes."""
    total = ProcessState(metrics.JOB, 0, "helper", TOTAL, rss_bytes=state.host.total_bytes)
    total.peak_rss_bytes = state.host.peak_total_bytes
    total.verdict = state.verdicts.get((metrics.PSS, metrics.JOB))
    known = state.processes
    shown = known.alive.values() if state.is_live else list(known.known.values())[-_MAX_ENDED:]
    ranked = sorted(shown, key=lambda each: (_ROLE_ORDER.get(each.role, 4), each.number or 0))
    return [total, *(with_found_rates(state, each) for each in ranked)]


def processes_left_out(state: RunState, listed: int) -> str:
    count = state.processes.omitted + len(state.processes.known) - listed
    return wording.left_out(count, "ended processes", "samples")


_Judged = tuple[str, float | None, str]
_VERDICTS: list[Column[_Judged]] = [
    Column("Series", lambda row: row[0]),
    figure("Peak", lambda row: row[1]),
    Column("Verdict at its end", lambda row: row[2]),
]


def verdicts(state: RunState, of_processes: bool, leaks_first: bool = False) -> Grid[_Judged]:
    """Of the columns of another tool's log and, if asked, of the job and its processes."""
    rows, judged, known = [], list(state.verdicts.items()), state.processes.known
    if leaks_first:
        judged.sort(key=lambda each: (not each[1].bytes_per_s, each[1].shape == wording.TOO_EARLY))
    for (metric, source), verdict in judged:
        if metric == metrics.TRACE:
            name, peak = source, state.curves.get(metrics.RSS, source).peak
        elif of_processes and metric == metrics.PSS:
            name, peak = source, state.host.peak_total_bytes
        elif of_processes and metric == metrics.RSS and source in known:
            name, peak = state.name_of(source), known[source].peak_rss_bytes
        else:
            continue
        rows.append((name, peak, wording.trend(verdict)))
    notes = [TOTAL_HELP * shares_pages(state), processes_left_out(state, len(known))]
    return Grid(_VERDICTS, rows, " ".join(notes).strip() if of_processes else "")
