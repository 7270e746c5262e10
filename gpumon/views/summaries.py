"""The small tables of a report, as text, for the terminal and the page alike."""

from dataclasses import dataclass

from gpumon.findings.kinds import kind_of
from gpumon.protocol import metrics
from gpumon.protocol.events import Trial
from gpumon.state.run import RunState
from gpumon.units import format_clock, format_size, format_values
from gpumon.views import wording

_MAX_CAUSES = 5
_CAUSE_SIZES = ("Left by a trial", "Peak", "GPU left", "GPU peak")
NUMBERS = {"Trial", "Time", "±", "TFLOPS", "GB/s", "vs ref", "Trials", "Duration", "Compile"}
NUMBERS |= {"Registers", "Spills", "Shared", *_CAUSE_SIZES, "Memory", "Size", "Change", "At"}
NUMBERS |= {"Time in A", "Time in B", "Noise", "Failed", "Limit"}
"""The headers of columns that are aligned right."""


@dataclass(frozen=True)
class Grid:
    headers: list[str]
    rows: list[list[str]]

    def without_empty_columns(self) -> "Grid":
        used = [
            n for n in range(len(self.headers)) if any(r[n] not in ("", "–") for r in self.rows)
        ]
        return Grid([self.headers[n] for n in used], [[row[n] for n in used] for row in self.rows])


def winners(state: RunState) -> Grid:
    plan = state.plan
    is_timed = state.trials.statuses.get("ok", 0) and not (plan and plan.timing == "compile_only")
    # Inductor's failures name no kernel.
    groups = (each for each in state.trials.groups.values() if each.ok or each.kernel != "unknown")
    rows = [wording.winner_cells(group, plan) for group in groups if is_timed]
    return Grid(wording.WINNER_HEADERS, rows)


def causes(state: RunState) -> Grid:
    """Only where memory was a problem."""
    chosen = []
    if any(kind_of(each.found).has_causes for each in state.findings.values()):
        known = state.trials.causes()
        chosen = [*known.ranked()[:_MAX_CAUSES], *known.ranked(by_peak=True)[:2]]
    rows = [
        [
            cause.label,
            f"{cause.trials:,}",
            *map(format_size, (cause.left_bytes_per_trial, cause.peak_bytes)),
            *map(format_size, (cause.gpu_left_bytes_per_trial, cause.gpu_peak_bytes)),
        ]
        for cause in {cause.label: cause for cause in chosen}.values()
    ]
    return Grid(["Cause", "Trials", *_CAUSE_SIZES], rows)


def verdicts(state: RunState, of_processes: bool, leaks_first: bool = False) -> Grid:
    """Of the columns of another tool's log and, if asked, of the job and its processes."""
    rows, judged = [], list(state.verdicts.items())
    if leaks_first:
        judged.sort(key=lambda each: (not each[1].bytes_per_s, each[1].shape == "too early"))
    for (metric, source), verdict in judged:
        if metric == metrics.TRACE:
            name, peak = source, state.curves.get(metrics.RSS, source).peak
        elif of_processes and metric == metrics.PSS:
            name, peak = source, state.host.peak_total_bytes
        elif (
            of_processes
            and metric == metrics.RSS
            and (process := state.processes.known.get(source))
        ):
            name, peak = state.name_of(source), process.peak_rss_bytes
        else:
            continue
        rows.append([name, format_size(peak), wording.trend(verdict)])
    return Grid(["Series", "Peak", "Verdict at its end"], rows)


def gpus(state: RunState) -> Grid:
    rows = [
        [
            state.gpus.label(uuid),
            gpu.name,
            format_size(peak),
            format_size(gpu.total_bytes),
            wording.trend(state.verdicts.get((metrics.GPU_USED, uuid))),
        ]
        for uuid, gpu in state.gpus.cards.items()
        if (peak := state.curves.get(metrics.GPU_USED, uuid).peak) is not None
    ]
    return Grid(["GPU", "Name", "Peak", "Memory", "Verdict"], rows)


def parts(state: RunState) -> Grid:
    return Grid(wording.PART_HEADERS, [wording.part_cells(part) for part in state.parts])


def events(state: RunState, most: int) -> Grid:
    rows = [
        [format_clock(each.time_s), wording.status_label(each.kind), each.message]
        for each in state.log.notices[-most:]
    ]
    return Grid(["At", "Event", "Message"], rows)


def _identity_cells(number: int, trial: Trial) -> list[str]:
    candidate, status = trial.candidate, wording.status_label(trial.outcome.status)
    shape, config = format_values(candidate.shape), format_values(candidate.config)
    return [str(number), candidate.kernel, shape, config, status]


def compiled(trials: list[tuple[int, Trial]]) -> Grid:
    headers = ["Trial", "Kernel", "Shape", "Config", "Status"]
    rows = [_identity_cells(n, trial) + wording.resource_cells(trial) for n, trial in trials]
    return Grid([*headers, "Compile", "Registers", "Spills", "Shared"], rows)


def failures(trials: list[tuple[int, Trial]]) -> Grid:
    rows = [[*_identity_cells(n, trial), wording.first_line(trial)] for n, trial in trials]
    return Grid(["Trial", "Kernel", "Shape", "Config", "Status", "Error"], rows)
