"""The best candidate of each kernel and shape, and whether it is clear of the others."""

import bisect
import itertools
import math
from collections import Counter, UserDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from gpumon.protocol.events import CrossChecked, Event, Retimed, Trial
from gpumon.protocol.metrics import is_noisy
from gpumon.protocol.records import Candidate, Finalist
from gpumon.state.revisions import Revisions, of_finalist, of_ruling

_TIE_FLOOR = 0.02
_TIE_ERRORS = 3
_ALWAYS_FINALISTS = 3
_MAX_FINALISTS = 6
_CLOSE_TO_BEST = 1.15
_KEPT = 32  # the finalists, and those who step up when one fails its second check
_CHALLENGE = 1.05
_MAX_FINALS = 3
_BIN = 1.02


def group_key(kernel: str, shape: dict[str, Any], device: str | None = None) -> str:
    key = f"{kernel} {msgspec.json.encode(shape).decode()}"
    return f"{key} on {device}" if device else key


def _per_second(count: float | None, time_ms: float | None, unit: float) -> float | None:
    return count / max(time_ms / 1000, 1e-15) / unit if count and time_ms else None


def tflops(trial: Trial, time_ms: float | None) -> float | None:
    return _per_second(trial.outcome.flops, time_ms, 1e12) if trial.timing == "measured" else None


def gb_per_s(trial: Trial, time_ms: float | None) -> float | None:
    return _per_second(trial.outcome.bytes, time_ms, 1e9) if trial.timing == "measured" else None


@dataclass(frozen=True)
class Winner:
    trial: Trial
    time_ms: float | None
    """None for one that a tuner's log names without its time."""
    spread_ms: float | None
    retimed: bool = False
    reference_ms: float | None = None
    ties: list[Trial] = field(default_factory=list)
    device: str | None = None
    timed_by: str | None = None
    contended: bool | None = None

    @property
    def is_noisy(self) -> bool:
        return is_noisy(self.time_ms, self.spread_ms)

    @property
    def speedup(self) -> float | None:
        """How many times faster than the reference."""
        if not (self.reference_ms and self.time_ms):
            return None
        return self.reference_ms / max(self.time_ms, 1e-12)


def within_noise(first: Finalist, second: Finalist) -> bool:
    """Whether two medians differ by under 2%, or under three standard errors."""
    assert first.time_ms is not None and second.time_ms is not None
    # For normal noise, a median's standard error is 0.93 of the interquartile range over root n.
    errors = (
        0.93 * (each.spread_ms or 0) / math.sqrt(each.repeats or 1) for each in (first, second)
    )
    noise_ms = max(_TIE_ERRORS * math.hypot(*errors), _TIE_FLOOR * first.time_ms)
    return abs(first.time_ms - second.time_ms) <= noise_ms


def _time_ms(trial: Trial) -> float:
    return trial.outcome.time_ms or 0


def cost(trial: Trial) -> tuple[float, ...]:
    """What a group is ranked by: time, another tuner's objective, or a compiled kernel's needs."""
    outcome = trial.outcome
    if trial.timing == "compile_only" and (needs := outcome.resources):
        figures = (outcome.status != "ok", needs.spill_bytes, needs.registers, needs.shared_bytes)
        return tuple(math.inf if each is None else each for each in figures)
    sign = -1 if outcome.higher_is_better else 1
    return math.inf if outcome.score is None else sign * outcome.score, _time_ms(trial)


def _conditions(trial: Trial) -> tuple[bool, bool]:
    """A disturbed timing, or another day's, says little beside a clean one of today."""
    return bool(trial.contended or trial.throttled), trial.reused


def _kind(trial: Trial) -> tuple[object, ...]:
    """One kind's times may all come to nothing, so they must not crowd out another's."""
    return _conditions(trial), trial.outcome.output_class


def leaders_of(fastest: list[Trial]) -> list[Trial]:
    """Those that were timed under the same conditions send their own."""
    chosen = []
    for conditions in dict.fromkeys(map(_conditions, fastest)):
        trials = [each for each in fastest if _conditions(each) == conditions]
        close = sum(_time_ms(each) <= _CLOSE_TO_BEST * _time_ms(trials[0]) for each in trials)
        chosen += trials[: min(max(_ALWAYS_FINALISTS, close), _MAX_FINALISTS)]
    return sorted(chosen, key=_time_ms)


@dataclass(eq=False)
class Group:
    """The trials of one kernel on one shape."""

    kernel: str
    shape: dict[str, Any]
    ok: int = 0
    fastest: list[Trial] = field(default_factory=list)
    final: Retimed | None = None
    untimed: Trial | None = None
    device: str | None = None
    """The GPU's model, where a run's times are of more than one."""
    finals: int = 0
    """How many have timed their finalists."""
    revisions: Revisions = field(default_factory=Revisions)
    classes: dict[int, int] = field(default_factory=dict)
    """How many ok trials have each class of output."""
    numbers: dict[int, int] = field(default_factory=dict)
    """Of the trials in ``fastest``, by their candidates' ids."""
    dropped_ms: float | None = None
    """The least time of those that it has no room for."""
    histogram: dict[int, int] = field(default_factory=dict)
    """How many ok trials have a first time of about ``_BIN`` to each power."""

    def __post_init__(self) -> None:
        if self.final and not self.finals:  # packed by a release that kept first timings
            self.settle(self.final)

    @property
    def key(self) -> str:
        return group_key(self.kernel, self.shape, self.device)

    @property
    def best_ms(self) -> float | None:
        return self.fastest[0].outcome.time_ms if self.fastest else None

    @property
    def median_ms(self) -> float | None:
        """To within 1%. None unless every ok trial is in the histogram."""
        if self.ok < _ALWAYS_FINALISTS or sum(self.histogram.values()) != self.ok:
            return None
        powers = sorted(self.histogram)
        counts = [*itertools.accumulate(map(self.histogram.__getitem__, powers))]
        middle = (powers[bisect.bisect(counts, n // 2)] for n in (self.ok - 1, self.ok))
        return sum(_BIN**power for power in middle) / 2

    def count_time(self, time_ms: float | None, change: int = 1) -> None:
        if time_ms and 0 < time_ms < math.inf:
            power = round(math.log(time_ms, _BIN))
            self.histogram[power] = self.histogram.get(power, 0) + change

    @property
    def needs_final(self) -> bool:
        is_timed = any(each.timing == "measured" for each in self.fastest)
        return is_timed if self.final is None else bool(self._challengers())

    def finalists(self) -> list[Trial]:
        if (challengers := self._challengers()) and (winner := self.winner()):
            return [*challengers[: _MAX_FINALISTS - 1], winner.trial]
        return leaders_of(self.fastest)

    def _challengers(self) -> list[Trial]:
        """Those that beat the final's winner, and were kept out of it by lucky first timings."""
        if not self.final or self.final.contended or self.finals >= _MAX_FINALS:
            return []
        times_ms = {each.id: each.time_ms or 0 for each in self.final.finalists}
        to_beat_ms = min(times_ms.values(), default=0) / _CHALLENGE
        others = (each for each in self.fastest if each.candidate.id not in times_ms)
        return [each for each in others if _time_ms(each) < to_beat_ms]

    def add(self, trial: Trial, number: int = 0) -> None:
        if trial.outcome.status != "ok":
            return
        self.ok += 1
        self.count_time(trial.outcome.first_ms or trial.outcome.time_ms)
        if (output_class := trial.outcome.output_class) is not None:
            self.classes[output_class] = self.classes.get(output_class, 0) + 1
        if trial.outcome.time_ms is not None:
            bisect.insort(self.fastest, trial, key=cost)
            self.numbers[trial.candidate.id] = number
            if len(self.fastest) > _KEPT:
                self._drop_slowest()
            self.final = None
        elif trial.timing != "compile_only":
            self.untimed = trial

    def _drop_slowest(self) -> None:
        """Of the kind that has most, if that has enough."""
        kinds = list(map(_kind, self.fastest))
        kind, count = Counter(kinds).most_common(1)[0]
        if count > _MAX_FINALISTS:
            self._drop(len(kinds) - 1 - kinds[::-1].index(kind))

    def _drop(self, index: int) -> None:
        trial = self.fastest.pop(index)
        self.numbers.pop(trial.candidate.id, None)
        self.dropped_ms = min(self.dropped_ms or math.inf, _time_ms(trial))

    def revise(self, event: Retimed | CrossChecked) -> Counter[str]:
        """Returns how many trials that were ok now have each other status."""
        if isinstance(event, Retimed):
            return self.settle(event)
        news = Revisions()
        for ruling in event.rulings:
            if ruling.id is not None:
                news.by_id[ruling.id] = of_ruling(ruling)
            elif ruling.output_class is not None:
                news.by_class[ruling.output_class] = of_ruling(ruling)
        return self._revise(news)

    def settle(self, final: Retimed) -> Counter[str]:
        """A finalist with an error is out, and the rest must then be compared without it."""
        before = {trial.candidate.id: trial.outcome for trial in self.fastest}
        known = sorted((f for f in final.finalists if f.id in before), key=self._rank)
        news = Revisions(by_id={each.id: of_finalist(each, before[each.id]) for each in known})
        if any(each.time_ms is None for each in final.finalists):
            self.final = None
            return self._revise(news)
        self.final, self.finals = final, self.finals + 1
        timed, best_ms = set(news.by_id), (known[0].time_ms or 0) if known else 0
        # Tables are searched for their least time. So where another row may be below the winner's
        # new time, the winner's row has the least of its own.
        others_ms = [each.time_ms or 0 for key, each in before.items() if key not in timed]
        if known and min([*others_ms, self.dropped_ms or math.inf]) <= best_ms:
            was = before[known[0].id]
            if (least_ms := min(was.time_ms or 0, was.first_ms or math.inf)) < best_ms:
                news.by_id[known[0].id] = {"time_ms": least_ms}
        self._revise(news)
        # Few need step up now, and the rest would be most of a shard's overview.
        for index, each in reversed(list(enumerate(self.fastest))[_MAX_FINALISTS:]):
            if each.candidate.id not in timed and _time_ms(each) >= best_ms:
                self._drop(index)
        return Counter()

    def _revise(self, news: Revisions) -> Counter[str]:
        self.revisions.add(news)
        failed: Counter[str] = Counter()
        for output_class, changes in news.by_class.items():
            if "status" in changes:
                failed[changes["status"]] += self.classes.pop(output_class, 0)
        for trial in self.fastest:
            if status := news.by_id.get(trial.candidate.id, {}).get("status"):
                failed[status] += 1
        revised = map(news.applied_to, self.fastest)
        self.fastest = sorted((t for t in revised if t.outcome.status == "ok"), key=_time_ms)
        self.ok -= failed.total()
        if failed.total():
            self.final = None
        return +failed

    def _rank(self, finalist: Finalist) -> tuple[float, int]:
        """Of equal times the first row wins, as it does for whoever searches a table."""
        return finalist.time_ms or 0, self.numbers.get(finalist.id, 0)

    def winner(self) -> Winner | None:
        trials = {trial.candidate.id: trial for trial in self.fastest}
        timed = [each for each in self.final.finalists if each.id in trials] if self.final else []
        if self.final and timed:
            best, *others = sorted(timed, key=self._rank)
            ties = [trials[other.id] for other in others if within_noise(best, other)]
            trial, reference_ms = trials[best.id], self.final.reference_ms
            if self.final.of_majority:
                trial = replace(trial, outcome=replace(trial.outcome, checked=True))
            time_ms = best.time_ms or 0
            how = (self.device, best.timed_by, self.final.contended)
            return Winner(trial, time_ms, best.spread_ms, True, reference_ms, ties, *how)
        if not self.fastest:
            return Winner(self.untimed, None, None, device=self.device) if self.untimed else None
        trial = self.fastest[0]
        how = (self.device, trial.outcome.timed_by, trial.contended)
        return Winner(trial, self.best_ms or 0, trial.outcome.spread_ms, False, None, [], *how)

    @classmethod
    def merge(cls, groups: Sequence["Group"], device: str | None) -> "Group":
        """Each part has re-timed its own finalists. The winner is the best of those timings."""
        first = groups[0]
        merged = cls(first.kernel, first.shape, sum(each.ok for each in groups), device=device)
        merged.untimed = next((each.untimed for each in groups if each.untimed), None)
        merged.histogram = dict(sum((Counter(each.histogram) for each in groups), Counter()))
        timed = [each for each in groups if each.fastest]
        is_final = bool(timed) and all(each.final for each in timed)
        entrants: list[tuple[float, Trial, Finalist | None, Retimed | None]] = []
        for group in timed:
            if is_final and group.final and group.final.finalists:
                trials = {trial.candidate.id: trial for trial in group.fastest}
                finalists = (each for each in group.final.finalists if each.id in trials)
                entrants += [(f.time_ms or 0, trials[f.id], f, group.final) for f in finalists]
            else:
                entrants += [(t.outcome.time_ms or 0, t, None, None) for t in group.fastest[:3]]
        entrants.sort(key=lambda each: (cost(each[1])[0], each[0]))
        configs: set[bytes] = set()
        ids: set[int] = set()
        finalists_kept = []
        for _, trial, finalist, _ in entrants[:_KEPT]:
            if (config := msgspec.json.encode(trial.candidate.config)) in configs:
                continue  # ranks try the same ones, and none ties with itself
            configs.add(config)
            if trial.candidate.id in ids:
                trial = replace(trial, candidate=replace(trial.candidate, id=-len(ids)))
            ids.add(trial.candidate.id)
            merged.fastest.append(trial)
            finalists_kept += [replace(finalist, id=trial.candidate.id)] if finalist else []
        if entrants and (final := entrants[0][3]):
            merged.final, merged.finals = replace(final, finalists=finalists_kept), 1
        merged.fastest.sort(key=cost)
        return merged


class Groups(UserDict[str, Group]):
    def of(
        self, member: Candidate | Retimed | CrossChecked, device: str | None = None, key: str = ""
    ) -> Group:
        key = key or group_key(member.kernel, member.shape, device)
        if key not in self.data:
            self.data[key] = Group(member.kernel, member.shape, device=device)
        return self.data[key]

    def revised_by(self, event: Retimed | CrossChecked, device: str | None) -> list[Group]:
        """Times belong to one model of GPU, and outputs to any."""
        own = self.of(event, device)
        if isinstance(event, Retimed) or device is None:
            return [own]
        return [g for g in self.values() if (g.kernel, g.shape) == (own.kernel, own.shape)]

    def apply(self, event: Event, device: str | None = None) -> None:
        if isinstance(event, Trial):
            group = self.of(event.candidate, device)
            group.add(group.revisions.applied_to(event))
        elif isinstance(event, Retimed | CrossChecked):
            for group in self.revised_by(event, device):
                group.revise(event)
