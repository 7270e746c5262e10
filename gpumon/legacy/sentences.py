"""The one reader of gpumon's own sentences, for runs that hold them in place of facts and codes.

These rules match the wording of the releases that stored sentences, so they never change.
"""

import re
from typing import Any

from gpumon.protocol.endings import RunEnding
from gpumon.protocol.events import Found, Notice, StateChanged

_Rules = tuple[tuple[str, str], ...]

_FINDINGS = (
    "leak pressure runaway stall allocator_gap fragmentation throttled gpu_refused oom_kill "
    "orphan sensor host_bound non_finite_loss warning"
)
_FORECAST = r" At this rate, (.+) reaches (its limit of .+?) in (.+)\.$"
_AT_LIMIT = (r" is (at its limit of [^.]+(?:\.\d[^.]*)?\.)$", r" was \1")
_MESSAGES: dict[str, _Rules] = {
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


def in_past(found: Found) -> tuple[str, str]:
    """The message and the advice, which were stored in the present tense."""
    outlook = r" At that rate, \1 would have reached \2 in another \3." if found.active else ""
    message = _rewrite(found.message, (*_MESSAGES.get(found.kind, ()), (_FORECAST, outlook)))
    return message, _rewrite(found.advice, _ADVICE)


def forecast_in_past(message: str) -> str:
    """For the row that announced a finding, which every release stores as it was said."""
    message = re.sub(r" The sweep \w+ end first, .*", "", message)
    forecast = r" (?:At this rate|If it goes on), (.+) reaches (.+?) in (.+)\.$"
    return re.sub(forecast, r" At that rate, \1 would have reached \2 in \3.", message)


def state_code(status: StateChanged) -> str | None:
    if status.code or not status.reason:
        return status.code
    if status.reason == "The backend died. Everything that it recorded is kept.":
        return "backend_died"
    return "needs_allow_changes" if "--allow-changes" in status.reason else None


def ending_of(status: StateChanged, exit_code: int | None) -> RunEnding:
    """For a run that stored none."""
    if status.reason == "gpumon detached, and the job was left as it was.":
        return RunEnding("detached")
    if status.state == "failed" and exit_code:
        cause, code = ("signal", None) if exit_code < 0 else ("exit_code", exit_code)
        return RunEnding(cause, status.reason, code)
    if status.state == "interrupted":
        return RunEnding("signal" if "SIG" in (status.reason or "") else "lost", status.reason)
    return RunEnding(status.state, status.reason)


def notice_code(notice: Notice) -> str | None:
    return notice.code or ("on_request" if notice.reason == "on request" else None)


def add_facts_to_event_row(row: dict[str, Any]) -> None:
    """A table that was exported with no ``series`` and ``cause`` has them only in its sentences."""
    first_sentence, _, rest = str(row.get("message")).partition(". ")
    row["cause"], kind = rest or None, str(row.get("kind"))
    if kind in _FINDINGS.split() and row.get("reason") == kind.replace("_", " "):
        row["series"] = first_sentence.partition(" leak")[0][:80]


def _rewrite(text: str, rules: _Rules) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text, count=1)
    return text


def tells_of_loss(note: str) -> bool:
    """An older host sends what it could not read among its other notes."""
    losses = r"The rest of the run is whole|damaged line\(s\) of the journal|could not read all of"
    return bool(re.search(losses, note))
