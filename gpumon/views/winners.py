"""The table of winners, and how each stands."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from gpumon.runlog.source import Origin
from gpumon.state.run import RunState
from gpumon.state.winners import Group, Groups, Winner, gb_per_s, tflops
from gpumon.units import format_ms, format_rate, format_shape, format_values
from gpumon.views import trials, wording
from gpumon.views.columns import Column, Grid, figure
from gpumon.views.report import run_kind

_MAX_TOLD = 20
_OR_WRAP = "Under `gpumon run`, a tuning loop of your own can call gpumon.record."
_NO_TRIALS = {
    "wrapped": "No trials: gpumon finds them in Triton's, Inductor's and tinygrad's tuners.\n"
    "In a tuning loop of your own, call gpumon.record(kernel, config, time_ms=..., shape=...).\n"
    "For a plain @triton.jit kernel, give `gpumon run` --tune --kernel NAME --space PARAM=V1,V2.",
    "attached": "No trials: gpumon can read them from a tuner's output, with `attach --log FILE`.\n"
    + _OR_WRAP,
    "logged": f"No trials: the job's log has no tuner's lines that gpumon knows.\n{_OR_WRAP}",
}


def may_improve(origin: Origin, state: RunState) -> bool:
    """Whether the run is live, or is a sweep that can be resumed."""
    return state.is_live or (run_kind(origin, state) == "sweep" and state.state != "finished")


def standing(winner: Winner, is_open: bool) -> str:
    """``is_open`` is whether its run may still find a faster one."""
    place = _place(winner, is_open)
    return place if winner.trial.outcome.checked else f"{place}, unchecked"


def _place(winner: Winner, is_open: bool) -> str:
    if winner.time_ms is None:
        return "the tuner's choice"
    if winner.trial.timing == "cached":
        return "from the tuner's cache"
    if winner.trial.timing == "estimated":
        return "estimated from a smaller launch"
    if winner.trial.timing != "measured":
        return f"{winner.trial.timing}: not a measure of speed"
    if (outcome := winner.trial.outcome).score is not None:
        end = "highest" if outcome.higher_is_better else "lowest"
        return f"{end} {outcome.objective}: {outcome.score:.6g}"
    place = "re-timed" if winner.retimed else "best so far" if is_open else "fastest"
    if winner.ties:
        place = f"ties with {wording.counted(len(winner.ties), 'other')}"
    caveats = {
        "in a CUDA graph": winner.timed_by == "cuda_graph",
        "too noisy to trust": winner.is_noisy,
        "on a GPU that another program used": winner.contended,
    }
    return ", ".join([place, *(words for words, holds in caveats.items() if holds)])


def _tied_configs(winner: Winner) -> str:
    """The configs that tie with a winner, each by the values in which it differs."""
    best = winner.trial.candidate.config
    configs = (tie.candidate.config for tie in winner.ties)
    return "; ".join(
        format_values({key: value for key, value in config.items() if best.get(key) != value})
        for config in configs
    )


def ties(origin: Origin, state: RunState) -> list[tuple[str, str]]:
    """Each kernel and shape whose winner has ties, and their configs."""
    return [
        (f"{_kernel(best)} {best.brief_shape}".strip(), _tied_configs(best.winner))
        for best in rows(origin, state)
        if best.winner and best.winner.ties
    ]


def remarks(origin: Origin, state: RunState) -> str:
    """For a job: what became of the winners that it was given, or else how to get trials."""
    if state.request.job and state.request.job.winners:
        told = [each.message for each in state.log.notices if each.kind == "winners"]
        return "\n".join(told[-_MAX_TOLD:])
    if state.done or state.steps:
        return ""
    is_logged = state.request.kind == "attached" and state.log.output_count
    return _NO_TRIALS.get("logged" if is_logged else run_kind(origin, state), "")


class BriefShapes:
    """Shortens a long shape, but not by what tells it from its kernel's others."""

    def __init__(self) -> None:
        self._telling: dict[str, set[str]] = {}
        self._count = 0

    def of(self, kernel: str, shape: dict[str, Any], groups: Groups) -> str:
        if not (brief := format_shape(shape)).endswith("…"):
            return brief
        if self._count != len(groups):
            self._telling, self._count = {}, len(groups)
        if kernel not in self._telling:
            self._telling[kernel] = _telling([g for g in groups.values() if g.kernel == kernel])
        return format_shape(shape, self._telling[kernel])


@dataclass(frozen=True)
class Best:
    group: Group
    brief_shape: str
    winner: Winner | None
    verdict: str
    leanest: trials.NumberedTrial | None = None
    """Where nothing was timed, the one that needs least."""

    def verdict_and_ties(self) -> str:
        others = self.winner and _tied_configs(self.winner)
        return f"{self.verdict}: {others}" if others else self.verdict


def in_order(groups: Groups) -> list[Group]:
    """Each kernel's together, by the numbers in their shapes. Trials end in any order."""
    places = {name: n for n, name in enumerate(dict.fromkeys(g.kernel for g in groups.values()))}

    def place(group: Group) -> tuple[int, list[float]]:
        sizes = [each for each in group.shape.values() if type(each) in (int, float)]
        return places[group.kernel], sizes

    return sorted(groups.values(), key=place)


def rows(origin: Origin, state: RunState, is_sorted: bool = True) -> list[Best]:
    """An export is not sorted, so that it keeps the order of the JSON report."""
    groups, shapes = state.trials.groups, BriefShapes()

    def best(group: Group) -> Best:
        shape = shapes.of(group.kernel, group.shape, groups)
        if winner := group.winner():
            return Best(group, shape, winner, standing(winner, may_improve(origin, state)))
        if state.plan and state.plan.timing == "compile_only":
            ranked = state.trials.leanest.get(group.key) if group.ok else None
            how = ", and this one needs least" if ranked else ""
            verdict = f"compile only: {group.ok:,} fit{how}"
            return Best(group, shape, None, verdict, ranked[0] if ranked else None)
        is_rejected = group.ok or group.revisions
        why = "the fastest all failed when run again" if is_rejected else "no candidate worked"
        return Best(group, shape, None, why)

    return [best(group) for group in (in_order(groups) if is_sorted else groups.values())]


def a_few(grid: Grid[Best], most: int) -> Grid[Best]:
    """Where not all have room, each kernel gets a row before any gets a second."""
    counts = defaultdict[str, Iterator[int]](itertools.count)
    turns = [next(counts[row.group.kernel]) for row in grid.rows]
    chosen = sorted(range(len(turns)), key=turns.__getitem__)[:most]
    return replace(grid, rows=[grid.rows[index] for index in sorted(chosen)])


def _kernel(best: Best) -> str:
    return best.group.kernel + (f" on {best.group.device}" if best.group.device else "")


def _config(best: Best) -> str:
    trial = best.winner.trial if best.winner else best.leanest and best.leanest[1]
    return format_values(trial.candidate.config) if trial else ""


def _of_leanest(column: Column[trials.NumberedTrial]) -> Column[Best]:
    return Column(
        column.header,
        lambda best: column.text(best.leanest) if best.leanest else "",
        lambda best: column.number(best.leanest) if best.leanest and column.number else None,
        optional=True,
    )


def _of_winner(
    header: str,
    number: Callable[[Winner], float | None],
    show: Callable[[float], str] = format_rate,
    optional: bool = True,
    help: str = "",
) -> Column[Best]:
    def known(best: Best) -> float | None:
        return number(best.winner) if best.winner else None

    return figure(header, known, show, unknown="", optional=optional, help=help)


def _gain(best: Best) -> float | None:
    winner, median_ms = best.winner, best.group.median_ms
    if not (winner and winner.time_ms and median_ms) or winner.trial.outcome.score is not None:
        return None
    return median_ms / winner.time_ms if winner.trial.timing == "measured" else None


_SHAPE = Column[Best](
    "Shape",
    lambda best: format_values(best.group.shape),
    optional=True,
    long="values",
    brief=lambda best: best.brief_shape,
)
COLUMNS: list[Column[Best]] = [
    Column("Kernel", _kernel),
    _SHAPE,
    Column("Best config", _config, long="values"),
    _of_winner("Time", lambda each: each.time_ms, format_ms, False, "The median time of one call"),
    _of_winner(
        "±",
        lambda each: wording.spread(each.spread_ms, each.time_ms),
        "{:.1%}".format,
        optional=False,
        help="Half the interquartile range",
    ),
    _of_winner("TFLOPS", lambda each: tflops(each.trial, each.time_ms)),
    _of_winner("GB/s", lambda each: gb_per_s(each.trial, each.time_ms)),
    _of_winner(
        "vs ref",
        lambda each: each.speedup,
        lambda speedup: f"{format_rate(speedup)}×",
        help="How many times as fast as the spec's reference, or as a job's own launch",
    ),
    figure(
        "vs median",
        _gain,
        "{:,.1f}×".format,
        unknown="",
        optional=True,
        help="How many times as fast as the median of the configs that were timed",
    ),
    *map(_of_leanest, trials.NEEDS),
]
VERDICT = Column[Best](
    "Verdict",
    lambda best: best.verdict,
    help="At the end of a sweep, its fastest candidates are timed again, in turns. "
    "Unchecked: neither a reference nor other configs confirmed its output",
)


def _telling(groups: list[Group]) -> set[str]:
    """Enough names of one kernel's shapes to tell them apart."""
    names, seen, distinct = set[str](), [""] * len(groups), 1
    for name in dict.fromkeys(name for each in groups for name in each.shape):
        more = [f"{was} {each.shape.get(name)!r}" for was, each in zip(seen, groups, strict=True)]
        if len(set(more)) > distinct:
            names, seen, distinct = names | {name}, more, len(set(more))
    return names


def report(origin: Origin, state: RunState) -> Grid[Best]:
    # Inductor's failures name no kernel.
    named = [row for row in rows(origin, state) if row.group.ok or row.group.kernel != "unknown"]
    brief = replace(_SHAPE, text=lambda best: best.brief_shape)
    columns = [brief if each is _SHAPE else each for each in (*COLUMNS, VERDICT)]
    reference = "the job's own launch" if state.request.job else "the spec's reference"
    has_reference = any(row.winner and row.winner.speedup for row in named)
    gains = {
        f"vs ref is the speed-up over {reference}.": has_reference,
        "vs median is the speed-up over the median config tried.": any(map(_gain, named)),
    }
    footnote = " ".join(words for words, is_shown in gains.items() if is_shown)
    return Grid(columns, named if state.trials.statuses.get("ok") else [], footnote)
