"""The search that learns: it tries the candidate that may well be the fastest, until none is.

It is pure, and needs NumPy. A backend runs it in a process of its own.
"""

import math
from collections import Counter, defaultdict

import numpy as np
from msgspec.structs import replace

from gpumon.protocol.records import Candidate
from gpumon.search.features import Encoder
from gpumon.search.grid import BATCH
from gpumon.search.strategy import List, Listed, Strategy, Told
from gpumon.search.study import Study, key_of

_MAX_LISTED = 32_768
_SAMPLED = 4096
"""Of a space that is too large to list. What is near its leaders is listed later."""
_SLOW_LISTS = 3
_MAX_BARREN_LISTS = 30
"""In a row. A worker spends up to a second on each."""
_TRIALS_A_LIST = 4
_MAX_TEACHERS = 3
_LEAST_LESSONS = 4


class Model(Strategy):
    """Kernels and shapes take turns. Each is a ``Study``, and so is each of a warm start's."""

    def __init__(
        self, seed: int, max_trials: int | None, stops_itself: bool, keeps_first: bool = False
    ) -> None:
        """With ``keeps_first``, the candidate that is listed first is tried first."""
        self._seed, self._max_trials = seed, max_trials or math.inf
        self._stops_itself, self._keeps_first = stops_itself, keeps_first
        self._studies: dict[str, Study] = {}
        self._by_kernel: defaultdict[str, list[Study]] = defaultdict(list)
        self._encoders: dict[str, Encoder] = {}
        self._position: int | None = 0
        self._skipped_from: int | None = None
        self._asked: List | None = None
        self._end = self._slow_lists = self._barren_lists = self._listed_at = 0

    def tell(self, told: Told) -> None:
        self._study_of(told.candidate, told.source).tell(told)

    def offer(self, listed: Listed) -> list[Candidate]:
        new = sum(self._study_of(each, "").offer(each) for each in listed.candidates)
        if self._asked and not self._asked.near:
            self._position, self._end = listed.position, listed.end
            self._slow_lists += len(listed.candidates) < BATCH
            self._barren_lists = 0 if new else self._barren_lists + 1
        self.has_found_any |= bool(listed.candidates)
        self._asked = None
        return []

    def ask(self) -> Candidate | List | None:
        if self._asked or self.end:
            return None
        own = [each for each in self._studies.values() if not each.source]
        spent = sum(each.spent for each in own)
        unfinished = [each for each in own if each.has_untried]
        if not unfinished and self._skipped_from is not None:
            self._position, self._skipped_from = self._skipped_from, None
        may_list = self._position is not None and (
            not unfinished or self._barren_lists < _MAX_BARREN_LISTS
        )
        is_due = self._slow_lists < _SLOW_LISTS or spent >= self._listed_at + _TRIALS_A_LIST
        if spent >= self._max_trials:
            self.left, self.end = 0, "trials"
        elif not (may_list and is_due) and (asked := self._choose(unfinished)):
            return asked
        elif may_list:  # all at first, unless `where` makes that slow; then some now and then
            self._asked, self._listed_at = self._next_list(own), spent
            return self._asked
        elif not unfinished:
            self.left, self.end = 0, "exhausted"
        elif not any(each.pending for each in own):
            self.left, self.end = 0, "converged"
        return None

    @property
    def _is_all_listed(self) -> bool:
        return self._position is None and self._skipped_from is None

    def _next_list(self, own: list[Study]) -> List:
        """It skips those that have enough, so that one which `where` seldom allows is found too."""
        position, count = self._position or 0, sum(len(each.candidates) for each in own)
        is_listable = self._skipped_from is None and count * self._end <= _MAX_LISTED * position
        room = math.inf if is_listable else min(_MAX_LISTED, _SAMPLED + BATCH * len(own))
        skip = [
            each.candidates[0].id
            for each in own
            if each.has_untried
            and (self._is_settled(each) or len(each.candidates) * len(own) >= room)
        ]
        if skip and self._skipped_from is None:
            self._skipped_from = position
        return List(position, BATCH, skip=skip)

    def _is_settled(self, study: Study) -> bool:
        return study.has_converged and self._stops_itself

    def _choose(self, studies: list[Study]) -> Candidate | List | None:
        """With trials or time to spend, those that have converged go on when all have."""
        for study in sorted(studies, key=lambda each: (each.has_converged, each.spent)):
            if self._is_settled(study):
                break
            teachers = self._teachers_of(study)
            if not self._is_all_listed and (centre := study.next_centre(teachers)):
                self._asked = List(0, BATCH, replace(centre, id=study.candidates[0].id))
                return self._asked
            if self._keeps_first and not study.spent:
                return study.take(0)
            generator = np.random.default_rng([self._seed, study.spent, len(study.candidates)])
            encoder = self._encoder_of(study.kernel)
            place = study.choose(encoder, teachers, generator, self._is_all_listed)
            if not self._is_settled(study):
                return study.take(place)
        return None

    def _study_of(self, candidate: Candidate, source: str) -> Study:
        key = f"{source} {candidate.kernel} {key_of(candidate.shape)}"
        if key not in self._studies:
            self._studies[key] = Study(candidate.kernel, candidate.shape, source)
            self._by_kernel[candidate.kernel].append(self._studies[key])
        return self._studies[key]

    def _encoder_of(self, kernel: str) -> Encoder:
        """Made anew if a slow listing has found much more since."""
        studies, encoder = self._by_kernel[kernel], self._encoders.get(kernel)
        if not encoder or sum(len(e.candidates) for e in studies) > 2 * encoder.sample_size:
            configs = [each.config for study in studies for each in study.candidates]
            self._encoders[kernel] = Encoder(configs)
        return self._encoders[kernel]

    def _teachers_of(self, study: Study) -> list[Study]:
        """The nearest shapes that have something to teach, of each source before any's second."""
        others = (e for e in self._by_kernel[study.kernel] if e is not study and e.best)
        able = [each for each in others if each.source or len(each.results) >= _LEAST_LESSONS]
        able.sort(key=lambda each: (study.distance_to(each), -len(each.results)))
        seen: Counter[str] = Counter()
        turns = {}
        for each in able:
            turns[each] = seen[each.source]
            seen[each.source] += 1
        return sorted(able, key=turns.__getitem__)[:_MAX_TEACHERS]
