"""What finals and cross-checks have changed in trials that were already recorded.

A journal is never rewritten. Whatever shows a trial passes it through its group's ``Revisions``.
"""

from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from gpumon.protocol.events import Trial
from gpumon.protocol.records import Finalist, Outcome, Ruling

Changes = dict[str, Any]
"""New values for fields of an ``Outcome``."""

_UNTIMED = dict.fromkeys(("time_ms", "spread_ms", "repeats", "timed_by")) | {"cut_short": False}


def of_finalist(finalist: Finalist, before: Outcome) -> Changes:
    first = {"first_ms": before.first_ms or before.time_ms}
    if finalist.time_ms is None:
        status = finalist.status or "failed"
        return first | _UNTIMED | {"status": status, "error": finalist.error}
    timing = {name: getattr(finalist, name) for name in ("time_ms", "spread_ms", "repeats")}
    return first | timing | {"timed_by": finalist.timed_by or before.timed_by, "cut_short": False}


def of_ruling(ruling: Ruling) -> Changes:
    changes = {"checked": True, "cross_checked": True} if ruling.checked else {}
    return changes | (_UNTIMED | {"status": "wrong", "error": ruling.error} if ruling.error else {})


@dataclass
class Revisions:
    """Of one kernel and shape."""

    by_class: dict[int, Changes] = field(default_factory=dict)
    by_id: dict[int, Changes] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.by_class or self.by_id)

    def add(self, later: "Revisions") -> None:
        self.by_class |= later.by_class
        self.by_id |= {key: self.by_id.get(key, {}) | each for key, each in later.by_id.items()}

    def changes(self, candidate_id: int, output_class: int | None) -> Changes:
        of_class = {} if output_class is None else self.by_class.get(output_class, {})
        return of_class | self.by_id.get(candidate_id, {})

    def applied_to(self, trial: Trial) -> Trial:
        changes = self.changes(trial.candidate.id, trial.outcome.output_class)
        known = {name: changes[name] for name in changes.keys() & Outcome.__struct_fields__}
        return replace(trial, outcome=replace(trial.outcome, **known)) if known else trial
