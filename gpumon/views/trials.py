"""Single trials: the tables of those that failed or only compiled, and all that is known of one."""

from typing import Any

from msgspec.structs import asdict

from gpumon.protocol.events import Trial
from gpumon.protocol.records import Footprint, Resources
from gpumon.state.run import RunState
from gpumon.state.winners import gb_per_s, group_key, tflops
from gpumon.units import format_kernel, format_ms, format_rate, format_size, format_values
from gpumon.views import wording
from gpumon.views.columns import Column, Grid, figure

NumberedTrial = tuple[int, Trial]
_COMPILED_ROWS, _LEAST_OF_A_GROUP = 40, 3


def _needs(row: NumberedTrial) -> Resources:
    return row[1].outcome.resources or Resources()


WHICH: list[Column[NumberedTrial]] = [
    figure("Trial", lambda row: row[0], str),
    Column("Kernel", lambda row: row[1].candidate.kernel),
    Column("Shape", lambda row: format_values(row[1].candidate.shape), long="values"),
    Column("Config", lambda row: format_values(row[1].candidate.config), long="values"),
]
STATUS = Column[NumberedTrial]("Status", lambda row: wording.status_label(row[1].outcome.status))
ERROR = Column[NumberedTrial]("Error", lambda row: wording.first_line(row[1]), long="prose")
FAILED = [*WHICH, STATUS, ERROR]
NEEDS: list[Column[NumberedTrial]] = [
    figure("Spills", lambda row: _needs(row).spill_bytes),
    figure("Registers", lambda row: _needs(row).registers, str),
    figure("Shared", lambda row: _needs(row).shared_bytes),
]


def compiled(state: RunState) -> Grid[NumberedTrial]:
    """The first of each kernel and shape."""
    groups = state.trials.leanest.values()
    count = max(_LEAST_OF_A_GROUP, _COMPILED_ROWS // max(1, len(groups)))
    order = "Ranked by spills, then registers, then shared memory. That is no measure of speed."
    rows = [row for ranked in groups for row in ranked[:count]]
    took: Column[NumberedTrial] = figure("Compile", lambda r: r[1].outcome.compile_ms, format_ms)
    return Grid([*WHICH, STATUS, *NEEDS, took], rows, order)


def compiled_rows(state: RunState) -> list[dict[str, Any]]:
    """For the JSON report: those that fit."""
    return [
        {"kernel": each.kernel, "shape": each.shape, "rank": rank, "config": each.config}
        | asdict(_needs(row))
        for ranked in state.trials.leanest.values()
        for rank, row in enumerate(ranked, 1)
        if (each := row[1].candidate) and row[1].outcome.status == "ok"
    ]


def _listed(*parts: tuple[object, str]) -> str:
    """Each phrase whose value is known."""
    return ", ".join(text for value, text in parts if value is not None)


def _against_best(trial: Trial, state: RunState) -> str | None:
    device = state.device_of(trial) if state.request.job else None
    group = state.trials.groups.get(
        group_key(trial.candidate.kernel, trial.candidate.shape, device)
    )
    winner, time_ms = group and group.winner(), trial.outcome.time_ms
    is_timed = trial.timing in ("measured", "estimated")
    if not winner or not winner.time_ms or not time_ms or not is_timed:
        return None
    if winner.trial.candidate == trial.candidate:
        return "the best of its kernel and shape"
    return f"{time_ms / winner.time_ms:.2f} times the best, {format_ms(winner.time_ms)}"


def describe(trial: Trial, state: RunState) -> str:
    candidate, outcome = trial.candidate, trial.outcome
    needs, memory = outcome.resources or Resources(), outcome.footprint or Footprint()
    time, spread = wording.trial_time(trial), wording.spread(outcome.spread_ms, outcome.time_ms)
    if outcome.repeats and trial.timing == "measured":
        time += f", the median of {outcome.repeats:,}"
        time += "; cut short as clearly slower than the best" if outcome.cut_short else ""
    rates = tflops(trial, outcome.time_ms), gb_per_s(trial, outcome.time_ms)
    at_least = "" if memory.gpu_peak_exact else "at least "
    checker = "other configs" if outcome.cross_checked else "the reference"
    facts = {
        "Error": outcome.error,
        "Kernel": format_kernel(candidate.kernel, candidate.shape),
        "Config": format_values(candidate.config),
        "Time": time if outcome.status == "ok" else None,
        "First": outcome.first_ms and f"{format_ms(outcome.first_ms)}, before the finals",
        "Spread": spread and f"±{spread:.1%}: the middle half spans {format_ms(outcome.spread_ms)}",
        "Rank": _against_best(trial, state),
        "Rate": _listed(
            (rates[0], f"{format_rate(rates[0])} TFLOPS"),
            (rates[1], f"{format_rate(rates[1])} GB/s"),
        ),
        "Compile": outcome.compile_ms and format_ms(outcome.compile_ms),
        "Needs": _listed(
            (needs.registers, f"{needs.registers} registers"),
            (needs.spill_bytes, f"{format_size(needs.spill_bytes)} spilled"),
            (needs.shared_bytes, f"{format_size(needs.shared_bytes)} shared"),
        ),
        "Memory": _listed(
            (memory.peak_bytes, f"peak {format_size(memory.peak_bytes)}"),
            (memory.left_bytes, f"left {format_size(memory.left_bytes)}"),
            (memory.gpu_peak_bytes, f"GPU peak {at_least}{format_size(memory.gpu_peak_bytes)}"),
            (memory.gpu_left_bytes, f"GPU left {format_size(memory.gpu_left_bytes)}"),
        ),
        "Checked": f"against {checker}" if outcome.checked else "no",
        "Reused": trial.reused and f"from {state.request.reuse or 'an earlier run'}",
        "Worker": trial.pid and f"{trial.worker or 'main'} (PID {trial.pid})",
        "GPU": trial.gpu,
        "Slowed": trial.throttled,
        "Shared": trial.contended and "another program used the GPU while it was timed",
    }
    parts = ["\n".join(f"{name + ':':9}{value}" for name, value in facts.items() if value)]
    for title, text in (("Python stack", outcome.stack), ("Last lines on stderr", outcome.stderr)):
        if text:
            parts.append(f"{title}:\n{text.rstrip()}")
    return "\n\n".join(parts)
