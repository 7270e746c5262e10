"""Failed trials by their cause, and how often each value of a parameter was tried and failed."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gpumon import redact
from gpumon.protocol.events import Trial
from gpumon.protocol.records import Candidate

MAX_VALUES = 64
"""A parameter with more values than this is an index, and its counts are not whole."""
_MAX_GROUPS = 200
_MAX_CONFIGS = 16
_PARTICULARS = re.compile(r"""\b\d[\w.,+-]*( ?[KMGT]i?B| bytes)?|'[^']*'|"[^"]*\"""")


def _is_secret(name: str, text: str) -> bool:
    return text.startswith(("'", '"', "[", "{")) and redact.is_secret_item([name], text[1:-1])


@dataclass
class Tally:
    count: int = 0
    value_counts: dict[str, dict[str, int]] = field(default_factory=dict)
    """By name, of a config's or a shape's, and then by the value's ``repr``."""

    def add(self, candidates: Sequence[Candidate]) -> None:
        texts = defaultdict(list)
        for each in candidates:
            for name, value in (each.shape | each.config).items():
                texts[name].append(repr(value))
        self.merge(Tally(len(candidates), {name: Counter(each) for name, each in texts.items()}))

    def merge(self, other: "Tally") -> None:
        self.count += other.count
        for name, counts in other.value_counts.items():
            sums = self.value_counts.setdefault(name, {})
            for text, count in counts.items():
                # As a key, a value that only its name shows to be a secret would not be hidden.
                if len(sums) <= MAX_VALUES and (text in sums or not _is_secret(name, text)):
                    sums[text] = sums.get(text, 0) + count


@dataclass
class FailureGroup:
    """One kernel's trials whose errors differ only in their numbers and quoted names."""

    number: int
    first: Trial
    tally: Tally = field(default_factory=Tally)
    configs: list[int] = field(default_factory=list)
    """Checksums of the first few that differ."""

    @property
    def cause(self) -> str:
        return cause_of(self.first)

    def merge(self, other: "FailureGroup") -> None:
        self.tally.merge(other.tally)
        self.configs = [*dict.fromkeys([*self.configs, *other.configs])][:_MAX_CONFIGS]


def cause_of(trial: Trial) -> str:
    outcome = trial.outcome
    if outcome.status in ("wrong", "timeout"):
        return outcome.status
    error = _PARTICULARS.sub("#", (outcome.error or "").partition("\n")[0][:200])
    return f"{outcome.status} {outcome.signal} {error[:100]}"


@dataclass
class FailureTallies:
    groups: list[FailureGroup] = field(default_factory=list)
    """A trial that would need one more than there is room for is in none."""
    tried: dict[str, Tally] = field(default_factory=dict)
    """All trials, by kernel."""

    def __post_init__(self) -> None:
        self._index = {(each.first.candidate.kernel, each.cause): each for each in self.groups}

    def add_tried(self, trials: Iterable[Trial]) -> None:
        of_kernels = defaultdict(list)
        for trial in trials:
            of_kernels[trial.candidate.kernel].append(trial.candidate)
        for kernel, candidates in of_kernels.items():
            self.tried.setdefault(kernel, Tally()).add(candidates)

    def add_failed(self, number: int, trial: Trial) -> None:
        checksum = zlib.crc32(ascii(trial.candidate.config).encode())
        alone = FailureGroup(number, trial, configs=[checksum])
        alone.tally.add([trial.candidate])
        self.add_group(alone)

    def add_group(self, group: FailureGroup) -> None:
        key = group.first.candidate.kernel, group.cause
        if key not in self._index and len(self.groups) < _MAX_GROUPS:
            self.groups.append(FailureGroup(group.number, group.first))
            self._index[key] = self.groups[-1]
        if key in self._index:
            self._index[key].merge(group)
