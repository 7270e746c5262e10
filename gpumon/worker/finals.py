"""Checking the finalists again, and timing them and the reference in turns."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gpumon.worker.bench import Bench
from gpumon.worker.channel import Json
from gpumon.worker.search import Point
from gpumon.worker.timing import Timing

_ROUNDS_APART = 5
_PROBES = 2
_DIFFERENT = math.log(1.15)


@dataclass(frozen=True)
class Contender:
    id: int
    point: Point
    first_ms: float


def _distance(one_ms: float, other_ms: float) -> float:
    return abs(math.log(max(one_ms, 1e-9) / max(other_ms, 1e-9)))


class Final:
    """``announce`` is told whose code is about to run, so that a death can be blamed on it.

    All are timed by ``method``, where they can be. ``turns`` has what finalists that are set up one
    at a time have been timed at so far. It is passed on, so that another worker can carry on.
    """

    def __init__(
        self,
        bench: Bench,
        contenders: list[Contender],
        method: str | None,
        turns: list[Json],
        announce: Callable[[int | None, list[Json]], None],
    ) -> None:
        self._bench, self._contenders, self._method = bench, contenders, method
        self._turns = turns
        self._announce: Callable[[int | None], None] = lambda who: announce(who, turns)

    def run(self, apart: bool) -> Json:
        try:
            timings = (None if apart else self._together()) or self._apart()
        except BaseException as error:
            return {"finalists": [], "failure": self._bench.failure(error)}
        pairs = zip(self._contenders, timings, strict=False)
        return {
            "finalists": [{"id": contender.id, **timing.fields()} for contender, timing in pairs],
            "reference_ms": timings[-1].median_ms if len(timings) > len(self._contenders) else None,
        }

    def _together(self) -> list[Timing] | None:
        """Set all up once, and interleave them finely. None if their set-ups affect each other."""
        bench, method, cases = self._bench, self._method, []
        for contender in self._contenders:
            self._announce(contender.id)
            cases.append(bench.prepare(contender.point, {}))
        self._announce(None)
        checked = next((case for case in cases if case.reference), None)
        reference = checked and bench.reference_of(checked)
        timings = bench.time_in_turns([*cases, *filter(None, [reference])], method)
        # A set-up may choose a thread count, TF32 or a global, and then the last one decided for
        # all. Where a time has moved, see whether running its own set-up again moves it back.
        pairs = enumerate(zip(self._contenders[:-1], timings, strict=False))
        moved = [(_distance(each.first_ms, timing.median_ms), n) for n, (each, timing) in pairs]
        for distance, index in sorted(moved, reverse=True)[:_PROBES]:
            if distance > _DIFFERENT:
                self._announce(self._contenders[index].id)
                before = bench.time(cases[index], None, method)
                bench.prepare(self._contenders[index].point, {})
                after = bench.time(cases[index], None, method)
                if _distance(before.median_ms, after.median_ms) > _DIFFERENT:
                    return None
        return timings

    def _apart(self) -> list[Timing]:
        """Set each up afresh for every turn, and hold only one at a time."""
        turns, count = self._turns, len(self._contenders)
        while len(turns) < _ROUNDS_APART * count:
            contender = self._contenders[len(turns) % count]
            self._announce(contender.id)
            turns.append(self._take_turn(contender, with_reference=len(turns) % count == 0))
        timings = [
            Timing([turn["time_ms"] for turn in turns[index::count]], turns[index]["timed_by"])
            for index in range(count)
        ]
        reference = [turn["reference_ms"] for turn in turns if "reference_ms" in turn]
        return [*timings, Timing(reference, "")] if reference else timings

    def _take_turn(self, contender: Contender, with_reference: bool) -> Json:
        case = self._bench.prepare(contender.point, {})
        turn = self._bench.time(case, None, self._method).fields()
        if with_reference and case.reference:
            self._announce(None)
            if reference := self._bench.reference_of(case):
                turn["reference_ms"] = self._bench.time(reference, None, self._method).median_ms
        return turn
