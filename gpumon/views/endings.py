"""How a run ended, whichever release recorded it."""

from typing import Any

import msgspec

from gpumon.findings.kinds import in_words
from gpumon.findings.words.endings import describe
from gpumon.legacy import sentences
from gpumon.protocol import endings
from gpumon.protocol.endings import RunEnding
from gpumon.protocol.events import Found
from gpumon.runlog.source import Origin
from gpumon.state.run import RunState


def ending_of(state: RunState) -> RunEnding | None:
    """None while the run is live."""
    if state.is_live or state.status.ending:
        return state.status.ending
    return sentences.ending_of(state.status, state.exit_code)


def standing(state: RunState) -> str:
    ending = ending_of(state)
    return endings.standing(state.state, ending.cause if ending else None)


def _death(state: RunState) -> Found | None:
    died = state.findings.get(("died", "Run"))
    return died.found if died and died.found.active else None


def reason(state: RunState) -> str | None:
    """To show beside the findings, of which one may say it better."""
    return None if _death(state) else state.status.reason


def in_full(state: RunState) -> str | None:
    """To show in place of that finding."""
    death = _death(state)
    return " ".join(in_words(death)).strip() if death else state.status.reason


def reported(origin: Origin, state: RunState) -> dict[str, Any] | None:
    if (ending := ending_of(state)) is None:
        return None
    is_file = origin.id is None and not state.parts and ending == RunEnding("finished")
    facts = msgspec.structs.asdict(ending)
    del facts["reason"]
    facts["survivors"] = [msgspec.structs.asdict(each) for each in ending.survivors]
    return facts | {"message": "The file was read to its end." if is_file else describe(ending)}
