"""Findings as history. They are recorded in the present tense, with a forecast and a remedy.

Stored runs hold only those sentences, so these rules must go on matching the released wording.
"""

import re

import msgspec

from gpumon.protocol.events import Found
from gpumon.protocol.records import FindingKind, Remedy
from gpumon.units import typed_size

_Rules = tuple[tuple[str, str], ...]

_FORECAST = r" At this rate, (.+) reaches (its limit of .+?) in (.+)\.$"
_AT_LIMIT = (r" is (at its limit of [^.]+(?:\.\d[^.]*)?\.)$", r" was \1")
_MESSAGES: dict[FindingKind, _Rules] = {
    "leak": ((r" leaks? (?=[\d.]+ \w+ an hour)", " leaked "), _AT_LIMIT),
    "allocator_gap": (
        (
            r"wait for another stream hold (.+?), and grow ",
            r"waited for another stream held \1, and grew ",
        ),
        _AT_LIMIT,
    ),
    "fragmentation": (
        ("reserves is in fragments that it cannot", "reserved was in fragments that it could not"),
    ),
    "throttled": ((" is slowed by: ", " was slowed by: "),),
    "runaway": ((r" has taken ([\d.]+ \w+) so far, in ", r" had taken \1, in "),),
    "stall": (
        (r"^(.+? \(PID \d+\)) has been on ", r"\1 was on "),
        (", where one usually takes ", ", where one usually took "),
        ("^The job has made no ", "The job made no "),
        (r" is all that is busy\.$", " was all that was busy."),
        (r" is (idle|busy, at \d+% of a core)\.$", r" was \1."),
    ),
    "oom_kill": ((" killer has ended ", " killer ended "),),
    "host_bound": (("^Python takes ", "Python took "),),
    "non_finite_loss": (("^The loss is not ", "The loss was not "),),
}
_ADVICE: _Rules = (
    (r" ?The sweep should end first, in [^.]+\.", ""),
    (r" holds it, so nothing needs doing\.", " held it."),
    (r" ?A restart frees it( with its worker)?\.", ""),
    (r" ?A cap of .+ fits this (machine|GPU)\.", ""),
    (r" ?Stop the run, and resume it\.", ""),
    (r" ?Restarting the job frees it, and its finished candidates are not run again\.", ""),
    (r"The timeout ends it after .+, and tuning goes on\.", ""),
    (r"explains it\. Restarting the workers ends what they started\.", "explained it."),
    (r"Each restart frees it", "Each restart freed it"),
    (r" ?The guard restarts a worker before the GPU fills\.", ""),
    (r"More is taken outside", "More was taken outside"),
    (r"^Live tensors grow:", "Live tensors grew:"),
    (r"^PyTorch's cache grows,", "PyTorch's cache grew,"),
    (r"^It is (not listed|outside)", r"It was \1"),
    (r", so restarting its workers may not help", ""),
    (r", or restart the workers\.", "."),
    (r"^Times taken now ", "Times taken then "),
    (r"^Later steps are ", "Later steps were "),
    (r"^A compile may be running away", "A compile may have run away"),
    (r"The guard is off", "The guard was off"),
)


def retold(found: Found, is_live: bool) -> Found:
    """What to say of a finding now: what happened, once it or its run is over."""
    if is_live and found.active:
        return found
    outlook = r" At that rate, \1 would have reached \2 in another \3." if found.active else ""
    message = _rewrite(found.message, (*_MESSAGES.get(found.kind, ()), (_FORECAST, outlook)))
    advice = _rewrite(found.advice, _ADVICE)
    if found.active and found.remedy and (options := _options(found, found.remedy)):
        advice += f" To hold it next time: {options}"
    return msgspec.structs.replace(found, message=message, advice=advice.strip())


def _rewrite(text: str, rules: _Rules) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text, count=1)
    return text


def _options(found: Found, remedy: Remedy) -> str:
    if remedy.max_gpu_bytes:
        return f"--max-gpu-memory {typed_size(remedy.max_gpu_bytes)}"
    if remedy.max_rss_bytes:
        workers = f"--workers {remedy.workers} " if remedy.workers else ""
        return f"{workers}--max-rss {typed_size(remedy.max_rss_bytes)}"
    if remedy.restart_job:
        return "--restarts N --max-total SIZE"
    return "--max-tasks N" if remedy.restart and found.kind == "leak" else ""
