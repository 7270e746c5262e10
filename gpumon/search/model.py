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
        self._asked: List | None = None
        self._end = self._slow_lists = self._listed_at = 0

    def tell(self, told: Told) -> None:
        self._study_of(told.candidate, told.source).tell(told)

    def offer(self, listed: Listed) -> list[Candidate]:
        if self._asked and not self._asked.near:
            self._position, self._end = listed.position, listed.end
            self._slow_lists += len(listed.candidates) < BATCH
        for candidate in listed.candidates:
            self._study_of(candidate, "").offer(candidate)
        self.has_found_any |= bool(listed.candidates)
        self._asked = None
        return []

    def ask(self) -> Candidate | List | None:
        if self._asked or self.end:
            return None
        own = [each for each in self._studies.values() if not each.source]
        spent = sum(each.spent for each in own)
        unfinished = [each for each in own if each.has_untried]
        if spent >= self._max_trials:
            self.left, self.end = 0, "trials"
        elif self._position is not None and (not unfinished or self._lists_more(own, spent)):
            self._asked, self._listed_at = List(self._position, BATCH), spent
            return self._asked
        elif not unfinished:
            self.left, self.end = 0, "exhausted"
        elif asked := self._choose(unfinished):
            return asked
        elif not any(each.pending for each in own):
            self.left, self.end = 0, "converged"
        return None

    def _lists_more(self, own: list[Study], spent: int) -> bool:
        """All at first, unless ``where`` makes that slow. Then some now and then."""
        count = sum(len(each.candidates) for each in own)
        is_listable = count * self._end <= _MAX_LISTED * (self._position or 0)
        has_room = count < min(
            _MAX_LISTED, math.inf if is_listable else _SAMPLED + BATCH * len(own)
        )
        is_due = self._slow_lists < _SLOW_LISTS or spent >= self._listed_at + _TRIALS_A_LIST
        return has_room and is_due

    def _choose(self, studies: list[Study]) -> Candidate | List | None:
        """With trials or time to spend, those that have converged go on when all have."""
        for study in sorted(studies, key=lambda each: (each.has_converged, each.spent)):
            if study.has_converged and self._stops_itself:
                break
            teachers = self._teachers_of(study)
            if self._position is not None and (centre := study.next_centre(teachers)):
                self._asked = List(0, BATCH, replace(centre, id=study.candidates[0].id))
                return self._asked
            if self._keeps_first and not study.spent:
                return study.take(0)
            generator = np.random.default_rng([self._seed, study.spent, len(study.candidates)])
            place = study.choose(self._encoder_of(study.kernel), teachers, generator)
            if not (study.has_converged and self._stops_itself):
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
