"""The table of kinds, which gives every finding its level, its urgency and its words.

A new kind needs a class of facts in ``words``, a row here, and a detector that calls ``finding``.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

import msgspec

from gpumon.findings.words import candidates, caps, endings, gpus, host, jobs, leaks, stalls
from gpumon.findings.words.facts import FindingFacts, Wording
from gpumon.findings.words.holdings import HandleLeak, SharedLeak
from gpumon.findings.words.regions import region_advice
from gpumon.leaks import room
from gpumon.legacy import sentences
from gpumon.protocol.endings import Survivor
from gpumon.protocol.events import Found, Level
from gpumon.protocol.records import Evidence
from gpumon.state.findings import Finding, Findings

MAX_PIDS = 16
"""A leak whose evidence names this many processes may be of more."""
_NEARLY_FULL = 0.95
_ENDING_S = 5.0


@dataclass(frozen=True)
class Kind:
    forms: Any
    """A class of facts, or a union of them."""
    urgency: int = 0
    """Orders findings of one level that are as far from doing harm."""
    level: Level | Callable[[Found], bool] = "note"
    """Or a rule for when it is an alarm. A detector that knows more sets ``Found.level``."""
    is_said: bool | Callable[[Found], bool] = False
    """The terminal has it even as a note, as when gpumon is not doing what it was asked to."""
    is_incident: bool = False
    """It may be over before anyone looks, and its advice still applies then."""
    is_chronic: bool = False
    """It ends when its job does, and will be back with the job."""
    has_causes: bool = False
    """The memory that each kernel and parameter takes may explain it."""
    health: tuple[str, str] | None = None
    """What a list of runs calls one that has it, and one that had it at its end."""


def _share_held(pressure: Found) -> float:
    facts = _facts_of(pressure)
    return facts.total_bytes / max(1, facts.limit_bytes) if isinstance(facts, host.NearLimit) else 0


def _is_out_of_room(pressure: Found) -> bool:
    """Where gpumon frees memory by itself, only passing the limit is a threat."""
    is_rescued = pressure.facts.get("at_limit") in ("guard", "restart")
    return _share_held(pressure) >= (1 if is_rescued else _NEARLY_FULL)


def _fills_soon(growth: Found) -> bool:
    """For an old run, which has only its last forecast to go by."""
    since_s = growth.evidence.get("since_s")
    if growth.forecast is None or growth.facts.get("sweep_ends_in_s"):
        return False
    age_s = growth.time_s - since_s if isinstance(since_s, int | float) else 0
    left_s = harm_in_s(growth)
    return age_s >= room.SHARE * (age_s + left_s) or room.has_lasted(age_s, left_s)


def _holds_a_gpu(orphans: Found) -> bool:
    return "gpu_bytes" in orphans.evidence


_LEAKS = leaks.HostLeak | leaks.GpuLeak | leaks.UnownedGpuLeak | leaks.ColumnLeak | SharedLeak
_LEAKING = ("leaking", "leaked")
KINDS = {
    "died": Kind(endings.Died, 90, "alarm"),
    "oom_kill": Kind(host.OomKill, 80, "alarm", health=("OOM kill", "OOM kill")),
    "runaway": Kind(
        candidates.Runaway, 70, is_incident=True, has_causes=True, health=("runaway",) * 2
    ),
    "stall": Kind(stalls.Stall, 60, "alarm", health=("hung", "hung")),
    "cap": Kind(caps.CapBreach, 55, is_said=True, health=("over a cap", "over a cap")),
    "leak": Kind(_LEAKS, 50, _fills_soon, is_chronic=True, has_causes=True, health=_LEAKING),
    "handle_leak": Kind(HandleLeak, 48, is_chronic=True, health=_LEAKING),
    "pressure": Kind(
        host.NearLimit, 40, _is_out_of_room, has_causes=True, health=("near its limit",) * 2
    ),
    "allocator_gap": Kind(leaks.AllocatorGap, 30, _fills_soon, health=_LEAKING),
    "gpu_refused": Kind(gpus.GpuRefused, 20, is_said=True),
    "sensor": Kind(
        gpus.DriverFault | host.UnreadMemory | jobs.NoProbe | jobs.FailedHook, 10, is_said=True
    ),
    "non_finite_loss": Kind(jobs.NonFiniteLoss, 45, "alarm", health=("diverged", "diverged")),
    "host_bound": Kind(jobs.HostBound),
    "fragmentation": Kind(gpus.Fragmentation),
    "throttled": Kind(gpus.Throttled),
    "orphan": Kind(host.Orphaned | endings.LeftOnGpu, is_said=_holds_a_gpu),
    "warning": Kind(jobs.ProbeWarning | caps.WorkerKept, is_said=True),
}
_UNKNOWN = Kind(None)
_KIND_NAMES = {
    form: name for name, kind in KINDS.items() for form in get_args(kind.forms) or [kind.forms]
}


def kind_of(found: Found) -> Kind:
    return KINDS.get(found.kind, _UNKNOWN)


def finding(
    series: str, facts: FindingFacts, evidence: Evidence | None = None, **fields: Any
) -> Found:
    """The event for these facts, with any more evidence and other ``fields`` of ``Found``."""
    listed = {name: getattr(facts, name) for name in facts.EVIDENCE} | (evidence or {})
    stored = msgspec.json.decode(msgspec.json.encode(facts))  # as a reader of the journal has them
    rest = {name: each for name, each in stored.items() if name not in listed}
    return Found(0, _KIND_NAMES[type(facts)], series, evidence=listed, facts=rest, **fields)


def is_said(found: Found) -> bool:
    rule = kind_of(found).is_said
    return rule(found) if callable(rule) else rule


def left_on_gpu(survivors: tuple[Survivor, ...]) -> Found:
    evidence: Evidence = {"gpu_bytes": sum(each.gpu_bytes for each in survivors)}
    pid = max(survivors, key=lambda each: each.gpu_bytes).pid
    return finding("GPU memory", endings.LeftOnGpu(survivors), evidence, pid=pid)


def level_of(found: Found) -> Level:
    level = found.level or kind_of(found).level
    if callable(level):
        return "alarm" if level(found) else "note"
    return level


def is_in_doubt(found: Found) -> bool:
    """Whether it is growth that may yet be only warm-up."""
    return isinstance(facts := _facts_of(found), leaks.GrowthFacts) and facts.is_in_doubt(found)


def is_alarm(each: Finding) -> bool:
    return level_of(each.found) == "alarm"


def first_alarm_s(each: Finding) -> float | None:
    """A release that had no levels alerted at the first verdict."""
    is_old = each.found.level is None
    return each.first_alert_s if is_old and is_alarm(each) else each.found.alarm_s


def harm_in_s(found: Found) -> float:
    """0 if the harm is being done, and infinite if none is in sight."""
    if found.forecast:
        return found.forecast.reached_in_s(found.forecast.bytes_per_s)
    return 0 if kind_of(found).level == "alarm" or _share_held(found) >= 1 else math.inf


def matters(each: Finding, now_s: float, is_live: bool) -> bool:
    """It holds, or it ended only because its job did."""
    lasted = kind_of(each.found).is_chronic and now_s - each.found.time_s <= _ENDING_S
    return each.found.active or (lasted and not is_live and not each.found.has_levelled)


def by_urgency(findings: Findings) -> list[Finding]:
    """Alarms that hold come first, the one that will do harm soonest at their head."""

    def rank(each: Finding) -> tuple[bool, bool, float, int, float]:
        found = each.found
        left_s, urgency = harm_in_s(found) if found.active else 0, kind_of(found).urgency
        return not found.active, not is_alarm(each), left_s, -urgency, each.first_alert_s

    return sorted(findings.values(), key=rank)


def in_words(found: Found, is_past: bool = False) -> Wording:
    """As it is announced, unless it is asked for in the past tense."""
    if facts := _facts_of(found):
        message, advice = facts.words(found, lambda now, then: then if is_past else now)
        advice = region_advice(found) + advice
    elif found.message:
        message, advice = sentences.in_past(found) if is_past else (found.message, found.advice)
    else:
        message = f"{found.series}: {found.kind.replace('_', ' ')}."
        advice = "This release of gpumon cannot describe it. A later one may."
    return Wording(f"{found.part}: {message}" if found.part else message, advice.strip())


def in_hindsight(found: Found, is_live: bool) -> Wording:
    """What to say of a finding now: what happened, once it or its run is over."""
    return in_words(found, is_past=not (is_live and found.active))


def _facts_of(found: Found) -> FindingFacts | None:
    """None for an old run's sentences, and for facts that this release cannot read."""
    if found.facts and found.kind in KINDS:
        with contextlib.suppress(msgspec.ValidationError, UnicodeError):
            stored = found.evidence | found.facts
            facts: FindingFacts = msgspec.convert(stored, kind_of(found).forms)
            return facts
    return None
