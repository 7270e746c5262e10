"""A run in a word and a sentence, for lists of runs."""

from typing import NamedTuple

from gpumon.findings.kinds import (
    by_urgency,
    in_words,
    is_alarm,
    is_in_doubt,
    kind_of,
    level_of,
    matters,
)
from gpumon.findings.words.endings import describe
from gpumon.protocol.endings import RunEnding
from gpumon.state.findings import Findings
from gpumon.state.header import Header

_MAX_MESSAGE = 300


class Health(NamedTuple):
    word: str | None
    level: str | None
    message: str | None


def health_of(run: Header, findings: Findings) -> Health:
    """By its most urgent finding. The message is of its ending, unless it simply finished."""
    is_live, ending = run.is_live, run.status.ending
    said = describe(ending) if ending and ending.cause != "finished" else run.status.reason
    if ending and ending.cause in ("stopped", "detached"):
        said = describe(RunEnding(ending.cause, ending.reason))
    word, level = "healthy" if is_live else None, None
    for each in by_urgency(findings):
        found, words = each.found, kind_of(each.found).health
        words = ("growing", "grew") if is_in_doubt(found) else words
        words = ("stalled",) * 2 if found.kind == "stall" and not is_alarm(each) else words
        is_telling = words or (is_alarm(each) and found.kind != "died")
        if is_telling and matters(each, run.time_s, is_live):
            word, level = words[not is_live] if words else found.kind, level_of(found)
            said = said or in_words(found, is_past=not is_live).message
            break
    return Health(word, level, said and said.partition("\n")[0][:_MAX_MESSAGE])
