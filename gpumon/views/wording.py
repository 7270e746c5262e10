"""Phrases about a run that the terminal and the window share."""

from collections import Counter

from gpumon.protocol.events import Found, Planned, Trial
from gpumon.protocol.records import PartState, PoolKind, Verdict
from gpumon.state.parts import Part
from gpumon.state.processes import ProcessState
from gpumon.state.run import RunState
from gpumon.state.steps import TIMES, Steps
from gpumon.state.winners import Group, Winner, gb_per_s, tflops
from gpumon.units import (
    format_clock,
    format_duration,
    format_ms,
    format_rate,
    format_size,
    format_values,
)

TIMING_LABELS = {
    "measured": "",
    "cached": "cached",
    "interpreted": "interpreted",
    "compile_only": "compile only",
}
TIMED_BY_LABELS = {"cuda_graph": "CUDA graph", "gpu_wait": "wall clock", "timer": "own timer"}
WINNER_HEADERS = [
    "Kernel",
    "Shape",
    "Best config",
    "Time",
    "±",
    "TFLOPS",
    "GB/s",
    "vs ref",
    "Verdict",
]
PART_HEADERS = [
    *("Part", "State", "Host", "Trials", "Failed"),
    *("Memory", "Peak", "Limit", "Device", "Detail"),
]
ONLY_WRAPPED = "That is safe only from inside: start the job with `gpumon run`."
END_WORKER_WARNINGS: dict[PoolKind, str] = {
    "multiprocessing": (
        "A multiprocessing.Pool, such as tinygrad's, hangs for good if a worker is killed while it "
        "is busy or holds the queue's lock. A concurrent.futures pool breaks."
    ),
    "fork": (
        "This is a fork. If it is a multiprocessing.Pool's worker, the job may hang for good; if a "
        "DataLoader's or an executor's, the job fails."
    ),
    "inductor": "If one of Inductor's compile workers is killed, every pending compile fails.",
    "inductor_tuning": (
        "If Inductor's tuning process is killed, its choice counts as infinitely slow, and that is "
        "cached for later runs."
    ),
    "other": "gpumon does not know this kind of worker. Its job may fail or hang without it.",
}
_CAVEATS = {
    "interpreted": "Interpreted: results are checked, but these times say nothing of GPU speed.",
    "compile_only": "Compile only: nothing was run, checked or timed.",
}


def caveat(plan: Planned | None) -> str | None:
    return _CAVEATS.get(plan.timing) if plan else None


def trend(verdict: Verdict | None) -> str:
    if verdict and verdict.bytes_per_s:
        return f"leaks {format_size(verdict.bytes_per_s * 3600)}/h"
    return verdict.shape if verdict else "too early"


def process_trend(process: ProcessState) -> str:
    """A leak on a GPU is named beside one on the host, and in place of any other verdict."""
    host, gpu = process.verdict, process.gpu_verdict
    if not (gpu and gpu.bytes_per_s):
        return trend(host)
    on_gpu = f"GPU leak {format_size(gpu.bytes_per_s * 3600)}/h"
    return f"{on_gpu}, RSS {trend(host)}" if host and host.bytes_per_s else on_gpu


def trend_tone(verdict: Verdict | None) -> str | None:
    return "bad" if verdict and verdict.bytes_per_s else "muted"


def evidence(found: Found) -> list[str]:
    """``rss_bytes: 1024`` as ``rss 1 KiB``."""
    phrases = []
    for name, value in found.evidence.items():
        if isinstance(value, int | float) and name.endswith(("_bytes", "_s")):
            name, _, unit = name.rpartition("_")
            value = format_size(value) if unit == "bytes" else format_clock(value)
        phrases += [] if value is None else [f"{status_label(name)} {value}"]
    return phrases


def status_label(status: str) -> str:
    return status.replace("_", " ")


def labelled_time(
    time_ms: float | None, timing: str, timed_by: str | None, throttled: object, contended: object
) -> str:
    """A time, with whatever sets it apart from a plain measurement."""
    notes = [TIMING_LABELS.get(timing), TIMED_BY_LABELS.get(timed_by or "")]
    notes += ["throttled"] * bool(throttled) + ["contended"] * bool(contended)
    time = "" if time_ms is None else format_ms(time_ms)
    return f"{time} {', '.join(filter(None, notes))}".strip() or "–"


def trial_time(trial: Trial) -> str:
    outcome = trial.outcome
    conditions = (trial.throttled, trial.contended)
    return labelled_time(outcome.time_ms, trial.timing, outcome.timed_by, *conditions)


def count_done(state: RunState) -> str:
    if state.request.job:
        counts = ((state.done, "trial"), (len(state.steps), "step"))
        return ", ".join(f"{n:,} {noun}{'s' * (n > 1)}" for n, noun in counts if n) or "no timings"
    if state.plan is None:
        if state.parts and all(part.state != "running" for part in state.parts):
            return "queued" if state.is_live else "no trials"
        return "loading the spec" if state.is_live else "no trials"
    return f"{state.done:,} / {'' if state.plan.exact else 'about '}{state.plan.total:,}"


def count_statuses(state: RunState) -> str:
    counts = sorted(state.trials.statuses.items(), key=lambda item: (item[0] != "ok", -item[1]))
    return ", ".join(f"{count:,} {status_label(status)}" for status, count in counts)


def parts_title(state: RunState) -> str:
    return f"{state.parts[0].kind.capitalize()}s" if state.parts else "Shards"


def part_state(state: PartState) -> str:
    return "not started" if state == "absent" else state


def count_parts(state: RunState) -> str:
    """``64 shards: 60 running, 3 queued, 1 failed``."""
    parts = state.parts
    counts = Counter(part_state(part.state) for part in parts).most_common()
    listed = ", ".join(f"{count:,} {name}" for name, count in counts)
    return f"{len(parts):,} {parts[0].kind}{'s' * (len(parts) > 1)}: {listed}" if parts else ""


def part_cells(part: Part) -> list[str]:
    """A row under ``PART_HEADERS``."""
    progress = f"{part.done:,}" + (f" / {part.total:,}" if part.total else "")
    return [
        part.label,
        part_state(part.state),
        part.host or "",
        progress if part.done or part.total else "",
        f"{part.failed:,}" if part.failed else "",
        *map(format_size, (part.total_bytes, part.peak_total_bytes, part.limit_bytes)),
        part.device or "",
        " ".join((part.reason or "").split()),
    ]


def outlook(state: RunState) -> str:
    if state.is_comparing:
        return "re-timing the finalists"
    left_s = state.left_s()
    return "" if left_s is None else f"{format_duration(max(1, round(left_s)))} left"


def step_averages(steps: Steps) -> str:
    means = steps.means()
    parts = [f"{name} {format_ms(ms)}" for key, name in TIMES.items() if (ms := means[key])]
    parts += [f"{format_rate(means['gflops'])} GFLOPS"] if means["gflops"] else []
    parts += [f"{steps.devices} device{'s' * (steps.devices > 1)}"] if steps.devices else []
    skipped = f", after {steps.compiling} that compiled" if steps.compiling else ""
    return f"Mean of {steps.count - steps.compiling:,} step(s){skipped}: {' · '.join(parts)}"


def resource_cells(trial: Trial) -> list[str]:
    """Compile time, registers, spills and shared memory."""
    needs = trial.outcome.resources
    if needs is None:
        return [format_ms(trial.outcome.compile_ms), "–", "–", "–"]
    return [
        format_ms(trial.outcome.compile_ms),
        "–" if needs.registers is None else str(needs.registers),
        format_size(needs.spill_bytes),
        format_size(needs.shared_bytes),
    ]


def first_line(trial: Trial) -> str:
    return (trial.outcome.error or "").partition("\n")[0][:200]


def spread(spread_ms: float | None, time_ms: float | None) -> float | None:
    """Half the interquartile range, as a share of the median."""
    return None if spread_ms is None or not time_ms else spread_ms / 2 / time_ms


def tied_configs(winner: Winner) -> str:
    """The configs that tie with a winner, each by the values in which it differs."""
    best = winner.trial.candidate.config
    configs = (tie.candidate.config for tie in winner.ties)
    return "; ".join(
        format_values({key: value for key, value in config.items() if best.get(key) != value})
        for config in configs
    )


def winner_cells(group: Group, plan: Planned | None) -> list[str]:
    """A row under ``WINNER_HEADERS``."""
    kernel = f"{group.kernel} on {group.device}" if group.device else group.kernel
    cells, winner = [kernel, format_values(group.shape)], group.winner()
    if winner is None:
        verdict = "the fastest all failed when run again" if group.ok else "no candidate worked"
        if plan and plan.timing == "compile_only":
            verdict = f"compile only: {group.ok:,} fit"
        return [*cells, "", "", "", "", "", "", verdict]
    return [
        *cells,
        format_values(winner.trial.candidate.config),
        format_ms(winner.time_ms),
        "" if (share := spread(winner.spread_ms, winner.time_ms)) is None else f"{share:.1%}",
        format_rate(tflops(winner.trial, winner.time_ms)),
        format_rate(gb_per_s(winner.trial, winner.time_ms)),
        f"{format_rate(winner.speedup)}×" if winner.speedup else "",
        winner.verdict,
    ]
