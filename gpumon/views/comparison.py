"""Two runs side by side: best times, failures, memory, and what differed around them."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from gpumon.protocol import metrics
from gpumon.protocol.events import Found
from gpumon.runlog.source import Origin, Source
from gpumon.state.run import RunState
from gpumon.state.winners import Group, Winner
from gpumon.units import format_duration, format_ms, format_size, format_values
from gpumon.views import memory, wording
from gpumon.views.columns import Column, figure
from gpumon.views.common_configs import GroupKey, TriedConfigs, has_kept, is_whole_search, spelled
from gpumon.views.environment import environment
from gpumon.views.report import winner_row

Verdict = Literal[
    "broken", "slower", "faster", "fixed", "noisy", "same", "only_a", "only_b", "untimed"
]
LABELS: dict[Verdict, str] = {
    "broken": "no longer works",
    "slower": "slower",
    "faster": "faster",
    "fixed": "now works",
    "noisy": "too noisy to tell",
    "same": "within noise",
    "only_a": "only in A",
    "only_b": "only in B",
    "untimed": "not timed in both",
}
"""In the order of the table."""
_TONES = {"broken": "bad", "slower": "bad", "faster": "good", "fixed": "good", "noisy": "warn"}
_ERRORS = 3
_ERROR_PER_RANGE = 0.93
"""A median's standard error, for one sample with an interquartile range of 1."""
_NOISE_FLOOR = 0.02
_NOISE_IF_UNKNOWN = 0.05
_TOO_NOISY = 0.25
_ALWAYS_DIFFERENT = ("command", "folder", "$SLURM_")


def _speed_ms(winner: Winner | None) -> float | None:
    """An interpreter's time says nothing of speed."""
    is_real = winner and winner.trial.timing in ("measured", "cached", "estimated")
    return winner.time_ms if winner and is_real and (winner.time_ms or 0) > 0 else None


def _error_ms(group: Group | None, winner: Winner) -> float:
    finalists = group.final.finalists if group and group.final and winner.retimed else []
    repeats = (each.repeats for each in finalists if each.id == winner.trial.candidate.id)
    count = next(repeats, winner.trial.outcome.repeats)
    return _ERROR_PER_RANGE * (winner.spread_ms or 0) / math.sqrt(max(1, count or 1))


@dataclass(frozen=True)
class Change:
    """One kernel and shape. A group is None in a run that never tried it."""

    groups: tuple[Group | None, Group | None]
    a: Winner | None
    b: Winner | None
    common: int | None = None
    """Set where the searches differ: how many configs both tried. ``a`` and ``b`` are of those."""

    @property
    def group(self) -> Group:
        return next(filter(None, self.groups))

    @property
    def share(self) -> float | None:
        """Positive where B is slower."""
        a_ms, b_ms = _speed_ms(self.a), _speed_ms(self.b)
        return b_ms / a_ms - 1 if a_ms and b_ms else None

    @property
    def noise(self) -> float | None:
        """As a share of A's time: three standard errors, or the steadier run's spread.

        The errors alone shrink without end as samples are added, and drift between runs does not.
        """
        if not (self.a and self.b and self.a.time_ms) or self.share is None:
            return None
        if self.a.spread_ms is None or self.b.spread_ms is None:
            return _NOISE_IF_UNKNOWN
        errors_ms = map(_error_ms, self.groups, (self.a, self.b))
        noise_ms = max(_ERRORS * math.hypot(*errors_ms), min(self.a.spread_ms, self.b.spread_ms))
        return max(_NOISE_FLOOR, noise_ms / self.a.time_ms)

    @property
    def verdict(self) -> Verdict:
        in_a, in_b = self.groups
        if in_a is None or in_b is None:
            return "only_a" if in_a else "only_b"
        if bool(in_a.ok) != bool(in_b.ok):
            return "broken" if in_a.ok else "fixed"
        if self.share is None or self.noise is None:
            return "untimed"
        if self.common == 0 and self.share > self.noise:
            return "untimed"
        if abs(self.share) > self.noise:
            return "slower" if self.share > 0 else "faster"
        return "noisy" if self.noise > _TOO_NOISY else "same"

    def fails(self, slower_share: float) -> bool:
        is_slower = self.verdict == "slower" and (self.share or 0) > slower_share
        return is_slower or self.verdict == "broken"

    @property
    def is_unknown(self) -> bool:
        """Whether A has a time, and B's cannot be held against it."""
        return self.verdict == "untimed" and _speed_ms(self.a) is not None

    @property
    def kernel(self) -> str:
        device = next((each.device for each in self.groups if each and each.device), None)
        return self.group.kernel + (f" on {device}" if device else "")

    @property
    def tone(self) -> str:
        return _TONES.get(self.verdict, "muted")

    def in_words(self) -> str:
        """The verdict, and what may explain a change, other than the kernel."""
        sides = {name: each for name, each in zip("AB", (self.a, self.b), strict=True) if each}
        caveats = [f"{name} was contended" for name, each in sides.items() if each.contended]
        graphed = [name for name, each in sides.items() if each.timed_by == "cuda_graph"]
        caveats += [f"only {name} in a CUDA graph" for name in graphed if len(sides) > len(graphed)]
        unchecked = [name for name, each in sides.items() if not each.trial.outcome.checked]
        caveats += [f"{' and '.join(unchecked)} unchecked"] if unchecked else []
        if self.common is not None:
            caveats.append(f"{self.common or 'no'} config{'s' * (self.common != 1)} in common")
        return ", ".join([LABELS[self.verdict], *caveats])

    def config_change(self) -> str:
        if not (self.a and self.b):
            return ""
        in_a, in_b = self.a.trial.candidate.config, self.b.trial.candidate.config
        moved = [name for name in in_a | in_b if in_a.get(name) != in_b.get(name)]
        texts = (format_values({n: each[n] for n in moved if n in each}) for each in (in_a, in_b))
        return " → ".join(text or "unset" for text in texts) if moved else "the same"


CHANGES: list[Column[Change]] = [
    Column("Kernel", lambda each: each.kernel),
    Column("Shape", lambda each: format_values(each.group.shape), optional=True, long="values"),
    figure("Time in A", lambda each: _speed_ms(each.a), format_ms),
    figure("Time in B", lambda each: _speed_ms(each.b), format_ms),
    Column(
        "Change",
        lambda each: "" if each.share is None else f"{each.share:+.1%}",
        lambda each: each.share,
        lambda each: each.tone,
    ),
    figure("Noise", lambda each: each.noise, "±{:.1%}".format, unknown=""),
    Column("Verdict", Change.in_words, tone=lambda each: each.tone),
    Column("Best config", Change.config_change, optional=True, long="values"),
]
OVERVIEW: list[Column[list[str]]] = [
    Column("", lambda row: row[0]),
    Column("A", lambda row: row[1]),
    Column("B", lambda row: row[2]),
    Column("Change", lambda row: row[3], lambda row: None, optional=True),
]


@dataclass(frozen=True)
class Side:
    origin: Origin
    state: RunState

    @property
    def name(self) -> str:
        return self.origin.name_in(self.state)

    @property
    def leak(self) -> Found | None:
        """The fastest that was found, whether or not it still holds, unless it levelled off."""
        every = (each.found for each in self.state.findings.values())
        leaks = (found for found in every if found.kind == "leak" and not found.has_levelled)
        return max(leaks, key=lambda found: found.bytes_per_s or 0, default=None)

    def figures(self) -> dict[str, Any]:
        state, leak = self.state, self.leak
        peaks = (series.peak for series in state.curves.of(metrics.RSS).values())
        host_bytes = state.host.peak_total_bytes or max(filter(None, peaks), default=None)
        return {
            "id": self.origin.id,
            "name": self.name,
            "path": self.origin.place,
            "state": state.state,
            "duration_s": state.time_s,
            "trials": {"total": state.done, "ok": 0, **state.trials.statuses},
            "failures": state.trials.failed,
            "peak_host_bytes": host_bytes,
            "peak_gpu_bytes": max(memory.gpu_peaks(state).values(), default=None),
            "leak_bytes_per_s": leak and leak.bytes_per_s,
            "leak_bytes_per_trial": leak and leak.bytes_per_trial,
        }

    def leak_text(self) -> str:
        leak = self.leak
        if leak is None or leak.bytes_per_s is None:
            return "none found" if memory.is_judged(self.state) else "too early to tell"
        each = f", {format_size(leak.bytes_per_trial)} a trial" if leak.bytes_per_trial else ""
        return f"{format_size(leak.bytes_per_s * 3600)}/h{each}"


def _groups(state: RunState, by_device: bool) -> dict[GroupKey, Group]:
    device = state.first_device if by_device else None
    return {
        (each.kernel, spelled(each.shape), each.device or device): each
        for each in state.trials.groups.values()
    }


def _may_be_unlike(change: Change) -> bool:
    in_a, in_b = change.groups
    if not (in_a and in_b and change.a and change.b) or change.share is None:
        return False
    if any(each.trial.outcome.objective for each in (change.a, change.b)):
        return False  # what both tried is ranked by time, and these winners are not
    return not (has_kept(in_a, change.b) and has_kept(in_b, change.a))


def _like_with_like(
    change: Change, key: GroupKey, a: TriedConfigs, b: TriedConfigs, are_whole: bool
) -> Change:
    """Where a winner is a config that the other run never tried, compare those that both did."""
    common = {*a.of(key)} & {*b.of(key)}
    winners = (spelled(each.trial.candidate.config) for each in (change.a, change.b) if each)
    if common.issuperset(winners):
        return change
    of_a, of_b = a.best(key, common), b.best(key, common)
    if of_a and not of_b:  # what worked in A no longer does, and B's winner must make up for it
        return replace(change, a=of_a, common=len(common))
    if not of_a:  # two whole spaces can still be compared, but two samples only by luck
        return change if are_whole else replace(change, common=0)
    alike = replace(change, a=of_a, b=of_b, common=len(common))
    return change if change.verdict == "faster" and alike.verdict != "slower" else alike


class Comparison:
    """Reading the two runs can take seconds."""

    def __init__(self, a: Source, b: Source) -> None:
        self.a, self.b = (Side(source.origin, source.snapshot()) for source in (a, b))
        states = self.a.state, self.b.state
        is_mixed = any(each.device for state in states for each in state.trials.groups.values())
        of_a, of_b = (_groups(state, is_mixed) for state in states)
        pairs = {key: (of_a.get(key), of_b.get(key)) for key in of_a | of_b}
        changes = {
            key: Change(
                (in_a, in_b), in_a.winner() if in_a else None, in_b.winner() if in_b else None
            )
            for key, (in_a, in_b) in pairs.items()
        }
        unlike = {key for key, change in changes.items() if _may_be_unlike(change)}
        tried = TriedConfigs(a, states[0], unlike), TriedConfigs(b, states[1], unlike)
        for key in unlike:
            are_whole = all(map(is_whole_search, states))
            changes[key] = _like_with_like(changes[key], key, *tried, are_whole)
        order = list(LABELS)
        self.changes = sorted(
            changes.values(), key=lambda c: (order.index(c.verdict), -abs(c.share or 0))
        )
        shapes_of_b = {key[:2] for key in of_b}
        self.lacking = [change for key, change in changes.items() if key[:2] not in shapes_of_b]
        """A's kernels and shapes that B tried on no device."""
        self._figures = self.a.figures(), self.b.figures()

    @property
    def mean_share(self) -> float | None:
        """The geometric mean of the changes."""
        shares = (each.share for each in self.changes if not each.is_unknown)
        logs = [math.log1p(share) for share in shares if share is not None and share > -1]
        return math.expm1(sum(logs) / len(logs)) if logs else None

    @property
    def headline(self) -> str:
        verdicts = Counter(change.verdict for change in self.changes)
        counts = [f"{count:,} {LABELS[verdict]}" for verdict, count in verdicts.items()]
        mean = ""
        if self.mean_share is not None and {"slower", "faster"} & set(verdicts):
            mean = f" On average, B takes {1 + self.mean_share:.2f} times as long as A."
        return f"{', '.join(counts)}.{mean}" if counts else "Neither run has a trial."

    def differences(self) -> dict[str, tuple[str | None, str | None]]:
        """In their environments."""
        of_a, of_b = (environment(side.origin, side.state) for side in (self.a, self.b))
        return {
            label: (of_a.get(label), of_b.get(label))
            for label in of_a | of_b
            if of_a.get(label) != of_b.get(label) and not label.startswith(_ALWAYS_DIFFERENT)
        }

    def overview(self) -> list[list[str]]:
        def row(title: str, key: str, show: Callable[[Any], str]) -> list[str]:
            of_a, of_b = (figures[key] for figures in self._figures)
            change = f"{of_b / of_a - 1:+.0%}" if of_a and of_b and of_a != of_b else ""
            return [title, show(of_a), show(of_b), change]

        sides, kind = (self.a, self.b), memory.title(self.a.state, self.b.state).lower()
        rows = [
            ["State", *(side.state.state for side in sides), ""],
            row("Duration", "duration_s", format_duration),
            ["Trials", *(wording.count_statuses(side.state) or "–" for side in sides), ""],
            row("Failures", "failures", "{:,}".format) if self.changes else [],
            row(f"Peak {kind}", "peak_host_bytes", format_size),
            row("Peak GPU memory", "peak_gpu_bytes", format_size),
            ["Leak", *(side.leak_text() for side in sides), row("", "leak_bytes_per_s", str)[3]],
            *([label, a or "–", b or "–", ""] for label, (a, b) in self.differences().items()),
        ]
        return [row for row in rows if row and row[1:3] != ["–", "–"]]

    def document(self) -> dict[str, Any]:
        """What ``compare --json`` prints."""

        def best(winner: Winner | None) -> dict[str, Any] | None:
            return winner_row(winner) if winner else None

        def percent(share: float | None) -> float | None:
            return None if share is None or not math.isfinite(share) else 100 * share

        return {
            "format": 1,
            "a": self._figures[0],
            "b": self._figures[1],
            "mean_change_percent": percent(self.mean_share),
            "kernels": [
                {
                    "kernel": each.group.kernel,
                    "shape": each.group.shape,
                    "verdict": each.verdict,
                    "change_percent": percent(each.share),
                    "noise_percent": percent(each.noise),
                    "a": best(each.a),
                    "b": best(each.b),
                }
                for each in self.changes
            ],
            "environment": {k: {"a": a, "b": b} for k, (a, b) in self.differences().items()},
        }
