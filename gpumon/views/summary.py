"""The answers to the morning's questions. The terminal, the page and the window lay them out."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from gpumon.findings.kinds import in_hindsight, is_in_doubt, kind_of, matters
from gpumon.findings.words.candidates import candidate_name
from gpumon.findings.words.endings import describe
from gpumon.legacy.sentences import state_code
from gpumon.protocol import metrics
from gpumon.protocol.endings import ABNORMAL
from gpumon.runlog.source import Origin
from gpumon.state.processes import TOTAL
from gpumon.state.run import RunState
from gpumon.state.series import Series
from gpumon.units import format_clock, format_duration, format_moment, format_ms, format_size
from gpumon.views import (
    actions,
    caps,
    endings,
    failures,
    history,
    inspections,
    memory,
    next_run,
    search,
    winners,
    wording,
)
from gpumon.views.columns import Grid
from gpumon.views.failures import FailedSet
from gpumon.views.portable_winners import is_recorded, is_tritons
from gpumon.views.report import run_kind

_MAX_STATEMENTS = 30
_MAX_FAILED_SETS = 10
_WORTH_RULING_OUT = 5
_LONG_ENOUGH_S = 300
Question = Literal["ending", "findings", "winners", "failures", "actions", "next"]


@dataclass(frozen=True)
class Statement:
    text: str
    detail: str = ""
    """Advice or an example, to show less prominently."""
    tone: str | None = None
    """The name of a colour of the theme."""
    command: str = ""
    """For a shell, to copy."""
    time_s: float | None = None
    """The moment that shows it."""
    trial: int | None = None
    """The number of a trial that shows it."""
    label: str = ""
    """Of a finding: its kind, level and time."""
    listing: str = ""
    """A stack or a traceback, whose lines must stay as they are."""


@dataclass(frozen=True)
class Section:
    """The grid comes before the statements."""

    question: Question
    title: str
    statements: list[Statement]
    grid: Grid[Any] = field(default_factory=lambda: Grid([], []))


class Tile(NamedTuple):
    heading: str
    figure: str
    remark: str = ""
    curve: Series | None = None
    end: float | None = None
    """Of the curve's axis, if that is not the run's time."""


def tiles(state: RunState) -> list[Tile]:
    found = [Tile("Run time", format_duration(state.time_s), wording.outlook(state))]
    if state.done:
        found.append(Tile("Trials", f"{state.done:,}", wording.count_statuses(state)))
    if search.is_partial(state):
        seen = search.share_seen(state.done, search.space_of(state) or 0)
        curve = search.gains_curve(state)
        found.append(Tile("Space seen", seen, "plot: best time by trial", curve, state.done))
    if state.steps:
        mean_ms = state.steps.means()["run_ms"]
        remark = f"{format_ms(mean_ms)} each" if mean_ms else ""
        found.append(Tile("Steps", f"{len(state.steps):,}", remark))
    if peak_bytes := state.host.peak_total_bytes:
        remark, curve = memory.beside_peak(state).lstrip(", "), state.curves.get(metrics.RSS, TOTAL)
        found.append(Tile("Peak host memory", format_size(peak_bytes), remark, curve))
    if peaks := memory.gpu_peaks(state):
        uuid = max(peaks, key=peaks.__getitem__)
        remark, curve = f"on {state.gpus.label(uuid)}", state.curves.get(metrics.GPU_USED, uuid)
        found.append(Tile("Peak GPU memory", format_size(peaks[uuid]), remark, curve))
    return found


def sections(origin: Origin, state: RunState) -> list[Section]:
    """Only those with something to say."""
    best, failed = winners.report(origin, state), failures.failed_sets(state.trials)
    first = _tense(state, "How it stands", "How it ended")
    every = [
        Section("ending", first, [*_ending(origin, state)]),
        Section("findings", _findings_title(state), [*_findings(state)]),
        Section(
            "winners",
            "Leanest" if state.trials.leanest else "Winners",
            [*_use(origin, state, best)],
            best,
        ),
        Section("failures", "Failures", [*_failures(origin, state, failed)]),
        Section("actions", "What gpumon did", [*_actions(state)]),
        Section("next", _tense(state, "What to do", "Next time"), [*_next(origin, state, failed)]),
    ]
    return [each for each in every if each.statements or each.grid.rows]


def _tense(state: RunState, live: str, ended: str) -> str:
    return live if state.is_live else ended


def _ending(origin: Origin, state: RunState) -> Iterator[Statement]:
    ending, parts = endings.ending_of(state), wording.count_parts(state)
    if origin.is_archive and state_code(state.status) == "backend_died":
        yield Statement("This copy was made while the run was still going.", parts)
    elif ending is None:
        yield from (Statement(text) for text in (parts, state.status.reason) if text)
    elif run_kind(origin, state) != "file" or ending.cause != "finished":
        is_bad = ending.cause in ABNORMAL
        said = ending if is_bad else replace(ending, total_bytes=None, in_flight=())
        text, _, traceback = describe(said).partition("\n")
        began_s, unix_s = (state.beginnings or [(0, 0)])[-1]
        when = unix_s and format_moment(unix_s + state.time_s - began_s)
        after = format_duration(state.time_s)
        at = f"At {when}, after {after}." if when else f"After {after}." * (state.time_s > 0)
        is_in_vain = state.done and not state.trials.statuses.get("ok")
        has_output = bool(is_bad and state.request.job and state.log.output_count) or None
        yield Statement(
            text,
            " ".join(
                filter(None, (at, parts and f"{parts}.", has_output and "To see its output:"))
            ),
            "bad" if is_bad or is_in_vain else "good" if ending.cause == "finished" else None,
            f"gpumon logs {origin.handle}" if has_output else "",
            state.time_s if is_bad and state.time_s >= 1 else None,
            listing=traceback,
        )


def _findings_title(state: RunState) -> str:
    found = [each.found for each in state.findings.values() if each.key != ("died", "Run")]
    are_leaks = found and all(kind_of(f).is_chronic and not f.has_levelled for f in found)
    if are_leaks and all(map(is_in_doubt, found)):
        return _tense(state, "What grows", "What grew")
    return _tense(state, "What leaks", "What leaked") if are_leaks else "Findings"


def _findings(state: RunState) -> Iterator[Statement]:
    found = [f for f in history.findings(state, state.is_live) if f.key != ("died", "Run")]
    for each in found[:_MAX_STATEMENTS]:
        said = each.found
        if not state.is_live and said.facts.get("cure") == "wrap":  # "Next time" has the command
            said = replace(said, facts=said.facts | {"cure": "restart_job"})
        message, advice = in_hindsight(said, state.is_live)
        does_matter = matters(each, state.time_s, state.is_live)
        site = each.found.sites[0] if each.found.sites else None
        yield Statement(
            message,
            advice if does_matter or kind_of(each.found).is_incident else "",
            {"note": "warn"}.get(each.gravity, each.gravity) if does_matter else "muted",
            time_s=each.first_alert_s,
            label=f"{each.kind}, {each.when.removesuffix(', over' * does_matter)}",
            listing=inspections.stack(site) if site and site.text else each.stacks,
        )
    if more := found[_MAX_STATEMENTS:]:
        yield Statement(f"{len(more):,} more are in `gpumon report --json`.", tone="muted")
    has_memory = bool(state.verdicts or state.host.peak_total_bytes or memory.gpu_peaks(state))
    if not found and _is_judged(state):
        yield Statement(f"No leak or stall {_tense(state, 'has been', 'was')} found.", tone="good")
    elif not found and state.time_s >= _LONG_ENOUGH_S:
        yield from [Statement("No memory series has a verdict.")] * has_memory
    elif not found and has_memory and state.state != "failed":
        why = _tense(state, "It is too early", "The recording is too short")
        yield Statement(f"{why} to tell whether memory leaks.")


def _is_judged(state: RunState) -> bool:
    """gpumon's own processes are judged before a worker is, and say nothing of the job."""
    known = state.processes.known
    judged = (key for key, each in state.verdicts.items() if each.shape != wording.TOO_EARLY)
    return any(
        metric == metrics.TRACE
        or (source in known and known[source].role in ("main", "worker"))
        or state.time_s >= _LONG_ENOUGH_S
        for metric, source in judged
    )


def _use(origin: Origin, state: RunState, best: Grid[winners.Best]) -> Iterator[Statement]:
    if caveat := wording.caveat(state.plan):
        yield Statement(caveat, tone="warn")
    if coverage := search.coverage(state):
        yield Statement(coverage, search.gains_in_words(state), "warn")
    ending, job = endings.ending_of(state), state.request.job
    has_died = ending and ending.cause in ABNORMAL and not (job and job.winners)
    if not has_died and (remarks := winners.remarks(origin, state)):
        first, _, rest = remarks.partition("\n")
        yield Statement(first, rest)
    found = [row.winner for row in best.rows if row.winner]
    if state.is_live or not found:
        return
    if ending and ending.in_flight and job:
        yield Statement(
            "The job was still tuning, so it may not have tried its fastest config.", tone="warn"
        )
    tritons = [*filter(is_tritons, found)]
    is_here = origin.is_listed and state.request.kind == "wrapped"
    again = is_here and next_run.job_command(origin, state, {"--winners": origin.id})
    if again and not all(map(is_recorded, tritons)):
        yield Statement("To run the job with its Triton kernels' winners:", command=again)
    else:
        # A spec, or a job's own loop, may call a value num_warps and launch no Triton kernel.
        is_spec = run_kind(origin, state) == "sweep"
        lacks_triton = is_spec and state.plan and "triton" not in state.plan.identity
        applied = (
            not is_recorded(w) if w.trial.outcome.launches else not lacks_triton for w in tritons
        )
        call = "apply()" if any(applied) else "config()"
        export = f"gpumon export {origin.handle} -o winners.py"
        yield Statement(f"To use them, with winners.{call}:", command=export)


def _failures(origin: Origin, state: RunState, sets: list[FailedSet]) -> Iterator[Statement]:
    for each in sets[:_MAX_FAILED_SETS]:
        tone = "bad" if each.status in ("wrong", "crashed") else "warn"
        if each.example is None:
            yield Statement(f"{each.text}.", tone=tone)
            continue
        number, trial = each.example
        which = f"{'Such as trial' if each.count > 1 else 'Trial'} {number:,}"
        detail = f"{which}, {candidate_name(trial.candidate)}".removesuffix(", ")
        detail += f": {error}" if (error := wording.first_line(trial)) else "."
        yield Statement(f"{each.text}.", detail, tone, trial=number)
    if more := sum(each.count for each in sets[_MAX_FAILED_SETS:]):
        export = f"gpumon export {origin.handle} -o trials.csv"
        yield Statement(f"{more:,} more failed in other ways.", command=export)
    puzzles = (each.example for each in sets if each.status in ("wrong", "crashed", "failed"))
    example = next(puzzles, None)
    if example and run_kind(origin, state) == "sweep" and not (state.parts and state.is_live):
        command = f"gpumon reproduce {origin.handle} {example[0]} -o trial.py"
        yield Statement(f"To run trial {example[0]:,} alone:", command=command)


def _actions(state: RunState) -> Iterator[Statement]:
    for text, last in actions.deeds(state.log):
        detail = f"The last, at {format_clock(last.time_s)}: {last.message}"
        yield Statement(text, "" if text == last.message else detail, time_s=last.time_s)
    for cap in caps.rows(state):
        tone = "bad" if cap.tone == "bad" else None
        yield Statement(f"{cap.option}: {cap.state}. {cap.meaning}", tone=tone)
    if trimmed := inspections.trimmed(state):
        yield Statement(trimmed)


def _next(origin: Origin, state: RunState, sets: list[FailedSet]) -> Iterator[Statement]:
    kind, request, job = run_kind(origin, state), state.request, state.request.job
    if kind == "file" or (state.parts and not request.parts):
        return
    changes = next_run.changes(state)
    options = [" ".join(next_run.words(each.options)) for each in changes]
    text = " ".join(f"{o} {each.purpose}." for o, each in zip(options, changes, strict=True))
    if state.is_live:
        if changes and kind != "attached":
            yield Statement(text, command=f"gpumon ctl {origin.handle} set {' '.join(options)}")
        return
    can_resume = state.plan and (job is None or (job.tune and job.is_whole and not request.parts))
    if can_resume and state.state != "finished" and not origin.is_archive:
        resume = f"gpumon resume {origin.handle}"
        yield Statement("Go on, without repeating a finished candidate:", command=resume)
    for each in sets if job is None else ():
        if each.is_certain and each.count >= _WORTH_RULING_OUT:
            which = f"{each.conditions[0].text}{each.where}"
            yield Statement(f"Rule out {which} with `where`: all {each.count:,} failed.")
    if changes:
        command = next_run.command(origin, state, changes)
        yield Statement(text, _how_to_start(origin, state, bool(command)), command=command)


def _how_to_start(origin: Origin, state: RunState, has_command: bool) -> str:
    request, is_attached = state.request, state.request.kind == "attached"
    if not has_command:
        return f"Give these options to `gpumon {'run' if request.job else 'tune'}`."
    host, is_remote, _ = origin.place.partition("/")[0].rpartition(":")
    notes = {
        f"Run it on {host}.": is_remote,
        "Run it in the job's own folder.": is_attached,
        "Add your --on-alert or --on-end again.": request.on_alert or request.on_end,
    }
    return " ".join(note for note, holds in notes.items() if holds)
