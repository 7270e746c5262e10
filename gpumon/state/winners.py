"""The best candidate of each kernel and shape, and whether it is clear of the others."""

import bisect
import math
from collections import UserDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from gpumon.protocol.events import Event, Retimed, Trial
from gpumon.protocol.metrics import is_noisy
from gpumon.protocol.records import Candidate, Finalist

_TIE_FLOOR = 0.02
_TIE_ERRORS = 3
_ALWAYS_FINALISTS = 3
_MAX_FINALISTS = 6
_CLOSE_TO_BEST = 1.15
_KEPT = 32  # the finalists, and those who step up when one fails its second check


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


def _is_disturbed(trial: Trial) -> bool:
    return bool(trial.contended or trial.throttled)


def _leaders(trials: list[Trial]) -> list[Trial]:
    close = sum(_time_ms(trial) <= _CLOSE_TO_BEST * _time_ms(trials[0]) for trial in trials)
    return trials[: min(max(_ALWAYS_FINALISTS, close), _MAX_FINALISTS)]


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

    @property
    def key(self) -> str:
        return group_key(self.kernel, self.shape, self.device)

    @property
    def best_ms(self) -> float | None:
        return self.fastest[0].outcome.time_ms if self.fastest else None

    @property
    def needs_final(self) -> bool:
        return self.final is None and any(each.timing == "measured" for each in self.fastest)

    def finalists(self) -> list[Trial]:
        """A disturbed timing says little beside a clean one, so each kind sends its own."""
        kinds = ([t for t in self.fastest if _is_disturbed(t) == kind] for kind in (False, True))
        chosen = [trial for trials in kinds if trials for trial in _leaders(trials)]
        return sorted(chosen, key=_time_ms)

    def add(self, trial: Trial) -> None:
        self.ok += trial.outcome.status == "ok"
        if trial.outcome.status == "ok" and trial.outcome.time_ms is not None:
            bisect.insort(self.fastest, trial, key=_time_ms)
            if len(self.fastest) > _KEPT:  # the slowest goes, of a kind that has enough
                kind = _is_disturbed(self.fastest[-1])
                kind ^= sum(_is_disturbed(each) == kind for each in self.fastest) <= _MAX_FINALISTS
                last = next(
                    n for n in range(_KEPT, -1, -1) if _is_disturbed(self.fastest[n]) == kind
                )
                del self.fastest[last]
            self.final = None
        elif trial.outcome.status == "ok" and trial.timing != "compile_only":
            self.untimed = trial

    def settle(self, final: Retimed) -> None:
        """A finalist with an error is out, and the rest must then be compared without it."""
        rejected = {each.id for each in final.finalists if each.time_ms is None}
        self.fastest = [trial for trial in self.fastest if trial.candidate.id not in rejected]
        self.final = None if rejected else final
        if self.final:  # none need step up now, and they would be most of a shard's overview
            timed = {each.id for each in final.finalists}
            late = (each for each in self.fastest[_MAX_FINALISTS:] if each.candidate.id in timed)
            self.fastest = [*self.fastest[:_MAX_FINALISTS], *late]

    def winner(self) -> Winner | None:
        trials = {trial.candidate.id: trial for trial in self.fastest}
        timed = [each for each in self.final.finalists if each.id in trials] if self.final else []
        if self.final and timed:
            best, *others = sorted(timed, key=lambda each: each.time_ms or 0)
            ties = [trials[other.id] for other in others if within_noise(best, other)]
            trial, reference_ms = trials[best.id], self.final.reference_ms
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
        entrants.sort(key=lambda each: each[0])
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
            merged.final = replace(final, finalists=finalists_kept)
        merged.fastest.sort(key=lambda trial: trial.outcome.time_ms or 0)
        return merged


class Groups(UserDict[str, Group]):
    def of(self, member: Candidate | Retimed, device: str | None = None, key: str = "") -> Group:
        key = key or group_key(member.kernel, member.shape, device)
        if key not in self.data:
            self.data[key] = Group(member.kernel, member.shape, device=device)
        return self.data[key]

    def apply(self, event: Event, device: str | None = None) -> None:
        if isinstance(event, Trial):
            self.of(event.candidate, device).add(event)
        elif isinstance(event, Retimed):
            self.of(event, device).settle(event)
