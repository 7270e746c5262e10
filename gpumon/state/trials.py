"""A run's trials: counts, winners and causes of all of them, and the latest ones whole."""

import bisect
import math
from array import array
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpumon.protocol.events import CrossChecked, Retimed, Trial
from gpumon.state.causes import Causes
from gpumon.state.dots import Staircase, descend, height_of
from gpumon.state.failures import FailureGroup, FailureTallies, Tally
from gpumon.state.placement import Clock, Placed, Placement
from gpumon.state.series import Numbers, check_lengths
from gpumon.state.winners import Group, Groups, Winner, cost, group_key

KEPT_EXAMPLES = 50


@dataclass(eq=False)
class Trials:
    latest: list[Trial] = field(default_factory=list)
    """All of them, unless some are in sealed segments."""
    starts_s: Numbers = field(default_factory=lambda: array("d"))
    forgotten: int = 0
    """How many came before ``latest``."""
    statuses: dict[str, int] = field(default_factory=dict)
    failures: list[tuple[int, Trial]] = field(default_factory=list)
    """The first few, with their numbers."""
    leanest: dict[str, list[tuple[int, Trial]]] = field(default_factory=dict)
    """For each group that was only compiled, the few that need least, in order."""
    compiled_count: int = 0
    reused: int = 0
    kernels: dict[str, int] = field(default_factory=dict)
    """The number that each has in the dots of a plot."""
    groups: Groups = field(default_factory=Groups)
    best_so_far: dict[str, Staircase] = field(default_factory=dict)
    counted_causes: Causes = field(default_factory=Causes)
    uncounted: int = 0
    """How many of ``latest`` are not in ``counted_causes``. Many are quicker to count at once."""
    revised: int = 0
    """How often trials have changed since they were added."""
    tallies: FailureTallies = field(default_factory=FailureTallies)
    """Its ``tried`` is counted with the causes."""

    def __post_init__(self) -> None:
        check_lengths(self.latest, self.starts_s)
        self._places: tuple[tuple[int, int], dict[str, list[int]]] = (0, 0), {}
        if self.failures and not self.tallies.groups:  # packed by a release that had no tallies
            at_hand = dict(self.failures) | dict(enumerate(self.latest, self.forgotten + 1))
            for number, trial in at_hand.items():
                if trial.outcome.status != "ok":
                    self.tallies.add_failed(number, trial)
            self.tallies.add_tried(self.latest[: len(self.latest) - self.uncounted])

    @property
    def failed(self) -> int:
        return sum(count for status, count in self.statuses.items() if status != "ok")

    def winners(self) -> list[Winner]:
        return [winner for group in self.groups.values() if (winner := group.winner())]

    def places_in(self, kernels: list[str]) -> list[int]:
        """The number that each of its kernels has in another's list."""
        return [kernels.index(each) if each in kernels else 0 for each in self.kernels]

    def causes(self) -> Causes:
        if self.uncounted:
            self.counted_causes.add(self.latest[-self.uncounted :])
            self.tallies.add_tried(self.latest[-self.uncounted :])
            self.uncounted = 0
        return self.counted_causes

    def add(self, trial: Trial, number: int, began_s: float, device: str | None) -> Trial:
        """``device`` is the model of GPU that it is ranked under, if not the run's first."""
        key = group_key(trial.candidate.kernel, trial.candidate.shape, device)
        group = self.groups.of(trial.candidate, device, key)
        trial = group.revisions.applied_to(trial) if group.revisions else trial
        candidate, status = trial.candidate, trial.outcome.status
        self.latest.append(trial)
        self.starts_s.append(began_s)
        self.uncounted += 1
        self.statuses[status] = self.statuses.get(status, 0) + 1
        if status != "ok":
            self.tallies.add_failed(number, trial)
            self.failures += [(number, trial)] * (len(self.failures) < KEPT_EXAMPLES)
        if trial.timing == "compile_only" and trial.outcome.resources:
            self.compiled_count += 1
            self._rank(key, number, trial)
        self.reused += trial.reused
        self.kernels.setdefault(candidate.kernel, len(self.kernels))
        group.add(trial, number)
        is_timed = trial.timing in ("measured", "estimated")
        if is_timed and not math.isnan(height := height_of(trial)):
            descend(self.best_so_far.setdefault(key, []), trial.time_s, height)
        return trial

    def _rank(self, key: str, number: int, trial: Trial) -> None:
        ranked = self.leanest.setdefault(key, [])
        bisect.insort(ranked, (number, trial), key=lambda each: (cost(each[1]), each[0]))
        del ranked[KEPT_EXAMPLES:]

    def revise(self, event: Retimed | CrossChecked, device: str | None) -> dict[int, Trial]:
        """Returns the trials at hand that have changed, by their numbers."""
        changed: dict[int, Trial] = {}
        for group in self.groups.revised_by(event, device):
            at_hand = {group.numbers.get(t.candidate.id, 0): t for t in group.fastest}
            at_hand.pop(0, None)
            at_hand |= {self.forgotten + n + 1: self.latest[n] for n in self._places_of(group)}
            for status, count in group.revise(event).items():
                self.statuses[status] = self.statuses.get(status, 0) + count
                self.statuses["ok"] -= count
            for number, trial in at_hand.items():
                if (final := group.revisions.applied_to(trial)) != trial:
                    changed[number] = at_hand[number] = final
                    if trial.outcome.status == "ok" != final.outcome.status:
                        self.tallies.add_failed(number, final)
                        group.count_time(final.outcome.first_ms or trial.outcome.time_ms, -1)
            self._redraw_best(group, at_hand)
        for number, trial in changed.items():
            if number > self.forgotten:
                self.latest[number - self.forgotten - 1] = trial
        failed = {n: trial for n, trial in changed.items() if trial.outcome.status != "ok"}
        self.failures = sorted((dict(self.failures) | failed).items())[:KEPT_EXAMPLES]
        self.statuses = {status: count for status, count in self.statuses.items() if count}
        self.revised += 1
        return changed

    def _places_of(self, group: Group) -> list[int]:
        """In ``latest``. Revisions come together, when a sweep ends, so one search serves all."""
        if self._places[0] != (span := (self.forgotten, len(self.latest))):
            self._places = span, {}
            for place, trial in enumerate(self.latest):
                key = group_key(trial.candidate.kernel, trial.candidate.shape)
                self._places[1].setdefault(key, []).append(place)
        return self._places[1].get(group_key(group.kernel, group.shape), [])

    def _redraw_best(self, group: Group, at_hand: dict[int, Trial]) -> None:
        """The line must not stay at a time that turned out to be wrong or lucky."""
        least = height_of(group.fastest[0]) if group.fastest else math.inf
        if (steps := self.best_so_far.get(group.key)) and steps[-1][1] < least:
            points = [step for step in steps if step[1] >= least]
            points += [(t.time_s, height_of(t)) for t in at_hand.values() if height_of(t) >= least]
            del self.best_so_far[group.key]
            for time_s, height in sorted(points):
                descend(self.best_so_far.setdefault(group.key, []), time_s, height)

    def trim(self, done: int) -> None:
        """Forget the trials up to this number."""
        self.causes()
        count = min(max(0, done - self.forgotten), len(self.latest))
        del self.latest[:count], self.starts_s[:count]
        self.forgotten += count

    @classmethod
    def merge(cls, parts: Placed["Trials"], kernels: dict[str, int]) -> "Trials":
        merged = cls(kernels=dict(kernels))
        for place, own in parts:
            merged.forgotten += own.forgotten + len(own.latest)
            merged.compiled_count += own.compiled_count
            merged.reused += own.reused
            merged.revised += own.revised
            for status, count in own.statuses.items():
                merged.statuses[status] = merged.statuses.get(status, 0) + count
            merged.failures += _renumbered(own.failures, place)
            del merged.failures[KEPT_EXAMPLES:]
            for key, ranked in own.leanest.items():
                for number, trial in _renumbered(ranked, place):
                    merged._rank(key, number, trial)
        merged.counted_causes = Causes.merge(own.causes() for _, own in parts)
        merged._merge_tallies(parts)
        merged._merge_winners(parts)
        return merged

    def _merge_tallies(self, parts: Placed["Trials"]) -> None:
        for place, own in parts:
            for kernel, tally in own.tallies.tried.items():
                self.tallies.tried.setdefault(kernel, Tally()).merge(tally)
            for group in own.tallies.groups:
                for number, first in _renumbered([(group.number, group.first)], place):
                    self.tallies.add_group(FailureGroup(number, first, group.tally, group.configs))

    def _merge_winners(self, parts: Placed["Trials"]) -> None:
        """Times from different models of GPU are never compared."""
        from gpumon.state.summing import lowest

        found = [
            (place, own, group, _device_of(place, group))
            for place, own in parts
            for group in own.groups.values()
        ]
        is_mixed = len({device for *_, device in found if device}) > 1
        groups: defaultdict[tuple[str, str | None], list[Group]] = defaultdict(list)
        stairs: defaultdict[str, list[tuple[Staircase, Clock]]] = defaultdict(list)
        owners: dict[int, Placement] = {}
        for place, own, group, device in found:
            device = device if is_mixed else None
            groups[group_key(group.kernel, group.shape), device].append(group)
            owners |= {id(trial.outcome): place for trial in group.fastest}
            if steps := own.best_so_far.get(group.key):
                stairs[group_key(group.kernel, group.shape, device)].append((steps, place.clock))
        order = {key: n for n, key in enumerate(dict.fromkeys(key for key, _ in groups))}
        for key, device in sorted(groups, key=lambda each: (order[each[0]], each[1] or "")):
            group = Group.merge(groups[key, device], device)
            group.fastest = [_placed(trial, owners[id(trial.outcome)]) for trial in group.fastest]
            self.groups[group.key] = group
        self.best_so_far = {key: lowest(each) for key, each in stairs.items()}


def _placed(trial: Trial, place: Placement) -> Trial:
    return replace(trial, time_s=place.clock.of(trial.time_s), source=place.source(trial.source))


def _renumbered(examples: list[tuple[int, Trial]], place: Placement) -> list[tuple[int, Trial]]:
    numbers = place.trial_numbers
    return [(int(numbers[n - 1]), _placed(t, place)) for n, t in examples if 0 < n <= len(numbers)]


def _device_of(place: Placement, group: Group) -> str | None:
    used = {place.gpus.get(trial.gpu or "", "") for trial in group.fastest} - {""}
    return group.device or place.device or " + ".join(sorted(used)) or None
