"""What is known of one kernel on one shape, and which of its candidates to try next."""

import functools
import math
from collections import Counter
from typing import Any

import msgspec
import numpy as np

from gpumon.protocol.records import Candidate
from gpumon.search.features import Encoder, Floats
from gpumon.search.strategy import Told
from gpumon.search.surrogate import Surrogate, merits_of, ranks_of

_GAIN = 1.02
_OPTIMISM, _MAX_OPTIMISM, _STALE_TRIALS = 2.5, 4.5, 15
"""A candidate is judged by its mean and this many standard deviations. Each such run of trials
with no gain adds one, since the leader may be on a lesser peak."""
_POWER_SLOPE, _TEACHER_SLOPE = 0.7, 1.0
"""How much merit a power of two, and a teacher's merit, are first taken to be worth."""
_RANDOM_FIRST = 2
_RANKS_FROM, _RANKS_AFTER = 20, 6
"""Past so many trials, so many in a row with no gain make it go by ranks."""
_TAUGHT_FIRST, _TAUGHT_EVERY, _APART_UNTIL = 12, 4, 72
_VOTERS = 9
_MAX_FITTED, _MAX_PENDING, _MAX_SCORED = 128, 32, 3000
_MAX_HOPES, _TRIALS_A_HOPE = 200, 200
_PATIENCE = (10, 75, 100)
"""The least in a small space, the least in a large one, and the most."""
_PATIENCE_WITH_NO_TIME = 500


def key_of(values: dict[str, Any]) -> str:
    return msgspec.json.encode(values, order="sorted").decode()


def _is_taught(number: int) -> bool:
    """Whether a trial follows a warm start. For a while, the others search as if from cold."""
    return number < _TAUGHT_FIRST or number % _TAUGHT_EVERY == 1


class Study:
    def __init__(self, kernel: str, shape: dict[str, Any], source: str) -> None:
        self.kernel, self.shape, self.source = kernel, shape, source
        self.candidates: list[Candidate] = []
        self.results: list[Told] = []
        self.pending: dict[str, Candidate] = {}
        self.has_converged = False
        self._places: dict[str, int] = {}
        self._tried: set[str] = set()
        self._taken: set[int] = set()
        """The places of those that were tried, of all that are listed."""
        self._centres: set[str] = set()
        self._encoder: Encoder | None = None

    @property
    def spent(self) -> int:
        return len(self.results) + len(self.pending)

    @property
    def has_untried(self) -> bool:
        return len(self._taken) < len(self.candidates)

    @property
    def best(self) -> Candidate | None:
        return next(iter(self._leaders(1)), None)

    def distance_to(self, other: "Study") -> float:
        """Between their shapes: by ratios of sizes, and 1 for any other difference."""

        def apart(one: Any, two: Any) -> float:
            are_sizes = all(type(each) in (int, float) and each > 0 for each in (one, two))
            return abs(math.log(one) - math.log(two)) if are_sizes else float(one != two)

        return sum(apart(value, other.shape.get(name)) for name, value in self.shape.items())

    def offer(self, candidate: Candidate) -> bool:
        """Whether it is new."""
        if is_new := (key := key_of(candidate.config)) not in self._places:
            if key in self._tried:
                self._taken.add(len(self.candidates))
            self._places[key] = len(self.candidates)
            self.candidates.append(candidate)
        return is_new

    def take(self, place: int) -> Candidate:
        candidate = self.candidates[place]
        self.pending[self._note_tried(candidate)] = candidate
        return candidate

    def tell(self, told: Told) -> None:
        self.pending.pop(self._note_tried(told.candidate), None)
        self.results.append(told)
        self.__dict__.pop("_times_ms", None)
        self.has_converged = self.has_converged and self._since_gain() > 0

    def next_centre(self, teachers: list["Study"]) -> Candidate | None:
        """Where a space is too large to list, the search lists what is near its leaders."""
        borrowed = [each.best for each in teachers] if self.spent <= len(teachers) else []
        for candidate in filter(None, (*borrowed, *self._leaders(3))):
            if (key := key_of(candidate.config)) not in self._centres:
                self._centres.add(key)
                return candidate
        return None

    def _encode(self, encoder: Encoder) -> None:
        if encoder is not self._encoder:
            self._encoder, self._taught_from = encoder, 0
            self._rows = self._result_rows = encoder.encode([])
            self._surrogate, self._teacher = Surrogate(encoder), Surrogate(encoder)
        if new := [each.config for each in self.candidates[len(self._rows) :]]:
            self._rows = np.vstack([self._rows, encoder.encode(new)])
        if new := [each.candidate.config for each in self.results[len(self._result_rows) :]]:
            self._result_rows = np.vstack([self._result_rows, encoder.encode(new)])

    def choose(
        self,
        encoder: Encoder,
        teachers: list["Study"],
        generator: np.random.Generator,
        is_all_listed: bool,
    ) -> int:
        """The place of an untried candidate. It also finds whether the study has converged."""
        self._encode(encoder)
        free = np.delete(np.arange(len(self.candidates)), list(self._taken))
        if self._poll()[1]:
            return int(generator.choice(free))
        for best in (each.best for each in teachers) if self.spent < len(teachers) else ():
            if best and (place := self._nearest(encoder, best.config)) not in self._taken:
                return place
        heeded = np.arange(len(self.results))
        is_warm = any(each.source for each in teachers)
        if is_warm and self.spent < _APART_UNTIL and not _is_taught(self.spent):
            # A warm start's peak may be only a local one here, and the trials round it hide others.
            teachers = [each for each in teachers if not each.source]
            heeded = heeded[[not _is_taught(each) for each in range(len(heeded))]]
        if len(heeded) < (1 if teachers else _RANDOM_FIRST):
            luck = generator.gumbel(size=len(free))
            return int(free[np.argmax(2 * _POWER_SLOPE * self._rows[free, -1] + luck)])
        merits, unit = merits_of(self._times_ms[heeded])
        if self.spent > _RANKS_FROM and self._since_gain() >= _RANKS_AFTER:
            merits = ranks_of(self._times_ms[heeded])
        fitted = _sample(-merits, _MAX_FITTED, generator)
        leader = self._result_rows[heeded[np.argmax(merits)]]
        distances = self._surrogate.distances(self._rows, leader)
        scored = free[_sample(distances[free], _MAX_SCORED, generator)]
        pending = encoder.encode([e.config for e in self.pending.values()][-_MAX_PENDING:])
        rows = np.vstack([self._result_rows[heeded[fitted]], pending, self._rows[scored]])
        rows = np.column_stack([rows, *(each.lesson(encoder, rows) for each in teachers)])
        known, pending, rows = np.split(rows, [len(fitted), len(fitted) + len(pending)])
        slopes = np.array([_POWER_SLOPE, *(_TEACHER_SLOPE / len(teachers) for _ in teachers)])
        self._surrogate.fit(known, merits[fitted], slopes, steps=3 if len(fitted) < 64 else 1)
        means, spreads = self._surrogate.predict(rows, pending)
        margins = (merits.max() + math.log(_GAIN) / unit - means) / spreads
        self.has_converged = self._since_gain() >= self._patience(margins, is_all_listed)
        optimism = min(_MAX_OPTIMISM, _OPTIMISM + self._since_gain() / _STALE_TRIALS)
        return int(scored[np.argmax(means + optimism * spreads)])

    def _nearest(self, encoder: Encoder, config: dict[str, Any]) -> int:
        """Another shape's or run's winner may not be in this space."""
        if (place := self._places.get(key_of(config))) is not None:
            return place
        return int(np.argmin(self._surrogate.distances(self._rows, encoder.encode([config])[0])))

    def lesson(self, encoder: Encoder, rows: Floats) -> Floats:
        """The merit that it expects of these configs, as a hint to another shape or run."""
        self._encode(encoder)
        if len(self.results) > 1.1 * self._taught_from:
            self._taught_from, merits = len(self.results), merits_of(self._times_ms)[0]
            fitted = _sample(-merits, _MAX_FITTED, np.random.default_rng(0))
            slopes, steps = np.array([_POWER_SLOPE]), 20 if self.source else 3
            self._teacher.fit(self._result_rows[fitted], merits[fitted], slopes, steps)
        return self._teacher.means(rows)

    def _since_gain(self) -> int:
        """How many trials have passed since the best time last fell by 2%."""
        to_beat_ms, last = math.inf, 0
        for count, time_ms in enumerate(self._times_ms.tolist(), 1):
            if time_ms < to_beat_ms:
                to_beat_ms, last = time_ms / _GAIN, count
        return len(self.results) - last

    def _patience(self, margins: Floats, is_all_listed: bool) -> float:
        """It grows with the count of candidates that the model expects to gain.

        A model is too sure of itself to be believed alone. ``margins`` are in standard deviations.
        """
        if not self.best:
            return _PATIENCE_WITH_NO_TIME
        closest = np.sort(margins)[:_MAX_HOPES].clip(max=30)
        hopes = float((1 / (1 + np.exp(1.7 * closest))).sum())  # as the normal distribution's tail
        small, large, most = _PATIENCE
        least = min(large, len(self.candidates) / 10) if is_all_listed else large
        return min(most, max(_TRIALS_A_HOPE * hopes, small, least))

    def _note_tried(self, candidate: Candidate) -> str:
        self._tried.add(key := key_of(candidate.config))
        if key in self._places:
            self._taken.add(self._places[key])
        return key

    def _poll(self) -> tuple[list[int], bool]:
        """Outputs' classes in the fair sample, and whether that is still being drawn.

        With no reference, a majority says what is right, and the model's own choices would sway
        it. So once two outputs have differed, some candidates are drawn at random.
        """
        classes: set[int | None] = {None}
        for count, each in enumerate(self.results, 1):
            classes.add(each.output_class)
            if len(classes) > 2:
                drawn = [told.output_class for told in self.results[count : count + 4 * _VOTERS]]
                votes = [number for number in drawn if number is not None][:_VOTERS]
                return votes, len(votes) < _VOTERS and len(drawn) < 4 * _VOTERS
        return [], False

    @functools.cached_property
    def _times_ms(self) -> Floats:
        """Wrong configs are often fast, so whatever the fair sample outvotes counts as failed."""
        voters = self._poll()[0]
        winner, votes = Counter(voters).most_common(1)[0] if voters else (None, 0)
        has_majority = 2 * votes > len(voters)
        return np.array(
            [
                math.inf
                if each.time_ms is None or (has_majority and each.output_class != winner)
                else each.time_ms
                for each in self.results
            ]
        )

    def _leaders(self, count: int) -> list[Candidate]:
        times_ms = self._times_ms
        places = np.argsort(times_ms, kind="stable")[:count]
        return [self.results[each].candidate for each in places if times_ms[each] < math.inf]


def _sample(costs: Floats, count: int, generator: np.random.Generator) -> Any:
    """The places of that many: half have the least costs, and the rest are any others."""
    if len(costs) <= count:
        return np.arange(len(costs))
    order = np.argpartition(costs, count // 2)
    return np.append(order[: count // 2], generator.choice(order[count // 2 :], count // 2, False))
