"""The best candidate of each kernel and shape, and whether it is clear of the others."""

import bisect
import math
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gpumon.protocol import Event, Retimed, Trial
from gpumon.records import Candidate, Finalist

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

    @property
    def speedup(self) -> float | None:
        """How many times faster than the reference."""
        if not (self.reference_ms and self.time_ms):
            return None
        return self.reference_ms / max(self.time_ms, 1e-12)

    @property
    def verdict(self) -> str:
        if self.time_ms is None:
            return "the tuner's choice"
        if self.trial.timing == "cached":
            return "from the tuner's cache"
        if self.trial.timing != "measured":
            return f"{self.trial.timing}: not a measure of speed"
        if self.ties:
            return f"ties with {len(self.ties)} other{'s' if len(self.ties) > 1 else ''}"
        return "re-timed" if self.retimed else "best so far"


def within_noise(first: Finalist, second: Finalist) -> bool:
    """Whether two medians differ by under 2%, or under three standard errors."""
    assert first.time_ms is not None and second.time_ms is not None
    # For normal noise, a median's standard error is 0.93 of the interquartile range over root n.
    errors = (
        0.93 * (each.spread_ms or 0) / math.sqrt(each.repeats or 1) for each in (first, second)
    )
    noise_ms = max(_TIE_ERRORS * math.hypot(*errors), _TIE_FLOOR * first.time_ms)
    return abs(first.time_ms - second.time_ms) <= noise_ms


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
        limit_ms = _CLOSE_TO_BEST * (self.best_ms or 0)
        close = sum((trial.outcome.time_ms or 0) <= limit_ms for trial in self.fastest)
        return self.fastest[: min(max(_ALWAYS_FINALISTS, close), _MAX_FINALISTS)]

    def add(self, trial: Trial) -> None:
        self.ok += trial.outcome.status == "ok"
        if trial.outcome.status == "ok" and trial.outcome.time_ms is not None:
            bisect.insort(self.fastest, trial, key=lambda each: each.outcome.time_ms or 0)
            del self.fastest[_KEPT:]
            self.final = None
        elif trial.outcome.status == "ok" and trial.timing != "compile_only":
            self.untimed = trial

    def settle(self, final: Retimed) -> None:
        """A finalist with an error is out, and the rest must then be compared without it."""
        rejected = {each.id for each in final.finalists if each.time_ms is None}
        self.fastest = [trial for trial in self.fastest if trial.candidate.id not in rejected]
        self.final = None if rejected else final
        if self.final:  # none need step up now, and they would be most of a shard's overview
            del self.fastest[_MAX_FINALISTS:]

    def winner(self) -> Winner | None:
        trials = {trial.candidate.id: trial for trial in self.fastest}
        timed = [each for each in self.final.finalists if each.id in trials] if self.final else []
        if self.final and timed:
            best, *others = sorted(timed, key=lambda each: each.time_ms or 0)
            ties = [trials[other.id] for other in others if within_noise(best, other)]
            trial, reference_ms = trials[best.id], self.final.reference_ms
            time_ms = best.time_ms or 0
            return Winner(trial, time_ms, best.spread_ms, True, reference_ms, ties, self.device)
        if not self.fastest:
            return Winner(self.untimed, None, None, device=self.device) if self.untimed else None
        trial = self.fastest[0]
        return Winner(trial, self.best_ms or 0, trial.outcome.spread_ms, device=self.device)


class Groups(dict[str, Group]):
    def of(self, member: Candidate | Retimed, device: str | None = None) -> Group:
        key = group_key(member.kernel, member.shape, device)
        if key not in self:
            self[key] = Group(member.kernel, member.shape, device=device)
        return self[key]

    def apply(self, event: Event, device: str | None = None) -> None:
        if isinstance(event, Trial):
            self.of(event.candidate, device).add(event)
        elif isinstance(event, Retimed):
            self.of(event, device).settle(event)
