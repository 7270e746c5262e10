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
    """``announce`` is told whose code is about to run, so that a death can be blamed on it."""

    def __init__(
        self, bench: Bench, contenders: list[Contender], announce: Callable[[int | None], None]
    ) -> None:
        self._bench, self._contenders, self._announce = bench, contenders, announce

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
        bench, cases = self._bench, []
        for contender in self._contenders:
            self._announce(contender.id)
            cases.append(bench.prepare(contender.point, {}))
        self._announce(None)
        references = [case.reference for case in cases if case.reference][:1]
        timings = bench.time_in_turns([case.run for case in cases] + references)
        # A set-up may choose a thread count, TF32 or a global, and then the last one decided for
        # all. Where a time has moved, see whether running its own set-up again moves it back.
        moved = [
            (_distance(contender.first_ms, timing.median_ms), index)
            for index, (contender, timing) in enumerate(
                zip(self._contenders, timings, strict=False)
            )
        ][:-1]
        for distance, index in sorted(moved, reverse=True)[:_PROBES]:
            if distance > _DIFFERENT:
                self._announce(self._contenders[index].id)
                before = bench.time(cases[index].run)
                bench.prepare(self._contenders[index].point, {})
                if _distance(before.median_ms, bench.time(cases[index].run).median_ms) > _DIFFERENT:
                    return None
        return timings

    def _apart(self) -> list[Timing]:
        """Set each up afresh for every turn, and hold only one at a time."""
        samples: list[list[float]] = [[] for _ in self._contenders]
        reference: list[float] = []
        for _ in range(_ROUNDS_APART):
            for index, contender in enumerate(self._contenders):
                self._announce(contender.id)
                case = self._bench.prepare(contender.point, {})
                samples[index].append(self._bench.time(case.run).median_ms)
                if index == 0 and case.reference:
                    self._announce(None)
                    reference.append(self._bench.time(case.reference).median_ms)
                del case
        return [Timing(each) for each in (*samples, reference) if each]
