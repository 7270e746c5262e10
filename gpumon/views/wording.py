"""Short phrases about a run and its trials, which every face shares."""

import re
from collections import Counter
from typing import TYPE_CHECKING

from gpumon.protocol.events import Planned, Trial
from gpumon.protocol.records import PartState, Verdict
from gpumon.state.processes import ProcessState
from gpumon.state.steps import TIMES, Steps
from gpumon.units import format_duration, format_ms, format_rate, format_size

if TYPE_CHECKING:  # the start page has no run to read
    from gpumon.state.run import RunState

TIMING_LABELS = {
    "measured": "",
    "cached": "cached",
    "estimated": "estimated",
    "interpreted": "interpreted",
    "compile_only": "compile only",
}
TIMED_BY_LABELS = {"cuda_graph": "CUDA graph", "gpu_wait": "wall clock", "timer": "own timer"}
TOO_EARLY = "too early"
"""The code that a run stores as the shape of a series that it cannot judge yet."""
ONLY_WRAPPED = "That is safe only from inside: start the job with `gpumon run`."
_END_WORKER_WARNINGS: dict[str, str] = {
    "multiprocessing": (
        "A multiprocessing.Pool, such as tinygrad's, hangs for good if a worker is killed while it "
        "is busy or holds the queue's lock. A concurrent.futures pool breaks."
    ),
    "fork": (
        "This is a fork. If it is a multiprocessing.Pool's worker, the job may hang for good; if a "
        "DataLoader's or an executor's, the job fails."
    ),
    "executor": "If an executor's worker is killed, every pending task fails.",
    "loky": "If one of joblib's workers is killed, every pending task fails.",
    "inductor": "If one of Inductor's compile workers is killed, every pending compile fails.",
    "inductor_tuning": (
        "If Inductor's tuning process is killed, its choice counts as infinitely slow, and that is "
        "cached for later runs."
    ),
    "other": "gpumon does not know this kind of worker. Its job may fail or hang without it.",
}
_NAMES = {word: word.upper() for word in ("cpu", "gpu", "oom", "pid", "rss")} | {
    "pids": "PIDs",
    "python": "Python",
    "handle_leak": "file leak",
    "non_finite_loss": "loss not finite",
    "host_bound": "host-bound",
    "pressure": "memory pressure",
    "restart_job": "job restart",
    "no_restart": "not restarted",
}
_CAVEATS = {
    "interpreted": "Interpreted: these times say nothing of GPU speed.",
    "compile_only": "Compile only: nothing was run, checked or timed.",
}


def end_worker_warning(pool: str) -> str:
    return _END_WORKER_WARNINGS.get(pool, _END_WORKER_WARNINGS["other"])


def limit_refusal(kind: str) -> str:
    return ONLY_WRAPPED if kind == "attached" else "This run has no such limit."


def caveat(plan: Planned | None) -> str | None:
    return _CAVEATS.get(plan.timing) if plan else None


def trend(verdict: Verdict | None) -> str:
    if verdict and verdict.bytes_per_s:
        return f"grows {format_size(verdict.bytes_per_s * 3600)}/h"
    return verdict.shape if verdict else TOO_EARLY


def process_trend(process: ProcessState) -> str:
    """Growth on a GPU is named beside any on the host, and in place of any other verdict."""
    host, gpu = process.verdict, process.gpu_verdict
    if not (gpu and gpu.bytes_per_s):
        return trend(host)
    on_gpu = f"GPU grows {format_size(gpu.bytes_per_s * 3600)}/h"
    return f"{on_gpu}, RSS {trend(host)}" if host and host.bytes_per_s else on_gpu


def status_label(status: str) -> str:
    """Any stored name, such as a status or a kind, in plain words."""
    return _NAMES.get(status) or " ".join(_NAMES.get(word, word) for word in status.split("_"))


def first_sentence(text: str) -> str:
    """A full stop between backticks, or before a small letter, ends none."""
    line = text.strip().partition("\n")[0][:1000]
    found = re.match(r"(?:`[^`]*`|[^`])*?[.?](?= (?:[^a-z]|gpumon))", line)
    return found[0] if found else line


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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def count_timings(state: "RunState") -> list[str]:
    counts = {"trial": state.done, "step": len(state.steps)}
    return [counted(count, noun) for noun, count in counts.items() if count]


def count_done(state: "RunState") -> str:
    if state.request.job:
        return ", ".join(count_timings(state)) or "no timings"
    if state.plan is None:
        if state.parts and all(part.state != "running" for part in state.parts):
            return "queued" if state.is_live else "no trials"
        return "loading the spec" if state.is_live else "no trials"
    bound = "at most " * state.is_open_ended + "about " * (not state.plan.exact)
    return f"{state.done:,} / {bound}{state.plan.total:,}"


def count_statuses(state: "RunState") -> str:
    counts = sorted(state.trials.statuses.items(), key=lambda item: (item[0] != "ok", -item[1]))
    reused = f" ({state.trials.reused:,} reused)" if state.trials.reused else ""
    return ", ".join(f"{count:,} {status_label(status)}" for status, count in counts) + reused


def part_state(state: PartState) -> str:
    return "not started" if state == "absent" else state


def count_parts(state: "RunState") -> str:
    """``64 shards: 60 running, 3 queued, 1 failed``."""
    parts = state.parts
    counts = Counter(part_state(part.state) for part in parts).most_common()
    listed = ", ".join(f"{count:,} {name}" for name, count in counts)
    return f"{counted(len(parts), parts[0].kind)}: {listed}" if parts else ""


def left_out(count: int, what: str, table: str) -> str:
    """What a list says if it lacks some of a run's events or processes."""
    return f"{count:,} more {what} are in `gpumon export --table {table}`." if count else ""


def outlook(state: "RunState") -> str:
    if state.is_comparing:
        due = sum(each.needs_final for each in state.trials.groups.values()) * state.is_swept
        return "re-timing the finalists" + f", {due:,} shapes left" * (due > 1)
    left_s, found = state.left_s(), (each.found for each in state.findings.values())
    is_hung = any(each.kind == "stall" and each.active and each.level == "alarm" for each in found)
    return "" if left_s is None or is_hung else f"{format_duration(max(1, round(left_s)))} left"


def step_averages(steps: Steps) -> str:
    means = steps.means()
    parts = [f"{name} {format_ms(ms)}" for key, name in TIMES.items() if (ms := means[key])]
    parts += [f"{format_rate(means['gflops'])} GFLOPS"] if means["gflops"] else []
    parts += [counted(steps.devices, "device")] if steps.devices else []
    skipped = f", after {steps.compiling} that compiled" if steps.compiling else ""
    return f"Mean of {counted(steps.count - steps.compiling, 'step')}{skipped}: {' · '.join(parts)}"


def first_line(trial: Trial) -> str:
    return (trial.outcome.error or "").partition("\n")[0][:200]


def spread(spread_ms: float | None, time_ms: float | None) -> float | None:
    """Half the interquartile range, as a share of the median."""
    return None if spread_ms is None or not time_ms else spread_ms / 2 / time_ms
