"""Failures by their cause, and what the configs of each cause share."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from gpumon.protocol.events import Trial
from gpumon.state.failures import MAX_VALUES, FailureGroup, Tally
from gpumon.state.trials import Trials
from gpumon.views import wording

_MAX_KERNELS = 3
"""A cause that more kernels have is told once, for all of them."""
_MAX_CONDITIONS = 3
_CHANCE = 0.05
_COMMON = 0.8
_PREDICTS = 0.75
_TRITONS_RESOURCE = re.compile(r"out of resource: ([a-z ]{1,30})")
_EXCEPTION = re.compile(r"[\w.]{0,60}(?:Error|Exception|Failure|Construct)\b")
_VERBS = {
    "wrong": "gave a wrong result",
    "timeout": "timed out",
    "out_of_memory": "ran out of memory",
}


@dataclass(frozen=True)
class Condition:
    text: str
    tried: int
    """How many of all the trials meet it."""


@dataclass(frozen=True)
class FailedSet:
    count: int
    status: str
    text: str
    """Such as ``212 out of shared memory, all with BLOCK_K ≥ 128``."""
    example: tuple[int, Trial] | None = None
    conditions: tuple[Condition, ...] = ()
    where: str = ""
    """`` in matmul``, if the run has several kernels."""

    @property
    def is_certain(self) -> bool:
        """Whether every trial that met its first condition failed so."""
        return bool(self.conditions) and self.conditions[0].tried == self.count


def _what(trial: Trial) -> str:
    outcome, error = trial.outcome, wording.first_line(trial)
    if outcome.status == "out_of_resources" and (resource := _TRITONS_RESOURCE.search(error)):
        return f"out of {resource[1].strip()}"
    exception = _EXCEPTION.match(error) if outcome.status in ("failed", "crashed") else None
    how = outcome.signal if outcome.status == "crashed" else None
    how = how or (exception and exception[0])
    return _verb(outcome.status) + (f" with {how}" if how else "")


def _verb(status: str) -> str:
    return _VERBS.get(status) or wording.status_label(status)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _condition(name: str, failed: dict[str, int], tried: dict[str, int]) -> Condition | None:
    """The narrowest that is simple to say, and holds for each of the values that failed."""
    ordered = sorted(tried, key=_number)
    if len(failed) > 1 and all(math.isfinite(_number(each)) for each in tried):
        low, high = min(failed, key=_number), max(failed, key=_number)
        within = ordered[ordered.index(low) : ordered.index(high) + 1]
        text = f"{name} ≥ {low}" if high == ordered[-1] else f"{name} ≤ {high}"
        is_tail = high == ordered[-1] or low == ordered[0]
        if is_tail and (len(within) == len(failed) or len(failed) > _MAX_CONDITIONS):
            return Condition(text, sum(tried[each] for each in within))
    if len(failed) > _MAX_CONDITIONS:
        return None
    values = " or ".join(each.strip("'") for each in ordered if each in failed)
    return Condition(f"{name}={values}", sum(tried[each] for each in failed))


def _conditions(group: FailureGroup, tried: Tally) -> list[Condition]:
    """The narrowest that hold for the whole group, alone or together, and hardly by chance."""
    failed, held = group.tally, {}
    varied = {n: each for n, each in tried.value_counts.items() if 1 < len(each) <= MAX_VALUES}
    for name, counts in failed.value_counts.items():
        is_known = (
            sum(counts.values()) == failed.count and counts.keys() <= varied.get(name, {}).keys()
        )
        found = _condition(name, counts, varied[name]) if is_known else None
        if found and found.tried < tried.count:
            held[name] = found

    def predict(names: list[str]) -> bool:
        """Trials are counted by single values, so those that meet several are estimated."""
        share = math.prod(held[name].tried / tried.count for name in names)
        return failed.count >= _PREDICTS * round(share * tried.count, 6)

    def is_unlikely(name: str) -> bool:
        share = held[name].tried / tried.count
        # A config that fails on each of its shapes is one piece of evidence.
        draws = len(group.configs) if name in group.first.candidate.config else failed.count
        return share <= _COMMON and share**draws * len(varied) <= _CHANCE

    names = sorted(held, key=lambda name: held[name].tried)
    if names and held[names[0]].tried == failed.count:
        return [held[names[0]]]
    alone = [name for name in names if is_unlikely(name) or predict([name])]
    if len(group.configs) > 1 and not predict(alone):
        together = (names[:count] for count in range(2, _MAX_CONDITIONS + 1))
        alone = next(filter(predict, together), alone)
    return [held[name] for name in alone[:_MAX_CONDITIONS]]


def _failed_set(group: FailureGroup, where: str, tried: Tally | None, is_whole: bool) -> FailedSet:
    count, first = group.tally.count, group.first
    text = f"{'' if is_whole else 'At least '}{count:,} {_what(first)}{where}"
    conditions = _conditions(group, tried) if tried and is_whole and count > 1 else []
    if conditions:
        text += f", all with {' and '.join(each.text[:120] for each in conditions)}"
        such = conditions[0].tried
        share = "every such trial" if such == count else f"{count:,} of the {such:,} such trials"
        text += "" if conditions[1:] else f" ({share})"
    elif is_whole and count > 1 and len(group.configs) == 1 and first.candidate.config:
        text += ", all with one config"
    status = first.outcome.status
    return FailedSet(count, status, text, (group.number, first), tuple(conditions), where)


def failed_sets(trials: Trials) -> list[FailedSet]:
    """The largest first. Nothing is said of all that failed in one way unless all were counted."""
    if not trials.failed:
        return []
    trials.causes()
    tallies, sets = trials.tallies, []
    has_all = sum(each.count for each in tallies.tried.values()) == sum(trials.statuses.values())
    ungrouped = Counter(trials.statuses | {"ok": 0})
    causes = defaultdict(list)
    for group in tallies.groups:
        causes[group.cause].append(group)
        ungrouped[group.first.outcome.status] -= group.tally.count
    for groups in causes.values():
        for alike in [groups] if len(groups) > _MAX_KERNELS else [[each] for each in groups]:
            group, tried = FailureGroup(alike[0].number, alike[0].first), Tally()
            for each in alike:
                group.merge(each)
                tried.merge(tallies.tried.get(each.first.candidate.kernel, Tally()))
            kernel = f"{len(alike):,} kernels" if alike[1:] else group.first.candidate.kernel
            where = f" in {kernel}" if len(trials.kernels) > 1 and kernel != "unknown" else ""
            is_whole = not ungrouped[group.first.outcome.status]
            sets.append(_failed_set(group, where, tried if has_all else None, is_whole))
    sets.sort(key=lambda each: -each.count)
    grouped = {each.status for each in sets}
    return sets + [
        FailedSet(count, status, f"{count:,} {'more ' * (status in grouped)}{_verb(status)}")
        for status, count in (+ungrouped).most_common()
    ]
