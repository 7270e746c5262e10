"""The table of kinds, which gives every finding its urgency and its words when it is shown.

A new kind needs a class of facts in ``words``, a row here, and a detector that calls ``finding``.
"""

import contextlib
from dataclasses import dataclass
from typing import Any, get_args

import msgspec

from gpumon.findings.words import candidates, caps, gpus, host, jobs, leaks
from gpumon.findings.words.facts import FindingFacts, Wording
from gpumon.legacy import sentences
from gpumon.protocol.events import Found
from gpumon.protocol.records import Evidence, Remedy
from gpumon.state.findings import Finding, Findings
from gpumon.units import typed_size

_SOON_S = 6 * 3600
_ENDING_S = 5.0


@dataclass(frozen=True)
class Kind:
    forms: Any
    """A class of facts, or a union of them."""
    urgency: int = 0
    is_grave: bool = False
    """Even with no limit in sight."""
    is_incident: bool = False
    """It may be over before anyone looks, and its advice still applies then."""
    is_chronic: bool = False
    """It ends when its job does, and will be back with the job."""
    has_causes: bool = False
    """The memory that each kernel and parameter takes may explain it."""


_LEAKS = leaks.HostLeak | leaks.GpuLeak | leaks.UnownedGpuLeak | leaks.ColumnLeak
KINDS = {
    "oom_kill": Kind(host.OomKill, 80, is_grave=True),
    "runaway": Kind(candidates.Runaway, 70, is_grave=True, is_incident=True, has_causes=True),
    "stall": Kind(candidates.CandidateStall | jobs.JobStall, 60),
    "cap": Kind(caps.CapBreach, 55),
    "leak": Kind(_LEAKS, 50, is_chronic=True, has_causes=True),
    "pressure": Kind(host.NearLimit, 40, has_causes=True),
    "allocator_gap": Kind(leaks.AllocatorGap, 30),
    "gpu_refused": Kind(gpus.GpuRefused, 20),
    "sensor": Kind(gpus.DriverFault | host.UnreadMemory | jobs.NoProbe | jobs.FailedHook, 10),
    "non_finite_loss": Kind(jobs.NonFiniteLoss, is_grave=True),
    "host_bound": Kind(jobs.HostBound),
    "fragmentation": Kind(gpus.Fragmentation),
    "throttled": Kind(gpus.Throttled),
    "orphan": Kind(host.Orphaned),
    "warning": Kind(jobs.ProbeWarning | caps.WorkerKept),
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


def is_grave(each: Finding) -> bool:
    is_soon = each.limit_in_s is not None and each.limit_in_s < _SOON_S
    return is_soon or kind_of(each.found).is_grave


def matters(each: Finding, now_s: float, is_live: bool) -> bool:
    """It holds, or it ended only because its job did."""
    lasted = kind_of(each.found).is_chronic and now_s - each.found.time_s <= _ENDING_S
    return each.found.active or (lasted and not is_live)


def by_urgency(findings: Findings) -> list[Finding]:
    def rank(each: Finding) -> tuple[bool, bool, int, float]:
        urgency = kind_of(each.found).urgency
        return not each.found.active, not is_grave(each), -urgency, each.first_alert_s

    return sorted(findings.values(), key=rank)


def in_words(found: Found, is_past: bool = False) -> Wording:
    """As it is announced, unless it is asked for in the past tense."""
    if facts := _facts_of(found):
        message, advice = facts.words(found, lambda now, then: then if is_past else now)
    elif found.message:
        message, advice = sentences.in_past(found) if is_past else (found.message, found.advice)
    else:
        message = f"{found.series}: {found.kind.replace('_', ' ')}."
        advice = "This release of gpumon cannot describe it. A later one may."
    return Wording(f"{found.part}: {message}" if found.part else message, advice.strip())


def in_hindsight(found: Found, is_live: bool) -> Wording:
    """What to say of a finding now: what happened, once it or its run is over."""
    if is_live and found.active:
        return in_words(found)
    message, advice = in_words(found, is_past=True)
    if found.active and found.remedy and (options := _options(found, found.remedy)):
        advice = f"{advice} To hold it next time: {options}".strip()
    return Wording(message, advice)


def _facts_of(found: Found) -> FindingFacts | None:
    """None for an old run's sentences, and for facts that this release cannot read."""
    if found.facts and found.kind in KINDS:
        with contextlib.suppress(msgspec.ValidationError, UnicodeError):
            stored = found.evidence | found.facts
            facts: FindingFacts = msgspec.convert(stored, kind_of(found).forms)
            return facts
    return None


def _options(found: Found, remedy: Remedy) -> str:
    if remedy.max_gpu_bytes:
        return f"--max-gpu-memory {typed_size(remedy.max_gpu_bytes)}"
    if remedy.max_rss_bytes:
        workers = f"--workers {remedy.workers} " if remedy.workers else ""
        return f"{workers}--max-rss {typed_size(remedy.max_rss_bytes)}"
    if remedy.restart_job:
        return "--restarts N --max-total SIZE"
    return "--max-tasks N" if remedy.restart and kind_of(found).is_chronic else ""
